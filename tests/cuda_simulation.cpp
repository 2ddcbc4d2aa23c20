// Stands in for the CUDA library on a machine with no card: it runs the kernels' per-thread work
// for every thread of the grid, on the host. test_cuda_simulation.py builds it with sanitizers.
#include "../csrc/cuda/dispatch.cuh"

using namespace glu;

extern "C" {
int64_t simulated_threads = 0;

void simulate(const Problem& problem) {
  cuda::with_work(problem, [](const auto& work) {
    // Backwards, so that a result which depends on the order of threads shows.
    for (int64_t thread = work.threads; thread-- > 0; ++simulated_threads) work(thread);
  });
}
}
