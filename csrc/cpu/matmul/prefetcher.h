// Spreads the prefetching of a block over the steps of a loop.
#pragma once

#include "../simd/lanes.h"

namespace glu::cpu::GLU_ISA {

constexpr int64_t kLine = 64;  // of a cache, in bytes

// Asks for some rows of memory, a few lines at a time.
class Prefetcher {
 public:
  Prefetcher() = default;
  // It is through after `calls` of `advance`.
  Prefetcher(const char* first, int64_t distance, int64_t count, int64_t bytes, int64_t calls)
      : row(first), stride(distance), rows(count) {
    // Rows need not start on a line.
    const bool is_aligned = (reinterpret_cast<uintptr_t>(row) | stride) % kLine == 0;
    length = is_aligned ? bytes : bytes + kLine - 1;
    pace = ceil_div(rows * ceil_div(length, kLine), calls);
  }

  GLU_INLINE void advance() {
    for (int i = 0; i < pace && rows; ++i) {
      __builtin_prefetch(row + offset, 0, 2);
      offset += kLine;
      if (offset < length) continue;
      offset = 0;
      row += stride;
      --rows;
    }
  }

 private:
  const char* row = nullptr;
  int64_t stride = 0, rows = 0, length = 0, offset = 0, pace = 0;
};

}  // namespace glu::cpu::GLU_ISA
