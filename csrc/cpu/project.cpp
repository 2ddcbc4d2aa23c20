// Projects a few tokens through weights as they are stored, reading each weight once.
//
// Every output is a dot product along a row. The weights are taken a tile at a time, which stays in
// the L2 cache while each group of tokens passes over it and the next tile is prefetched. So memory
// and arithmetic overlap at any number of tokens.
#include <cstdlib>
#include <iterator>
#include <memory>

#include "kernels.h"
#include "memory.h"

namespace glu::cpu::GLU_ISA {
namespace {

constexpr int kQuad = 4;  // rows in registers at once
// Tokens in registers at once: with a quad of weights and one input, they fill the register file.
constexpr int kGroup = kRegisters == 32 ? 6 : 2;
constexpr int kQuads = kPanelRows / kQuad;
// A group's inputs for one tile stay in a 32 KiB L1 cache beside the weights that stream by.
static const int64_t kGroupBytes = atoi(getenv("GB") ?: "16384");
static const int64_t kAhead = atoi(getenv("AH") ?: "1");
constexpr int kLine = 64;

#if defined(__AVX512BF16__)
template <class T>
constexpr bool kWidens = std::is_same_v<T, Float16>;
#else
template <class T>
constexpr bool kWidens = sizeof(T) == 2;
#endif
// Registers of inputs for each register of weights.
template <class T>
constexpr int kParts = kWidens<T> ? 2 : 1;

template <class T>
GLU_INLINE Bits part_of(Bits stored, int part) {
  if constexpr (kWidens<T>) return part ? widen(T{}, stored).second : widen(T{}, stored).first;
  return stored;
}

template <class T>
GLU_INLINE Floats dot(Floats sum, Bits weights, Bits inputs) {
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<T, BFloat16>) {
    return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(inputs));
  }
#endif
  return fused(Floats(weights), Floats(inputs), sum);
}

// Adds neighbouring lanes: those of `a`, then those of `b`.
GLU_INLINE Floats fold(Floats a, Floats b) {
  const Two apart = Pairs<float>::unzip({Bits(a), Bits(b)});
  return Floats(apart.first) + Floats(apart.second);
}

// The rows of one panel, from one column on. Rows past the matrix repeat its last.
struct Tile {
  const char* data;
  int64_t stride, rows, bytes;

  GLU_INLINE const char* row(int64_t r) const { return data + lesser(r, rows - 1) * stride; }
};

// Adds a tile times M tokens to `sums`, which has one register for each token and quad. Meanwhile
// it prefetches share `pass` of `passes` of each row of `next`.
template <class T, int M>
void multiply(const Tile& tile, const Tile& next, int pass, int passes, const Bits* inputs,
              Floats (*sums)[kQuads]) {
  const int64_t whole = tile.bytes / kRegisterBytes;
  const int64_t pace = ceil_div(next.bytes, passes * (whole + !whole));
  for (int quad = 0; quad * kQuad < tile.rows; ++quad) {
    const char *rows[kQuad], *ahead[kQuad];
    unrolled<kQuad>([&](int r) GLU_LAMBDA {
      rows[r] = tile.row(quad * kQuad + r);
      ahead[r] = next.row(quad * kQuad + r) + pass * pace * whole;
      if (passes == 1 && kAhead && (quad + kAhead) * kQuad < tile.rows) ahead[r] = tile.row((quad + kAhead) * kQuad + r);
      else if (passes == 1 && kAhead) ahead[r] = next.row(((quad + kAhead) * kQuad + r) % kPanelRows);
    });
    const int64_t step_ahead = passes == 1 && kAhead ? kRegisterBytes : pace;
    Floats acc[M][kQuad] = {};
    const Bits* x = inputs;
    const auto step = [&](auto access, int64_t at) GLU_LAMBDA {
      unrolled<kParts<T>>([&](int part) GLU_LAMBDA {
        Bits w[kQuad];
        unrolled<kQuad>([&](int r) GLU_LAMBDA { w[r] = part_of<T>(access.load(rows[r] + at, 0), part); });
        unrolled<M>([&](int m) GLU_LAMBDA {
          Bits input = *x++;
#if defined(__SSE2__)
          asm("" : "+v"(input));  // one load, where the compiler would fold in four
#endif
          unrolled<kQuad>([&](int r) GLU_LAMBDA { acc[m][r] = dot<T>(acc[m][r], w[r], input); });
        });
      });
    };
    if (tile.bytes % kRegisterBytes) {
      x = inputs + whole * kParts<T> * M;
      step(Part{tile.bytes % kRegisterBytes}, whole * kRegisterBytes);
      x = inputs;
    }
    for (int64_t i = 0, lead = 0; i < whole; ++i, lead += step_ahead) {
      unrolled<kQuad>([&](int r) GLU_LAMBDA { __builtin_prefetch(ahead[r] + lead, 0, 2); });
      step(Whole{}, i * kRegisterBytes);
    }
    unrolled<M>([&](int m) GLU_LAMBDA {
      sums[m][quad] += fold(fold(acc[m][0], acc[m][1]), fold(acc[m][2], acc[m][3]));
    });
  }
}

template <class T>
class Projector {
 public:
  explicit Projector(const Projection& projection)
      : p(projection),
        row_bytes(p.inputs * sizeof(T)),
        registers(ceil_div(row_bytes, kRegisterBytes) * kParts<T>),
        groups(ceil_div(p.tokens, kGroup)),
        tile_bytes(even_share(row_bytes, kGroupBytes / kParts<T> / ceil_div(p.tokens, groups))),
        inputs(new Bits[registers * p.tokens]),
        sums(new Floats[2 * p.tokens][kQuads]) {
    // Each group's tokens alternate, a register at a time, in the form that `dot` takes.
    for (int group = 0; group < groups; ++group) {
      const int64_t first = first_token(group), count = first_token(group + 1) - first;
      for (int64_t m = 0; m < count; ++m) {
        const char* token = p.x.data + (first + m) * p.x.stride;
        Bits* to = &inputs[first * registers + m];
        for (int64_t at = 0; at < row_bytes; at += kRegisterBytes) {
          const Bits stored = Part{row_bytes - at}.load(token + at, 0);
          for (int part = 0; part < kParts<T>; ++part, to += count) *to = part_of<T>(stored, part);
        }
      }
    }
  }

  void run(int64_t begin, int64_t end) {
    const int matrices = p.w_up.data ? 2 : 1;
    const auto tile_at = [&](int64_t row, int matrix, int64_t at) {
      if (at >= row_bytes) at = 0, ++matrix;
      if (matrix == matrices) matrix = 0, row += row + kPanelRows < end ? kPanelRows : 0;
      const Projection::Matrix& w = matrix ? p.w_up : p.weight;
      return Tile{w.data + row * w.stride + at, w.stride, lesser(kPanelRows, end - row),
                  lesser(tile_bytes, row_bytes - at)};
    };
    for (int64_t row = begin; row < end; row += kPanelRows) {
      std::memset(sums.get(), 0, matrices * p.tokens * sizeof sums[0]);
      for (int matrix = 0; matrix < matrices; ++matrix) {
        for (int64_t at = 0; at < row_bytes; at += tile_bytes) {
          add_tile(tile_at(row, matrix, at), tile_at(row, matrix, at + tile_bytes), at, matrix);
        }
      }
      finish(row, lesser(kPanelRows, end - row));
    }
  }

 private:
  using V = Lanes<float, 2>;
  struct alignas(64) Panel {
    V v[kPanelRows / V::size];
    float* floats() { return reinterpret_cast<float*>(v); }
  };

  // Splits `total` into equal pieces of whole cache lines, about `most` or less.
  static int64_t even_share(int64_t total, int64_t most) {
    return ceil_div(ceil_div(total, ceil_div(total, most)), kLine) * kLine;
  }

  int64_t first_token(int group) const { return group * p.tokens / groups; }

  void add_tile(const Tile& tile, const Tile& next, int64_t at, int matrix) {
    for (int group = 0; group < groups; ++group) {
      const int64_t first = first_token(group), count = first_token(group + 1) - first;
      const Bits* x = &inputs[first * registers + at / kRegisterBytes * kParts<T> * count];
      unrolled<kGroup>([&](auto m) {
        if (count == m + 1) multiply<T, m + 1>(tile, next, group, groups, x, &sums[matrix * p.tokens + first]);
      });
    }
  }

  // Folds one token's sums down to a float per row, and adds the bias.
  Panel total(int64_t index, const Panel& bias) {
    Floats* partial = sums[index];
    for (int count = kQuads; count * kLanes<float> > kPanelRows; count /= 2) {
      for (int i = 0; i < count / 2; ++i) partial[i] = fold(partial[2 * i], partial[2 * i + 1]);
    }
    Panel panel;
    std::memcpy(&panel, partial, sizeof panel);
    for (size_t i = 0; i < std::size(panel.v); ++i) panel.v[i] = panel.v[i] + bias.v[i];
    return panel;
  }

  void finish(int64_t row, int64_t count) {
    Panel bias{}, up_bias{};
    if (p.bias) to_floats<T>(p.bias + row * sizeof(T), bias.floats(), count);
    if (p.b_up) to_floats<T>(p.b_up + row * sizeof(T), up_bias.floats(), count);
    for (int64_t token = 0; token < p.tokens; ++token) {
      Panel result = total(token, bias);
      if (p.w_up.data) {
        const Panel up = total(p.tokens + token, up_bias);
        math::Activations::with(p.gating.activation, [&](auto a) {
          for (size_t i = 0; i < std::size(up.v); ++i) {
            const math::Inputs<V> in{result.v[i], up.v[i]};
            result.v[i] = math::evaluate<decltype(a), Precision::Single, math::Level::Limited>(p.gating.narrow, in).out;
          }
        });
      }
      from_floats<T>(result.floats(), p.out.data + token * p.out.stride + row * sizeof(T), count);
    }
  }

  const Projection& p;
  const int64_t row_bytes, registers;  // of one token
  const int groups;
  const int64_t tile_bytes;
  const std::unique_ptr<Bits[]> inputs;
  const std::unique_ptr<Floats[][kQuads]> sums;  // the gate's for each token, then up's
};

}  // namespace

void project(const Projection& p, int64_t begin, int64_t end) {
  with_type(p.dtype, [&](auto type) {
    if constexpr (sizeof type <= 4) Projector<decltype(type)>(p).run(begin, end);
  });
}

}  // namespace glu::cpu::GLU_ISA
