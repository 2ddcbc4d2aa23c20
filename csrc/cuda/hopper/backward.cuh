// grad @ w_down, with the gate's derivative and the rebuilt hidden tensor as its epilogue.
#pragma once

#include "gemm.cuh"

namespace glu::cuda::hopper {

template <class T>
struct Backward {
  NarrowGating gating;
  const char *gate, *up;
  char *hidden, *d_gate, *d_up;
  int64_t tokens, outputs;

  template <class A, class F>
  __device__ __forceinline__ void run(const F& fragment) const {
    using P = Pack<T, 8>;
    constexpr int kCount = F::kRows * F::kSpans;
    constexpr int kBatch = 4;  // spans loaded together: what the accumulators leave room for
    // Negative outside the matrix.
    const auto offset = [&](int i) -> int64_t {
      const int64_t row = fragment.row(i / F::kSpans);
      const int column = fragment.tile_column * F::kSpans * 32 + F::column(i % F::kSpans);
      return row < tokens && column < outputs ? (row * outputs + column) * int64_t{sizeof(T)} : -1;
    };
    // One warp group cannot hide the latency of memory, only that of the L2 cache.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (offset(i) < 0 || threadIdx.x % 2) continue;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(gate + offset(i)));
      asm volatile("prefetch.global.L2 [%0];" ::"l"(up + offset(i)));
    }
    P gates[kBatch], ups[kBatch];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i % kBatch == 0) {
#pragma unroll
        for (int k = 0; k < kBatch; ++k) {
          const int64_t at = max(offset(i + k), int64_t{0});
          gates[k] = P::load(gate + at), ups[k] = P::load(up + at);
        }
      }
      Elements<float, 8> e;
      fragment.read(i / F::kSpans, i % F::kSpans, e.grad);
      regrouped<T>(e.grad).widen_to(e.grad);
      gates[i % kBatch].widen_to(e.gate), ups[i % kBatch].widen_to(e.up);
      e.template evaluate_as<A, math::Level::Plain, true>(gating.constants);
      if (offset(i) < 0) continue;
      P::rounded(e.d_gate).store(d_gate + offset(i));
      P::rounded(e.d_up).store(d_up + offset(i));
      if (hidden) P::rounded(e.out).store(hidden + offset(i));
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
  const Backward<T> finish{g.gating, g.gate, g.up, g.hidden, g.d_gate, g.d_up, g.tokens, g.outputs};
  return launch<Loop>(g, g.outputs, operands, finish, queue);
}

}  // namespace glu::cuda::hopper
