// What the core needs from a front end. A host serves one call, and owns the tensors that it makes.
#pragma once

#include "view.h"

namespace glu::core {

class Host {
 public:
  // A contiguous tensor with the device and dtype of `like`.
  virtual void empty(const View& like, const int64_t* size, int ndim, View& result) = 0;
  virtual void empty_float64(const View& like, const int64_t* size, int ndim, View& result) = 0;
  // A dense tensor with the shape and order of the whole tensor behind `like`.
  virtual void empty_like(const View& like, View& result) = 0;

  virtual void fill_with_zeros(const View& tensor) = 0;
  // Adds `parts` up along the dimensions in which `target`, a view of its tensor, has size 1.
  virtual void sum_into(const View& parts, const View& target) = 0;

  virtual void* current_stream(int device) = 0;

  // Kernels run between these two, which are not nested. A long one keeps this thread busy for
  // long enough that others should be let in.
  virtual void begin_kernel(const char* name, bool is_long) = 0;
  virtual void end_kernel() = 0;

 protected:
  ~Host() = default;
};

}  // namespace glu::core
