// Copies part of a matrix into words, in either order, from either order of storage.
//
//     along:   to[row][word]        what the many-token kernel broadcasts
//     across:  to[word][row]        what it has in the lanes
//
// A row here is what one sum runs over: a token's inputs, or an output's weights.
#pragma once

#include "../kernels.h"
#include "../simd/memory.h"

namespace glu::cpu::GLU_ISA {

template <class F>
class Words {
 public:
  using S = Wide<typename F::Value>;
  // Words are copied this many at a time, so a target needs room up to the next multiple.
  static constexpr int kRun = 2 * kLanes<S>;

  static constexpr int64_t count_for(int64_t inputs) { return ceil_div(inputs, F::kPerWord); }

  Words(Rows stored_as, bool transposed, Range of_rows, Range of_inputs)
      : memory(stored_as),
        is_transposed(transposed),
        rows(of_rows.size()),
        inputs(of_inputs.size()),
        words(count_for(inputs)) {
    memory.data = is_transposed ? memory.at(of_inputs.begin) + F::bytes_of(of_rows.begin)
                                : memory.at(of_rows.begin) + F::bytes_of(of_inputs.begin);
  }

  // `stride` counts the registers from one row to the next.
  void copy_along(Bits* to, int64_t stride) const {
    if (is_transposed) {
      copy_crosswise<true>(words, rows, to, stride);
    } else {
      copy_straight<false>(rows, words, to, stride);
    }
  }

  // Each word takes `stride` registers, whose lanes past the last row become zeros.
  void copy_across(Bits* to, int64_t stride) const {
    if (is_transposed) {
      copy_straight<true>(words, rows, to, stride);
    } else {
      copy_crosswise<false>(rows, words, to, stride);
    }
  }

  // kRun words of a line, which is dense in memory: one row, or if the matrix is transposed, one
  // word of every row.
  template <bool kTransposed>
  GLU_INLINE Two load(int64_t line, int64_t position) const {
    if constexpr (kTransposed) {
      const int64_t input = line * F::kPerWord;
      const char* from = memory.at(input) + F::bytes_of(position);
      const char* next = input + 1 < inputs ? from + memory.stride : nullptr;
      if (position + kRun <= rows) return F::words_across(Whole{}, from, next);
      return F::words_across(Part{F::bytes_of(rows - position)}, from, next);
    } else {
      const int64_t input = position * F::kPerWord;
      const char* from = memory.at(line) + F::bytes_of(input);
      if (input + kRun * F::kPerWord <= inputs) return F::words_along(Whole{}, from);
      return F::words_along(Part{F::bytes_of(inputs - input)}, from);
    }
  }

 private:
  template <bool kTransposed>
  void copy_straight(int64_t lines, int64_t length, Bits* to, int64_t stride) const {
    const Words self = *this;  // which no store can change
    for (int64_t line = 0; line < lines; ++line) {
      Bits* target = to + line * stride;
      for (int64_t position = 0; position < length; position += kRun) {
        const Two run = self.template load<kTransposed>(line, position);
        *target++ = run.first;
        if (position + kLanes<S> < length) *target++ = run.second;
      }
    }
  }

  template <bool kTransposed>
  void copy_crosswise(int64_t lines, int64_t length, Bits* to, int64_t stride) const {
    const Words self = *this;
    for (int64_t top = 0; top < lines; top += kLanes<S>) {
      for (int64_t position = 0; position < length; position += kRun) {
        Bits squares[2][kLanes<S>];
        for (int i = 0; i < kLanes<S>; ++i) {
          const Two run =
              top + i < lines ? self.template load<kTransposed>(top + i, position) : Two{};
          squares[0][i] = run.first;
          squares[1][i] = run.second;
        }
        for (int half = 0; half < 2; ++half) {
          Bits* target = to + (position + half * kLanes<S>)*stride + top / kLanes<S>;
          Pairs<S>::transpose(reinterpret_cast<char*>(squares[half]), kRegisterBytes,
                              reinterpret_cast<char*>(target), stride * kRegisterBytes);
        }
      }
    }
  }

  Rows memory;
  bool is_transposed;
  int64_t rows, inputs, words;
};

}  // namespace glu::cpu::GLU_ISA
