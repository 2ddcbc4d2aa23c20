// Chooses the per-thread work for a problem. The launch and the host simulation share it.
#pragma once

#include "direct.cuh"
#include "general.cuh"

namespace glu::cuda {

template <bool Backward, class F>
void with_work_in_direction(const Problem& p, F&& f) {
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) <= 4) {
      if (p.ndim == 2 && p.is_direct() && p.operand[kGate].stride[0] && p.operand[kUp].stride[0]) {
        return has_aligned_rows(p) ? f(Direct<T, Backward, true>(p))
                                   : f(Direct<T, Backward, false>(p));
      }
    }
    f(General<sizeof(T), Backward>(p));
  });
}

// Calls f(work). The problem is solved once work(t) has run for each t below work.threads.
template <class F>
void with_work(const Problem& p, F&& f) {
  p.has(kGrad) ? with_work_in_direction<true>(p, f) : with_work_in_direction<false>(p, f);
}

}  // namespace glu::cuda
