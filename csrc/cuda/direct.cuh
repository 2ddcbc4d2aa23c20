// One thread's share of a direct problem: 16 bytes of each operand. It runs on the host too.
#pragma once

#include "pack.cuh"

namespace glu::cuda {

struct Rows {
  char* data;
  int64_t stride;
};

// Where `Aligned`, a thread takes neighbouring elements in one access. Otherwise it takes every
// `threads_per_row`-th, so that each narrow access of a warp still covers one run of memory.
template <class T, bool Backward, bool Aligned>
struct Direct {
  static constexpr int N = 16 / sizeof(T);
  static constexpr int64_t kSize = sizeof(T);
  // Threads on a multiprocessor, which sets the registers of each: the most that spill nothing.
  static constexpr int kResident = Backward ? (Aligned ? 896 : 640) : 1280;
  using P = Pack<T, N>;
  using Pair = Pack<T, 2 * N>;

  NarrowGating gating;
  Rows gate, up, grad, out, d_gate, d_up;
  int64_t columns, threads_per_row, threads;
  bool pairs_in, pairs_out, constant_grad;

  explicit Direct(const Problem& p)
      : gating(p.gating),
        columns(p.size[0]),
        threads_per_row(ceil_div(columns, N)),
        threads(threads_per_row * p.size[1]),
        pairs_in(p.paired(kGate)),
        pairs_out(p.paired(kGateGrad)),
        constant_grad(p.operand[kGrad].stride[0] == 0) {
    const auto rows = [&](int role) {
      return Rows{p.operand[role].data, p.operand[role].stride[1]};
    };
    gate = rows(kGate), up = rows(kUp), grad = rows(kGrad);
    out = rows(kOut), d_gate = rows(kGateGrad), d_up = rows(kUpGrad);
  }

  GLU_INLINE void operator()(int64_t thread) const {
    const int64_t row = threads == threads_per_row ? 0 : thread / threads_per_row;
    const int64_t slot = thread - row * threads_per_row;
    const int64_t first = Aligned ? slot * N : slot, step = Aligned ? 1 : threads_per_row;
    int count = N;
    while (first + (count - 1) * step >= columns) --count;
    const bool whole = Aligned && count == N;
    const auto at = [&](const Rows& o, int spread) {
      return o.data + row * o.stride + first * kSize * spread;
    };
    const auto load = [&](const Rows& o, int spread) {
      return whole ? P::load(at(o, 1)) : P::gather(at(o, spread), step * kSize * spread, count);
    };
    const auto store = [&](const Rows& o, int spread, const float (&values)[N]) {
      if (whole) return P::rounded(values).store(at(o, 1));
      P::rounded(values).scatter(at(o, spread), step * kSize * spread, count);
    };

    Elements<float, N> e;
    P incoming{};
    if constexpr (Backward) incoming = constant_grad ? P::repeat(at(grad, 0)) : load(grad, 1);
    if (whole && pairs_in) {
      const Pair both = Pair::load(at(gate, 2));
#pragma unroll
      for (int i = 0; i < N; ++i) {
        e.gate[i] = widen<float>(both[2 * i]), e.up[i] = widen<float>(both[2 * i + 1]);
      }
    } else {
      P g, u;
      if (whole) {  // one branch for both, so that the two loads are in flight together
        g = P::load(at(gate, 1)), u = P::load(at(up, 1));
      } else {
        g = load(gate, 1 + pairs_in), u = load(up, 1 + pairs_in);
      }
      g.widen_to(e.gate), u.widen_to(e.up);
    }
    if constexpr (Backward) incoming.widen_to(e.grad);

    gating.apply<Backward>(e);

    if (!Backward || out.data) store(out, 1, e.out);
    if constexpr (Backward) {
      if (whole && pairs_out) {
        float both[2 * N];
#pragma unroll
        for (int i = 0; i < N; ++i) both[2 * i] = e.d_gate[i], both[2 * i + 1] = e.d_up[i];
        return Pair::rounded(both).store(at(d_gate, 2));
      }
      if (d_gate.data) store(d_gate, 1 + pairs_out, e.d_gate);
      if (d_up.data) store(d_up, 1 + pairs_out, e.d_up);
    }
  }
};

// Whether every row of a direct problem starts on a multiple of 16 bytes.
inline bool has_aligned_rows(const Problem& p) {
  for (int role = 0; role < kRoles; ++role) {
    const Operand& o = p.operand[role];
    const bool follows = (role == kUp || role == kUpGrad) && p.paired(role - 1);
    if (!o.data || follows || o.stride[0] == 0) continue;
    if ((reinterpret_cast<uintptr_t>(o.data) | o.stride[1]) % 16) return false;
  }
  return true;
}

}  // namespace glu::cuda
