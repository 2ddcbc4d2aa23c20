// Multiplies many tokens by weights as they are stored, with the tokens in the lanes.
//
//     out (M x N) = x (M x K) * weight (N x K)^T           M tokens, N outputs, K inputs
//
//                        a panel of tokens: packed once, as [word][token]
//                       +--------+--------+--------+--------+
//                  word |        |        |        |        |
//                    |  |        |        |        |        |
//          word -->  v  +--------+--------+--------+--------+
//     +-------------+   +--------+--------+--------+--------+
//     | 6 rows of   |   | a tile of sums, in registers      |     Each step broadcasts a word of
//     | weights     |   |                                   |     each row over the panel's tokens.
//     +-------------+   +--------+--------+--------+--------+
//
// A thread goes through its outputs in blocks of kBlockRows, and through the inputs kDepth words at
// a time. Such a block of weights stays in the L2 cache while every panel passes over it, and
// meanwhile the next is prefetched. Weights that are not stored as rows of words are copied to that
// form a block at a time. No sum's order depends on how threads divide the work.
//
// The last few tokens would leave most of a register empty. They are a panel of their own, the
// tail, whose steps fill the lanes with two or four words of each token.
#include <algorithm>

#include "../simd/convert.h"
#include "epilogue.h"
#include "formats/formats.h"
#include "panels.h"
#include "prefetcher.h"

namespace glu::cpu::GLU_ISA {
namespace {

// A narrow panel takes more rows, or its few sums would each wait for their last step.
constexpr int tile_rows(int64_t width) {
  return width == 1 ? 12 : 2 * width <= kPanelRegisters ? 8 : 6;
}
// Whole tiles of any height. Each word of a panel is fetched from the shared cache for this many.
constexpr int64_t kBlockRows = 96;
// About the words in a pass, so that a block and the next fill half of a 1 MiB L2 cache. A copy
// needs room there too.
constexpr int64_t kDepth = 512, kCopiedDepth = 256;
// Weights come from memory once for this many tokens. More would push a block's sums out of L2.
constexpr int64_t kMostTokens = 512;
// Words from one prefetch to the next.
constexpr int kSteps = 8;

// What a tile is multiplied from, and added to.
template <class F>
struct Pass {
  using S = Wide<typename F::Value>;

  Rows weights;  // of a block, as words
  int64_t rows, words;
  const Bits* panel;
  const S* bias;           // what the sums start from; null after the first pass
  typename F::Sums* sums;  // [register of tokens][row]
};

// W words of the first tokens in a register, each token's side by side.
template <int W>
GLU_INLINE Bits side_by_side(const Bits* words) {
  if constexpr (W == 1) {
    return words[0];
  } else {
    const Two halves{side_by_side<W / 2>(words), side_by_side<W / 2>(words + W / 2)};
    return Pairs<Unsigned<4 * W / 2>>::zip(halves).first;
  }
}

// A panel that is V registers wide. Its steps take W words, which is more than 1 in the tail.
template <class F, int V, int W>
void multiply_panel(const Pass<F>& pass, Prefetcher& next_weights, Prefetcher& next_panel) {
  using S = Wide<typename F::Value>;
  using Word = Unsigned<sizeof(S)>;
  constexpr int R = tile_rows(V);
  Prefetcher weights_ahead = next_weights, panel_ahead = next_panel;
  for (int64_t top = 0; top < pass.rows; top += R) {
    // Rows past the end repeat the last, and their sums are not used.
    const Word* rows[R];
    unrolled<R>([&](int r) GLU_LAMBDA {
      rows[r] = reinterpret_cast<const Word*>(pass.weights.at(lesser(top + r, pass.rows - 1)));
    });
    typename F::Sums sums[R][V] = {};
    const Bits* panel = pass.panel;
    const auto step = [&](int64_t k, auto words) GLU_LAMBDA {
      Bits tokens[V];
      unrolled<V>([&](int v) GLU_LAMBDA {
        tokens[v] = side_by_side<words>(panel + v);
#if defined(__SSE2__)
        asm("" : "+v"(tokens[v]));  // one load, where the compiler would fold in six
#endif
      });
      panel += V * words;
      unrolled<R>([&](int r) GLU_LAMBDA {
        const Bits weight = repeated<words * sizeof(Word)>(rows[r] + k);
        unrolled<V>([&](int v)
                        GLU_LAMBDA { sums[r][v] = F::accumulate(sums[r][v], weight, tokens[v]); });
      });
    };
    int64_t k = 0;
    for (; k + kSteps <= pass.words; k += kSteps) {
      weights_ahead.advance();
      panel_ahead.advance();
      unrolled<kSteps / W>([&](int i)
                               GLU_LAMBDA { step(k + i * W, std::integral_constant<int, W>{}); });
    }
    unrolled<W / 2>([&](int) GLU_LAMBDA {  // back to a lane for each token
      unrolled<R>([&](int r) GLU_LAMBDA { sums[r][0] = fold(sums[r][0], typename F::Sums{}); });
    });
    for (; k < pass.words; ++k) step(k, std::integral_constant<int, 1>{});
    unrolled<R>([&](int r) GLU_LAMBDA {
      unrolled<V>([&](int v) GLU_LAMBDA {
        auto& total = pass.sums[v * kBlockRows + top + r];
        total = sums[r][v] + (pass.bias ? splat(pass.bias[top + r]) : total);
      });
    });
  }
  next_weights = weights_ahead;
  next_panel = panel_ahead;
}

// One thread's share of a job, on weights in the format F.
template <class F>
class ManyTokens {
 public:
  using T = typename F::Value;
  using S = Wide<T>;
  using Sums = typename F::Sums;

  static bool reads_in_place(const Job& job) {
    const bool is_transposed =
        job.weight.is_transposed || (job.epilogue == Epilogue::Gate && job.w_up.is_transposed);
    return F::kIsStoredAsWords && !is_transposed && job.inputs % F::kPerWord == 0;
  }

  static int64_t scratch_bytes(const Job& job) {
    const int64_t registers =
        ceil_div(job.tokens, kLanes<S>) + (reads_in_place(job) ? 0 : kCopyStride);
    return branches_of(job) * kBlockRows * registers * kRegisterBytes;
  }

  explicit ManyTokens(const Task& share)
      : task(share),
        job(*task.job),
        panels(job.tokens, job.inputs),
        branches(branches_of(job)),
        is_in_place(reads_in_place(job)),
        depth(pass_words() * F::kPerWord) {}

  void run() {
    for (int64_t top = task.outputs.begin; top < task.outputs.end; top += kBlockRows) {
      const Range outputs = block_at(top);
      load_biases(outputs);
      for (int64_t k = 0; k < job.inputs; k += depth) accumulate(outputs, k);
      for (int64_t panel = 0; panel < panels.count; ++panel) epilogue(outputs, panel);
    }
  }

 private:
  // In registers. The odd line keeps a tile's rows from meeting in one set of the L1 cache.
  static constexpr int64_t kCopyStride = kCopiedDepth / kLanes<S> + kLine / kRegisterBytes;

  static int branches_of(const Job& job) { return job.epilogue == Epilogue::Gate ? 2 : 1; }
  // Passes are about equal, since a short one costs as much to start and end as any.
  int64_t pass_words() const {
    const int64_t words = Words<F>::count_for(job.inputs), run = Words<F>::kRun;
    const int64_t passes = is_in_place ? std::max((words + kDepth / 2) / kDepth, int64_t{1})
                                       : ceil_div(words, kCopiedDepth);
    return ceil_div(words, passes * run) * run;
  }
  const Weight& weight_of(int branch) const { return branch ? job.w_up : job.weight; }
  Range block_at(int64_t top) const { return {top, lesser(top + kBlockRows, task.outputs.end)}; }
  Range inputs_at(int64_t k) const { return {k, lesser(k + depth, job.inputs)}; }

  // The scratch holds the sums of each branch, and then a copy of each one's block of weights.
  Sums* sums_of(int branch, int64_t token_register) const {
    return reinterpret_cast<Sums*>(task.scratch) +
           (branch * panels.registers + token_register) * kBlockRows;
  }
  Bits* copy_of(int branch) const {
    return reinterpret_cast<Bits*>(sums_of(branches, 0)) + branch * kBlockRows * kCopyStride;
  }
  const Bits* packed(int64_t panel, int64_t k) const {
    return reinterpret_cast<const Bits*>(task.packed_x) + panels.offset(panel, k / F::kPerWord);
  }

  void load_biases(Range outputs) {
    for (int branch = 0; branch < branches; ++branch) {
      std::fill_n(biases[branch], kBlockRows, S(0));
      if (const char* bias = branch ? job.b_up : job.bias) {
        convert<T, S>(bias + outputs.begin * sizeof(T), biases[branch], outputs.size());
      }
    }
  }

  Rows as_words(int branch, Range outputs, Range inputs) const {
    const Weight& weight = weight_of(branch);
    if (is_in_place) {
      return {weight.rows.at(outputs.begin) + F::bytes_of(inputs.begin), weight.rows.stride};
    }
    Words<F>(weight.rows, weight.is_transposed, outputs, inputs)
        .copy_along(copy_of(branch), kCopyStride);
    return {reinterpret_cast<char*>(copy_of(branch)), kCopyStride * kRegisterBytes};
  }

  static Prefetcher prefetcher_for(const Weight& weight, Range outputs, Range inputs,
                                   int64_t calls) {
    if (outputs.size() <= 0) return {};
    if (weight.is_transposed) std::swap(outputs, inputs);
    const char* first = weight.rows.at(outputs.begin) + F::bytes_of(inputs.begin);
    return {first, weight.rows.stride, outputs.size(), F::bytes_of(inputs.size()), calls};
  }

  Prefetcher prefetcher_for(int64_t panel, Range inputs, int64_t calls) const {
    // So few tokens wait for their weights, and should leave the way to memory free for those.
    if (2 * panels.body_registers <= kPanelRegisters) return {};
    const int64_t bytes = Words<F>::count_for(inputs.size()) * panels.width(panel) * kRegisterBytes;
    return {reinterpret_cast<const char*>(packed(panel, inputs.begin)), 0, 1, bytes, calls};
  }

  // Adds the inputs from `k` on to the sums of a block.
  void accumulate(Range outputs, int64_t k) {
    const Range inputs = inputs_at(k);
    const bool ends_row = inputs.end == job.inputs;
    const Range next_outputs = ends_row ? block_at(outputs.end) : outputs;
    const Range next_inputs = inputs_at(ends_row ? 0 : inputs.end);
    const int64_t words = Words<F>::count_for(inputs.size());
    const int64_t calls =
        ceil_div(outputs.size(), tile_rows(panels.width(0))) * ceil_div(words, kSteps);

    Rows weights[2];
    Prefetcher next_weights[2];
    for (int branch = 0; branch < branches; ++branch) {
      weights[branch] = as_words(branch, outputs, inputs);
      next_weights[branch] = prefetcher_for(weight_of(branch), next_outputs, next_inputs,
                                            calls * std::max(panels.body_panels, int64_t{1}));
    }
    for (int64_t panel = 0; panel < panels.count; ++panel) {
      const bool is_last = panel + 1 == panels.count;
      const int64_t next = is_last ? 0 : panel + 1;
      Prefetcher next_panel =
          prefetcher_for(next, is_last ? next_inputs : inputs, calls * branches);
      for (int branch = 0; branch < branches; ++branch) {
        const Pass<F> pass{weights[branch],
                           outputs.size(),
                           words,
                           packed(panel, k),
                           k == 0 ? biases[branch] : nullptr,
                           sums_of(branch, panels.first_register(panel))};
        multiply(panel, pass, next_weights[branch], next_panel);
      }
    }
  }

  void multiply(int64_t panel, const Pass<F>& pass, Prefetcher& weights, Prefetcher& tokens) const {
    if constexpr (sizeof(S) == 4) {
      if (panels.is_tail(panel)) {
        if (panels.tail_words == 2) return multiply_panel<F, 1, 2>(pass, weights, tokens);
        return multiply_panel<F, 1, 4>(pass, weights, tokens);
      }
    }
    unrolled<kPanelRegisters>([&](auto v) {
      if (panels.width(panel) == v + 1) multiply_panel<F, v + 1, 1>(pass, weights, tokens);
    });
  }

  void epilogue(Range outputs, int64_t panel) {
    for (int64_t v = 0; v < panels.width(panel); ++v) {
      const int64_t at = panels.first_register(panel) + v;
      Sums* sums = sums_of(0, at);
      if (job.epilogue == Epilogue::Gate) {
        if (job.gate.data) {
          store(sums, at, outputs, job.gate);
          store(sums_of(1, at), at, outputs, job.up);
        }
        apply_gate<S>(job.gating, sums, sums_of(1, at), outputs.size());
      }
      if (task.packed_out) {
        store_packed(sums, panel, v, outputs);
      } else {
        store(sums, at, outputs, job.out);
      }
    }
  }

  // Turns the sums of one register of tokens into rows of `out`.
  void store(const Sums* sums, int64_t token_register, Range outputs, Rows out) const {
    constexpr int kSide = kLanes<S>;
    const int64_t first = token_register * kSide, tokens = lesser(kSide, job.tokens - first);
    const bool adds = job.epilogue == Epilogue::Add;
    for (int64_t row = 0; row < outputs.size(); row += 2 * kSide) {
      Lanes<S, 2> results[kSide];
      for (int half = 0; half < 2; ++half) {
        Pairs<S>::transpose(reinterpret_cast<const char*>(sums + row + half * kSide),
                            kRegisterBytes, reinterpret_cast<char*>(&results[0].r[half]),
                            sizeof results[0]);
      }
      const auto write = [&](auto access) GLU_LAMBDA {
        char* to = out.at(first) + (outputs.begin + row) * sizeof(T);
        for (int64_t token = 0; token < tokens; ++token, to += out.stride) {
          write_results<T>(access, to, results[token], adds);
        }
      };
      if (row + 2 * kSide <= outputs.size()) {
        write(Whole{});
      } else {
        write(Part{(outputs.size() - row) * int64_t(sizeof(T))});
      }
    }
  }

  // The sums have tokens in their lanes already, as the next product wants its inputs.
  void store_packed(const Sums* sums, int64_t panel, int64_t v, Range outputs) const {
    const int64_t width = panels.width(panel);
    Bits* to = reinterpret_cast<Bits*>(task.packed_out) + v +
               Panels<F>(job.tokens, job.outputs).offset(panel, outputs.begin / F::kPerWord);
    for (int64_t row = 0; row < outputs.size(); row += 2) {
      const Two words =
          F::words_of_results(sums[row], row + 1 < outputs.size() ? sums[row + 1] : Sums{});
      to[0] = words.first;
      if constexpr (F::kPerWord == 1) to[width] = words.second;
      to += 2 / F::kPerWord * width;
    }
  }

  const Task& task;
  const Job& job;
  const Panels<F> panels;
  const int branches;  // the weights that share the tokens: with a gate, two
  const bool is_in_place;
  const int64_t depth;  // in inputs
  S biases[2][kBlockRows];
};

template <class F>
constexpr Matmul kMatmul{
    kMostTokens,
    kPanelRegisters * kLanes<Wide<typename F::Value>>,
    tile_rows(kPanelRegisters),
    [](int64_t tokens, int64_t inputs) {
      const Panels<F> panels(tokens, inputs);
      return panels.registers * panels.words * kRegisterBytes;
    },
    ManyTokens<F>::scratch_bytes,
    ManyTokens<F>::reads_in_place,
    pack_panels<F>,
    [](const Task& task) { ManyTokens<F>(task).run(); },
};

}  // namespace

const Matmul* many_tokens(Format format, DType dtype) {
  const Matmul* found = nullptr;
  with_format(format, dtype, [&](auto traits) { found = &kMatmul<decltype(traits)>; });
  return found;
}

}  // namespace glu::cpu::GLU_ISA
