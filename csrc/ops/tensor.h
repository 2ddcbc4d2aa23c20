// Python tensors as pointers and strides. They are read through DLPack's C exchange API, which is
// the same in every PyTorch from 2.10 on and takes some 20 ns, and allocated by calling PyTorch.
#pragma once

#include <pybind11/pybind11.h>

#include "../problem.h"

namespace glu::ops {

namespace py = pybind11;

constexpr int kMaxRank = 64;  // PyTorch's own limit
constexpr int kCpu = -1;

struct View {
  char* data = nullptr;  // null only where there are no elements
  bool present = false;
  DType dtype;
  int device;  // kCpu, or the index of a card
  int ndim;
  int64_t size[kMaxRank], stride[kMaxRank];  // strides in bytes

  View() {}  // leaves the arrays alone: they are large, and calls are short
  View(const View& other) { *this = other; }
  View& operator=(const View& other);

  // False unless `tensor` is None, or a plain dense floating-point tensor with memory behind it.
  bool read(py::handle tensor);

  int64_t numel() const;
  bool same_shape(const View& other) const;
  bool is_contiguous() const;
  // Whether the strides never grow from one dimension to the next, and none is 0.
  bool is_row_major() const;
  bool is_expanded() const;
  // Both may say true where the answer takes more thought, and never false wrongly.
  bool may_overlap_itself() const;
  bool may_overlap(const View& other) const;
  bool is(const View& other) const;
};

// Looks up what this file needs of PyTorch. Call it once, first.
void import_torch();
void* current_stream(int device);
// Looks at the plain tensors among `objects`: the kernels decline all others anyway.
bool any_requires_grad(PyObject* const* objects, size_t count);

// New tensors, each with its view.
py::object empty_like(py::handle tensor, View& view);
py::object new_empty(py::handle tensor, const int64_t* size, int ndim, View& view,
                     bool float64 = false);

}  // namespace glu::ops
