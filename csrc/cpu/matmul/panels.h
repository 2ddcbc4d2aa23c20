// The many-token kernel's packed x: panels one after another, each as [word][token].
#pragma once

#include "words.h"

namespace glu::cpu::GLU_ISA {

// A panel's width. Six rows of it, a word of its tokens and two broadcast words fill the registers.
constexpr int kPanelRegisters = kRegisters == 32 ? 4 : 2;

// How the tokens of a job lie in registers, and those in panels of about equal width.
template <class F>
struct Panels {
  using S = Wide<typename F::Value>;

  Panels(int64_t tokens, int64_t inputs)
      : registers(ceil_div(tokens, kLanes<S>)),
        tail_words(tail_words_for(tokens % kLanes<S>)),
        body_registers(registers - (tail_words > 1)),
        body_panels(ceil_div(body_registers, kPanelRegisters)),
        count(body_panels + (tail_words > 1)),
        words(ceil_div(Words<F>::count_for(inputs), Words<F>::kRun) * Words<F>::kRun) {}

  // Of each token, in a step of the tail. With 1 there is no tail.
  static int tail_words_for(int64_t tokens) {
    if (sizeof(S) > 4 || tokens == 0 || 2 * tokens > kLanes<S>) return 1;
    return 4 * tokens > kLanes<S> ? 2 : 4;
  }

  bool is_tail(int64_t panel) const { return panel == body_panels; }
  int64_t first_register(int64_t panel) const {
    if (panel >= body_panels) return body_registers + panel - body_panels;
    return panel * body_registers / body_panels;
  }
  int64_t width(int64_t panel) const { return first_register(panel + 1) - first_register(panel); }
  // Counted in registers, in the packed tokens.
  int64_t offset(int64_t panel, int64_t word) const {
    return first_register(panel) * words + word * width(panel);
  }

  int64_t registers, tail_words, body_registers, body_panels, count, words;
};

template <class F>
void pack_panels(const Job& job, Range inputs, char* packed_x) {
  constexpr int64_t kTokens = kLanes<Wide<typename F::Value>>;
  const Panels<F> panels(job.tokens, job.inputs);
  // Either way, x is read along a few of its lines at a time.
  const int64_t step = job.x_is_transposed ? kLanes<float> : inputs.size();
  for (int64_t k = inputs.begin; k < inputs.end; k += step) {
    const Range piece{k, lesser(k + step, inputs.end)};
    for (int64_t panel = 0; panel < panels.count; ++panel) {
      const Range tokens{panels.first_register(panel) * kTokens,
                         lesser(panels.first_register(panel + 1) * kTokens, job.tokens)};
      Bits* to = reinterpret_cast<Bits*>(packed_x) + panels.offset(panel, k / F::kPerWord);
      Words<F>(job.x, job.x_is_transposed, tokens, piece).copy_across(to, panels.width(panel));
    }
  }
}

}  // namespace glu::cpu::GLU_ISA
