// One thread's share of any problem: any strides, dtypes and constants, and summed gradients.
// It runs on the host too.
//
// A thread walks down a strip of columns. That spreads the cost of finding its place over several
// rows, reads a bias once, and lets it ask for one row while it works on the one before.
#pragma once

#include "library.h"
#include "pack.cuh"

namespace glu::cuda {

// `Size` is that of an element of the result.
template <int Size, bool Backward>
struct General {
  using S = std::conditional_t<Size == 8, double, float>;
  using Raw = Pack<float, 4>;  // 16 bytes of the result's dtype
  static constexpr int N = 16 / Size;
  // Threads on a multiprocessor, which sets the registers of each: the most that spill nothing.
  static constexpr int kResident = Backward ? (Size == 4 ? 384 : 256) : (Size == 4 ? 640 : 512);
  // Short of a sum over rows, a thread takes several only while this many threads remain.
  static constexpr int64_t kEnoughThreads = 1 << 18, kMostRows = 8;

  Problem p;
  int64_t strips, height, bands, threads;  // a thread covers `height` rows of one strip
  uint32_t wide = 0;                       // the roles whose rows can go 16 bytes at a time

  explicit General(const Problem& problem) : p(problem), strips(ceil_div(p.size[0], N)) {
    height = lesser(kMostRows, ceil_div(strips * p.size[1] * p.planes(), kEnoughThreads));
    for (int role = 0; role < kRoles; ++role) {
      const Operand& o = p.operand[role];
      if (o.sum == Sum::Rows) height = block_for(p.dtype).rows;
      uintptr_t bits = reinterpret_cast<uintptr_t>(o.data);
      for (int d = 1; d < p.ndim; ++d) bits |= o.stride[d];
      if (o.data && o.dtype == p.dtype && o.stride[0] == Size && bits % 16 == 0) wide |= 1 << role;
    }
    bands = ceil_div(p.size[1], height);
    threads = strips * bands * p.planes();
  }

  GLU_INLINE void operator()(int64_t thread) const {
    const int64_t line = thread / strips, strip = thread - line * strips;
    const int64_t plane = p.ndim > 2 ? line / bands : 0, band = line - plane * bands;
    const int rows = lesser(height, p.size[1] - band * height);
    Place place;
    place.count = lesser(N, p.size[0] - strip * N);
    place.wide = place.count == N ? wide : 0;
#pragma unroll
    for (int role = 0; role < kUsedRoles; ++role) {
      const Operand& o = p.operand[role];
      place.start[role] = !o.data ? nullptr
                                  : p.plane_start(role, plane) +
                                        o.stride[1] * (o.sum == Sum::Rows ? band : band * height) +
                                        o.stride[0] * (o.sum == Sum::Columns ? strip : strip * N);
    }

    Raw next[3] = {};
    const auto fetch = [&](int row) {
      if (place.is_wide(kGate)) next[0] = Raw::load(at(place, kGate, row));
      if (place.is_wide(kUp)) next[1] = Raw::load(at(place, kUp, row));
      if (Backward && place.is_wide(kGrad)) next[2] = Raw::load(at(place, kGrad, row));
    };
    fetch(0);

    Elements<S, N> e;
    S gate_bias[N], up_bias[N], sums[4][N] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      gate_bias[i] = up_bias[i] = -0.0, e.beta[i] = p.gating.constants<S>().beta,
      e.row_scale[i] = 1;
    }
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const Raw now[3] = {next[0], next[1], next[2]};
      if (row + 1 < rows) fetch(row + 1);
      const auto refresh = [&](int role, S(&values)[N]) {
        if (p.has(role) && (row == 0 || p.operand[role].stride[1])) read(place, role, row, values);
      };
      refresh(kGateBias, gate_bias), refresh(kUpBias, up_bias);
      refresh(kBeta, e.beta), refresh(kRowScale, e.row_scale);
      const auto take = [&](int role, const Raw& raw, S(&values)[N]) {
        place.is_wide(role) ? unpack(raw, values) : read(place, role, row, values);
      };
      take(kGate, now[0], e.gate), take(kUp, now[1], e.up);
      if constexpr (Backward) take(kGrad, now[2], e.grad);
#pragma unroll
      for (int i = 0; i < N; ++i) e.gate[i] += gate_bias[i], e.up[i] += up_bias[i];

      e.template evaluate<math::Level::Full, Backward>(p.gating.activation,
                                                       p.gating.constants<S>());

      if (p.has(kOut)) write(place, kOut, row, e.out);
      if constexpr (Backward) {
        each_gradient(e.d_gate, e.d_up, e.d_beta, e.d_row_scale, [&](int role, const S(&terms)[N]) {
          const Sum sum = p.operand[role].sum;
          if (sum == Sum::None) write(place, role, row, terms);
          if (sum != Sum::Columns) return;
          S total = 0;
#pragma unroll
          for (int i = 0; i < N; ++i) total += i < place.count ? terms[i] : 0;
          *reinterpret_cast<double*>(at(place, role, row)) = total;
        });
#pragma unroll
        for (int i = 0; i < N; ++i) {
          sums[0][i] += e.d_gate[i], sums[1][i] += e.d_up[i];
          sums[2][i] += e.d_beta[i], sums[3][i] += e.d_row_scale[i];
        }
      }
    }
    if constexpr (Backward) {
      each_gradient(sums[0], sums[1], sums[2], sums[3], [&](int role, const S(&totals)[N]) {
        if (p.operand[role].sum != Sum::Rows) return;
        Pack<double, N>::rounded(totals).scatter(place.start[role], sizeof(double), place.count);
      });
    }
  }

 private:
  static constexpr int kUsedRoles = Backward ? kRoles : kGradients;

  struct Place {
    char* start[kUsedRoles];
    int count;  // of columns
    uint32_t wide;
    GLU_INLINE bool is_wide(int role) const { return wide >> role & 1; }
  };

  GLU_INLINE char* at(const Place& place, int role, int row) const {
    return place.start[role] + row * p.operand[role].stride[1];
  }

  // Calls f(role, terms) for each gradient that is wanted. A bias shares its branch's terms.
  template <class F>
  GLU_INLINE void each_gradient(const S (&gate)[N], const S (&up)[N], const S (&beta)[N],
                                const S (&row_scale)[N], F&& f) const {
    const auto visit = [&](int input, const S(&terms)[N]) {
      if (p.has(kGradients + input)) f(kGradients + input, terms);
    };
    visit(kGate, gate), visit(kUp, up), visit(kGateBias, gate), visit(kUpBias, up);
    visit(kBeta, beta), visit(kRowScale, row_scale);
  }

  template <class F>
  GLU_INLINE void with_result_pack(F&& f) const {
    if constexpr (Size == 2) {
      p.dtype == DType::BFloat16 ? f(Pack<BFloat16, N>{}) : f(Pack<Float16, N>{});
    } else {
      f(Pack<S, N>{});
    }
  }

  GLU_INLINE void unpack(const Raw& raw, S (&values)[N]) const {
    with_result_pack([&](auto pack) {
      memcpy(&pack, &raw, sizeof pack);
      pack.widen_to(values);
    });
  }

  GLU_INLINE void read(const Place& place, int role, int row, S (&values)[N]) const {
    const char* from = at(place, role, row);
    const int64_t step = p.operand[role].stride[0];
    if (place.is_wide(role)) return unpack(Raw::load(from), values);
    with_type(p.operand[role].dtype, [&](auto type) {
      using P = Pack<decltype(type), N>;
      (step ? P::gather(from, step, place.count) : P::repeat(from)).widen_to(values);
    });
  }

  GLU_INLINE void write(const Place& place, int role, int row, const S (&values)[N]) const {
    char* to = at(place, role, row);
    if (place.is_wide(role))
      return with_result_pack([&](auto pack) { pack.rounded(values).store(to); });
    with_type(p.operand[role].dtype, [&](auto type) {
      Pack<decltype(type), N>::rounded(values).scatter(to, p.operand[role].stride[0], place.count);
    });
  }
};

}  // namespace glu::cuda
