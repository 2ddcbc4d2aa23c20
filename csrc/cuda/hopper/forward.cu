#include "forward.cuh"

namespace glu::cuda {

const char* gemm_forward(const GatedGemm& g, Queue queue) {
  return g.dtype == DType::Float16 ? hopper::forward<Float16>(g, queue)
                                   : hopper::forward<BFloat16>(g, queue);
}

}  // namespace glu::cuda
