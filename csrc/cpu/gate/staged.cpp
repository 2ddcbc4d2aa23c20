// Every other case: any strides, dtypes and constants, and summed gradients. A tile of each operand
// that is not dense already is staged in the L1 cache, and the formula runs on dense tiles.
#include "blocks.h"
#include "tiles.h"

namespace glu::cpu::GLU_ISA {
namespace {

using math::Level;

// Adds each row of the tile to its sum, or starts those sums.
template <class S>
void sum_columns(const S* terms, Tile tile, char* to, int64_t row_stride, bool first) {
  constexpr int kChains = 16;  // independent, so that they vectorise
  for (int64_t row = 0; row < tile.rows; ++row, terms += tile.columns) {
    double& sum = *reinterpret_cast<double*>(to + row * row_stride);
    double total = first ? 0 : sum;
    int64_t i = 0;
    if (tile.columns >= 2 * kChains) {
      double chains[kChains] = {};
      for (; i + kChains <= tile.columns; i += kChains) {
#pragma GCC unroll 1
        for (int k = 0; k < kChains; ++k) chains[k] += terms[i + k];
      }
      for (const double chain : chains) total += chain;
    }
    for (; i < tile.columns; ++i) total += terms[i];
    sum = total;
  }
}

// Adds the tile's rows to one sum per column, or starts those sums.
template <class S>
void sum_rows(const S* terms, Tile tile, double* sums, bool first) {
  if (first) std::memset(sums, 0, tile.columns * sizeof(double));
  for (int64_t row = 0; row < tile.rows; ++row, terms += tile.columns) {
    for (int64_t i = 0; i < tile.columns; ++i) sums[i] += terms[i];
  }
}

// Where the formula finds a tile.
struct Dense {
  char* at[kRoles];     // null where absent
  bool narrow[kRoles];  // holds values of `dtype`, which has 16 bits, and not wide ones
  DType dtype;
  bool plain;
};

// Only these are ever narrow. A choice for each of the others would double the code.
constexpr bool is_main(int role) {
  return role <= kUp || role == kGrad || role == kOut || role == kGateGrad || role == kUpGrad;
}

template <class A, Precision P, bool Backward, class S>
void compute(const Dense& given, const math::Constants<S>& constants, int64_t count) {
  constexpr int N = kSideBySide<Backward>;
  using V = Lanes<S, N>;
  const math::Constants<S> c = constants;
  const Dense tile = given;
  for (int64_t i = 0; i < count; i += V::size) {
    const auto load = [&](int role) GLU_LAMBDA {
      if constexpr (sizeof(S) == 4) {
        if (is_main(role) && tile.narrow[role]) {
          const char* from = tile.at[role] + 2 * i;
          return tile.dtype == DType::BFloat16 ? load_in_order<BFloat16, N>(Whole{}, from)
                                               : load_in_order<Float16, N>(Whole{}, from);
        }
      }
      return load_in_order<S, N>(Whole{}, tile.at[role] + i * sizeof(S));
    };
    const auto store = [&](int role, V v) GLU_LAMBDA {
      if (!tile.at[role]) return;
      if constexpr (sizeof(S) == 4) {
        if (is_main(role) && tile.narrow[role]) {
          char* to = tile.at[role] + 2 * i;
          return tile.dtype == DType::BFloat16 ? store_in_order<BFloat16>(Whole{}, to, v)
                                               : store_in_order<Float16>(Whole{}, to, v);
        }
      }
      store_in_order<S>(Whole{}, tile.at[role] + i * sizeof(S), v);
    };
    math::Inputs<V> in{load(kGate), load(kUp)};
    if (tile.at[kGateBias]) in.gate = in.gate + load(kGateBias);
    if (tile.at[kUpBias]) in.up = in.up + load(kUpBias);
    if (tile.at[kRowScale]) in.row_scale = load(kRowScale);
    in.beta = tile.at[kBeta] ? load(kBeta) : V(c.beta);
    if constexpr (Backward) in.grad = load(kGrad);
    const auto result = tile.plain ? math::evaluate<A, P, Level::Plain, true>(c, in)
                                   : math::evaluate<A, P, Level::Full>(c, in);
    store(kOut, result.out);
    if constexpr (Backward) {
      const V gradients[] = {result.d_gate, result.d_up,   result.d_gate,
                             result.d_up,   result.d_beta, result.d_row_scale};
      unrolled<kInputs>([&](int k) GLU_LAMBDA { store(kGradients + k, gradients[k]); });
    }
  }
}

template <class S>
class Stager {
 public:
  explicit Stager(const Problem& problem)
      : p(problem), step(kLanes<S> * (p.has(kGrad) ? kSideBySide<true> : kSideBySide<false>)) {
    math::Activations::with(p.gating.activation, [&](auto activation) {
      using A = decltype(activation);
      constexpr Precision P = kPrecision<S>;
      formula = p.has(kGrad) ? compute<A, P, true, S> : compute<A, P, false, S>;
      if constexpr (sizeof(S) == 4) {
        if (!half_precision_serves(p)) return;
        formula = p.has(kGrad) ? compute<A, Precision::Half, true, S>
                               : compute<A, Precision::Half, false, S>;
      }
    });
    dense.plain = p.gating.level == Level::Plain && !p.has(kBeta);
    dense.dtype = p.dtype;
    for (int role = 0; role < kRoles; ++role) {
      if (!p.has(role)) continue;
      roles[role_count++] = role;
      const DType dtype = p.operand[role].dtype;
      if (size_of(dtype) == 2 && size_of(dense.dtype) != 2) dense.dtype = dtype;
      if (role < kOut) std::memset(buffers[role], 0, sizeof buffers[role]);
    }
  }

  void run(int64_t begin, int64_t end) {
    // A transposed operand needs tiles that are a cache line tall. Otherwise a tile is one long
    // row, and the tiles follow one another along it, which suits the prefetcher.
    const int64_t width = lesser(p.size[0], is_transposing() ? kTransposedWidth : kTile);
    const int64_t height = kTile / width;
    for_each_band(p, begin, end, end, [&](const Band& band) {
      for (int64_t row = 0; row < band.rows; row += height) {
        for (int64_t column = band.left; column < band.right; column += width) {
          do_tile(band, row, column,
                  {lesser(height, band.rows - row), lesser(width, band.right - column)});
        }
      }
    });
  }

 private:
  static constexpr int64_t kTransposedWidth = 32;

  bool is_transposing() const {
    for (int k = 0; k < role_count; ++k) {
      const Operand& o = p.operand[roles[k]];
      if (o.sum == Sum::None && o.stride[1] != 0 && o.stride[1] < o.stride[0]) return true;
    }
    return false;
  }

  void do_tile(const Band& band, int64_t row, int64_t column, Tile tile) {
    const bool whole_steps = (tile.count() & (step - 1)) == 0;
    char* at[kRoles];
    for (int k = 0; k < role_count; ++k) {
      const int role = roles[k];
      const Operand& o = p.operand[role];
      at[role] = band.at(p, role, row, column);
      const bool wide = size_of(o.dtype) == sizeof(S);
      const bool narrow = sizeof(S) == 4 && !wide && o.dtype == dense.dtype && is_main(role);
      const bool in_place =
          (wide || narrow) && whole_steps && o.sum == Sum::None && tile.is_dense(o);
      dense.at[role] = in_place ? at[role] : reinterpret_cast<char*>(buffers[role]);
      dense.narrow[role] = in_place && narrow;
      if (in_place || role >= kOut) continue;
      Held& was = held[role];
      if (was.from == at[role] && was.tile.columns == tile.columns && was.tile.rows >= tile.rows)
        continue;
      read<S>(o, at[role], tile, dense.at[role]);
      was = {at[role], tile};
    }
    formula(dense, p.gating.constants<S>(), tile.count());
    for (int k = 0; k < role_count; ++k) {
      const int role = roles[k];
      const Operand& o = p.operand[role];
      if (role < kOut || dense.at[role] == at[role]) continue;
      if (o.sum == Sum::Columns) {
        sum_columns(buffers[role], tile, at[role], o.stride[1], column % kTile == 0);
      } else if (o.sum == Sum::Rows) {
        sum_rows(buffers[role], tile, reinterpret_cast<double*>(at[role]), row == 0);
      } else {
        write<S>(dense.at[role], tile, o, at[role]);
      }
    }
  }

  // What an input's buffer holds, so that a broadcast tile is not staged again.
  struct Held {
    const char* from;
    Tile tile;
  };

  const Problem& p;
  const int64_t step;  // the formula goes through a multiple of this many elements
  void (*formula)(const Dense&, const math::Constants<S>&, int64_t) = nullptr;
  int roles[kRoles], role_count = 0;
  Dense dense{};
  Held held[kOut] = {};
  alignas(64) Buffer<S> buffers[kRoles];
};

}  // namespace

void staged(const Problem& p, int64_t begin, int64_t end) {
  if (p.dtype == DType::Float64) return Stager<double>(p).run(begin, end);
  Stager<float>(p).run(begin, end);
}

}  // namespace glu::cpu::GLU_ISA
