// Knows what each device offers, and sends work to its kernels.
#pragma once

#include "../cuda/library.h"
#include "host.h"
#include "route.h"

namespace glu::core {

// Null until the front end has loaded it.
extern const cuda::Library* cuda_library;
// Set by tests alone: the CUDA gate compiled for the host, which then serves CPU tensors.
extern void (*cuda_simulation)(const Problem&);
// Set by tests alone.
extern std::optional<Route> forced_route;

// PyTorch's products on this CPU, as the front end finds them.
struct CpuLibraries {
  bool has_onednn = false;
  bool mm_is_fast[4] = {true, true, true, true};  // by DType
};
extern CpuLibraries cpu_libraries;

// Launches so far of each kind of kernel, by which tests know what ran.
struct Launches {
  int64_t gate = 0, few_tokens = 0, hopper_gemm = 0;
};
extern Launches launches;

// Returns null and lets the card be used, or the reason why the library cannot run on it.
const char* enable_cuda_device(int device);
bool has_kernels(int device);
Machine machine_for(int device, Format format, DType dtype);

Block block_for(int device, DType dtype, int64_t columns);
void launch(Host& host, int device, const Problem& problem);
void launch(Host& host, int device, const Job* jobs, int count);
void launch(Host& host, int device, const cuda::GatedGemm& gemm);

}  // namespace glu::core
