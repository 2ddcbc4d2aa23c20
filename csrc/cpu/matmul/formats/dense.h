// Weights in the dtype of the inputs, one after another along each row.
//
// A format tells the kernels how to load its weights, pack the inputs to match and multiply the
// two. The few-token kernel multiplies registers: one of stored weights covers kStep inputs, which
// take kParts registers once packed. The many-token kernel multiplies words, which are as wide as a
// sum and hold kPerWord weights or inputs.
#pragma once

#include "../../simd/memory.h"

namespace glu::cpu::GLU_ISA {

template <class T>
struct Dense {
  using Value = T;  // of inputs, biases and results
  using Sums = Register<Wide<T>>;

#if defined(__AVX512BF16__)
  static constexpr bool kBecomesFloat = std::is_same_v<T, Float16>;
#else
  static constexpr bool kBecomesFloat = sizeof(T) == 2;
#endif
  static constexpr int64_t kStep = kRegisterBytes / sizeof(T);
  static constexpr int kParts = kBecomesFloat ? 2 : 1;

  // What the weights of `inputs` inputs take in a row.
  static constexpr int64_t bytes_of(int64_t inputs) { return inputs * sizeof(T); }

  // Writes a token to every `spacing`-th register, with zeros after its end.
  static void pack(const char* token, int64_t inputs, Bits* to, int64_t spacing) {
    const int64_t bytes = inputs * sizeof(T);
    for (int64_t at = 0; at < bytes; at += kRegisterBytes) {
      const Bits stored = Part{bytes - at}.load(token + at, 0);
      for (int part = 0; part < kParts; ++part) {
        *to = part_of(stored, part);
        to += spacing;
      }
    }
  }

  template <class Access>
  static GLU_INLINE Bits load(Access access, const char* from, int part) {
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<T, Float16> && std::is_same_v<Access, Whole>) {
      // Converting straight from memory saves the shuffle that takes a register apart.
      const auto* halves = reinterpret_cast<const __m256i*>(from);
      return Bits(_mm512_cvtph_ps(_mm256_loadu_si256(halves + part)));
    }
#endif
    return part_of(access.load(from, 0), part);
  }

  static GLU_INLINE Sums accumulate(Sums sums, Bits weights, Bits inputs) {
#if defined(__AVX512BF16__)
    if constexpr (std::is_same_v<T, BFloat16>) {
      return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
    }
#endif
    return fused(Sums(weights), Sums(inputs), sums);
  }

  static constexpr int kPerWord = kBecomesFloat ? 1 : sizeof(Wide<T>) / sizeof(T);
  static constexpr bool kIsStoredAsWords = !kBecomesFloat;

  // Two registers of words, from values that follow one another in a sum.
  template <class Access>
  static GLU_INLINE Two words_along(Access access, const char* from) {
    if constexpr (kBecomesFloat) {
      const auto floats = load_in_order<T, 2>(access, from);
      return {Bits(floats.r[0]), Bits(floats.r[1])};
    } else {
      return {access.load(from, 0), access.load(from, 1)};
    }
  }

  // Two registers of words, each for another sum. `next` has the second value of each word, if a
  // word has two; it is null past the last input.
  template <class Access>
  static GLU_INLINE Two words_across(Access access, const char* from, const char* next) {
    if constexpr (kPerWord == 2) {
      return Pairs<T>::zip({access.load(from, 0), next ? access.load(next, 0) : Bits{}});
    } else {
      return words_along(access, from);
    }
  }

  // The results of two neighbouring outputs, rounded to T, as 2 / kPerWord registers of words.
  static GLU_INLINE Two words_of_results(Sums first, Sums second) {
    const Two results{Bits(first), Bits(second)};
    if constexpr (kBecomesFloat) return widen(T{}, narrow(T{}, results));
    if constexpr (kPerWord == 2) return {narrow(T{}, results), Bits{}};
    return results;
  }

 private:
  static GLU_INLINE Bits part_of(Bits stored, int part) {
    if constexpr (kBecomesFloat) return part ? widen(T{}, stored).second : widen(T{}, stored).first;
    return stored;
  }
};

}  // namespace glu::cpu::GLU_ISA
