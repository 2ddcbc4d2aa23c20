#include "host.h"

#include <ATen/dlpack.h>

#include <algorithm>

#include "../core/device.h"
#include "../core/stable_abi.h"
#include "../cpu/launch.h"

namespace glu::python {
namespace {

using core::kCpu;

// These live as long as the process.
struct {
  const DLPackExchangeAPI* exchange;
  py::handle tensor_type, parameter_type, empty_like, new_empty, is_neg, storage_offset,
      requires_grad, dtypes[4], out_of_memory, profiler_variables, profiler_flag;
} torch;

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::handle handle_of(const View& view) { return static_cast<PyObject*>(view.tensor); }

bool is_plain(py::handle object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(torch.tensor_type) || type.is(torch.parameter_type);
}

bool read_dtype(DLDataType given, DType& dtype) {
  if (given.code == kDLBfloat) {
    dtype = DType::BFloat16;
    return true;
  }
  dtype = given.bits == 16 ? DType::Float16 : given.bits == 32 ? DType::Float32 : DType::Float64;
  return given.code == kDLFloat && given.bits >= 16;
}

bool describe(py::handle tensor, View& view) {
  DLTensor dl;
  if (torch.exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &dl) != 0) {
    PyErr_Clear();
    return false;
  }
  if (!read_dtype(dl.dtype, view.dtype) || dl.ndim > core::kMaxRank) return false;
  if (dl.device.device_type != kDLCPU && dl.device.device_type != kDLCUDA) return false;
  view.tensor = tensor.ptr();
  view.device = dl.device.device_type == kDLCPU ? kCpu : dl.device.device_id;
  view.data = dl.data ? static_cast<char*>(dl.data) + dl.byte_offset : nullptr;
  view.ndim = dl.ndim;
  for (int d = 0; d < dl.ndim; ++d) {
    view.size[d] = dl.shape[d];
    view.stride[d] = dl.strides[d] * size_of(view.dtype);
  }
  return view.data || view.numel() == 0;
}

// A view into a ZeroTensor, or into a storage that has been freed, points at null plus its offset.
bool points_into_nothing(const View& view) {
  constexpr uintptr_t kBeyondAnyOffset = uintptr_t{1} << 42;  // and below most real addresses
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  if (address >= kBeyondAnyOffset || view.numel() == 0) return false;
  const py::object offset =
      checked(PyObject_CallOneArg(torch.storage_offset.ptr(), handle_of(view).ptr()));
  return address == offset.cast<uintptr_t>() * size_of(view.dtype);
}

py::tuple tuple_of(const int64_t* values, int count, int64_t unit) {
  py::tuple tuple(count);
  for (int i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, py::int_(values[i] / unit).release().ptr());
  }
  return tuple;
}

// Operators call this too, without the GIL, which PyTorch needs only to report a failure.
void* stream_of(int device) {
  void* stream = nullptr;
  if (torch.exchange->current_work_stream(kDLCUDA, device, &stream)) {
    throw std::runtime_error("PyTorch has no stream for this card");
  }
  return stream;
}

bool is_profiling() {
  if (!torch.profiler_variables) return true;
  return PyDict_GetItem(torch.profiler_variables.ptr(), torch.profiler_flag.ptr()) != Py_False;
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
  torch.storage_offset = keep(torch.tensor_type.attr("storage_offset"));
  torch.requires_grad = PyUnicode_InternFromString("requires_grad");
  for (size_t i = 0; i < std::size(kDTypeNames); ++i) {
    torch.dtypes[i] = keep(module.attr(kDTypeNames[i]));
  }
  torch.out_of_memory = keep(module.attr("OutOfMemoryError"));
  torch.exchange = torch.tensor_type.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
  if (torch.exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    throw py::import_error(
        "this PyTorch has another version of DLPack; rebuild glu_ext against it");
  }
  core::current_stream = stream_of;
}

void watch_profiler_flag(py::dict variables, py::str name) {
  torch.profiler_variables = variables.release();
  torch.profiler_flag = name.release();
}

void set_out_of_memory_error(const char* message) {
  PyErr_SetString(torch.out_of_memory.ptr(), message);
}

bool read(py::handle tensor, View& view) {
  if (tensor.is_none()) return true;
  if (!is_plain(tensor) || !describe(tensor, view) || points_into_nothing(view)) return false;
  // DLPack drops the bit by which PyTorch negates a view lazily.
  return checked(PyObject_CallOneArg(torch.is_neg.ptr(), tensor.ptr())).ptr() == Py_False;
}

py::object tensor_of(const View& view) {
  return py::reinterpret_borrow<py::object>(view.is_given() ? handle_of(view) : Py_None);
}

bool are_readable(PyObject* const* objects, size_t count) {
  View view;
  return std::all_of(objects, objects + count, [&](PyObject* each) { return read(each, view); });
}

bool any_requires_grad(PyObject* const* objects, size_t count) {
  return std::any_of(objects, objects + count, [](PyObject* object) {
    return is_plain(object) &&
           checked(PyObject_GetAttr(object, torch.requires_grad.ptr())).ptr() == Py_True;
  });
}

void Host::own(PyObject* tensor, View& view) {
  py::object owned = checked(tensor);
  if (count == std::size(made)) throw std::logic_error("a call made too many tensors");
  if (!describe(owned, view)) throw std::runtime_error("PyTorch allocated a tensor with no memory");
  if (view.device == kCpu) cpu::advise_huge_pages(view.data, view.numel() * size_of(view.dtype));
  made[count++] = std::move(owned);
}

void Host::empty(const View& like, const int64_t* size, int ndim, View& result) {
  const py::tuple shape = tuple_of(size, ndim, 1);
  PyObject* arguments[] = {handle_of(like).ptr(), shape.ptr()};
  own(PyObject_Vectorcall(torch.new_empty.ptr(), arguments, 2, nullptr), result);
}

void Host::empty_like(const View& like, View& result) {
  own(PyObject_CallOneArg(torch.empty_like.ptr(), handle_of(like).ptr()), result);
}

void Host::empty_in_order_of(const View& like, DType dtype, View& result) {
  const py::object model = handle_of(like).attr("as_strided")(
      tuple_of(like.size, like.ndim, 1), tuple_of(like.stride, like.ndim, size_of(like.dtype)));
  own(torch.empty_like(model, py::arg("dtype") = torch.dtypes[int(dtype)]).release().ptr(), result);
}

void Host::begin_kernel(const char* name, bool is_long) {
  if (name && is_profiling()) {
    AtenRecordFunctionHandle event = nullptr;
    if (aoti_record_function_start(name, nullptr, nullptr, 0, &event) == 0) profiler_event = event;
  }
  if (is_long) released = PyEval_SaveThread();
}

void Host::end_kernel() {
  if (released) PyEval_RestoreThread(std::exchange(released, nullptr));
  if (profiler_event) {
    aoti_record_function_end(
        static_cast<AtenRecordFunctionHandle>(std::exchange(profiler_event, nullptr)));
  }
}

}  // namespace glu::python
