#include "launch.h"

#define TORCH_TARGET_VERSION 0x020a000000000000  // the stable ABI of PyTorch 2.10
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace glu::cpu {

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512_bf16 {
extern const Kernels kernels;
}

namespace {

// Elements for which a second thread saves more than the microsecond or two that it costs.
constexpr int64_t kGrain = 16384;
// Threads split a direct problem at multiples of this, so they share no cache line.
constexpr int64_t kChunk = 256;
// A pass over more bytes than this evicts its own results from a last-level cache.
constexpr int64_t kStreamingBytes = int64_t{48} << 20;
// Narrower rows are faster several to a tile, in the staged kernel.
constexpr int64_t kNarrow = 12;
// From this size glibc maps fresh pages for every buffer. Below it, it mostly reuses warm ones.
constexpr int64_t kAlwaysMapped = int64_t{32} << 20;
constexpr int64_t kHugePage = int64_t{2} << 20;

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> detect() {
  std::vector<Isa> found{{"portable", &portable::kernels}};
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with these three has F16C as well.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return found;
  }
  found.push_back({"avx2", &avx2::kernels});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.push_back({"avx512", &avx512::kernels});
  if (__builtin_cpu_supports("avx512bf16")) found.push_back({"avx512_bf16", &avx512_bf16::kernels});
#endif
  return found;
}

const std::vector<Isa> available = detect();
std::atomic<const Isa*> chosen = &available.back();
#ifdef __x86_64__
const bool has_amx = [] {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1);  // AMX-BF16
}();
#endif

template <class F>
void parallel_for(int64_t count, int64_t grain, F body) {
  if (count <= grain) return body(0, count);
  const auto call = [](int64_t begin, int64_t end, void* f) { (*static_cast<F*>(f))(begin, end); };
  if (torch_parallel_for(0, count, grain, call, &body) != 0) {
    throw std::runtime_error("PyTorch's thread pool failed");
  }
}

}  // namespace

std::vector<std::string> isas() {
  std::vector<std::string> names;
  for (const Isa& each : available) names.push_back(each.name);
  return names;
}

std::string isa() { return chosen.load()->name; }

void set_isa(const std::string& name) {
  std::string names;
  for (const Isa& each : available) {
    if (name == each.name) return chosen.store(&each);
    names += (names.empty() ? "" : ", ") + std::string(each.name);
  }
  throw std::invalid_argument("GLU_EXT_CPU_ISA is '" + name + "', but this processor runs " +
                              names);
}

void run(const Problem& p) {
  const Kernels& kernels = *chosen.load()->kernels;
  const int64_t count = p.size[0] * p.size[1] * p.planes();
  const bool wide = p.size[0] >= kNarrow, shared = wide && shares_gate(p);
  if (wide && !shared && p.is_direct()) {
    const int64_t passes = p.has(kGrad) ? 5 : 3;
    const bool stream = count * size_of(p.dtype) * passes > kStreamingBytes;
    return parallel_for(ceil_div(count, kChunk), kGrain / kChunk, [&](int64_t begin, int64_t end) {
      kernels.direct(p, begin * kChunk, lesser(end * kChunk, count), stream);
    });
  }
  const Block block = block_for(p.size[0]);
  const int64_t blocks =
      ceil_div(p.size[0], block.columns) * ceil_div(p.size[1], block.rows) * p.planes();
  parallel_for(blocks, ceil_div(kGrain / 2, count / blocks), [&](int64_t begin, int64_t end) {
    (shared ? kernels.shared : kernels.staged)(p, begin, end);
  });
}

void run(const Projection& p) {
  const Kernels& kernels = *chosen.load()->kernels;
  const int64_t grain = ceil_div(4 * kGrain, kPanelRows * p.inputs * p.tokens);
  parallel_for(ceil_div(p.outputs, kPanelRows), grain, [&](int64_t begin, int64_t end) {
    kernels.project(p, begin * kPanelRows, lesser(end * kPanelRows, p.outputs));
  });
}

bool projection_pays(DType dtype, int64_t tokens, int64_t inputs, int64_t outputs) {
  // So small a result is done before Python has got a library to start on it.
  constexpr int64_t kSmallResult = 8192;
  // Under this many bytes in a row, adding up each output's lanes takes longer than filling them.
  // A library then wins on all but the fewest tokens, unless it lacks the dtype.
  constexpr int64_t kShallowBytes = 512, kFewest = 4;
  const int64_t results = tokens * ceil_div(outputs, kPanelRows) * kPanelRows;
  const bool portable = chosen == &available.front();
  if (portable && dtype == DType::Float64) return false;
  if (results <= kSmallResult) return true;
  if (inputs * size_of(dtype) < kShallowBytes && dtype != DType::Float16) {
    if (tokens > kFewest && results > 2 * kSmallResult) return false;
  }
  // Past these counts a library's GEMM has earned back its repacking of the weights. It does so
  // early where it has wider registers than the portable kernel, or a matrix unit.
  bool library_has_more = portable;
#ifdef __x86_64__
  library_has_more = library_has_more || (dtype == DType::BFloat16 && has_amx);
#endif
  return tokens <= (library_has_more ? 16 : dtype == DType::Float16 ? 256 : 80);
}

void advise_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kAlwaysMapped) return;
  const int64_t skip = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(data + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);  // only advice
#endif
}

}  // namespace glu::cpu
