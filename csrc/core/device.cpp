#include "device.h"

#include <array>
#include <stdexcept>

#include "../cpu/launch.h"

namespace glu::core {

const cuda::Library* cuda_library = nullptr;
void (*cuda_simulation)(const Problem&) = nullptr;
std::optional<Route> forced_route;
CpuLibraries cpu_libraries;
Launches launches;

namespace {

// Fewer elements than this are done before another thread of the front end could get going.
constexpr int64_t kLongKernel = 1 << 15;

std::array<cuda::Routes, 128> cards{};  // PyTorch's device index has 7 bits

class KernelScope {
 public:
  KernelScope(Host& caller, const char* name, bool is_long) : host(caller) {
    host.begin_kernel(name, is_long);
  }
  ~KernelScope() { host.end_kernel(); }

 private:
  Host& host;
};

template <class Work>
void on_card(Host& host, int device, const char* (*kernel)(const Work&, cuda::Queue),
             const Work& work) {
  if (const char* error = kernel(work, {device, host.current_stream(device)})) {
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

bool has_kernels(int device) { return device == kCpu || cards.at(device).gate; }

Machine machine_for(int device, Format format, DType dtype) {
  Machine machine;
  machine.forced = forced_route;
  machine.is_card = device != kCpu;
  if (machine.is_card) {
    const cuda::Routes& card = cards.at(device);
    machine.has_few_tokens_kernel =
        card.few_tokens && format == Format::Dense && size_of(dtype) == 2;
    machine.has_hopper_gemm = card.hopper_gemm;
    machine.multiprocessors = card.multiprocessors;
  } else {
    machine.has_few_tokens_kernel = cpu::has_few_tokens_kernel(format, dtype);
    machine.is_portable = cpu::is_portable();
    machine.has_amx = cpu::has_amx();
    machine.has_onednn = cpu_libraries.has_onednn;
    machine.library_is_fast = cpu_libraries.mm_is_fast[int(dtype)];
  }
  return machine;
}

Block block_for(int device, DType dtype, int64_t columns) {
  return device == kCpu && !cuda_simulation ? cpu::block_for(columns) : cuda::block_for(dtype);
}

void launch(Host& host, int device, const Problem& p) {
  if (cuda_simulation && device == kCpu) return cuda_simulation(p);
  ++launches.gate;
  const bool is_long = device == kCpu && p.size[0] * p.size[1] * p.planes() >= kLongKernel;
  const KernelScope scope(
      host, p.has(kGrad) ? "glu_ext::gate_backward_kernel" : "glu_ext::gate_kernel", is_long);
  if (device == kCpu) return cpu::run(p);
  on_card(host, device, cuda_library->gate, p);
}

void launch(Host& host, int device, const Job* jobs, int count) {
  int64_t weights = 0;
  for (int i = 0; i < count; ++i) weights += jobs[i].tokens ? jobs[i].inputs * jobs[i].outputs : 0;
  if (weights == 0) return;
  ++launches.few_tokens;
  const KernelScope scope(host, "glu_ext::few_tokens_kernel",
                          device == kCpu && weights >= kLongKernel);
  if (device == kCpu) return cpu::run(jobs, count);
  for (int i = 0; i < count; ++i) {
    if (jobs[i].tokens) on_card(host, device, cuda_library->project, jobs[i]);
  }
}

void launch(Host& host, int device, const cuda::GatedGemm& gemm) {
  ++launches.hopper_gemm;
  const bool is_backward = gemm.w_down.data != nullptr;
  const KernelScope scope(host, "glu_ext::hopper_gemm_kernel", false);
  on_card(host, device, is_backward ? cuda_library->gemm_backward : cuda_library->gemm_forward,
          gemm);
}

}  // namespace glu::core
