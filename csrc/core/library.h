// PyTorch's allocator and operators, on any device, through its stable C interface.
#pragma once

#include <memory>
#include <stdexcept>

#include "stable_abi.h"
#include "view.h"

namespace glu::core {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// False unless `tensor` is a dense floating-point one, on a CPU or a card, with memory behind it.
bool describe(AtenTensorHandle tensor, View& view);

// A reference to a tensor, or to none.
class Owned {
 public:
  Owned() = default;
  explicit Owned(AtenTensorHandle taken) : handle(taken) {}
  // A new contiguous tensor.
  Owned(int device, DType dtype, const int64_t* size, int ndim);

  explicit operator bool() const { return bool(handle); }
  AtenTensorHandle get() const { return handle.get(); }
  AtenTensorHandle release() { return handle.release(); }
  View view() const;

 private:
  struct Deleter {
    void operator()(AtenTensorHandle tensor) const { aoti_torch_delete_tensor_object(tensor); }
  };
  std::unique_ptr<AtenTensorOpaque, Deleter> handle;
};

// These go by the views' pointers and strides alone. Autograd and autocast take no part.
namespace library {

// A dense tensor with the shape and order of `like`.
Owned empty_like(const View& like, DType dtype);
void fill_with_zeros(const View& target);
void copy(const View& source, const View& target);
// Adds `parts` up along the dimensions in which `target` has size 1.
void sum_into(const View& parts, const View& target);
// out = x weight^T + addend, which may be a bias, `out` itself or null.
void linear(const View& x, const View& weight, const View* addend, const View& out);

}  // namespace library
}  // namespace glu::core
