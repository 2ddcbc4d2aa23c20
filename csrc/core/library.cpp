#include "library.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <string>
#include <vector>

#include "../cpu/launch.h"

// What the last failed call threw. PyTorch has it from 2.13 on; before that it only prints it.
extern "C" __attribute__((weak, visibility("default"))) const char*
torch_exception_get_what_without_backtrace();

namespace glu::core {
namespace {

namespace stable = torch::stable;

// By DType.
const int32_t kDTypeCodes[] = {aoti_torch_dtype_float32(), aoti_torch_dtype_bfloat16(),
                               aoti_torch_dtype_float16(), aoti_torch_dtype_float64()};
constexpr stable::ScalarType kScalarTypes[] = {
    stable::ScalarType::Float, stable::ScalarType::BFloat16, stable::ScalarType::Half,
    stable::ScalarType::Double};

int32_t type_of(int device) {
  return device == kCpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
}

[[noreturn]] void fail_to_allocate(int device) {
  // Tools that look for the largest batch know a card's error by its first words.
  throw OutOfMemory(std::string(device == kCpu ? "" : "CUDA out of memory. ") +
                    "glu_ext ran out of memory for a tensor");
}

[[noreturn]] void fail_to_multiply(int device) {
  if (!torch_exception_get_what_without_backtrace) {
    throw std::runtime_error("PyTorch's matrix product failed, and has printed the cause");
  }
  const std::string cause = torch_exception_get_what_without_backtrace();
  for (const char* sign : {"out of memory", "allocate memory", "bad_alloc"}) {
    if (cause.find(sign) != std::string::npos) fail_to_allocate(device);
  }
  throw std::runtime_error(cause);
}

// A tensor on the view's memory, which it doesn't own.
stable::Tensor tensor_on(const View& view) {
  int64_t strides[kMaxRank];
  for (int d = 0; d < view.ndim; ++d) strides[d] = view.stride[d] / size_of(view.dtype);
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      view.numel() ? view.data : nullptr, view.ndim, view.size, strides, 0,
      kDTypeCodes[int(view.dtype)], type_of(view.device), view.device, &handle));
  return stable::Tensor(handle);
}

// An operator of ATen that has one result, or null if it fails.
template <class... Arguments>
Owned call(const char* name, const char* overload, const Arguments&... arguments) {
  StableIValue stack[] = {stable::detail::from(arguments)...};
  if (torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION) != 0) return {};
  return Owned(stable::detail::to<AtenTensorHandle>(stack[0]));
}

}  // namespace

bool describe(AtenTensorHandle tensor, View& view) {
  int32_t layout, dtype, device_type, device_index;
  int64_t ndim, offset, *size, *stride;
  void* data;
  if (aoti_torch_get_layout(tensor, &layout) || layout != aoti_torch_layout_strided() ||
      aoti_torch_get_dtype(tensor, &dtype) || aoti_torch_get_device_type(tensor, &device_type) ||
      aoti_torch_get_device_index(tensor, &device_index) || aoti_torch_get_dim(tensor, &ndim) ||
      aoti_torch_get_sizes(tensor, &size) || aoti_torch_get_strides(tensor, &stride) ||
      aoti_torch_get_storage_offset(tensor, &offset) ||
      torch_get_const_data_ptr(tensor, const_cast<const void**>(&data))) {
    return false;
  }
  const int32_t* code = std::find(std::begin(kDTypeCodes), std::end(kDTypeCodes), dtype);
  view.device = device_type == aoti_torch_device_type_cpu() ? kCpu : std::max(device_index, 0);
  if (code == std::end(kDTypeCodes) || device_type != type_of(view.device) || ndim > kMaxRank) {
    return false;
  }
  view.tensor = tensor;
  view.data = static_cast<char*>(data);
  view.dtype = DType(code - kDTypeCodes);
  view.ndim = ndim;
  for (int d = 0; d < ndim; ++d) {
    view.size[d] = size[d];
    view.stride[d] = stride[d] * size_of(view.dtype);
  }
  // A view into a storage that has been freed points at null plus its offset.
  return view.numel() == 0 || reinterpret_cast<intptr_t>(data) != offset * size_of(view.dtype);
}

Owned::Owned(int device, DType dtype, const int64_t* size, int ndim) {
  int64_t strides[kMaxRank], elements = 1;
  for (int d = ndim - 1; d >= 0; --d) {
    strides[d] = elements;
    elements *= std::max(size[d], int64_t{1});
  }
  AtenTensorHandle made;
  if (aoti_torch_empty_strided(ndim, size, strides, kDTypeCodes[int(dtype)], type_of(device),
                               device, &made)) {
    fail_to_allocate(device);
  }
  handle.reset(made);
  if (device == kCpu) {
    const View whole = view();
    cpu::advise_huge_pages(whole.data, whole.numel() * size_of(dtype));
  }
}

View Owned::view() const {
  View view;
  if (!describe(get(), view)) throw std::runtime_error("PyTorch allocated a tensor with no memory");
  return view;
}

namespace library {

Owned empty_like(const View& like, DType dtype) {
  if (like.is_contiguous()) return Owned(like.device, dtype, like.size, like.ndim);
  Owned made =
      call("aten::empty_like", "", tensor_on(like), std::optional(kScalarTypes[int(dtype)]),
           std::nullopt, std::nullopt, std::nullopt, std::nullopt);
  if (!made) fail_to_allocate(like.device);
  if (like.device == kCpu) cpu::advise_huge_pages(made.view().data, like.numel() * size_of(dtype));
  return made;
}

void fill_with_zeros(const View& target) {
  stable::Tensor tensor = tensor_on(target);
  stable::zero_(tensor);
}

void copy(const View& source, const View& target) {
  stable::Tensor tensor = tensor_on(target);
  stable::copy_(tensor, tensor_on(source));
}

void sum_into(const View& parts, const View& target) {
  std::vector<int64_t> dims;
  for (int d = 0; d < target.ndim; ++d) {
    if (parts.size[d] != target.size[d]) dims.push_back(d);
  }
  if (dims.empty()) return copy(parts, target);
  stable::Tensor total = tensor_on(target);
  if (parts.dtype == target.dtype) {
    stable::sum_out(total, tensor_on(parts), dims, /*keepdim=*/true);
  } else {  // `sum_out` would round each part first
    stable::copy_(total, stable::sum(tensor_on(parts), dims, /*keepdim=*/true));
  }
}

void linear(const View& x, const View& weight, const View* addend, const View& out) {
  const stable::Tensor result = tensor_on(out);
  std::optional<stable::Tensor> bias;
  if (addend) bias = addend == &out ? result : tensor_on(*addend);
  if (!call("aten::linear", "out", tensor_on(x), tensor_on(weight), bias, result)) {
    fail_to_multiply(out.device);
  }
}

}  // namespace library
}  // namespace glu::core
