// The gate, on views. Each function returns false for arguments that it does not take, before it
// has written anything. The front end then names the fault, or finds another way.
#pragma once

#include "host.h"

namespace glu::core {

struct GateCall {
  Gating gating;
  Layout layout;
  int64_t dim;
  View views[kRoles];  // a call changes their shapes, and fills in what it allocates
};

// Writes kOut, which it allocates unless it is given. `checked` lets gate and up differ in dtype,
// and says that the caller has settled the dtype of a given kOut, which overlaps no input in part.
bool gate_forward(Host& host, GateCall& call, bool checked);

// Allocates and writes the gradient of each input that `needs` one. If kOut is given, the result is
// rebuilt there; it may be kGrad.
bool gate_backward(Host& host, GateCall& call, const bool (&needs)[kInputs]);

}  // namespace glu::core
