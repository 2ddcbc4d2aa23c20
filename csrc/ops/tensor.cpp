#include "tensor.h"

#include <ATen/dlpack.h>

#include <algorithm>

#include "../cpu/launch.h"

namespace glu::ops {
namespace {

// These live as long as the process.
struct {
  const DLPackExchangeAPI* exchange;
  py::handle tensor_type, parameter_type, empty_like, new_empty, is_neg, requires_grad, float64,
      dtype_keyword;
} torch;

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool is_plain(py::handle object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(torch.tensor_type) || type.is(torch.parameter_type);
}

bool describe(py::handle tensor, View& view) {
  DLTensor dl;
  if (torch.exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &dl) != 0) {
    PyErr_Clear();
    return false;
  }
  const bool ieee = dl.dtype.code == kDLFloat && dl.dtype.bits >= 16;
  if (!ieee && dl.dtype.code != kDLBfloat) return false;
  if (dl.device.device_type != kDLCPU && dl.device.device_type != kDLCUDA) return false;
  if (dl.ndim > kMaxRank) return false;
  view.present = true;
  view.dtype = !ieee                 ? DType::BFloat16
               : dl.dtype.bits == 16 ? DType::Float16
               : dl.dtype.bits == 32 ? DType::Float32
                                     : DType::Float64;
  view.device = dl.device.device_type == kDLCPU ? kCpu : dl.device.device_id;
  view.data = dl.data ? static_cast<char*>(dl.data) + dl.byte_offset : nullptr;
  view.ndim = dl.ndim;
  for (int d = 0; d < dl.ndim; ++d) {
    view.size[d] = dl.shape[d];
    view.stride[d] = dl.strides[d] * size_of(view.dtype);
  }
  return view.data || view.numel() == 0;
}

py::object fresh(PyObject* result, View& view) {
  py::object tensor = checked(result);
  if (!describe(tensor, view))
    throw std::runtime_error("PyTorch allocated a tensor with no memory");
  if (view.device == kCpu) cpu::advise_huge_pages(view.data, view.numel() * size_of(view.dtype));
  return tensor;
}

const char* end_of(const View& view) {
  const char* end = view.data + size_of(view.dtype);
  for (int d = 0; d < view.ndim; ++d) end += (view.size[d] - 1) * view.stride[d];
  return end;
}

}  // namespace

void import_torch() {
  const py::module_ module = py::module_::import("torch");
  const auto keep = [](py::object value) { return value.release(); };
  torch.tensor_type = keep(module.attr("Tensor"));
  torch.parameter_type = keep(module.attr("nn").attr("Parameter"));
  torch.empty_like = keep(module.attr("empty_like"));
  torch.new_empty = keep(torch.tensor_type.attr("new_empty"));
  torch.is_neg = keep(torch.tensor_type.attr("is_neg"));
  torch.requires_grad = PyUnicode_InternFromString("requires_grad");
  torch.float64 = keep(module.attr("float64"));
  torch.dtype_keyword = keep(py::make_tuple("dtype"));
  torch.exchange = torch.tensor_type.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
  if (torch.exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    throw py::import_error(
        "this PyTorch has another version of DLPack; rebuild glu_ext against it");
  }
}

void* current_stream(int device) {
  void* stream = nullptr;
  if (torch.exchange->current_work_stream(kDLCUDA, device, &stream)) throw py::error_already_set();
  return stream;
}

bool any_requires_grad(PyObject* const* objects, size_t count) {
  return std::any_of(objects, objects + count, [](PyObject* object) {
    return is_plain(object) &&
           checked(PyObject_GetAttr(object, torch.requires_grad.ptr())).ptr() == Py_True;
  });
}

py::object empty_like(py::handle tensor, View& view) {
  return fresh(PyObject_CallOneArg(torch.empty_like.ptr(), tensor.ptr()), view);
}

py::object new_empty(py::handle tensor, const int64_t* size, int ndim, View& view, bool float64) {
  py::tuple shape(ndim);
  for (int d = 0; d < ndim; ++d)
    PyTuple_SET_ITEM(shape.ptr(), d, py::int_(size[d]).release().ptr());
  PyObject* arguments[] = {tensor.ptr(), shape.ptr(), torch.float64.ptr()};
  PyObject* keywords = float64 ? torch.dtype_keyword.ptr() : nullptr;
  return fresh(PyObject_Vectorcall(torch.new_empty.ptr(), arguments, 2, keywords), view);
}

View& View::operator=(const View& other) {
  data = other.data;
  present = other.present;
  if (!present) return *this;
  dtype = other.dtype;
  device = other.device;
  ndim = other.ndim;
  std::copy_n(other.size, ndim, size);
  std::copy_n(other.stride, ndim, stride);
  return *this;
}

bool View::read(py::handle tensor) {
  if (tensor.is_none()) return true;
  if (!is_plain(tensor) || !describe(tensor, *this)) return false;
  // DLPack drops the bit by which PyTorch negates a view lazily.
  return checked(PyObject_CallOneArg(torch.is_neg.ptr(), tensor.ptr())).ptr() == Py_False;
}

int64_t View::numel() const {
  int64_t count = 1;
  for (int d = 0; d < ndim; ++d) count *= size[d];
  return count;
}

bool View::same_shape(const View& other) const {
  return std::equal(size, size + ndim, other.size, other.size + other.ndim);
}

bool View::is_contiguous() const {
  int64_t expected = size_of(dtype);
  for (int d = ndim - 1; d >= 0; expected *= size[d--]) {
    if (size[d] > 1 && stride[d] != expected) return false;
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

}  // namespace glu::ops
