// Multiplies a few tokens by weights that have a row for each input, reading each weight once.
//
//     out (M x N) = x (M x K) * weight (K x N)             M tokens, N outputs, K inputs
//
//                N ----------------------->
//        word 0 | run | run |     |     |       The outputs are in the lanes. A step loads a run of
//        word 1 | run | run |     |     |       them for kWords words of inputs, and adds it to
//        each
//          ...                                  token's sums, which stay in the L1 cache.
//               +-----------------------+
//       token 0 | sums                  |
#include <algorithm>

#include "../simd/convert.h"
#include "epilogue.h"
#include "formats/formats.h"
#include "prefetcher.h"
#include "words.h"

namespace glu::cpu::GLU_ISA {
namespace {

// Their runs take half of the registers.
constexpr int kWords = kRegisters / 4;
// The sums of a block of outputs fill most of a 32 KiB L1 cache, unless that leaves so little of
// each row that memory would slow down.
constexpr int64_t kSumBytes = 24576, kLeastRowBytes = 2048;
// Sums start again after this many inputs, which keeps their rounding errors those of a GEMM.
constexpr int64_t kDepth = 512;
constexpr int64_t kMostTokens = 32;

template <class F>
int64_t registers_per_token(int64_t inputs) {
  return 2 * ceil_div(Words<F>::count_for(inputs), Words<F>::kRun);
}

template <class F>
void pack(const Job& job, Range inputs, char* packed_x) {
  Bits* to = reinterpret_cast<Bits*>(packed_x) + registers_per_token<F>(inputs.begin);
  Words<F>(job.x, false, {0, job.tokens}, inputs)
      .copy_along(to, registers_per_token<F>(job.inputs));
}

// One thread's share of a job, on weights in the format F.
template <class F>
class FewTokensTransposed {
 public:
  using T = typename F::Value;
  using S = Wide<T>;
  using Sums = typename F::Sums;

  // Three sets of sums: of the inputs in hand, of all so far, and of all for up.
  static int64_t scratch_bytes(const Job& job) {
    return 3 * job.tokens * block_of(job) * sizeof(S);
  }

  explicit FewTokensTransposed(const Task& share)
      : task(share),
        job(*task.job),
        block(block_of(job)),
        width(block / kLanes<S>),
        partial(reinterpret_cast<Sums*>(task.scratch)) {}

  void run() {
    Sums *gate = partial + job.tokens * width, *up = gate + job.tokens * width;
    const int64_t blocks = ceil_div(task.outputs.size(), block);
    const int64_t step = ceil_div(task.outputs.size(), blocks * kRun) * kRun;
    for (int64_t left = task.outputs.begin; left < task.outputs.end; left += step) {
      const Range outputs{left, lesser(left + step, task.outputs.end)};
      multiply(job.weight, job.bias, outputs, gate);
      if (job.epilogue == Epilogue::Gate) {
        multiply(job.w_up, job.b_up, outputs, up);
        for (int64_t at = 0; at < job.tokens * width; at += width) {
          apply_gate<S>(job.gating, gate + at, up + at, ceil_div(outputs.size(), kLanes<S>));
        }
      }
      store(gate, outputs);
    }
  }

 private:
  using Word = Unsigned<sizeof(S)>;
  static constexpr int kRun = Words<F>::kRun, kStepInputs = kWords * F::kPerWord;

  // In whole groups of the four registers that the gate may take at once. An odd number of them
  // keeps the tokens' sums from meeting in one set of the L1 cache.
  static int64_t block_of(const Job& job) {
    const int64_t outputs =
        std::max<int64_t>(kSumBytes / sizeof(S) / job.tokens, kLeastRowBytes / sizeof(T));
    return (ceil_div(lesser(outputs, job.outputs), 2 * kRun) | 1) * 2 * kRun;
  }

  void multiply(const Weight& weight, const char* bias, Range outputs, Sums* totals) {
    const int64_t registers = job.tokens * width;
    std::fill_n(totals, registers, Sums{});
    for (int64_t at = 0; bias && at < registers; at += width) {
      convert<T, S>(bias + outputs.begin * sizeof(T), totals + at, outputs.size());
    }
    for (int64_t k = 0; k < job.inputs; k += kDepth) {
      const int64_t end = lesser(k + kDepth, job.inputs);
      std::fill_n(partial, registers, Sums{});
      int64_t input = k;
      for (; input + kStepInputs <= end; input += kStepInputs) {
        accumulate<kWords>(weight, outputs, {input, input + kStepInputs});
      }
      for (; input < end; input += F::kPerWord) {
        accumulate<1>(weight, outputs, {input, lesser(input + F::kPerWord, end)});
      }
      for (int64_t i = 0; i < registers; ++i) totals[i] += partial[i];
    }
  }

  // Adds `inputs`, which make W words, to the partial sums.
  template <int W>
  void accumulate(const Weight& weight, Range outputs, Range inputs) const {
    const Words<F> rows(weight.rows, true, outputs, inputs);
    const Word* words = reinterpret_cast<const Word*>(task.packed_x) + inputs.begin / F::kPerWord;
    const int64_t tokens = job.tokens, sums_stride = width, row_stride = weight.rows.stride;
    const int64_t words_stride = registers_per_token<F>(job.inputs) * kLanes<S>;
    const char* ahead = weight.rows.at(inputs.end) + F::bytes_of(outputs.begin);
    Sums* run_sums = partial;
    for (int64_t output = 0; output < outputs.size(); output += kRun, run_sums += 2) {
      Two run[W];
      unrolled<W>([&](int w) GLU_LAMBDA { run[w] = rows.template load<true>(w, output); });
      unrolled<W * F::kPerWord>([&](int row) GLU_LAMBDA {
        for (int64_t byte = 0; byte < F::bytes_of(kRun); byte += kLine) {
          __builtin_prefetch(ahead + row * row_stride + F::bytes_of(output) + byte, 0, 2);
        }
      });
      for (int64_t token = 0; token < tokens; ++token) {
        Sums first{}, second{};
        unrolled<W>([&](int w) GLU_LAMBDA {
          const Bits input = repeated<sizeof(Word)>(words + token * words_stride + w);
          first = F::accumulate(first, run[w].first, input);
          second = F::accumulate(second, run[w].second, input);
        });
        run_sums[token * sums_stride] += first;
        run_sums[token * sums_stride + 1] += second;
      }
    }
  }

  void store(const Sums* sums, Range outputs) const {
    for (int64_t token = 0; token < job.tokens; ++token) {
      for (int64_t output = 0; output < outputs.size(); output += kRun) {
        const Sums* run = sums + token * width + output / kLanes<S>;
        write_results<T>(Part{(outputs.size() - output) * int64_t(sizeof(T))},
                         job.out.at(token) + (outputs.begin + output) * sizeof(T),
                         Lanes<S, 2>::each([&](int i) GLU_LAMBDA { return run[i]; }),
                         job.epilogue == Epilogue::Add);
      }
    }
  }

  const Task& task;
  const Job& job;
  const int64_t block, width;  // a token's sums, and the registers that they take
  Sums* const partial;
};

template <class F>
constexpr Matmul kMatmul{
    kMostTokens,
    kMostTokens,
    8,  // of outputs: less than a register, so that a narrow layer too has some for every thread
    [](int64_t tokens, int64_t inputs) {
      return tokens * registers_per_token<F>(inputs) * kRegisterBytes;
    },
    FewTokensTransposed<F>::scratch_bytes,
    [](const Job&) { return true; },
    pack<F>,
    [](const Task& task) { FewTokensTransposed<F>(task).run(); },
};

}  // namespace

const Matmul* few_tokens_transposed(Format format, DType dtype) {
  const Matmul* found = nullptr;
  with_format(format, dtype, [&](auto traits) { found = &kMatmul<decltype(traits)>; });
  return found;
}

}  // namespace glu::cpu::GLU_ISA
