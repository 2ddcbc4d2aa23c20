// grad @ w_down, with the gate's derivative and the rebuilt hidden tensor as its epilogue.
#pragma once

#include "gemm.cuh"

namespace glu::cuda::hopper {

template <class T>
struct Backward {
  NarrowGating gating;
  const char *gate, *up;
  char *hidden, *d_gate, *d_up;
  int tokens, outputs;

  template <class A, class F>
  __device__ __forceinline__ void run(const F& fragment) const {
    using P = Pack<T, 8>;
    constexpr int kCount = F::kRows * F::kSpans;
    constexpr int kAhead =
        4;  // spans on their way from memory: what the accumulators leave room for
    const int left = fragment.tile_column * F::kSpans * 32 + F::column(0);
    const auto inside = [&](int i) {
      return (fragment.row(i / F::kSpans) < tokens) & (left + i % F::kSpans * 32 < outputs);
    };
    const auto offset = [&](int i) {
      return (int64_t{fragment.row(i / F::kSpans)} * outputs + left) * 2 + i % F::kSpans * 64;
    };
    P gates[kAhead] = {}, ups[kAhead] = {};
    const auto fetch = [&](int i) {
      load_if(inside(i), gate + offset(i), gates[i % kAhead]);
      load_if(inside(i), up + offset(i), ups[i % kAhead]);
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(i);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Elements<float, 8> e;
      fragment.read(i / F::kSpans, i % F::kSpans, e.grad);
      regrouped<T>(e.grad).widen_to(e.grad);
      gates[i % kAhead].widen_to(e.gate), ups[i % kAhead].widen_to(e.up);
      if (i + kAhead < kCount) fetch(i + kAhead);
      e.template evaluate_as<A, math::Level::Plain, true>(gating.constants);
      store_if(inside(i), d_gate + offset(i), P::rounded(e.d_gate));
      store_if(inside(i), d_up + offset(i), P::rounded(e.d_up));
      store_if(inside(i) & (hidden != nullptr), hidden + offset(i), P::rounded(e.out));
    }
  }
};

template <class T>
const char* backward(const GatedGemm& g, Queue queue) {
  using Loop = Mainloop<T, cutlass::layout::RowMajor, 128, 128>;
  const typename Loop::Arguments operands{reinterpret_cast<const Element<T>*>(g.x.data),
                                          {g.x.stride / 2, {}, 0},
                                          reinterpret_cast<const Element<T>*>(g.w_down.data),
                                          {{}, g.w_down.stride / 2, 0}};
  const Backward<T> finish{g.gating, g.gate, g.up,          g.hidden,
                           g.d_gate, g.d_up, int(g.tokens), int(g.outputs)};
  return launch<Loop>(g, g.outputs, operands, finish, queue);
}

}  // namespace glu::cuda::hopper
