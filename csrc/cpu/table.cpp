// This instruction set's kernels, under the name that launch.cpp looks for.
#include "kernels.h"
#include "simd/lanes.h"

namespace glu::cpu::GLU_ISA {

extern const Kernels kernels{kRegisterBytes,        direct,     shared, staged, few_tokens,
                             few_tokens_transposed, many_tokens};

}
