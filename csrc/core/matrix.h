// The MLP's tensors as the products' kernels take them.
#pragma once

#include <algorithm>

#include "device.h"

namespace glu::core {

// A tensor as rows that are dense and evenly spaced. Its leading dimensions count as one.
struct Matrix {
  int64_t rows = 1, columns = 0;
  Rows memory{};

  // False if `view` is no such thing, or is on a device with no kernels.
  bool read(const View& view) {
    if (!view.is_given() || view.ndim == 0 || !has_kernels(view.device)) return false;
    const int last = view.ndim - 1;
    columns = view.size[last];
    memory = {view.data, columns * size_of(view.dtype)};
    if (columns > 1 && view.stride[last] != size_of(view.dtype)) return false;
    const bool is_empty = view.numel() == 0;
    for (int d = last - 1; d >= 0; --d) {
      if (view.size[d] > 1 && !is_empty) {
        if (rows == 1) memory.stride = view.stride[d];
        if (view.stride[d] != rows * memory.stride) return false;
      }
      rows *= view.size[d];
    }
    // The CUDA kernels count in 32 bits, and load 16 bytes at a time.
    const bool aligned =
        (reinterpret_cast<uintptr_t>(view.data) | memory.stride | columns * 2) % 16 == 0;
    return columns && std::max(rows, columns) < 1 << 30 && (view.device == kCpu || aligned);
  }

  // The same for a weight that is to multiply `inputs` values with the dtype and device of `x`.
  bool read_weight(const View& view, const View& x, int64_t inputs) {
    return read(view) && view.ndim == 2 && rows && view.same_dtype_and_device(x) &&
           columns == inputs;
  }

  Weight as_weight() const { return {Format::Dense, memory, {}, {}, 0}; }
};

// A weight and its bias, if it has one.
struct Linear {
  View weight, bias;
};

// Gate's and up's projections. Unless they are separate, `gate` holds both and `up` is not given.
struct Branches {
  Linear gate, up;
  Layout layout;
};

}  // namespace glu::core
