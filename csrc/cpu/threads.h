// PyTorch's threads, through its stable C interface.
#pragma once

#include <atomic>
#include <exception>
#include <stdexcept>

#include "../core/stable_abi.h"

namespace glu::cpu {

inline int thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

// Calls body(begin, end) on parts of [0, count) that have about `grain` items or more.
template <class F>
void parallel_for(int64_t count, int64_t grain, F body) {
  if (count <= grain) return body(0, count);
  // PyTorch's C interface would reduce an exception to a code, so the first one is carried past it.
  std::exception_ptr failure;
  std::atomic_flag has_failed = ATOMIC_FLAG_INIT;
  auto guarded = [&](int64_t begin, int64_t end) {
    try {
      body(begin, end);
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
  };
  const auto call = [](int64_t begin, int64_t end, void* f) {
    (*static_cast<decltype(guarded)*>(f))(begin, end);
  };
  if (torch_parallel_for(0, count, grain, call, &guarded) != 0) {
    throw std::runtime_error("PyTorch's thread pool failed");
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace glu::cpu
