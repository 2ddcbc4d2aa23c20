// The arguments that are no tensors, as the core takes them.
#pragma once

#include "host.h"

namespace glu::python {

// From a Gating or an activation's name. Raises what `as_gating` raises.
Gating read_gating(py::handle gating);

// From None or a layout's name. False for anything else.
bool read_layout(py::handle name, core::Layout& layout);

}  // namespace glu::python
