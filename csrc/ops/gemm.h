// The entry points of the Hopper GEMMs. Each returns None where cuBLAS and the gate are to serve.
#pragma once

#include "tensor.h"

namespace glu::ops {

// Gives (hidden, gate, up), the last two None unless `keep`.
py::object gated_gemm(py::handle x, py::handle w_gate, py::handle w_up, py::handle gating,
                      bool keep);

// Gives (gradient of gate, gradient of up, hidden), the last None unless `rebuild`.
py::object gated_gemm_backward(py::handle grad, py::handle w_down, py::handle gate, py::handle up,
                               py::handle gating, bool rebuild);

}  // namespace glu::ops
