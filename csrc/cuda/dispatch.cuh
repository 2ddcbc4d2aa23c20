// Chooses the per-thread work for a problem. The launch and the host simulation share it.
#pragma once

#include "direct.cuh"
#include "general.cuh"

namespace glu::cuda {

template <bool Backward, class F>
void with_work_in_direction(const Problem& p, F&& f) {
  if (p.dtype == DType::Float64) return f(General<double, Backward>(p));
  if (p.ndim > 2 || !p.is_direct()) return f(General<float, Backward>(p));
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) <= 4) {
      has_aligned_rows(p) ? f(Direct<T, Backward, true>(p)) : f(Direct<T, Backward, false>(p));
    }
  });
}

// Calls f(work). The problem is solved once work(t) has run for each t below work.threads.
template <class F>
void with_work(const Problem& p, F&& f) {
  p.has(kGrad) ? with_work_in_direction<true>(p, f) : with_work_in_direction<false>(p, f);
}

}  // namespace glu::cuda
