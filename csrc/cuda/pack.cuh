// A few consecutive elements in one thread's registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "../core/problem.h"

namespace glu::cuda {

template <class S, class T>
GLU_INLINE S widen(T x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __bfloat162float(__nv_bfloat16(__nv_bfloat16_raw{x.bits}));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__half(__half_raw{x.bits}));
  } else {
    return static_cast<S>(x);
  }
}

// The 32 bits of two 16-bit elements, rounded in one instruction.
template <class T>
GLU_INLINE uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | uint32_t{pair.y} << 16;
  } else {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | uint32_t{pair.y} << 16;
  }
}

// Held as whole words, so that a copy is one wide load or store.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  static constexpr bool kHalves = sizeof(T) == 2;
  static constexpr int kWords = kHalves ? N / 2 : N;
  std::conditional_t<kHalves, uint32_t, T> word[kWords];

  GLU_INLINE T operator[](int i) const {
    if constexpr (kHalves) {
      return T{static_cast<uint16_t>(word[i / 2] >> (i % 2 * 16))};
    } else {
      return word[i];
    }
  }

  // Into a pack that started as zeros.
  GLU_INLINE void put(int i, T x) {
    if constexpr (kHalves) {
      word[i / 2] |= uint32_t{x.bits} << (i % 2 * 16);
    } else {
      word[i] = x;
    }
  }

  template <class S>
  GLU_INLINE void widen_to(S (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = widen<S>((*this)[i]);
  }

  template <class S>
  static GLU_INLINE Pack rounded(const S (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kHalves) {
        pack.word[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
      } else {
        pack.word[i] = values[i];
      }
    }
    return pack;
  }

  static GLU_INLINE bool is_aligned(const char* at) {
    return reinterpret_cast<uintptr_t>(at) % alignof(Pack) == 0;
  }
  static GLU_INLINE Pack load(const char* from) { return *reinterpret_cast<const Pack*>(from); }
  GLU_INLINE void store(char* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  // The first `count` elements, `step` bytes apart, and zeros.
  static GLU_INLINE Pack gather(const char* from, int64_t step, int count) {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      elements[i] = i < count ? *reinterpret_cast<const T*>(from + i * step) : T{};
    }
    Pack pack{};
#pragma unroll
    for (int i = 0; i < N; ++i) pack.put(i, elements[i]);
    return pack;
  }

  static GLU_INLINE Pack repeat(const char* from) {
    const T element = *reinterpret_cast<const T*>(from);
    Pack pack{};
#pragma unroll
    for (int i = 0; i < N; ++i) pack.put(i, element);
    return pack;
  }

  GLU_INLINE void scatter(char* to, int64_t step, int count) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) *reinterpret_cast<T*>(to + i * step) = (*this)[i];
    }
  }
};

// The gate on N elements. Whichever arrays a caller leaves unread are never computed.
template <class S, int N>
struct Elements {
  S gate[N], up[N], grad[N], beta[N], row_scale[N];
  S out[N], d_gate[N], d_up[N], d_beta[N], d_row_scale[N];

  // The special-function units are as fast at full precision, so 16-bit types use that too.
  static constexpr auto P = sizeof(S) == 4 ? math::Precision::Single : math::Precision::Double;

  template <class A, math::Level L, bool Backward>
  GLU_INLINE void evaluate_as(const math::Constants<S>& c) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      math::Inputs<S> in{gate[i], up[i]};
      if constexpr (Backward) in.grad = grad[i];
      if constexpr (L == math::Level::Full) in.beta = beta[i], in.row_scale = row_scale[i];
      const math::Outputs<S> o = math::evaluate<A, P, L>(c, in);
      out[i] = o.out, d_gate[i] = o.d_gate, d_up[i] = o.d_up;
      d_beta[i] = o.d_beta, d_row_scale[i] = o.d_row_scale;
    }
  }

  template <math::Level L, bool Backward>
  GLU_INLINE void evaluate(int activation, const math::Constants<S>& c) {
    math::Activations::with(activation, [&](auto a) { evaluate_as<decltype(a), L, Backward>(c); });
  }
};

// The part of a Gating that kernels below the Full level need.
struct NarrowGating {
  int activation;
  math::Constants<float> constants;

  NarrowGating() = default;
  NarrowGating(const Gating& g) : activation(g.activation), constants(g.in_float) {}

  template <bool Backward, int N>
  GLU_INLINE void apply(Elements<float, N>& e) const {
    e.template evaluate<math::Level::Limited, Backward>(activation, constants);
  }
};

}  // namespace glu::cuda
