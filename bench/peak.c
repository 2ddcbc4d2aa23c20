// Multiplies and adds in registers alone, on the widest instructions that the compiler is given.
#include <stddef.h>

#if defined(__AVX512F__)
#include <immintrin.h>
enum { kBytes = 64 };
#elif defined(__AVX2__)
enum { kBytes = 32 };
#else
enum { kBytes = 16 };
#endif

typedef float Floats __attribute__((vector_size(kBytes)));
// Enough independent sums to hide the latency of any processor's units.
enum { kSums = 14, kLanes = kBytes / sizeof(float) };

volatile float seed = 1e-3f, sink;

#define LOOP(step)                                         \
  do {                                                     \
    const Floats x = seed - (Floats){0};                   \
    Floats sums[kSums];                                    \
    for (int j = 0; j < kSums; ++j) sums[j] = x * seed;    \
    for (size_t i = 0; i < rounds; ++i) {                  \
      _Pragma("GCC unroll 16")                             \
      for (int j = 0; j < kSums; ++j) sums[j] = step;      \
    }                                                      \
    for (int j = 1; j < kSums; ++j) sums[0] += sums[j];    \
    for (int j = 0; j < kLanes; ++j) sink = sums[0][j];    \
  } while (0)

// Does at least `operations` on all the threads together: in bfloat16 if it is asked for and the
// processor has the instruction, and otherwise in float32.
void multiply(double operations, int bfloat16, int threads) {
  size_t rounds = operations / (2.0 * kSums * kLanes * threads);
#if defined(__AVX512BF16__)
  if (bfloat16) {
    rounds /= 2;
#pragma omp parallel num_threads(threads)
    LOOP(_mm512_dpbf16_ps(sums[j], (__m512bh)x, (__m512bh)x));
    return;
  }
#endif
#pragma omp parallel num_threads(threads)
  LOOP(sums[j] * x + x);
}
