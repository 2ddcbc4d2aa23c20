// Each activation with its derivative, for scalars, SIMD lanes and CUDA threads alike.
// To add one, write its struct and list it in `Activations`.
#pragma once

#include "coefficients.h"
#include "scalar.h"

namespace glu::math {

constexpr double kLog2e = 1.4426950408889634;

// A function at one point. What a caller leaves unused is never computed.
template <class V>
struct Point {
  V value, slope, slope_by_beta = V(0);
};

// The constants that shape an activation.
template <class V>
struct Shape {
  V beta, negative_slope, softcap, inverse_softcap;
  bool capped;
  bool any_beta;  // beta may be 0, which an infinite gate must not be multiplied by
};

template <Precision P>
constexpr double kLargest = P == Precision::Double ? DBL_MAX : FLT_MAX;

template <class V>
GLU_INLINE V within(V x, V limit) {
  return at_most(at_least(x, -limit), limit);
}

// x * weight for a weight that decays faster than x grows: 0 at an infinite x, not NaN.
template <class V>
GLU_INLINE V damped(V x, V weight) {
  return if_greater(weight, V(0), x * weight, weight);
}

// The logistic function of z, given t = -z log2(e). Its slope avoids 1 - s, which cancels.
template <Precision P, class V>
GLU_INLINE Point<V> logistic(V t) {
  const V e = power_of_two<P>(t);
  const V s = reciprocal<P>(V(1) + e);
  return {s, at_most(e, V(kLargest<P>)) * s * s};
}

// cap * tanh(x / cap), through m = exp(2|x| / cap) - 1, which keeps small arguments accurate.
template <Precision P, class V>
GLU_INLINE Point<V> softcap(V x, V cap, V inverse_cap) {
  constexpr double kFlat = P == Precision::Double ? 500 : 60;  // (m + 2)^2 stays finite
  const V t = magnitude(x) * inverse_cap * V(2 * kLog2e);
  const V m =
      if_greater(t, V(1), power_of_two<P>(at_most(t, V(kFlat))) - V(1), t * exp2_secant<P>(t));
  const V d = m + V(2);
  const V size = if_greater(t, V(kFlat), cap, cap * quotient<P>(m, d));
  const V slope = if_greater(t, V(kFlat), V(0), quotient<P>(V(4) * (m + V(1)), d * d));
  return {if_greater(V(0), x, -size, size), slope};
}

// g * logistic(beta * g)
template <Precision P, class V>
GLU_INLINE Point<V> swish(V g, V beta) {
  const Point<V> s = logistic<P>(g * (beta * V(-kLog2e)));
  return {damped(g, s.value), mul_add(damped(g, s.slope), beta, s.value)};
}

struct Silu {
  static constexpr const char* name = "silu";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>& shape) {
    if (!shape.any_beta) return swish<P>(g, shape.beta);
    const V finite = within(g, V(kLargest<P>));
    const Point<V> s = logistic<P>(finite * (shape.beta * V(-kLog2e)));
    if (shape.capped) {
      const Point<V> line = softcap<P>(g, shape.softcap, shape.inverse_softcap);
      const V bend = line.value * s.slope;
      return {line.value * s.value, mul_add(bend, shape.beta, line.slope * s.value), bend * finite};
    }
    const V bend = finite * s.slope;
    return {damped(g, s.value), mul_add(bend, shape.beta, s.value), bend * finite};
  }
};

struct QuickGelu {
  static constexpr const char* name = "quick_gelu";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>&) {
    return swish<P>(g, V(1.702));
  }
};

// Built on the tail Phi(-|g|), which stays accurate where 1 + erf cancels.
struct Gelu {
  static constexpr const char* name = "gelu";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>&) {
    constexpr double kReach = P == Precision::Double ? 39 : 15;  // the bell is exactly 0 here
    constexpr double kInverseRootTwoPi = 0.3989422804014327;
    const V x = at_most(magnitude(g), V(kReach));
    const V bell = power_of_two<P>(x * x * V(-kLog2e / 2));
    const V tail = scaled_normal_tail<P>(x);
    const V left_slope = bell * mul_add(x, V(-kInverseRootTwoPi), tail);
    return {mul_add(-x, bell * tail, at_least(g, V(0))),
            if_greater(g, V(0), V(1) - left_slope, left_slope)};
  }
};

// (1 + tanh(z)) / 2 is the logistic function of 2z.
struct GeluTanh {
  static constexpr const char* name = "gelu_tanh";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>&) {
    constexpr double kLinear = 1.5957691216057308;  // 2 sqrt(2 / pi)
    constexpr double kCubic = kLinear * 0.044715;
    const V square = g * g;
    const Point<V> s = logistic<P>(g * mul_add(square, V(-kLog2e * kCubic), V(-kLog2e * kLinear)));
    const V growth = g * mul_add(square, V(3 * kCubic), V(kLinear));
    return {damped(g, s.value), s.value + damped(growth, s.slope)};
  }
};

struct Relu {
  static constexpr const char* name = "relu";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>&) {
    const V value = at_least(g, V(0));
    return {value, if_greater(g, V(0), V(1), value)};  // a NaN reaches the slope too
  }
};

struct Relu2 {
  static constexpr const char* name = "relu2";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>&) {
    const V positive = at_least(g, V(0));
    return {positive * positive, positive + positive};
  }
};

struct Relu6 {
  static constexpr const char* name = "relu6";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>& shape) {
    const Point<V> relu = Relu::at<P>(g, shape);
    const V value = at_most(relu.value, V(6));
    return {value, if_greater(V(6), value, relu.slope, value * V(0))};
  }
};

struct LeakyRelu {
  static constexpr const char* name = "leaky_relu";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>& shape) {
    const V leak = shape.negative_slope;
    const V zero = at_least(g, V(0));  // or NaN, wherever it is used
    const V left = if_greater(magnitude(leak), V(0), g * leak, zero);
    return {if_greater(g, V(0), g, left), if_greater(g, V(0), V(1), leak + zero)};
  }
};

struct Sigmoid {
  static constexpr const char* name = "sigmoid";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>&) {
    return logistic<P>(g * V(-kLog2e));
  }
};

struct Identity {
  static constexpr const char* name = "identity";
  template <Precision P, class V>
  static GLU_INLINE Point<V> at(V g, const Shape<V>&) {
    return {g, V(1)};
  }
};

template <class... A>
struct List {
  static constexpr int size = sizeof...(A);

  // Calls f with the activation at `index`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class F>
  static GLU_INLINE void with(int index, F&& f) {
    int at = 0;
    (void)((at++ == index && (f(A{}), true)) || ...);
  }
};

using Activations =
    List<Silu, Gelu, GeluTanh, QuickGelu, Relu, Relu2, Relu6, LeakyRelu, Sigmoid, Identity>;

}  // namespace glu::math
