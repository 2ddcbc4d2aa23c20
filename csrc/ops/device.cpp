#include "device.h"

#include <array>
#include <optional>

#include "../cpu/launch.h"

namespace glu::ops {

const cuda::Library* cuda_library = nullptr;
void (*cuda_simulation)(const Problem&) = nullptr;
int64_t launches = 0;

namespace {

// Less work than this is over before another Python thread could use the interpreter.
constexpr int64_t kWorthReleasingGil = 1 << 15;

std::array<cuda::Routes, 128> cards{};  // PyTorch's device index has 7 bits

template <class Work>
void on_cpu(const Work& work, int64_t amount) {
  ++launches;
  std::optional<py::gil_scoped_release> released;
  if (amount >= kWorthReleasingGil) released.emplace();
  cpu::run(work);
}

template <class Work>
void on_card(const char* (*kernel)(const Work&, cuda::Queue), const Work& work, int device) {
  ++launches;
  if (const char* error = kernel(work, {device, current_stream(device)})) {
    throw std::runtime_error(std::string("glu_ext's CUDA kernel failed to launch: ") + error);
  }
}

}  // namespace

const char* enable_cuda_device(int device) {
  cuda::Routes& routes = cards.at(device);
  const char* fault = cuda_library->probe(device, &routes);
  routes.hopper_gemm = routes.hopper_gemm && cuda_library->gemm_forward;
  return fault;
}

bool has_kernels(int device) { return device == kCpu || routes_on(device).gate; }

const cuda::Routes& routes_on(int device) { return cards.at(device); }

Block block_for(int device, DType dtype, int64_t columns) {
  return device == kCpu && !cuda_simulation ? cpu::block_for(columns) : cuda::block_for(dtype);
}

void launch(int device, const Problem& p) {
  if (cuda_simulation && device == kCpu) return cuda_simulation(p);
  if (device == kCpu) return on_cpu(p, p.size[0] * p.size[1] * p.planes());
  on_card(cuda_library->gate, p, device);
}

void launch(int device, const Projection& p) {
  if (p.tokens == 0) return;
  if (device == kCpu) return on_cpu(p, p.inputs * p.outputs);
  on_card(cuda_library->project, p, device);
}

void launch(int device, const cuda::GatedGemm& gemm) {
  on_card(gemm.w_down.data ? cuda_library->gemm_backward : cuda_library->gemm_forward, gemm,
          device);
}

}  // namespace glu::ops
