// Runs matrix products on PyTorch's threads: a tile of tokens at a time, each thread packing some
// of the inputs, and then each multiplying by some of the weights.
#pragma once

#include "kernels.h"

namespace glu::cpu {

// What one of `threads` does of a job that has one tile of tokens.
struct Share {
  Range inputs;  // that it packs
  Range outputs;
  int token_part, token_parts;
};

class Engine {
 public:
  // It is an error if `kernel` is null.
  explicit Engine(const Matmul* kernel);

  Share share_of(const Job& job, int thread, int threads) const;
  int64_t workspace_bytes(const Job* jobs, int count) const;
  // Each parallel region serves all the jobs. One with the tokens of the job before it shares their
  // packing. No job may be empty.
  void run(const Job* jobs, int count, char* workspace) const;
  // The result of `gate` is the x of `down`, and exists only packed, a tile at a time.
  void run_layer(const Job& gate, const Job& down, char* workspace) const;

 private:
  int64_t tile_tokens(const Job* jobs, int count) const;
  void pack(const Job& job, char* packed_x) const;
  void multiply(const Task* tasks, int count) const;

  const Matmul& matmul;
};

}  // namespace glu::cpu
