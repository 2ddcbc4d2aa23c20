// Launches the gate's kernels.
#include "dispatch.cuh"
#include "launch.cuh"

namespace glu::cuda {
namespace {

constexpr int kThreads = 128;

template <class Work>
__global__ void __launch_bounds__(kThreads, Work::kResident / kThreads)
    each_thread(const __grid_constant__ Work work) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread < work.threads) work(thread);
}

}  // namespace

const char* gate(const Problem& problem, Queue queue) {
  return on_device(queue.device, [&] {
    cudaError_t status = cudaSuccess;
    with_work(problem, [&](const auto& work) {
      const int64_t blocks = ceil_div(work.threads, kThreads);
      if (blocks > INT32_MAX) {
        status = cudaErrorInvalidConfiguration;
        return;
      }
      each_thread<<<blocks, kThreads, 0, static_cast<cudaStream_t>(queue.stream)>>>(work);
    });
    return status;
  });
}

const char* probe(int device, Routes* routes) {
  return on_device(device, [&] {
    cudaFuncAttributes code;
    const cudaError_t status =
        cudaFuncGetAttributes(&code, each_thread<Direct<float, false, true>>);
    if (status != cudaSuccess) return status;
    *routes = {true, code.ptxVersion >= 80, code.binaryVersion == 90};
    return cudaDeviceGetAttribute(&routes->multiprocessors, cudaDevAttrMultiProcessorCount, device);
  });
}

}  // namespace glu::cuda
