// Multiplies a few tokens by weights as they are stored, reading each weight once.
//
//     out (M x N) = x (M x K) * weight (N x K)^T           M tokens, N outputs, K inputs
//
//                  K ------------------------------>
//     stream 0   | tile | next tile |               |      A thread's rows form four streams.
//                |      |           |               |      With a gate, two are the gate's weights
//     stream 1   | tile | next tile |               |      and two are up's, for the same outputs.
//        ...                                               A tile is kTileRows rows of each.
//
// Every output is a dot product along a row. Long streams are what processors prefetch best, and
// the kernel works on one row of each at a time. With more tokens than the registers hold, a tile
// of weights stays in the L2 cache while each group of tokens passes over it and the next tile is
// prefetched. So memory and arithmetic overlap at any number of tokens.
#include "../kernels.h"
#include "../simd/convert.h"
#include "formats/formats.h"
#include "prefetcher.h"

namespace glu::cpu::GLU_ISA {
namespace {

constexpr int kStreams = 4;
constexpr int kTileRows = 8;  // of each stream
constexpr int kPanelRows = kStreams * kTileRows;
// Tokens in registers at once: with a row of each stream and one input, they fill the registers.
constexpr int kGroup = kRegisters == 32 ? 6 : 2;
// A group's inputs for one tile stay in a 32 KiB L1 cache beside the weights that stream by.
constexpr int64_t kGroupBytes = 16384;
// How far a single group prefetches along its streams: about a memory latency's worth of bytes.
constexpr int64_t kAhead = 1024;
// As many as have their sums in the L2 cache, with room to spare.
constexpr int64_t kMostTokens = 96;

// Some rows of each stream, from one input on.
struct Tile {
  const char* row[kTileRows][kStreams];
  int64_t rows, bytes;
};

// Adds a tile times M tokens to `sums`, which has one register for each token and row. Meanwhile
// it prefetches share `pass` of `passes` of each row of `next`.
template <class F, int M>
void multiply(const Tile& tile, const Tile& next, int pass, int passes, const Bits* inputs,
              typename F::Sums (*sums)[kTileRows]) {
  const int64_t whole = tile.bytes / kRegisterBytes, rest = tile.bytes % kRegisterBytes;
  const int64_t pace = ceil_div(next.bytes, passes * (whole > 0 ? whole : 1));
  for (int r = 0; r < tile.rows; ++r) {
    const char *rows[kStreams], *ahead[kStreams];
    unrolled<kStreams>([&](int s) GLU_LAMBDA {
      rows[s] = tile.row[r][s];
      ahead[s] = passes == 1 ? rows[s] + kAhead : next.row[r][s] + pass * pace * whole;
    });
    typename F::Sums acc[M][kStreams] = {};
    const auto step = [&](auto access, int64_t i) GLU_LAMBDA {
      unrolled<F::kParts>([&](int part) GLU_LAMBDA {
        Bits w[kStreams];
        unrolled<kStreams>(
            [&](int s) GLU_LAMBDA { w[s] = F::load(access, rows[s] + i * kRegisterBytes, part); });
        unrolled<M>([&](int m) GLU_LAMBDA {
          Bits input = inputs[(i * F::kParts + part) * M + m];
#if defined(__SSE2__)
          asm("" : "+v"(input));  // one load, where the compiler would fold in four
#endif
          unrolled<kStreams>([&](int s)
                                 GLU_LAMBDA { acc[m][s] = F::accumulate(acc[m][s], w[s], input); });
        });
      });
    };
    for (int64_t i = 0; i < whole; ++i) {
      // With one token there is so little work per load that the loads run ahead by themselves.
      if (M > 1 || passes > 1) {
        unrolled<kStreams>([&](int s) GLU_LAMBDA { __builtin_prefetch(ahead[s] + i * pace); });
      }
      step(Whole{}, i);
    }
    if (rest) step(Part{rest}, whole);
    unrolled<M>([&](int m) GLU_LAMBDA {
      sums[m][r] += fold(fold(acc[m][0], acc[m][1]), fold(acc[m][2], acc[m][3]));
    });
  }
}

// The packed tokens: in groups of about equal size, whose tokens alternate a register at a time.
template <class F>
struct Groups {
  Groups(int64_t token_count, int64_t inputs)
      : tokens(token_count), registers(registers_for(inputs)), count(ceil_div(tokens, kGroup)) {}

  static int64_t registers_for(int64_t inputs) { return ceil_div(inputs, F::kStep) * F::kParts; }
  int64_t first_token(int group) const { return group * tokens / count; }
  int64_t size(int group) const { return first_token(group + 1) - first_token(group); }
  // Counted in registers.
  int64_t offset(int group, int64_t input) const {
    return first_token(group) * registers + registers_for(input) * size(group);
  }

  int64_t tokens, registers;  // the latter of one token
  int count;
};

template <class F>
void pack(const Job& job, Range inputs, char* packed_x) {
  const Groups<F> groups(job.tokens, job.inputs);
  for (int group = 0; group < groups.count; ++group) {
    Bits* to = reinterpret_cast<Bits*>(packed_x) + groups.offset(group, inputs.begin);
    for (int64_t m = 0; m < groups.size(group); ++m) {
      const char* token = job.x.at(groups.first_token(group) + m);
      F::pack(token + inputs.begin * sizeof(typename F::Value), inputs.size(), to + m,
              groups.size(group));
    }
  }
}

// One thread's share of a job, on weights in the format F.
template <class F>
class FewTokens {
 public:
  explicit FewTokens(const Task& task)
      : job(*task.job),
        runs(job.epilogue == Epilogue::Gate ? kStreams / 2 : kStreams),
        begin(task.outputs.begin),
        end(task.outputs.end),
        length(ceil_div(end - begin, runs)),
        groups(job.tokens, job.inputs),
        tile_inputs(inputs_per_tile()),
        packed(reinterpret_cast<const Bits*>(task.packed_x)),
        sums(reinterpret_cast<Sums (*)[kTileRows]>(task.scratch)) {}

  void run() {
    Tile next = tile_at(0, 0);
    for (int64_t top = 0; top < length; top += kTileRows) {
      std::memset(sums, 0, job.tokens * sizeof sums[0]);
      for (int64_t k = 0; k < job.inputs; k += tile_inputs) {
        const Tile tile = next;
        const bool ends_row = k + tile_inputs >= job.inputs;
        next = ends_row ? tile_at(top + kTileRows, 0) : tile_at(top, k + tile_inputs);
        accumulate(tile, next, k);
      }
      epilogue(top);
    }
  }

 private:
  using T = typename F::Value;
  using Sums = typename F::Sums;
  using S = Wide<T>;
  static constexpr Precision P = kPrecision<S>;
  // A sum for each row of a tile, stream by stream. With a gate, the second half is up's.
  using Half = Lanes<S, kPanelRows / 2 / kLanes<S>>;
  struct Panel {
    Half first, second;
    S* values() { return reinterpret_cast<S*>(this); }
  };

  // Tiles are equal, take whole cache lines of weights, and meet about kGroupBytes of inputs.
  int64_t inputs_per_tile() const {
    if (groups.count == 1) return job.inputs;
    const int64_t row_bytes = F::bytes_of(job.inputs);
    const int64_t most = kGroupBytes / F::kParts / ceil_div(job.tokens, groups.count);
    const int64_t lines = ceil_div(ceil_div(row_bytes, ceil_div(row_bytes, most)), kLine);
    return lines * (kLine / kRegisterBytes) * F::kStep;
  }

  // Rows past the end repeat the last, and their results are dropped.
  int64_t output(int stream, int64_t row) const {
    return lesser(begin + stream % runs * length + row, end - 1);
  }

  Tile tile_at(int64_t top, int64_t k) const {
    Tile tile;
    tile.rows = lesser(kTileRows, length - top);
    tile.bytes = F::bytes_of(lesser(tile_inputs, job.inputs - k));
    for (int s = 0; s < kStreams; ++s) {
      const Weight& weight = s < runs ? job.weight : job.w_up;
      for (int r = 0; r < kTileRows; ++r) {
        tile.row[r][s] = weight.rows.at(output(s, top + r)) + F::bytes_of(k);
      }
    }
    return tile;
  }

  void accumulate(const Tile& tile, const Tile& next, int64_t k) {
    for (int group = 0; group < groups.count; ++group) {
      const Bits* x = packed + groups.offset(group, k);
      const int64_t size = groups.size(group);
      unrolled<kGroup>([&](auto m) {
        if (size != m + 1) return;
        multiply<F, m + 1>(tile, next, group, groups.count, x, &sums[groups.first_token(group)]);
      });
    }
  }

  Panel biases(int64_t top) const {
    Panel panel{};
    if (!job.bias && !job.b_up) return panel;
    T stored[kPanelRows] = {};
    for (int i = 0; i < kPanelRows; ++i) {
      const char* bias = i / kTileRows < runs ? job.bias : job.b_up;
      if (bias)
        stored[i] = reinterpret_cast<const T*>(bias)[output(i / kTileRows, top + i % kTileRows)];
    }
    convert<T, S>(stored, panel.values(), kPanelRows);
    return panel;
  }

  Panel total(int64_t token) {
    Sums* partial = sums[token];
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
        to[i] = apart.first;
        to[kCount / 2 + i] = apart.second;
      }
    }
    Panel panel;
    std::memcpy(panel.values(), to, sizeof panel);
    return panel;
  }

  void epilogue(int64_t top) {
    const Panel bias = biases(top);
    for (int64_t token = 0; token < job.tokens; ++token) {
      Panel panel = total(token);
      panel = {panel.first + bias.first, panel.second + bias.second};
      if (job.epilogue == Epilogue::Gate) {
        const math::Inputs<Half> in{panel.first, panel.second};
        math::Activations::with(job.gating.activation, [&](auto a) {
          panel.first =
              math::evaluate<decltype(a), P, math::Level::Limited>(job.gating.constants<S>(), in)
                  .out;
        });
      }
      T stored[kPanelRows];
      convert<S, T>(panel.values(), stored, kPanelRows);
      for (int s = 0; s < runs; ++s) {
        const int64_t first = begin + s * length + top;
        const int64_t count = lesser(lesser(kTileRows, length - top), end - first);
        if (count <= 0) break;
        char* to = job.out.at(token) + first * sizeof(T);
        const T* from = stored + s * kTileRows;
        if (count == kTileRows) {  // a constant size is one move
          std::memcpy(to, from, kTileRows * sizeof(T));
        } else {
          std::memcpy(to, from, count * sizeof(T));
        }
      }
    }
  }

  const Job& job;
  const int runs;                    // of outputs; with a gate, each takes two streams
  const int64_t begin, end, length;  // the outputs, and how many are in a run
  const Groups<F> groups;
  const int64_t tile_inputs;
  const Bits* const packed;
  Sums (*const sums)[kTileRows];  // of each token
};

template <class F>
constexpr Matmul kMatmul{
    kMostTokens,
    kMostTokens,
    kStreams / 2,
    [](int64_t tokens, int64_t inputs) {
      return tokens * Groups<F>::registers_for(inputs) * kRegisterBytes;
    },
    [](const Job& job) { return job.tokens * kTileRows * kRegisterBytes; },
    [](const Job&) { return true; },
    pack<F>,
    [](const Task& task) { FewTokens<F>(task).run(); },
};

}  // namespace

const Matmul* few_tokens(Format format, DType dtype) {
  const Matmul* found = nullptr;
  with_format(format, dtype, [&](auto traits) {
    using F = decltype(traits);
    // A register must hold a sum for each stream.
    if constexpr (kLanes<Wide<typename F::Value>> >= kStreams) found = &kMatmul<F>;
  });
  return found;
}

}  // namespace glu::cpu::GLU_ISA
