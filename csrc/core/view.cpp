#include "view.h"

#include <algorithm>

namespace glu::core {
namespace {

const char* end_of(const View& view) {
  const char* end = view.data + size_of(view.dtype);
  for (int d = 0; d < view.ndim; ++d) end += (view.size[d] - 1) * view.stride[d];
  return end;
}

}  // namespace

View& View::operator=(const View& other) {
  data = other.data;
  tensor = other.tensor;
  if (!is_given()) return *this;
  dtype = other.dtype;
  device = other.device;
  ndim = other.ndim;
  std::copy_n(other.size, ndim, size);
  std::copy_n(other.stride, ndim, stride);
  return *this;
}

int64_t View::numel() const {
  int64_t count = 1;
  for (int d = 0; d < ndim; ++d) count *= size[d];
  return count;
}

bool View::same_shape(const View& other) const {
  return std::equal(size, size + ndim, other.size, other.size + other.ndim);
}

bool View::same_dtype_and_device(const View& other) const {
  return dtype == other.dtype && device == other.device;
}

bool View::is_contiguous() const {
  int64_t expected = size_of(dtype);
  for (int d = ndim - 1; d >= 0; --d) {
    if (size[d] > 1 && stride[d] != expected) return false;
    expected *= size[d];
  }
  return true;
}

bool View::is_row_major() const {
  int64_t inner = 0;
  for (int d = ndim - 1; d >= 0; --d) {
    if (size[d] == 1) continue;
    if (stride[d] <= inner) return false;
    inner = stride[d];
  }
  return true;
}

bool View::is_expanded() const {
  for (int d = 0; d < ndim; ++d) {
    if (size[d] > 1 && stride[d] == 0) return true;
  }
  return false;
}

bool View::may_overlap_itself() const {
  for (int d = 0; d < ndim; ++d) {
    int64_t reach = 0;  // of the dimensions with finer strides
    for (int e = 0; e < ndim; ++e) {
      if (e != d && stride[e] <= stride[d]) reach += (size[e] - 1) * stride[e];
    }
    if (size[d] > 1 && stride[d] <= reach) return true;
  }
  return false;
}

bool View::may_overlap(const View& other) const {
  return data && other.data && data < end_of(other) && other.data < end_of(*this);
}

bool View::is(const View& other) const {
  if (data != other.data || dtype != other.dtype || !same_shape(other)) return false;
  for (int d = 0; d < ndim; ++d) {
    if (size[d] > 1 && stride[d] != other.stride[d]) return false;
  }
  return true;
}

bool find_layout(std::string_view name, Layout& layout) {
  layout = Layout::Separate;
  if (name == "gate_first") layout = Layout::GateFirst;
  if (name == "gate_last") layout = Layout::GateLast;
  if (name == "interleaved") layout = Layout::Interleaved;
  return layout != Layout::Separate;
}

void split(Layout layout, int dim, View& gate, View& up) {
  gate.size[dim] /= 2;
  const int64_t step = gate.stride[dim], width = gate.size[dim];
  if (layout == Layout::Interleaved) gate.stride[dim] *= 2;
  up = gate;
  if (!gate.data) return;
  if (layout == Layout::Interleaved) up.data += step;
  if (layout == Layout::GateFirst) up.data += width * step;
  if (layout == Layout::GateLast) gate.data += width * step;
}

}  // namespace glu::core
