#include "backward.cuh"

namespace glu::cuda {

const char* gemm_backward(const GatedGemm& g, Queue queue) {
  return g.dtype == DType::Float16 ? hopper::backward<Float16>(g, queue)
                                   : hopper::backward<BFloat16>(g, queue);
}

}  // namespace glu::cuda
