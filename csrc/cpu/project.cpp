// Projects a few tokens through weights as they are stored, reading each weight once.
//
// Every output is a dot product along a row. A thread reads its rows as four long streams, which is
// what processors prefetch best, and works on one row of each at a time. With more tokens than the
// registers hold, a tile of weights stays in the L2 cache while each group of tokens passes over it
// and the next tile is prefetched. So memory and arithmetic overlap at any number of tokens.
#include <memory>

#include "kernels.h"
#include "tiles.h"

namespace glu::cpu::GLU_ISA {
namespace {

constexpr int kStreams = 4;
constexpr int kTileRows = kPanelRows / kStreams;  // of each stream
// Tokens in registers at once: with a row of each stream and one input, they fill the registers.
constexpr int kGroup = kRegisters == 32 ? 6 : 2;
// A group's inputs for one tile stay in a 32 KiB L1 cache beside the weights that stream by.
constexpr int64_t kGroupBytes = 16384;
// How far a single group prefetches along its streams: about a memory latency's worth of bytes.
constexpr int64_t kAhead = 2048;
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
using Sums = Register<Wide<T>>;

template <class T>
GLU_INLINE Bits part_of(Bits stored, int part) {
  if constexpr (kWidens<T>) return part ? widen(T{}, stored).second : widen(T{}, stored).first;
  return stored;
}

template <class T, class Access>
GLU_INLINE Bits load_part(Access access, const char* from, int part) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, Float16> && std::is_same_v<Access, Whole>) {
    // Converting straight from memory saves the shuffle that takes a register apart.
    return Bits(_mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + part)));
  }
#endif
  return part_of<T>(access.load(from, 0), part);
}

template <class T>
GLU_INLINE Sums<T> dot(Sums<T> sum, Bits weights, Bits inputs) {
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<T, BFloat16>) {
    return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(inputs));
  }
#endif
  return fused(Sums<T>(weights), Sums<T>(inputs), sum);
}

// Adds neighbouring lanes: those of `a`, then those of `b`.
template <class R>
GLU_INLINE R fold(R a, R b) {
  const Two apart = Pairs<std::decay_t<decltype(a[0])>>::unzip({Bits(a), Bits(b)});
  return R(apart.first) + R(apart.second);
}

// Some rows of each stream, from one column on.
struct Weights {
  const char* row[kTileRows][kStreams];
  int64_t rows, bytes;
};

// Adds a tile times M tokens to `sums`, which has one register for each token and row. Meanwhile
// it prefetches share `pass` of `passes` of each row of `next`.
template <class T, int M>
void multiply(const Weights& tile, const Weights& next, int pass, int passes, const Bits* inputs,
              Sums<T> (*sums)[kTileRows]) {
  const int64_t whole = tile.bytes / kRegisterBytes, rest = tile.bytes % kRegisterBytes;
  const int64_t pace = ceil_div(next.bytes, passes * (whole + !whole));
  for (int r = 0; r < tile.rows; ++r) {
    const char *rows[kStreams], *ahead[kStreams];
    unrolled<kStreams>([&](int s) GLU_LAMBDA {
      rows[s] = tile.row[r][s];
      ahead[s] = passes == 1 ? rows[s] + kAhead : next.row[r][s] + pass * pace * whole;
    });
    Sums<T> acc[M][kStreams] = {};
    const auto step = [&](auto access, int64_t i) GLU_LAMBDA {
      unrolled<kParts<T>>([&](int part) GLU_LAMBDA {
        Bits w[kStreams];
        unrolled<kStreams>([&](int s) GLU_LAMBDA {
          w[s] = load_part<T>(access, rows[s] + i * kRegisterBytes, part);
        });
        unrolled<M>([&](int m) GLU_LAMBDA {
          Bits input = inputs[(i * kParts<T> + part) * M + m];
#if defined(__SSE2__)
          asm("" : "+v"(input));  // one load, where the compiler would fold in four
#endif
          unrolled<kStreams>([&](int s) GLU_LAMBDA { acc[m][s] = dot<T>(acc[m][s], w[s], input); });
        });
      });
    };
    if (passes == 1 &&
        M * kParts<T> <= 2) {  // so little work that the loads run ahead by themselves
      for (int64_t i = 0; i < whole; ++i) step(Whole{}, i);
    } else {
      for (int64_t i = 0; i < whole; ++i) {
        unrolled<kStreams>([&](int s)
                               GLU_LAMBDA { __builtin_prefetch(ahead[s] + i * pace, 0, 2); });
        step(Whole{}, i);
      }
    }
    if (rest) step(Part{rest}, whole);
    unrolled<M>([&](int m) GLU_LAMBDA {
      sums[m][r] += fold(fold(acc[m][0], acc[m][1]), fold(acc[m][2], acc[m][3]));
    });
  }
}

template <class T>
class Projector {
 public:
  Projector(const Projection& projection, int64_t first_output, int64_t end_output)
      : p(projection),
        runs(p.w_up.data ? kStreams / 2 : kStreams),
        begin(first_output),
        end(end_output),
        length(ceil_div(end - begin, runs)),
        row_bytes(p.inputs * sizeof(T)),
        registers(ceil_div(row_bytes, kRegisterBytes) * kParts<T>),
        groups(ceil_div(p.tokens, kGroup)),
        tile_bytes(groups == 1 ? row_bytes
                               : even_share(row_bytes,
                                            kGroupBytes / kParts<T> / ceil_div(p.tokens, groups))),
        inputs(new Bits[registers * p.tokens]),
        sums(new Sums<T>[p.tokens][kTileRows]) {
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

  void run() {
    Weights next = tile_at(0, 0);
    for (int64_t top = 0; top < length; top += kTileRows) {
      std::memset(sums.get(), 0, p.tokens * sizeof sums[0]);
      for (int64_t at = 0; at < row_bytes; at += tile_bytes) {
        const Weights tile = next;
        next = at + tile_bytes < row_bytes ? tile_at(top, at + tile_bytes)
                                           : tile_at(top + kTileRows, 0);
        add_tile(tile, next, at);
      }
      finish(top);
    }
  }

 private:
  using S = Wide<T>;
  static constexpr Precision P = kPrecision<S>;
  // A sum for each row of a tile, stream by stream. With a gate, the second half is up's.
  using Half = Lanes<S, kPanelRows / 2 / kLanes<S>>;
  struct Panel {
    Half first, second;
    S* values() { return reinterpret_cast<S*>(this); }
  };

  // Splits `total` into equal pieces of whole cache lines, about `most` or less.
  static int64_t even_share(int64_t total, int64_t most) {
    return ceil_div(ceil_div(total, ceil_div(total, most)), kLine) * kLine;
  }

  int64_t first_token(int group) const { return group * p.tokens / groups; }

  // Rows past the end repeat the last, and their results are dropped.
  int64_t output(int stream, int64_t row) const {
    return lesser(begin + stream % runs * length + row, end - 1);
  }

  Weights tile_at(int64_t top, int64_t at) const {
    Weights tile;
    tile.rows = lesser(kTileRows, length - top);
    tile.bytes = lesser(tile_bytes, row_bytes - at);
    for (int s = 0; s < kStreams; ++s) {
      const Projection::Matrix& w = s < runs ? p.weight : p.w_up;
      for (int r = 0; r < kTileRows; ++r)
        tile.row[r][s] = w.data + output(s, top + r) * w.stride + at;
    }
    return tile;
  }

  void add_tile(const Weights& tile, const Weights& next, int64_t at) {
    for (int group = 0; group < groups; ++group) {
      const int64_t first = first_token(group), count = first_token(group + 1) - first;
      const Bits* x = &inputs[first * registers + at / kRegisterBytes * kParts<T> * count];
      unrolled<kGroup>([&](auto m) {
        if (count == m + 1) multiply<T, m + 1>(tile, next, group, groups, x, &sums[first]);
      });
    }
  }

  Panel biases(int64_t top) const {
    Panel panel{};
    if (!p.bias && !p.b_up) return panel;
    T stored[kPanelRows] = {};
    for (int i = 0; i < kPanelRows; ++i) {
      const char* bias = i / kTileRows < runs ? p.bias : p.b_up;
      if (bias)
        stored[i] = reinterpret_cast<const T*>(bias)[output(i / kTileRows, top + i % kTileRows)];
    }
    convert<T, S>(stored, panel.values(), kPanelRows);
    return panel;
  }

  Panel total(int64_t token) {
    Sums<T>* partial = sums[token];
    for (int count = kTileRows; count * kLanes<S> > kPanelRows; count /= 2) {
      for (int i = 0; i < count / 2; ++i) partial[i] = fold(partial[2 * i], partial[2 * i + 1]);
    }
    // From row by row to stream by stream.
    constexpr int kCount = kPanelRows / kLanes<S>;
    Bits from[kCount], to[kCount];
    std::memcpy(to, partial, sizeof to);
    for (int streams = kStreams; streams > 1; streams /= 2) {
      std::memcpy(from, to, sizeof to);
      for (int i = 0; i < kCount / 2; ++i) {
        const Two apart = Pairs<S>::unzip({from[2 * i], from[2 * i + 1]});
        to[i] = apart.first, to[kCount / 2 + i] = apart.second;
      }
    }
    Panel panel;
    std::memcpy(panel.values(), to, sizeof panel);
    return panel;
  }

  void finish(int64_t top) {
    const Panel bias = biases(top);
    for (int64_t token = 0; token < p.tokens; ++token) {
      Panel panel = total(token);
      panel = {panel.first + bias.first, panel.second + bias.second};
      if (p.w_up.data) {
        const math::Inputs<Half> in{panel.first, panel.second};
        math::Activations::with(p.gating.activation, [&](auto a) {
          panel.first =
              math::evaluate<decltype(a), P, math::Level::Limited>(p.gating.constants<S>(), in).out;
        });
      }
      T stored[kPanelRows];
      convert<S, T>(panel.values(), stored, kPanelRows);
      for (int s = 0; s < runs; ++s) {
        const int64_t first = begin + s * length + top;
        const int64_t count = lesser(lesser(kTileRows, length - top), end - first);
        if (count <= 0) break;
        char* to = p.out.data + token * p.out.stride + first * sizeof(T);
        const T* from = stored + s * kTileRows;
        count == kTileRows ? std::memcpy(to, from, kTileRows * sizeof(T))
                           : std::memcpy(to, from, count * sizeof(T));
      }
    }
  }

  const Projection& p;
  const int runs;                      // of outputs; with a gate, each takes two streams
  const int64_t begin, end, length;    // the outputs, and how many are in a run
  const int64_t row_bytes, registers;  // of one token
  const int groups;
  const int64_t tile_bytes;
  const std::unique_ptr<Bits[]> inputs;
  const std::unique_ptr<Sums<T>[][kTileRows]> sums;
};

}  // namespace

void project(const Projection& p, int64_t begin, int64_t end) {
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    // A register must hold a sum for each stream, which `few_tokens` knows too.
    if constexpr (kLanes<Wide<T>> >= kStreams) Projector<T>(p, begin, end).run();
  });
}

}  // namespace glu::cpu::GLU_ISA
