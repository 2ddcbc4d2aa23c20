// The tensors of the MLP, as the kernels take them.
#pragma once

#include "device.h"

namespace glu::ops {

// A tensor as rows that are dense and evenly spaced. Its leading dimensions count as one.
struct Matrix {
  View view;
  int64_t rows = 1, columns = 0, stride = 0;

  bool read(py::handle tensor) {
    if (!view.read(tensor) || !view.present || view.ndim == 0 || !has_kernels(view.device))
      return false;
    columns = view.size[view.ndim - 1];
    stride = columns * size_of(view.dtype);
    if (columns > 1 && view.stride[view.ndim - 1] != size_of(view.dtype)) return false;
    for (int d = view.ndim - 2; d >= 0; rows *= view.size[d--]) {
      if (view.size[d] == 1 || !view.numel()) continue;
      if (rows == 1) stride = view.stride[d];
      if (view.stride[d] != rows * stride) return false;
    }
    // The CUDA kernels count in 32 bits, and load 16 bytes at a time.
    const bool aligned = (reinterpret_cast<uintptr_t>(view.data) | stride | columns * 2) % 16 == 0;
    return columns && std::max(rows, columns) < 1 << 30 && (view.device == kCpu || aligned);
  }

  bool goes_with(const View& other) const {
    return view.dtype == other.dtype && view.device == other.device;
  }

  bool read_weight(py::handle tensor, const Matrix& x, int64_t inputs) {
    return read(tensor) && view.ndim == 2 && rows && goes_with(x.view) && columns == inputs;
  }

  operator Projection::Matrix() const { return {view.data, stride}; }
};

}  // namespace glu::ops
