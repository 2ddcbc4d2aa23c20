// What the core needs from a front end. A host serves one call, and owns the tensors that it makes.
#pragma once

#include "view.h"

namespace glu::core {

// Of one call: the gradients of a layer's seven tensors.
constexpr int kMostResults = 7;

class Host {
 public:
  // A contiguous tensor with the device and dtype of `like`.
  virtual void empty(const View& like, const int64_t* size, int ndim, View& result) = 0;
  // A dense tensor with the shape and order of the whole tensor behind `like`.
  virtual void empty_like(const View& like, View& result) = 0;
  // The same for `like` itself, which may be a part of its tensor, and with another dtype.
  virtual void empty_in_order_of(const View& like, DType dtype, View& result) = 0;

  // Kernels run between these two, which are not nested. A long one keeps this thread busy for
  // long enough that others should be let in. One with a name is shown to the profiler.
  virtual void begin_kernel(const char* name, bool is_long) = 0;
  virtual void end_kernel() = 0;

 protected:
  ~Host() = default;
};

class KernelScope {
 public:
  KernelScope(Host& caller, const char* name, bool is_long) : host(caller) {
    host.begin_kernel(name, is_long);
  }
  ~KernelScope() { host.end_kernel(); }

 private:
  Host& host;
};

}  // namespace glu::core
