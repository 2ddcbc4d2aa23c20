// Python's Gating as the kernels' constants.
#pragma once

#include "tensor.h"

namespace glu::ops {

// From a Gating or an activation's name. Raises what `as_gating` raises.
Gating read_gating(py::handle gating);

}  // namespace glu::ops
