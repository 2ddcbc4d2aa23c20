// This instruction set's kernels, under the name that launch.cpp looks for.
#include "kernels.h"

namespace glu::cpu::GLU_ISA {

extern const Kernels kernels{direct, shared, staged, few_tokens, many_tokens};

}
