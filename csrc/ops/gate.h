// The gate's entry points. Each returns None for arguments that it does not take, before it has
// written anything. Python then names the fault, or finds another way.
#pragma once

#include "tensor.h"

namespace glu::ops {

// `checked` says that Python has settled the dtype of `out`, and that it overlaps no input in part.
py::object gated(py::handle gate, py::handle up, py::handle gate_bias, py::handle up_bias,
                 py::handle beta, py::handle row_scale, py::handle gating, py::handle layout,
                 py::handle dim, py::handle out, bool checked);

// `needs` and `inputs` are tuples: of `gate` and `up`, or of all six. Gives a gradient for each,
// None where not needed. The result is rebuilt into `out`, which may be `grad`.
py::object gated_backward(py::handle grad, py::handle needs, py::handle inputs, py::handle gating,
                          py::handle layout, py::handle dim, py::handle out);

}  // namespace glu::ops
