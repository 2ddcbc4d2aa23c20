// Chooses an instruction set, and runs its gate on PyTorch's threads.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace glu::cpu {

// The instruction sets that were built and that this processor runs, lowest first.
std::vector<std::string> isas();
std::string isa();
void set_isa(const std::string& name);

const Kernels& chosen_kernels();
// Whether the processor has a matrix unit for `dtype`.
bool has_amx(DType dtype);

void run(const Problem& problem);

// Asks for huge pages under a new buffer, where page faults would cost more than the kernel.
void advise_huge_pages(char* data, int64_t bytes);

}  // namespace glu::cpu
