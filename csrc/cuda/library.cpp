#include "library.h"

extern "C" __attribute__((visibility("default"))) const glu::cuda::Library* glu_ext_cuda_library() {
  using namespace glu::cuda;
#ifdef GLU_HOPPER_GEMM
  static const Library library{
      GLU_CUDA_ARCHS, "gate few_tokens hopper_gemm", probe, gate, project, gemm_forward,
      gemm_backward};
#else
  static const Library library{GLU_CUDA_ARCHS, "gate few_tokens", probe, gate, project};
#endif
  return &library;
}
