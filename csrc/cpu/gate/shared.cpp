// A gate that is broadcast along the rows or down the columns. Each of its values is activated once
// per band, which leaves the loops over the elements nothing to do but multiply.
#include "blocks.h"
#include "tiles.h"

namespace glu::cpu::GLU_ISA {
namespace {

// Blocks in a band whose gate varies along it: its values, slopes and sums then fit the L1 cache.
constexpr int64_t kWidest = 4;
// In a row this long, stores that straddle cache lines cost more than a first, short step does.
constexpr int64_t kWorthAligning = 512;

// Replaces gates by their activations and gives the slopes, in the order of the lanes of T.
template <class A, Precision P, class T, class S>
void activate(const math::Constants<S>& c, S* values, S* slopes, int64_t count) {
  using V = Lanes<S, 2>;
  for (int64_t i = 0; i < count; i += V::size) {
    char* at = reinterpret_cast<char*>(values + i);
    const V gates = reordered<T, false>(load_in_order<S, 2>(Whole{}, at));
    const auto a = math::gate_branch<A, P, math::Level::Plain>(c, gates, V(1));
    store_in_order<S>(Whole{}, at, a.value);
    store_in_order<S>(Whole{}, reinterpret_cast<char*>(slopes + i), a.slope);
  }
}

// `PerRow`: each row has one gate. Otherwise each column has.
template <class T, bool Backward, bool PerRow>
class Sharer {
  using S = Wide<T>;
  using V = Lanes<S, 2>;
  static constexpr int kSumRegisters = V::size / kLanes<double>;
  using Sums = Lanes<double, kSumRegisters>;
  static constexpr int64_t kSize = sizeof(T);

 public:
  explicit Sharer(const Problem& problem) : p(problem) {
    math::Activations::with(p.gating.activation, [&](auto activation) {
      using A = decltype(activation);
      using Order = std::conditional_t<PerRow, S, T>;
      formula = half_precision_serves(p) ? activate<A, kPrecision<T>, Order, S>
                                         : activate<A, kPrecision<S>, Order, S>;
    });
  }

  void run(int64_t begin, int64_t end) {
    for_each_band(p, begin, end, PerRow ? end : kWidest, [&](const Band& band) {
      activate_gates(band);
      multiply(band);
    });
  }

 private:
  void activate_gates(const Band& band) {
    const int64_t count = PerRow ? band.rows : band.right - band.left;
    std::memset(values + (count - 1) / V::size * V::size, 0, sizeof(V));
    Operand line = p.operand[kGate];
    line.stride[0] = line.stride[PerRow];
    for (int64_t i = 0; i < count; i += kTile) {
      const char* from = band.at(p, kGate, 0, band.left) + i * line.stride[0];
      read<S>(line, from, {1, lesser(kTile, count - i)}, reinterpret_cast<char*>(values + i));
    }
    formula(p.gating.constants<S>(), values, slopes, count);
  }

  // An operand from the left end of a band.
  struct Rows {
    char* at;
    int64_t stride;
    Sum sum;
    bool constant;
  };

  static GLU_INLINE Sums as_doubles(V v) {
    Sums sums;
    using Twice = typename RegisterOf<double, kLanes<S> * sizeof(double)>::type;
    unrolled<2>([&](int i) GLU_LAMBDA {
      const Twice wide = __builtin_convertvector(v.r[i], Twice);
      std::memcpy(&sums.r[i * sizeof wide / sizeof(Doubles)], &wide, sizeof wide);
    });
    return sums;
  }

  // Copies of the value of an input that is constant along its row.
  static GLU_INLINE V constant_of(const Rows& o) {
    if (!o.at || !o.constant) return V(0);
    Stored<T, 2> copies;
    for (Bits& bits : copies.r) bits = Bits(splat(*reinterpret_cast<Unsigned<kSize>*>(o.at)));
    return copies.widened();
  }

  template <class Access>
  static GLU_INLINE void add_each(Access access, char* sums, V terms) {
    const Sums before = load_in_order<double, kSumRegisters>(access, sums);
    store_in_order<double>(access, sums, before + as_doubles(reordered<T, true>(terms)));
  }

  // Lanes whose sum is that of the first `count` terms.
  static GLU_INLINE Doubles folded(V terms, int64_t count) {
    const V position = reordered<T, false>(lane_numbers<V>());
    const Sums all =
        as_doubles(count < V::size ? if_greater(V(count), position, terms, V(0)) : terms);
    Doubles sum = all.r[0];
    unrolled<kSumRegisters - 1>([&](int k) GLU_LAMBDA { sum += all.r[k + 1]; });
    return sum;
  }

  void multiply(const Band& band) {
    const int64_t width = band.right - band.left;
    const auto rows_of = [&](int role) {
      const Operand& o = p.operand[role];
      const Rows rows{band.at(p, role, 0, band.left), o.sum == Sum::Rows ? 0 : o.stride[1], o.sum,
                      o.stride[0] == 0};
      if (o.sum == Sum::Rows) std::memset(rows.at, 0, width * sizeof(double));
      return rows;
    };
    Rows up = rows_of(kUp), grad = rows_of(kGrad), out = rows_of(kOut);
    Rows d_gate = rows_of(kGateGrad), d_up = rows_of(kUpGrad);

    for (int64_t row = 0; row < band.rows; ++row) {
      const V same_up = constant_of(up), same_grad = Backward ? constant_of(grad) : V(1);
      const math::Point<V> same_gate{V(values[PerRow ? row : 0]), V(slopes[PerRow ? row : 0])};
      Doubles total{};

      // `access(size)` reaches the step's elements of an operand whose elements have that size.
      const auto step = [&](int64_t i, int64_t count, auto access) GLU_LAMBDA {
        const auto load = [&](const char* from) GLU_LAMBDA {
          return Stored<T, 2>::load(access(kSize), from + i * kSize).widened();
        };
        const auto own = [&](const S* from) GLU_LAMBDA {
          return load_in_order<S, 2>(Whole{}, reinterpret_cast<const char*>(from + i));
        };
        const auto give = [&](const Rows& o, Sum sum, V v) GLU_LAMBDA {
          if (sum == Sum::None) Stored<T, 2>::rounded(v).store(access(kSize), o.at + i * kSize);
          if (sum == Sum::Rows) add_each(access(sizeof(double)), o.at + i * sizeof(double), v);
          if (sum == Sum::Columns) total += folded(v, count);
        };
        math::Inputs<V> in;
        if constexpr (Backward) in.grad = grad.constant ? same_grad : load(grad.at);
        const math::Point<V> a = PerRow ? same_gate : math::Point<V>{own(values), own(slopes)};
        const auto result =
            math::multiply<false>(a, {up.constant ? same_up : load(up.at), V(1)}, in);
        if (!Backward || out.at) give(out, Sum::None, result.out);
        if (!Backward) return;
        if (d_gate.at) give(d_gate, PerRow ? Sum::Columns : Sum::Rows, result.d_gate);
        if (d_up.at) give(d_up, d_up.sum, result.d_up);
      };

      const int64_t span = Backward ? kTile : width;
      for (int64_t left = 0; left < width; left += span) {
        const int64_t right = lesser(width, left + span);
        int64_t i = left;
        if (!Backward && PerRow && width >= kWorthAligning) {
          i = -reinterpret_cast<uintptr_t>(out.at) % kRegisterBytes / kSize;
          if (i) step(0, i, [&](int64_t size) { return Part{i * size}; });
        }
#pragma GCC unroll 2
        for (; i + V::size <= right; i += V::size)
          step(i, V::size, [](int64_t) { return Whole{}; });
        if (i < right) step(i, right - i, [&](int64_t size) { return Part{(right - i) * size}; });
        // At most one of the two gradients is summed along the row.
        const Rows& summed = PerRow ? d_gate : d_up;
        if (!Backward || summed.sum != Sum::Columns) continue;
        reinterpret_cast<double*>(summed.at)[left / kTile] = sum_of_lanes(total);
        total = Doubles{};
      }
      up.at += up.stride, out.at += out.stride;
      if (Backward) grad.at += grad.stride, d_gate.at += d_gate.stride, d_up.at += d_up.stride;
    }
  }

  const Problem& p;
  void (*formula)(const math::Constants<S>&, S*, S*, int64_t) = nullptr;
  alignas(64) S values[kWidest * kTile], slopes[kWidest * kTile];
};

}  // namespace

void shared(const Problem& p, int64_t begin, int64_t end) {
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](auto backward) {
      if (p.operand[kGate].stride[0] == 0) return Sharer<T, backward, true>(p).run(begin, end);
      Sharer<T, backward, false>(p).run(begin, end);
    };
    p.has(kGrad) ? run(std::true_type{}) : run(std::false_type{});
  });
}

}  // namespace glu::cpu::GLU_ISA
