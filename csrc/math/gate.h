// The whole operation at one element, with every gradient.
#pragma once

#include "activations.h"

namespace glu::math {

// How much of the formula is computed. The constants that a level leaves out are at their defaults,
// and a higher level gives the same bits for those.
enum class Level {
  Plain,    // activation(gate) * up
  Limited,  // gate_scale, gate_limit, up_limit and up_offset
  Full,     // everything
};

// A Gating's numbers. An absent limit is infinite, and an absent offset is -0, which adds nothing.
template <class S>
struct Constants {
  S beta, negative_slope, gate_scale, gate_limit, up_limit, activation_limit, up_offset;
  S gate_softcap, inverse_gate_softcap, up_softcap, inverse_up_softcap;  // 0 where absent
  bool up_sigmoid;
};

// The biases are already added. Only the full level reads `beta`.
template <class V>
struct Inputs {
  V gate, up, grad = V(1), beta = V(1), row_scale = V(1);
};

template <class V>
struct Outputs {
  V out, d_gate, d_up, d_beta, d_row_scale;
};

// `up` after its cap, clamp, activation and offset.
template <Precision P, Level L, class V, class S>
GLU_INLINE Point<V> up_branch(const Constants<S>& c, V up) {
  Point<V> v{up, V(1)};
  if constexpr (L == Level::Full) {
    if (c.up_softcap != 0) v = softcap<P>(up, V(c.up_softcap), V(c.inverse_up_softcap));
  }
  if constexpr (L != Level::Plain) {
    v.slope = if_greater(magnitude(v.value), V(c.up_limit), V(0), v.slope);
    v.value = within(v.value, V(c.up_limit));
    if (L == Level::Full && c.up_sigmoid) {
      const Point<V> s = logistic<P>(v.value * V(-kLog2e));
      v = {s.value, s.slope * v.slope};
    }
    v.value = v.value + V(c.up_offset);
  }
  return v;
}

// `gate` after its scale, limits and activation.
template <class A, Precision P, Level L, class V, class S>
GLU_INLINE Point<V> gate_branch(const Constants<S>& c, V gate, V beta) {
  constexpr bool kFull = L == Level::Full;
  const Shape<V> shape{kFull ? beta : V(c.beta),  V(c.negative_slope), V(c.gate_softcap),
                       V(c.inverse_gate_softcap), c.gate_softcap != 0, kFull};
  if constexpr (L == Level::Plain) {
    return A::template at<P>(gate, shape);
  } else {
    const V g = gate * V(c.gate_scale);
    Point<V> a = A::template at<P>(at_most(g, V(c.gate_limit)), shape);
    a.slope = if_greater(g, V(c.gate_limit), V(0), a.slope * V(c.gate_scale));
    if constexpr (kFull) {
      const V limit(c.activation_limit);
      a = {at_most(a.value, limit), if_greater(a.value, limit, V(0), a.slope),
           if_greater(a.value, limit, V(0), a.slope_by_beta)};
    }
    return a;
  }
}

// The product of the two branches, times `row_scale` where `Scaled`. Slopes of 0 are multiplied
// in, never selected, so that a non-finite `grad` stays non-finite.
template <bool Scaled, class V>
GLU_INLINE Outputs<V> multiply(const Point<V>& a, const Point<V>& v, const Inputs<V>& in) {
  const V product = a.value * v.value;
  const V grad = Scaled ? in.grad * in.row_scale : in.grad;
  const V d_a = grad * v.value;
  return {Scaled ? product * in.row_scale : product, d_a * a.slope, grad * a.value * v.slope,
          d_a * a.slope_by_beta, in.grad * product};
}

template <class A, Precision P, Level L, bool Scaled = L == Level::Full, class V, class S>
GLU_INLINE Outputs<V> evaluate(const Constants<S>& c, const Inputs<V>& in) {
  const Point<V> a = gate_branch<A, P, L>(c, in.gate, in.beta);
  return multiply<Scaled>(a, up_branch<P, L>(c, in.up), in);
}

}  // namespace glu::math
