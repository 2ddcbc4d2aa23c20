// What every launch needs.
#pragma once

#include <cuda_runtime.h>

#include "library.h"

namespace glu::cuda {

// Calls `enqueue` with the device current, and returns null or the text of the first error.
template <class F>
const char* on_device(int device, F&& enqueue) {
  int before = device;
  cudaError_t status = cudaGetDevice(&before);
  // Always set: in a thread new to CUDA this binds the context, which driver calls rely on.
  if (status == cudaSuccess) status = cudaSetDevice(device);
  if (status == cudaSuccess) status = enqueue();
  const cudaError_t launched = cudaGetLastError();
  if (before != device) cudaSetDevice(before);
  if (status == cudaSuccess) status = launched;
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace glu::cuda
