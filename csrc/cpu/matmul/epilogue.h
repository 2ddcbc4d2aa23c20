// What becomes of sums that lie in memory.
#pragma once

#include "../kernels.h"
#include "../simd/memory.h"

namespace glu::cpu::GLU_ISA {

// gate = activation(gate) * up, on `count` registers and up to three more.
template <class S>
void apply_gate(const Gating& gating, Register<S>* gate, const Register<S>* up, int64_t count) {
  using V = Lanes<S, kSideBySide<false>>;
  const math::Constants<S> constants = gating.constants<S>();
  math::Activations::with(gating.activation, [&](auto activation) {
    for (int64_t i = 0; i < count; i += kSideBySide<false>) {
      const math::Inputs<V> in{V::each([&](int j) GLU_LAMBDA { return gate[i + j]; }),
                               V::each([&](int j) GLU_LAMBDA { return up[i + j]; })};
      const V out =
          math::evaluate<decltype(activation), kPrecision<S>, math::Level::Limited>(constants, in)
              .out;
      unrolled<kSideBySide<false>>([&](int j) GLU_LAMBDA { gate[i + j] = out.r[j]; });
    }
  });
}

// Rounds the sums of neighbouring outputs to T and writes them, or with `adds` adds them.
template <class T, class Access>
GLU_INLINE void write_results(Access access, char* to, Lanes<Wide<T>, 2> sums, bool adds) {
  store_in_order<T>(access, to, adds ? sums + load_in_order<T, 2>(access, to) : sums);
}

}  // namespace glu::cpu::GLU_ISA
