#include "device.h"

#include <array>
#include <stdexcept>

#include "../cpu/engine.h"
#include "../cpu/launch.h"
#include "../cpu/threads.h"
#include "library.h"

namespace glu::core {

const cuda::Library* cuda_library = nullptr;
void (*cuda_simulation)(const Problem&) = nullptr;
std::optional<Route> forced_route;
void* (*current_stream)(int) = nullptr;
bool cpu_library_has[4] = {true, true, true, true};
Launches launches;

namespace {

// Fewer elements than this are done before another thread of the front end could get going.
constexpr int64_t kLongKernel = 1 << 15;

std::array<cuda::Routes, 128> cards{};  // PyTorch's device index has 7 bits

template <class Work>
void on_card(int device, const char* (*kernel)(const Work&, cuda::Queue), const Work& work) {
  if (const char* error = kernel(work, {device, current_stream(device)})) {
    throw std::runtime_error(std::string("glu_ext's CUDA kernel failed to launch: ") + error);
  }
}

// Memory for packed tokens. PyTorch allocates it, so that it is seen, unless it is small.
class Workspace {
 public:
  explicit Workspace(int64_t bytes) {
    const int64_t floats = ceil_div(bytes, sizeof(float));
    if (bytes > int64_t(sizeof small)) large = Owned(kCpu, DType::Float32, &floats, 1);
  }
  char* data() { return large ? large.view().data : small; }

 private:
  alignas(64) char small[16384];
  Owned large;
};

// Counts the launch, and gives its name.
const char* announce(Route route) {
  ++(route == Route::FewTokens ? launches.few_tokens : launches.many_tokens);
  return route == Route::FewTokens ? "glu_ext::few_tokens_kernel" : "glu_ext::many_tokens_kernel";
}

bool is_long(const Job& job) {
  return double(job.tokens) * job.outputs * job.inputs >= 8 * kLongKernel;
}

}  // namespace

const char* enable_cuda_device(int device) {
  cuda::Routes& routes = cards.at(device);
  const char* fault = cuda_library->probe(device, &routes);
  routes.hopper_gemm = routes.hopper_gemm && cuda_library->gemm_forward;
  return fault;
}

bool has_kernels(int device) { return device == kCpu || cards.at(device).gate; }

const cpu::Matmul* cpu_matmul(Route route, const Weight& weight, DType dtype) {
  const cpu::Kernels& kernels = cpu::chosen_kernels();
  if (route == Route::ManyTokens) return kernels.many_tokens(weight.format, dtype);
  if (weight.is_transposed) return kernels.few_tokens_transposed(weight.format, dtype);
  return kernels.few_tokens(weight.format, dtype);
}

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
    machine.has_few_tokens_kernel = cpu::chosen_kernels().few_tokens(format, dtype) != nullptr;
    machine.register_bytes = cpu::chosen_kernels().register_bytes;
    machine.has_amx = cpu::has_amx(dtype);
    machine.library_has_dtype = cpu_library_has[int(dtype)];
  }
  return machine;
}

Block block_for(int device, DType dtype, int64_t columns) {
  return device == kCpu && !cuda_simulation ? cpu::block_for(columns) : cuda::block_for(dtype);
}

void launch(Host& host, int device, const Problem& p) {
  if (cuda_simulation && device == kCpu) return cuda_simulation(p);
  ++launches.gate;
  const bool takes_long = device == kCpu && p.size[0] * p.size[1] * p.planes() >= kLongKernel;
  const KernelScope scope(
      host, p.has(kGrad) ? "glu_ext::gate_backward_kernel" : "glu_ext::gate_kernel", takes_long);
  if (device == kCpu) return cpu::run(p);
  on_card(device, cuda_library->gate, p);
}

void launch(Host& host, int device, Route route, const Job* jobs, int count) {
  if (device != kCpu) {
    const KernelScope scope(host, announce(route), false);
    for (int i = 0; i < count; ++i) on_card(device, cuda_library->project, jobs[i]);
    return;
  }
  const cpu::Engine engine(cpu_matmul(route, jobs[0].weight, jobs[0].dtype), jobs, count,
                           cpu::thread_count());
  Workspace workspace(engine.workspace_bytes());
  const KernelScope scope(host, announce(route), is_long(jobs[0]));
  engine.run(workspace.data());
}

void launch_layer(Host& host, const Job& gate, const Job& down) {
  const Job both[] = {gate, down};
  const cpu::Engine engine(cpu_matmul(Route::ManyTokens, gate.weight, gate.dtype), both, 2,
                           cpu::thread_count());
  Workspace workspace(engine.workspace_bytes());
  const KernelScope scope(host, announce(Route::ManyTokens), is_long(gate));
  engine.run_chained(workspace.data());
}

void launch(Host& host, int device, const cuda::GatedGemm& gemm) {
  ++launches.hopper_gemm;
  const bool is_backward = gemm.w_down.data != nullptr;
  const KernelScope scope(host, "glu_ext::hopper_gemm_kernel", false);
  on_card(device, is_backward ? cuda_library->gemm_backward : cuda_library->gemm_forward, gemm);
}

}  // namespace glu::core
