// The tensors of a matrix product.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "job.h"
#include "library.h"

namespace glu::core {

struct Matrix {
  char* data;
  int64_t rows, columns;
  int64_t row_stride, column_stride;  // in bytes
  DType dtype;
  int device;

  // The leading dimensions of `view` count as one, so a vector is a row. Nothing, if its rows are
  // not evenly spaced.
  static std::optional<Matrix> of(const View& view) {
    const int last = view.ndim - 1;
    const int64_t columns = view.size[last], element = size_of(view.dtype);
    Matrix matrix{view.data, 1, columns, columns * element, element, view.dtype, view.device};
    const bool is_empty = view.numel() == 0;
    if (columns > 1 && !is_empty) matrix.column_stride = view.stride[last];
    for (int d = last - 1; d >= 0; --d) {
      if (view.size[d] > 1 && !is_empty) {
        if (matrix.rows == 1) matrix.row_stride = view.stride[d];
        if (view.stride[d] != matrix.rows * matrix.row_stride) return std::nullopt;
      }
      matrix.rows *= view.size[d];
    }
    return matrix;
  }

  Matrix transposed() const {
    return {data, columns, rows, column_stride, row_stride, dtype, device};
  }

  // The rows from `top` on, `most` at most.
  Matrix rows_from(int64_t top, int64_t most) const {
    Matrix part = *this;
    part.data += top * row_stride;
    part.rows = lesser(most, rows - top);
    return part;
  }

  // Gate's and up's columns.
  std::pair<Matrix, Matrix> halves(Layout layout) const {
    View gate = view(), up;
    split(layout, 1, gate, up);
    return {*of(gate), *of(up)};
  }

  bool has_dense_rows() const { return columns == 1 || column_stride == size_of(dtype); }
  bool is_contiguous() const { return has_dense_rows() && row_stride == columns * size_of(dtype); }
  // Whether a kernel is to read it column by column.
  bool is_transposed() const {
    return !has_dense_rows() || (columns == 1 && rows > 1 && row_stride == size_of(dtype));
  }
  // The rows, or if it is transposed the columns.
  Rows lines() const { return {data, is_transposed() ? column_stride : row_stride}; }

  // Whether the device's kernels can read those lines.
  bool is_dense() const {
    if (columns == 0 || !(has_dense_rows() || transposed().has_dense_rows())) return false;
    // The CUDA kernels count in 32 bits, and load 16 bytes at a time.
    const auto address = reinterpret_cast<uintptr_t>(data);
    return device == kCpu ||
           ((address | row_stride | columns * 2) % 16 == 0 && std::max(rows, columns) < 1 << 30);
  }

  // With no tensor behind it, so nothing can be allocated like it.
  View view() const {
    static char no_tensor;
    View view;
    view.tensor = &no_tensor;
    view.data = data;
    view.dtype = dtype;
    view.device = device;
    view.ndim = 2;
    view.size[0] = rows;
    view.size[1] = columns;
    view.stride[0] = row_stride;
    view.stride[1] = column_stride;
    return view;
  }
};

// A matrix that is freed at the end of its scope.
struct Temporary {
  // With the dtype and device of `like`.
  Temporary(const Matrix& like, int64_t rows, int64_t columns) {
    const int64_t size[] = {rows, columns};
    memory = Owned(like.device, like.dtype, size, 2);
    matrix = *Matrix::of(memory.view());
  }

  Owned memory;
  Matrix matrix;
};

// A tensor as a dense row for each token, copied if it has to be.
struct Tokens {
  explicit Tokens(const View& view) {
    std::optional<Matrix> found = Matrix::of(view);
    if (!found || !found->has_dense_rows()) {
      copy = Owned(view.device, view.dtype, view.size, view.ndim);
      library::copy(view, copy.view());
      found = Matrix::of(copy.view());
    }
    matrix = *found;
  }

  Owned copy;
  Matrix matrix;
};

// A weight, with a row for each output, and its bias as one row.
struct Projection {
  Matrix weight;
  std::optional<Matrix> bias = std::nullopt;
};

}  // namespace glu::core
