// Python's tensors as views, and the host that allocates by calling PyTorch. Tensors are read
// through DLPack's C exchange API, which is the same in every PyTorch from 2.10 on and takes 20 ns.
#pragma once

#include <pybind11/pybind11.h>

#include "../core/host.h"

namespace glu::python {

namespace py = pybind11;
using core::View;

constexpr const char* kDTypeNames[] = {"float32", "bfloat16", "float16", "float64"};

// Looks up what this file needs of PyTorch. Call it once, first.
void import_torch();
// Tells where to find whether PyTorch's profiler is on. Until then every kernel is announced to it.
void watch_profiler_flag(py::dict variables, py::str name);
void set_out_of_memory_error(const char* message);

// False unless `tensor` is None, or a plain dense floating-point tensor with memory behind it.
bool read(py::handle tensor, View& view);
// The tensor behind `view`, or None.
py::object tensor_of(const View& view);

bool are_readable(PyObject* const* objects, size_t count);
// Looks at the plain tensors among `objects`: the kernels decline all others anyway.
bool any_requires_grad(PyObject* const* objects, size_t count);

class Host final : public core::Host {
 public:
  void empty(const View& like, const int64_t* size, int ndim, View& result) override;
  void empty_like(const View& like, View& result) override;
  void empty_in_order_of(const View& like, DType dtype, View& result) override;
  void begin_kernel(const char* name, bool is_long) override;
  void end_kernel() override;

 private:
  void own(PyObject* tensor, View& view);

  py::object made[core::kMostResults];
  size_t count = 0;
  void* profiler_event = nullptr;
  PyThreadState* released = nullptr;
};

}  // namespace glu::python
