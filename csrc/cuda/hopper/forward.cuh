// One GEMM over the gate's and up's weights as they are stored, with the gate as its epilogue.
#pragma once

#include "gemm.cuh"

namespace glu::cuda::hopper {

// The two weights are described to the copy engine as a batch of two, whose stride is the distance
// between them. Each block of a cluster loads half of a tile, so one loads rows of the first weight
// and the other the same rows of the second.
template <class Base>
struct PairedMainloop : Base {
  using Tile = typename Base::TileShape;
  static constexpr int kHalf = cute::size<1>(Tile{}) / 2;
  static_assert(cute::size(Cluster{}) == 2, "the halves of a tile are the blocks' shares");

  struct Params : Base::Params {
    int gate_index;  // in the batch: the copy engine takes no negative stride
  };

  template <class Shape>
  static Params to_underlying_arguments(const Shape& shape, typename Base::Arguments arguments,
                                        void* workspace) {
    const auto [m, n, k, l] = shape;
    auto& distance = cute::get<2>(arguments.dB);
    const bool up_first = distance < 0;
    if (up_first) arguments.ptr_B += distance, distance = -distance;
    return {Base::to_underlying_arguments(cute::make_shape(m, n / 2, k, 2), arguments, workspace),
            up_first};
  }

  template <class Shape>
  __device__ auto load_init(const Shape& shape, const Params& params) const {
    using namespace cute;
    const auto [m, n, k, l] = shape;
    const auto weights = params.tma_load_b.get_tma_tensor(make_shape(n / 2, k, 2));
    const auto [row, input, which] = weights.stride();
    const auto tiles =
        make_layout(make_shape(make_shape(Int<kHalf>{}, Int<2>{}), Int<kDepth>{},
                               int(glu::ceil_div(n / 2, kHalf)), int(glu::ceil_div(k, kDepth)), 1),
                    make_stride(make_stride(row, (1 - 2 * params.gate_index) * which), input,
                                Int<kHalf>{} * row, Int<kDepth>{} * input, which));
    return make_tuple(get<0>(Base::load_init(shape, params)),
                      make_tensor(weights.data() + params.gate_index * which, tiles));
  }
};

template <class T>
struct Forward {
  NarrowGating gating;
  char *gate, *up, *hidden;
  int tokens, outputs;

  template <class A, class F>
  __device__ __forceinline__ void run(const F& fragment) const {
    constexpr int kSpans = F::kSpans / 2;
#pragma unroll
    for (int i = 0; i < F::kRows * kSpans; ++i) {
      const int r = i / kSpans, span = i % kSpans;
      Elements<float, 8> e;
      fragment.read(r, span, e.gate), fragment.read(r, kSpans + span, e.up);
      e.template evaluate_as<A, math::Level::Plain, false>(gating.constants);

      const int column = fragment.tile_column * kSpans * 32 + F::column(span);
      const bool inside = fragment.row(r) < tokens && column < outputs;
      const auto store = [&](char* to, const float (&values)[8]) {
        const Pack<T, 8> pack = regrouped<T>(values);
        if (inside) pack.store(to + (int64_t{fragment.row(r)} * outputs + column) * sizeof(T));
      };
      store(hidden, e.out);
      if (gate) store(gate, e.gate), store(up, e.up);
    }
  }
};

template <class T>
const char* forward(const GatedGemm& g, Queue queue) {
  using Loop =
      PairedMainloop<Mainloop<T, cutlass::layout::ColumnMajor, kForwardRows, 2 * kForwardOutputs>>;
  const auto elements = [](const char* data) { return reinterpret_cast<const Element<T>*>(data); };
  const typename Loop::Arguments operands{
      elements(g.x.data),
      {g.x.stride / 2, {}, 0},
      elements(g.w_gate.data),
      {g.w_gate.stride / 2, {}, (g.w_up.data - g.w_gate.data) / 2}};
  const Forward<T> finish{g.gating, g.gate, g.up, g.hidden, int(g.tokens), int(g.outputs)};
  return launch<Loop>(g, 2 * g.outputs, operands, finish, queue);
}

}  // namespace glu::cuda::hopper
