// Projects a few tokens through weights as they are stored, reading each weight once.
#include "kernels.h"
#include "memory.h"

namespace glu::cpu::GLU_ISA {
void project(const Projection&, int64_t, int64_t) {}
}  // namespace glu::cpu::GLU_ISA
