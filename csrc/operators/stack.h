// An operator's arguments and results, as the stable ABI hands them over.
//
// PyTorch's own unboxing, TORCH_BOX, is not used: up to 2.13 it loses memory on every call, for
// each string that it reads and each list of tensors that it returns.
#pragma once

#include "../core/library.h"
// After stable_abi.h, which that includes.
#include <torch/csrc/stable/stableivalue_conversions.h>

#include <optional>
#include <string>
#include <vector>

namespace glu::operators {

// Reads the arguments in order, and then writes the results over them. The kernel owns each
// argument, so it must read them all before it can fail.
class Stack {
 public:
  Stack(StableIValue* values, uint64_t arguments, uint64_t results)
      : argument(values), end(values + arguments), result(values), result_count(results) {}

  bool is_read() const { return argument == end; }
  int results() const { return result_count; }

  core::Owned tensor() { return core::Owned(take<AtenTensorHandle>()); }
  core::Owned optional_tensor() {
    return core::Owned(take<std::optional<AtenTensorHandle>>().value_or(nullptr));
  }
  int64_t integer() { return take<int64_t>(); }
  bool flag() { return take<bool>(); }
  std::vector<double> numbers() { return take<std::vector<double>>(); }
  std::string text() { return text_of(take<StringHandle>()); }
  std::optional<std::string> optional_text() {
    const auto handle = take<std::optional<StringHandle>>();
    return handle ? std::optional(text_of(*handle)) : std::nullopt;
  }

  void give(core::Owned tensor) { *result++ = torch::stable::detail::from(tensor.release()); }
  void give_optional(core::Owned tensor) {
    const auto handle = tensor ? std::optional(tensor.release()) : std::nullopt;
    *result++ = torch::stable::detail::from(handle);
  }

 private:
  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*argument++);
  }

  static std::string text_of(StringHandle handle) {
    const char* data = "";
    size_t length = 0;
    torch_string_c_str(handle, &data);
    torch_string_length(handle, &length);
    std::string text(data, length);
    torch_delete_string(handle);
    return text;
  }

  StableIValue *argument, *end, *result;
  int result_count;
};

}  // namespace glu::operators
