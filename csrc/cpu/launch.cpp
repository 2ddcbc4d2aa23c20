#include "launch.h"

#include <array>
#include <atomic>
#include <stdexcept>

#include "threads.h"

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
// Shorter rows are faster several to a tile, in the staged kernel.
constexpr int64_t kShortRow = 12;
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

bool has_amx([[maybe_unused]] DType dtype) {
#ifdef __x86_64__
  // Asked once, since a virtual machine takes microseconds to answer.
  static const auto features = [](unsigned leaf) {
    std::array<unsigned, 4> r{};
    __get_cpuid_count(7, leaf, &r[0], &r[1], &r[2], &r[3]);
    return r;
  };
  static const bool for_bfloat16 = features(0)[3] >> 22 & 1, for_float16 = features(1)[0] >> 21 & 1;
  if (dtype == DType::BFloat16) return for_bfloat16;
  if (dtype == DType::Float16) return for_float16;
#endif
  return false;
}

const Kernels& chosen_kernels() { return *chosen.load()->kernels; }

void run(const Problem& p) {
  const Kernels& kernels = chosen_kernels();
  const int64_t count = p.size[0] * p.size[1] * p.planes();
  const bool long_rows = p.size[0] >= kShortRow, shared = long_rows && shares_gate(p);
  if (long_rows && !shared && p.is_direct()) {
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

void advise_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kAlwaysMapped) return;
  const int64_t skip = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(data + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);  // only advice
#endif
}

}  // namespace glu::cpu
