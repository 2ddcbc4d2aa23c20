#include "forward.cuh"

namespace glu::cuda {

const char* gemm_forward(const GatedGemm& g, Queue queue) {
  if (getenv("FV") && atoi(getenv("FV")))
    return hopper::forward<BFloat16, hopper::PingPong, 128, 128>(g, queue);
  return g.dtype == DType::Float16
             ? hopper::forward<Float16, hopper::PingPong, 128, 192>(g, queue)
             : hopper::forward<BFloat16, hopper::PingPong, 128, 192>(g, queue);
}

}  // namespace glu::cuda
