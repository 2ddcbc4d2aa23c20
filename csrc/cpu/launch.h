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

// Whether the chosen set is the portable one, and whether the processor has AMX for bfloat16.
bool is_portable();
bool has_amx();
bool has_few_tokens_kernel(Format format, DType dtype);

void run(const Problem& problem);
// One parallel region for all the jobs. It is an error if one has no kernel.
void run(const Job* jobs, int count);

// Asks for huge pages under a new buffer, where page faults would cost more than the kernel.
void advise_huge_pages(char* data, int64_t bytes);

}  // namespace glu::cpu
