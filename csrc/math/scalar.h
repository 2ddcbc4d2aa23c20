// The few primitives that the formulas are written in, for float and double on host and device.
// A SIMD type brings its own overloads, which argument-dependent lookup finds.
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

// Instrumented code that is also all inlined takes ten times as long to compile.
#ifdef __SANITIZE_ADDRESS__
#define GLU_LAMBDA
#else
#define GLU_LAMBDA __attribute__((always_inline))
#endif

#ifdef __CUDACC__
#define GLU_INLINE __host__ __device__ __forceinline__
#else
#define GLU_INLINE inline GLU_LAMBDA
#endif

namespace glu::math {

// What the result is rounded to. Half stands for both 16-bit types, and allows errors of 1e-4.
enum class Precision { Half, Single, Double };

template <class S>
using IfScalar = std::enable_if_t<std::is_floating_point_v<S>, S>;

GLU_INLINE float mul_add(float a, float b, float c) { return ::fmaf(a, b, c); }
GLU_INLINE double mul_add(double a, double b, double c) { return ::fma(a, b, c); }
GLU_INLINE float magnitude(float x) { return ::fabsf(x); }
GLU_INLINE double magnitude(double x) { return ::fabs(x); }

template <class S>
GLU_INLINE IfScalar<S> if_greater(S a, S b, S then, S otherwise) {
  return a > b ? then : otherwise;
}

// Both clamps let a NaN in `x` through.
template <class S>
GLU_INLINE IfScalar<S> at_most(S x, S limit) {
  return x > limit ? limit : x;
}

template <class S>
GLU_INLINE IfScalar<S> at_least(S x, S limit) {
  return x < limit ? limit : x;
}

// 2^t: exactly 0 and infinity far enough out.
template <Precision P, class S>
GLU_INLINE IfScalar<S> power_of_two(S t) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<S, float>) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(t));  // 2 ulps
    return t;
  }
#endif
  return static_cast<S>(::exp2(static_cast<double>(t)));
}

// 1 / x for x of 1 and up, infinity included.
template <Precision P, class S>
GLU_INLINE IfScalar<S> reciprocal(S x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<S, float>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));  // 1 ulp
    return x;
  }
#endif
  return 1 / x;
}

// a / b for b of 1 and up.
template <Precision P, class S>
GLU_INLINE IfScalar<S> quotient(S a, S b) {
  return a * reciprocal<P>(b);
}

// c0 + c1 x + c2 x^2 + ...
template <class V, class... Rest>
GLU_INLINE V horner(V x, double c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return V(c0);
  } else {
    return mul_add(horner(x, rest...), x, V(c0));
  }
}

}  // namespace glu::math
