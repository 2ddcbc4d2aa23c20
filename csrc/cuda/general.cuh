// One thread's share of any problem: any strides, dtypes and constants, and summed gradients.
// It runs on the host too.
#pragma once

#include "library.h"
#include "pack.cuh"

namespace glu::cuda {

template <class S, bool Backward>
struct General {
  static constexpr int N = kBlock.columns;
  // Threads on a multiprocessor, which sets the registers of each: the most that spill nothing.
  static constexpr int kResident = (Backward ? 512 : 768) / (sizeof(S) / 4);

  Problem p;
  int64_t height, strips, bands, threads;  // a thread covers `height` rows of one strip

  explicit General(const Problem& problem) : p(problem), height(1) {
    for (const Operand& o : p.operand) {
      if (o.sum == Sum::Rows) height = kBlock.rows;
    }
    strips = ceil_div(p.size[0], N);
    bands = ceil_div(p.size[1], height);
    threads = strips * bands * p.planes();
  }

  GLU_INLINE void operator()(int64_t thread) const {
    const int64_t line = thread / strips, plane = p.ndim > 2 ? line / bands : 0;
    Place place{plane, line - plane * bands, 0, thread - line * strips, 0};
    place.count = lesser(N, p.size[0] - place.strip * N);
    const int64_t end = lesser(p.size[1], (place.band + 1) * height);

    S sums[kInputs][N] = {};
    for (place.row = place.band * height; place.row < end; ++place.row) {
      Elements<S, N> e;
      read_inputs(place, e);
      e.template evaluate<math::Level::Full, Backward>(p.gating.activation,
                                                       p.gating.constants<S>());
      if (p.has(kOut)) write(kOut, place, e.out);
      if constexpr (Backward) {
        const bool last = place.row + 1 == end;
        const auto emit = [&](int input, const S(&terms)[N]) {
          if (p.has(kGradients + input)) add(kGradients + input, place, terms, sums[input], last);
        };
        emit(kGate, e.d_gate), emit(kUp, e.d_up), emit(kGateBias, e.d_gate), emit(kUpBias, e.d_up);
        emit(kBeta, e.d_beta), emit(kRowScale, e.d_row_scale);
      }
    }
  }

 private:
  struct Place {
    int64_t plane, band, row, strip;
    int count;  // of columns
  };

  GLU_INLINE char* locate(int role, const Place& place) const {
    const Operand& o = p.operand[role];
    return p.plane_start(role, place.plane) +
           o.stride[1] * (o.sum == Sum::Rows ? place.band : place.row) +
           o.stride[0] * (o.sum == Sum::Columns ? place.strip : place.strip * N);
  }

  template <class T>
  GLU_INLINE bool is_one_access(int role, const char* at, int count) const {
    return count == N && p.operand[role].stride[0] == sizeof(T) && Pack<T, N>::is_aligned(at);
  }

  template <class T>
  GLU_INLINE Pack<T, N> load(int role, const Place& place) const {
    const char* from = locate(role, place);
    if (is_one_access<T>(role, from, place.count)) return Pack<T, N>::load(from);
    return Pack<T, N>::gather(from, p.operand[role].stride[0], place.count);
  }

  GLU_INLINE void read(int role, const Place& place, S (&values)[N], S absent) const {
#pragma unroll
    for (S& value : values) value = absent;
    if (!p.has(role)) return;
    with_type(p.operand[role].dtype,
              [&](auto type) { load<decltype(type)>(role, place).widen_to(values); });
  }

  GLU_INLINE void read_inputs(const Place& place, Elements<S, N>& e) const {
    if (p.operand[kGate].dtype == p.dtype && p.operand[kUp].dtype == p.dtype) {
      // These come from far memory, so all are asked for before any is used.
      with_type(p.dtype, [&](auto type) {
        using T = decltype(type);
        if constexpr ((sizeof(T) == 8) == (sizeof(S) == 8)) {
          const auto gate = load<T>(kGate, place), up = load<T>(kUp, place);
          if constexpr (Backward) load<T>(kGrad, place).widen_to(e.grad);
          gate.widen_to(e.gate), up.widen_to(e.up);
        }
      });
    } else {
      read(kGate, place, e.gate, 0), read(kUp, place, e.up, 0);
      if constexpr (Backward) read(kGrad, place, e.grad, 0);
    }
    S gate_bias[N], up_bias[N];
    read(kGateBias, place, gate_bias, -0.0), read(kUpBias, place, up_bias, -0.0);
    read(kBeta, place, e.beta, p.gating.constants<S>().beta),
        read(kRowScale, place, e.row_scale, 1);
#pragma unroll
    for (int i = 0; i < N; ++i) e.gate[i] += gate_bias[i], e.up[i] += up_bias[i];
  }

  GLU_INLINE void write(int role, const Place& place, const S (&values)[N]) const {
    char* to = locate(role, place);
    with_type(p.operand[role].dtype, [&](auto type) {
      using T = decltype(type);
      const auto pack = Pack<T, N>::rounded(values);
      if (is_one_access<T>(role, to, place.count)) return pack.store(to);
      pack.scatter(to, p.operand[role].stride[0], place.count);
    });
  }

  // Writes one row of a gradient, or its share of the partial sums.
  GLU_INLINE void add(int role, const Place& place, const S (&terms)[N], S (&sums)[N],
                      bool last) const {
    const Sum sum = p.operand[role].sum;
    if (sum == Sum::Columns) {
      S total = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) total += i < place.count ? terms[i] : 0;
      *reinterpret_cast<double*>(locate(role, place)) = total;
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = sum == Sum::Rows ? sums[i] + terms[i] : terms[i];
    if (sum == Sum::None || last) write(role, place, sums);
  }
};

}  // namespace glu::cuda
