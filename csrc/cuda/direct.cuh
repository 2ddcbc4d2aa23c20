// One thread's share of a direct problem: 16 bytes of each operand. It runs on the host too.
#pragma once

#include "pack.cuh"

namespace glu::cuda {

struct Rows {
  char* data;
  int64_t stride;
};

constexpr int kWarp = 32;

// Where `Aligned`, a thread takes neighbouring elements in one access. Otherwise it takes every
// 32nd, so that each narrow access of a warp still covers one run of memory.
template <class T, bool Backward, bool Aligned>
struct Direct {
  static constexpr int N = 16 / sizeof(T);
  static constexpr int64_t kSize = sizeof(T);
  // Threads on a multiprocessor, which sets the registers of each: the most that spill nothing.
  static constexpr int kResident = Backward ? (Aligned ? 896 : 768) : 1280;
  using P = Pack<T, N>;
  using Pair = Pack<T, 2 * N>;

  NarrowGating gating;
  Rows gate, up, grad, out, d_gate, d_up;
  int64_t columns, threads_per_row, threads;
  bool pairs_in, pairs_out, constant_grad, plain;

  explicit Direct(const Problem& p)
      : gating(p.gating),
        columns(p.size[0]),
        threads_per_row(Aligned ? ceil_div(columns, N) : ceil_div(columns, kWarp * N) * kWarp),
        threads(threads_per_row * p.size[1]),
        pairs_in(p.paired(kGate)),
        pairs_out(p.paired(kGateGrad)),
        constant_grad(p.operand[kGrad].stride[0] == 0),
        plain(p.gating.level == math::Level::Plain) {
    const auto rows = [&](int role) {
      return Rows{p.operand[role].data, p.operand[role].stride[1]};
    };
    gate = rows(kGate), up = rows(kUp), grad = rows(kGrad);
    out = rows(kOut), d_gate = rows(kGateGrad), d_up = rows(kUpGrad);
  }

  GLU_INLINE void operator()(int64_t thread) const {
    const int64_t row = threads == threads_per_row ? 0 : thread / threads_per_row;
    const int64_t slot = thread - row * threads_per_row;
    constexpr int kStep = Aligned ? 1 : kWarp;
    const int64_t first = slot / kStep * kStep * N + slot % kStep;
    const int count = lesser(N, ceil_div(columns - first, kStep));
    if (count <= 0) return;
    // The usual case has its own accesses, with no condition and with constant offsets.
    const bool whole = Aligned && count == N, spaced = !Aligned && count == N;
    const auto at = [&](const Rows& o, int spread) {
      return o.data + row * o.stride + first * kSize * spread;
    };
    const auto load = [&](const Rows& o, int spread) {
      if (whole) return P::load(at(o, 1));
      if (spaced && spread == 1) return P::gather(at(o, 1), kStep * kSize, N);
      return P::gather(at(o, spread), kStep * kSize * spread, count);
    };
    const auto store = [&](const Rows& o, int spread, const float (&values)[N]) {
      const P pack = P::rounded(values);
      if (whole) return pack.store(at(o, 1));
      if (spaced && spread == 1) return pack.scatter(at(o, 1), kStep * kSize, N);
      pack.scatter(at(o, spread), kStep * kSize * spread, count);
    };

    Elements<float, N> e;
    P g{}, u{}, incoming{};
    // Each branch asks for all of its inputs before it uses any.
    if ((whole || spaced) && !pairs_in && !(Backward && constant_grad)) {
      if constexpr (Backward) incoming = load(grad, 1);
      g = load(gate, 1), u = load(up, 1);
    } else {
      if constexpr (Backward) incoming = constant_grad ? P::repeat(at(grad, 0)) : load(grad, 1);
      if (whole && pairs_in) {
        const Pair both = Pair::load(at(gate, 2));
#pragma unroll
        for (int i = 0; i < N; ++i) g.put(i, both[2 * i]), u.put(i, both[2 * i + 1]);
      } else {
        g = load(gate, 1 + pairs_in), u = load(up, 1 + pairs_in);
      }
    }
    g.widen_to(e.gate), u.widen_to(e.up);
    if constexpr (Backward) incoming.widen_to(e.grad);

    // The limits cost GELU 3% of the bandwidth, so the commonest case goes without.
    if (Aligned && sizeof(T) == 2 && plain) {
      e.template evaluate<math::Level::Plain, Backward>(gating.activation, gating.constants);
    } else {
      gating.apply<Backward>(e);
    }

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
