// Knows what each device offers, and sends work to its kernels.
#pragma once

#include <atomic>

#include "../cpu/kernels.h"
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

// The card's current stream, from the front end, since the stable interface gives none.
extern void* (*current_stream)(int device);
// By DType: whether PyTorch has a GEMM for it on this CPU, as the front end finds.
extern bool cpu_library_has[4];

// Launches so far of each kind of kernel, by which tests know what ran.
struct Launches {
  std::atomic<int64_t> gate = 0, few_tokens = 0, many_tokens = 0, hopper_gemm = 0;
};
extern Launches launches;

// Returns null and lets the card be used, or the reason why the library cannot run on it.
const char* enable_cuda_device(int device);
bool has_kernels(int device);
// Null if the chosen instruction set has no such kernel.
const cpu::Matmul* cpu_matmul(Route route, const Weight& weight, DType dtype);
Machine machine_for(int device, Format format, DType dtype);

Block block_for(int device, DType dtype, int64_t columns);
void launch(Host& host, int device, const Problem& problem);
// `route` is FewTokens or ManyTokens.
void launch(Host& host, int device, Route route, const Job* jobs, int count);
// A gate and the product that takes its result, with no hidden matrix, on Route::ManyTokens.
void launch_layer(Host& host, const Job& gate, const Job& down);
void launch(Host& host, int device, const cuda::GatedGemm& gemm);

}  // namespace glu::core
