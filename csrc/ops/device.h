// Sends work to the kernels of the tensors' device.
#pragma once

#include "../cuda/library.h"
#include "tensor.h"

namespace glu::ops {

// Null until Python has loaded it.
extern const cuda::Library* cuda_library;
// Set by tests alone: the CUDA gate compiled for the host, which then serves CPU tensors.
extern void (*cuda_simulation)(const Problem&);
// Kernel launches so far, by which tests know that no fallback ran.
extern int64_t launches;

// Returns null and lets the card be used, or the reason why the library cannot run on it.
const char* enable_cuda_device(int device);
bool has_kernels(int device);
const cuda::Routes& routes_on(int device);

Block block_for(int device, DType dtype, int64_t columns);
void launch(int device, const Problem& problem);
void launch(int device, const Projection& projection);
void launch(int device, const cuda::GatedGemm& gemm);

}  // namespace glu::ops
