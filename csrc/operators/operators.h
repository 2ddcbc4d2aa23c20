// The front end for PyTorch's dispatcher. It has no Python in it, and runs without the GIL.
#pragma once

#include <string>

#include "../core/stable_abi.h"

namespace glu::operators {

// Makes `kernel` compute the operator glu_ext::`name`, whose schema is already defined, on CPUs
// and cards.
void register_kernel(const std::string& name, const std::string& kernel);

}  // namespace glu::operators
