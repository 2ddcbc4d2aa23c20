// Converts between the four floating-point types.
#pragma once

#include "../kernels.h"
#include "memory.h"

namespace glu::cpu::GLU_ISA {

// Converts `count` dense elements: at most kTile, between a 16-bit type and double.
template <class From, class To>
void convert(const void* source, void* target, int64_t count) {
  const char* from = static_cast<const char*>(source);
  char* to = static_cast<char*>(target);
  if constexpr (std::is_same_v<Wide<From>, Wide<To>>) {
    constexpr int64_t kStep = Lanes<Wide<To>, 2>::size, kFrom = sizeof(From), kTo = sizeof(To);
    int64_t i = 0;
    for (; i + kStep <= count; i += kStep) {
      store_in_order<To>(Whole{}, to + i * kTo, load_in_order<From, 2>(Whole{}, from + i * kFrom));
    }
    if (i == count) return;
    const auto rest = load_in_order<From, 2>(Part{(count - i) * kFrom}, from + i * kFrom);
    store_in_order<To>(Part{(count - i) * kTo}, to + i * kTo, rest);
  } else if constexpr (sizeof(From) == 2 || sizeof(To) == 2) {
    alignas(64) float floats[kTile];
    convert<From, float>(from, floats, count);
    convert<float, To>(floats, to, count);
  } else {
    for (int64_t i = 0; i < count; ++i) {
      reinterpret_cast<To*>(to)[i] = reinterpret_cast<const From*>(from)[i];
    }
  }
}

}  // namespace glu::cpu::GLU_ISA
