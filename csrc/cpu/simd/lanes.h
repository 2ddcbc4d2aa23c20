// The primitives of math/scalar.h on SIMD registers, over the compiler's vector extensions.
// Everything here lives in a namespace named after the instruction set, so that the linker never
// swaps one build's code for another's.
#pragma once

#include <cstring>
#include <utility>

#include "../../core/problem.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace glu::cpu::GLU_ISA {

using math::Precision;

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kRegisterBytes = 16, kRegisters = 32;
#else
constexpr int kRegisterBytes = 16, kRegisters = 16;
#endif

template <class S, int Bytes = kRegisterBytes>
struct RegisterOf {
  typedef S type __attribute__((vector_size(Bytes)));
};
template <class S>
using Register = typename RegisterOf<S>::type;
using Floats = Register<float>;
using Doubles = Register<double>;
using Bits = Register<uint32_t>;
using Shorts = Register<uint16_t>;
template <class S>
constexpr int kLanes = kRegisterBytes / sizeof(S);

template <class F, int... I>
GLU_INLINE void unrolled(F&& f, std::integer_sequence<int, I...>) {
  (f(std::integral_constant<int, I>{}), ...);
}
template <int N, class F>
GLU_INLINE void unrolled(F&& f) {
  unrolled(f, std::make_integer_sequence<int, N>{});
}

template <class S>
GLU_INLINE Register<S> splat(S x) {
  return x - Register<S>{};
}

template <class R>
GLU_INLINE R fused(R a, R b, R c) {
  [[maybe_unused]] constexpr bool kSingle = std::is_same_v<R, Floats>;
#if defined(__AVX512F__)
  if constexpr (kSingle) return _mm512_fmadd_ps(a, b, c);
  if constexpr (!kSingle) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (kSingle) return _mm256_fmadd_ps(a, b, c);
  if constexpr (!kSingle) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (kSingle) return vfmaq_f32(c, a, b);
  if constexpr (!kSingle) return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// x > limit ? limit : x, which compilers miss as one instruction when `limit` is a constant.
template <class R>
GLU_INLINE R capped(R x, R limit) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<R, Floats>) return _mm512_min_ps(limit, x);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<R, Floats>) return _mm256_min_ps(limit, x);
#endif
  return x > limit ? limit : x;
}

template <class R>
GLU_INLINE R floored(R x, R limit) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<R, Floats>) return _mm512_max_ps(limit, x);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<R, Floats>) return _mm256_max_ps(limit, x);
#endif
  return x < limit ? limit : x;
}

// N registers that go through a formula side by side, which hides each instruction's latency.
template <class S, int N>
struct Lanes {
  static constexpr int size = N * kLanes<S>;
  using Word = std::conditional_t<sizeof(S) == 4, uint32_t, uint64_t>;
  Register<S> r[N];

  Lanes() = default;
  // Register by register. GCC copies a whole struct through memory, and for AVX2 in 16-byte pieces.
  GLU_INLINE Lanes(const Lanes& other) { *this = other; }
  GLU_INLINE Lanes& operator=(const Lanes& other) {
    unrolled<N>([&](int i) GLU_LAMBDA { r[i] = other.r[i]; });
    return *this;
  }
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  GLU_INLINE explicit Lanes(Number x) {
    unrolled<N>([&](int i) GLU_LAMBDA { r[i] = splat(static_cast<S>(x)); });
  }

  template <class F>
  static GLU_INLINE Lanes each(F&& f) {
    Lanes result;
    unrolled<N>([&](int i) GLU_LAMBDA { result.r[i] = f(i); });
    return result;
  }

  friend GLU_INLINE Lanes operator+(Lanes a, Lanes b) {
    return each([&](int i) GLU_LAMBDA { return a.r[i] + b.r[i]; });
  }
  friend GLU_INLINE Lanes operator-(Lanes a, Lanes b) {
    return each([&](int i) GLU_LAMBDA { return a.r[i] - b.r[i]; });
  }
  friend GLU_INLINE Lanes operator*(Lanes a, Lanes b) {
    return each([&](int i) GLU_LAMBDA { return a.r[i] * b.r[i]; });
  }
  friend GLU_INLINE Lanes operator/(Lanes a, Lanes b) {
    return each([&](int i) GLU_LAMBDA { return a.r[i] / b.r[i]; });
  }
  friend GLU_INLINE Lanes operator-(Lanes a) {
    return each([&](int i) GLU_LAMBDA { return -a.r[i]; });
  }
  friend GLU_INLINE Lanes mul_add(Lanes a, Lanes b, Lanes c) {
    return each([&](int i) GLU_LAMBDA { return fused(a.r[i], b.r[i], c.r[i]); });
  }
  friend GLU_INLINE Lanes magnitude(Lanes x) {
    return each([&](int i)
                    GLU_LAMBDA { return Register<S>(Register<Word>(x.r[i]) & (~Word{0} >> 1)); });
  }
  friend GLU_INLINE Lanes if_greater(Lanes a, Lanes b, Lanes then, Lanes otherwise) {
    return each([&](int i) GLU_LAMBDA { return a.r[i] > b.r[i] ? then.r[i] : otherwise.r[i]; });
  }
  friend GLU_INLINE Lanes at_most(Lanes x, Lanes limit) {
    return each([&](int i) GLU_LAMBDA { return capped(x.r[i], limit.r[i]); });
  }
  friend GLU_INLINE Lanes at_least(Lanes x, Lanes limit) {
    return each([&](int i) GLU_LAMBDA { return floored(x.r[i], limit.r[i]); });
  }
};

// As many registers side by side as the formula's live values leave room for.
template <bool Backward>
constexpr int kSideBySide = kRegisters == 32 && !Backward ? 4 : 2;

// 0, 1, 2, ...
template <class V>
GLU_INLINE V lane_numbers() {
  constexpr int kEach = sizeof(V::r[0]) / sizeof(V::r[0][0]);
  V numbers;
  unrolled<V::size>([&](int i) GLU_LAMBDA { numbers.r[i / kEach][i % kEach] = i; });
  return numbers;
}

// Adds one half to the other until a single lane is left.
template <int Bytes = kRegisterBytes>
GLU_INLINE double sum_of_lanes(typename RegisterOf<double, Bytes>::type doubles) {
  if constexpr (Bytes == 2 * sizeof(double)) {
    return doubles[0] + doubles[1];
  } else {
    typename RegisterOf<double, Bytes / 2>::type halves[2];
    std::memcpy(halves, &doubles, Bytes);
    return sum_of_lanes<Bytes / 2>(halves[0] + halves[1]);
  }
}

// 2^floor(t) times a polynomial in the fraction of t.
template <Precision P, class S, int N>
GLU_INLINE Lanes<S, N> power_of_two(Lanes<S, N> t) {
  using V = Lanes<S, N>;
#if defined(__AVX512F__)
  constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  const V p = math::exp2_of_fraction<P>(V::each([&](int i) GLU_LAMBDA -> Register<S> {
    if constexpr (sizeof(S) == 4) return _mm512_reduce_ps(t.r[i], kDown);
    if constexpr (sizeof(S) == 8) return _mm512_reduce_pd(t.r[i], kDown);
  }));
  return V::each([&](int i) GLU_LAMBDA -> Register<S> {
    if constexpr (sizeof(S) == 4) return _mm512_scalef_ps(p.r[i], t.r[i]);
    if constexpr (sizeof(S) == 8) return _mm512_scalef_pd(p.r[i], t.r[i]);
  });
#else
  // Adding `magic` rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  // At the two ends of the clamp, those spell 0 and infinity.
  constexpr int kMantissa = sizeof(S) == 4 ? 23 : 52, kBias = sizeof(S) == 4 ? 127 : 1023;
  const V magic((int64_t{3} << (kMantissa - 1)) + kBias);
  t = at_most(at_least(t, V(0.5 - kBias)), V(1.5 + kBias));
  const V biased = (t - V(0.5)) + magic;
  return math::exp2_of_fraction<P>(t - (biased - magic)) * V::each([&](int i) GLU_LAMBDA {
           return Register<S>(Register<typename V::Word>(biased.r[i]) << kMantissa);
         });
#endif
}

template <Precision P, class S, int N>
GLU_INLINE Lanes<S, N> reciprocal(Lanes<S, N> x) {
#if defined(__AVX512F__)
  if constexpr (P == Precision::Half) {
    return Lanes<S, N>::each([&](int i) GLU_LAMBDA -> Floats { return _mm512_rcp14_ps(x.r[i]); });
  }
#endif
  return Lanes<S, N>(1) / x;
}

template <Precision P, class S, int N>
GLU_INLINE Lanes<S, N> quotient(Lanes<S, N> a, Lanes<S, N> b) {
  if constexpr (P == Precision::Half && kRegisterBytes == 64) return a * reciprocal<P>(b);
  return a / b;
}

}  // namespace glu::cpu::GLU_ISA
