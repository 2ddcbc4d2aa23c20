// Reads buffers as fast as a plain loop can, to find the machine's read bandwidth.
#include <omp.h>
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(64), aligned(8)));

// Each thread reads its share of every buffer, as `streams` interleaved runs. The caller gets a
// digest of the bytes, so that no load can be dropped. Sizes are multiples of 64.
uint64_t read_all(const Line* const* buffers, const size_t* bytes, int count, int streams,
                  int threads) {
  uint64_t digest = 0;
#pragma omp parallel num_threads(threads) reduction(^ : digest)
  {
    const size_t thread = omp_get_thread_num(), team = omp_get_num_threads();
    Line seen = {0};
    for (int b = 0; b < count; ++b) {
      const size_t lines = bytes[b] / sizeof(Line);
      const Line* begin = buffers[b] + lines * thread / team;
      const Line* end = buffers[b] + lines * (thread + 1) / team;
      const size_t run = (end - begin) / streams;
      for (size_t i = 0; i < run; ++i)
        for (int s = 0; s < streams; ++s) seen ^= begin[s * run + i];
      for (const Line* rest = begin + streams * run; rest < end; ++rest) seen ^= *rest;
    }
    for (int i = 0; i < 8; ++i) digest ^= seen[i];
  }
  return digest;
}
