// A tensor as a pointer and strides.
#pragma once

#include <string_view>

#include "problem.h"

namespace glu::core {

constexpr int kMaxRank = 64;  // PyTorch's own limit
constexpr int kCpu = -1;

struct View {
  void* tensor = nullptr;  // the front end's handle; null where there is no tensor
  char* data = nullptr;    // null only where there are no elements
  DType dtype;
  int device;  // kCpu, or the index of a card
  int ndim;
  int64_t size[kMaxRank], stride[kMaxRank];  // strides in bytes

  View() {}  // leaves the arrays alone: they are large, and calls are short
  View(const View& other) { *this = other; }
  View& operator=(const View& other);

  bool is_given() const { return tensor != nullptr; }
  int64_t numel() const;
  bool same_shape(const View& other) const;
  bool same_dtype_and_device(const View& other) const;
  bool is_contiguous() const;
  // Whether the strides never grow from one dimension to the next, and none is 0.
  bool is_row_major() const;
  bool is_expanded() const;
  // Both may say true where the answer takes more thought, and never false wrongly.
  bool may_overlap_itself() const;
  bool may_overlap(const View& other) const;
  bool is(const View& other) const;
};

// How one tensor holds both gate and up.
enum class Layout { Separate, GateFirst, GateLast, Interleaved };

// False if no packed layout has this name.
bool find_layout(std::string_view name, Layout& layout);

// Makes `gate`, which is packed along `dim`, the gate's half, and `up` the other.
void split(Layout layout, int dim, View& gate, View& up);

}  // namespace glu::core
