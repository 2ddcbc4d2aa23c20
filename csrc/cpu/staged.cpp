// Every other case: any strides, dtypes and constants, and summed gradients. A tile of each operand
// is staged in the L1 cache as dense floats or doubles, and the formula runs on those.
#include "kernels.h"
#include "memory.h"

namespace glu::cpu::GLU_ISA {
namespace {

// One row of a block, or several narrow ones.
struct Tile {
  int64_t rows, columns;

  GLU_INLINE int64_t count() const { return rows * columns; }
  GLU_INLINE bool is_dense(const Operand& o) const {
    const int64_t size = size_of(o.dtype);
    return (columns == 1 || o.stride[0] == size) && (rows == 1 || o.stride[1] == columns * size);
  }
};

// Copies a tile of elements of `Size` bytes.
template <int Size>
void copy(Tile tile, const char* from, const int64_t* from_stride, char* to,
          const int64_t* to_stride) {
  const int64_t sizes[] = {tile.columns, tile.rows};
  using Square = Pairs<Unsigned<Size>, Size == 2 ? 16 : lesser(kRegisterBytes, 8 * Size)>;
  if (tile.rows % Square::kCount == 0 && tile.columns % Square::kCount == 0) {
    for (int d = 0; d < 2; ++d) {
      if (from_stride[d] != Size || to_stride[!d] != Size) continue;
      for (int64_t j = 0; j < sizes[!d]; j += Square::kCount) {
        for (int64_t i = 0; i < sizes[d]; i += Square::kCount) {
          Square::transpose(from + i * Size + j * from_stride[!d], from_stride[!d],
                            to + j * Size + i * to_stride[d], to_stride[d]);
        }
      }
      return;
    }
  }
  constexpr int64_t kShort = 8;  // a loop below this costs more to start than to run
  const int inner = tile.columns < kShort && tile.rows > tile.columns, outer = !inner;
  const int64_t count = sizes[inner], from_step = from_stride[inner], to_step = to_stride[inner];
  for (int64_t j = 0; j < sizes[outer]; ++j) {
    const char* source = from + j * from_stride[outer];
    char* target = to + j * to_stride[outer];
    if (from_step == Size && to_step == Size) {
      int64_t at = 0;
      for (; at + kRegisterBytes <= count * Size; at += kRegisterBytes) {
        Whole{}.store(target + at, 0, Whole{}.load(source + at, 0));
      }
      const Part rest{count * Size - at};
      if (rest.bytes) rest.store(target + at, 0, rest.load(source + at, 0));
    } else if (from_step == 0 && to_step == Size) {
      char value[Size];
      std::memcpy(value, source, Size);
      for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * Size, value, Size);
    } else if (from_step == 2 * Size && to_step == Size) {  // a constant stride vectorises
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(target + i * Size, source + 2 * i * Size, Size);
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(target + i * to_step, source + i * from_step, Size);
    }
  }
}

template <class S>
using Buffer = S[kTile];

template <class S>
void read(const Operand& o, const char* from, Tile tile, S* to) {
  with_type(o.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t count = tile.count();
    alignas(64) Buffer<T> gathered;
    if (!tile.is_dense(o)) {
      const int64_t dense[] = {sizeof(T), tile.columns * int64_t{sizeof(T)}};
      char* target = reinterpret_cast<char*>(std::is_same_v<T, S> ? (void*)to : gathered);
      copy<sizeof(T)>(tile, from, o.stride, target, dense);
      if (std::is_same_v<T, S>) return;
      from = target;
    }
    if constexpr (sizeof(T) == 8) {
      for (int64_t i = 0; i < count; ++i) to[i] = reinterpret_cast<const T*>(from)[i];
    } else if constexpr (sizeof(S) == 4) {
      to_floats<T>(from, to, count);
    } else {
      alignas(64) Buffer<float> floats;
      to_floats<T>(from, floats, count);
      for (int64_t i = 0; i < count; ++i) to[i] = floats[i];
    }
  });
}

template <class S>
void write(const S* from, Tile tile, const Operand& o, char* to) {
  with_type(o.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t count = tile.count();
    alignas(64) Buffer<T> dense;
    char* target = tile.is_dense(o) ? to : reinterpret_cast<char*>(dense);
    if constexpr (sizeof(T) == 8) {
      for (int64_t i = 0; i < count; ++i) reinterpret_cast<T*>(target)[i] = from[i];
    } else if constexpr (sizeof(S) == 4) {
      from_floats<T>(from, target, count);
    } else {
      alignas(64) Buffer<float> floats{};
      for (int64_t i = 0; i < count; ++i) floats[i] = from[i];
      from_floats<T>(floats, target, count);
    }
    const int64_t stride[] = {sizeof(T), tile.columns * int64_t{sizeof(T)}};
    if (target != to) copy<sizeof(T)>(tile, target, stride, to, o.stride);
  });
}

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

template <class S>
using Dense = S* [kRoles];  // null where absent
template <class S>
using Step = Lanes<S, 2>;

template <class A, Precision P, bool Backward, class S>
void compute(const Dense<S>& given, const math::Constants<S>& constants, int64_t count) {
  using V = Step<S>;
  const math::Constants<S> c = constants;
  Dense<S> at;
  std::memcpy(at, given, sizeof at);
  for (int64_t i = 0; i < count; i += V::size) {
    const auto load = [&](int role) GLU_LAMBDA {
      const char* from = reinterpret_cast<const char*>(at[role] + i);
      return V::each([&](int k) GLU_LAMBDA { return Register<S>(Whole{}.load(from, k)); });
    };
    const auto store = [&](int role, V v) GLU_LAMBDA {
      if (!at[role]) return;
      char* to = reinterpret_cast<char*>(at[role] + i);
      unrolled<2>([&](int k) GLU_LAMBDA { Whole{}.store(to, k, Bits(v.r[k])); });
    };
    math::Inputs<V> in{load(kGate), load(kUp)};
    if (at[kGateBias]) in.gate = in.gate + load(kGateBias);
    if (at[kUpBias]) in.up = in.up + load(kUpBias);
    if (at[kRowScale]) in.row_scale = load(kRowScale);
    in.beta = at[kBeta] ? load(kBeta) : V(c.beta);
    if constexpr (Backward) in.grad = load(kGrad);
    const auto result = math::evaluate<A, P, math::Level::Full>(c, in);
    store(kOut, result.out);
    if constexpr (Backward) {
      const V gradients[] = {result.d_gate, result.d_up,   result.d_gate,
                             result.d_up,   result.d_beta, result.d_row_scale};
      unrolled<kInputs>([&](int k) GLU_LAMBDA { store(kGradients + k, gradients[k]); });
    }
  }
}

// The direct kernel's precision, and so its bits, unless something calls for more.
bool half_precision_serves(const Problem& p) {
  bool serves = p.gating.level != math::Level::Full && size_of(p.dtype) == 2;
  for (int role = kGateBias; role < kInputs; ++role) serves = serves && !p.has(role);
  for (int role = kOut; role < kRoles; ++role) {
    serves = serves && (!p.has(role) || size_of(p.operand[role].dtype) == 2);
  }
  return serves;
}

template <class S>
class Stager {
 public:
  explicit Stager(const Problem& problem) : p(problem), block(block_for(p.size[0])) {
    math::Activations::with(p.gating.activation, [&](auto activation) {
      using A = decltype(activation);
      constexpr Precision kExact = sizeof(S) == 4 ? Precision::Single : Precision::Double;
      formula = p.has(kGrad) ? compute<A, kExact, true, S> : compute<A, kExact, false, S>;
      if constexpr (sizeof(S) == 4) {
        if (!half_precision_serves(p)) return;
        formula = p.has(kGrad) ? compute<A, Precision::Half, true, S>
                               : compute<A, Precision::Half, false, S>;
      }
    });
    for (int role = 0; role < kRoles; ++role) {
      if (!p.has(role)) continue;
      roles[role_count++] = role;
      if (role < kOut) std::memset(buffers[role], 0, sizeof buffers[role]);
    }
  }

  void run(int64_t begin, int64_t end) {
    const int64_t across = ceil_div(p.size[0], block.columns),
                  down = ceil_div(p.size[1], block.rows);
    // A transposed operand needs tiles that are a cache line tall. Otherwise a tile is one long
    // row, and the tiles follow one another along it, which suits the prefetcher.
    const int64_t width = lesser(p.size[0], is_transposing() ? kTransposedWidth : kTile);
    const int64_t height = kTile / width;
    for (int64_t index = begin; index < end;) {
      const int64_t first = index % across, last = lesser(across, first + end - index);
      const int64_t band = index / across % down, plane = index / across / down;
      const int64_t rows = lesser(block.rows, p.size[1] - band * block.rows);
      const int64_t right = lesser(p.size[0], last * block.columns);
      for (int k = 0; k < role_count; ++k) {
        const Operand& o = p.operand[roles[k]];
        start[roles[k]] = p.plane_start(roles[k], plane) +
                          o.stride[1] * (o.sum == Sum::Rows ? band : band * block.rows);
      }
      for (int64_t row = 0; row < rows; row += height) {
        for (int64_t column = first * block.columns; column < right; column += width) {
          do_tile(row, column, {lesser(height, rows - row), lesser(width, right - column)});
        }
      }
      index += last - first;
    }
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

  // `row` counts from the top of the block.
  void do_tile(int64_t row, int64_t column, Tile tile) {
    Dense<S> dense{};
    char* at[kRoles];
    for (int k = 0; k < role_count; ++k) {
      const int role = roles[k];
      const Operand& o = p.operand[role];
      at[role] = start[role] + o.stride[1] * (o.sum == Sum::Rows ? 0 : row) +
                 o.stride[0] * (o.sum == Sum::Columns ? column / kTile : column);
      const bool in_place = size_of(o.dtype) == sizeof(S) && o.sum == Sum::None &&
                            tile.count() % Step<S>::size == 0 && tile.is_dense(o);
      dense[role] = in_place ? reinterpret_cast<S*>(at[role]) : buffers[role];
      if (in_place || role >= kOut) continue;
      Held& was = held[role];
      if (was.from == at[role] && was.tile.columns == tile.columns && was.tile.rows >= tile.rows)
        continue;
      read(o, at[role], tile, buffers[role]);
      was = {at[role], tile};
    }
    formula(dense, p.gating.constants<S>(), tile.count());
    for (int k = 0; k < role_count; ++k) {
      const int role = roles[k];
      const Operand& o = p.operand[role];
      if (role < kOut || dense[role] != buffers[role]) continue;
      if (o.sum == Sum::Columns) {
        sum_columns(dense[role], tile, at[role], o.stride[1], column % kTile == 0);
      } else if (o.sum == Sum::Rows) {
        sum_rows(dense[role], tile, reinterpret_cast<double*>(at[role]), row == 0);
      } else {
        write(dense[role], tile, o, at[role]);
      }
    }
  }

  // What an input's buffer holds, so that a broadcast tile is not staged again.
  struct Held {
    const char* from;
    Tile tile;
  };

  const Problem& p;
  const Block block;
  void (*formula)(const Dense<S>&, const math::Constants<S>&, int64_t) = nullptr;
  int roles[kRoles], role_count = 0;
  char* start[kRoles];  // of the current band of rows
  Held held[kOut] = {};
  alignas(64) Buffer<S> buffers[kRoles];
};

}  // namespace

void staged(const Problem& p, int64_t begin, int64_t end) {
  if (p.dtype == DType::Float64) return Stager<double>(p).run(begin, end);
  Stager<float>(p).run(begin, end);
}

}  // namespace glu::cpu::GLU_ISA
