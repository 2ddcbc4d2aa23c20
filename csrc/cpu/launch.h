// Runs the CPU kernels of the chosen instruction set on PyTorch's threads.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace glu::cpu {

// The instruction sets that were built and that this processor runs, lowest first.
std::vector<std::string> isas();
std::string isa();
void set_isa(const std::string& name);

void run(const Problem& problem);
void run(const Projection& projection);

// Whether a Projection beats a library's GEMM.
bool projection_pays(DType dtype, int64_t tokens, int64_t inputs, int64_t outputs);

// Asks for huge pages under a new buffer, where page faults would cost more than the kernel.
void advise_huge_pages(char* data, int64_t bytes);

}  // namespace glu::cpu
