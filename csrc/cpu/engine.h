// Runs matrix products on PyTorch's threads.
//
// The threads form groups, and in each round a group takes one tile of tokens. Its members first
// pack a part of the inputs each, and then multiply the whole tile by a part of the weights each.
// There is one group unless the tokens outnumber the outputs, so that a thread fetches the least.
#pragma once

#include "kernels.h"

namespace glu::cpu {

// How the jobs of one call are divided.
struct Split {
  int threads, groups;
  int64_t tile;  // in tokens
};

// What one thread does of a job in one round. Any part may be empty.
struct Share {
  Range tokens;
  Range inputs;  // that it packs
  Range outputs;
};

class Engine {
 public:
  // No job may be empty. It is an error if `kernel` is null.
  Engine(const Matmul* kernel, const Job* jobs, int count, int threads);

  int threads() const { return split.threads; }
  int rounds() const;
  Share share_of(const Job& job, int round, int thread) const;
  int64_t workspace_bytes() const { return split.groups * group_bytes; }

  // Each parallel region serves all the jobs. One with the tokens of the job before it shares their
  // packing.
  void run(char* workspace) const;
  // For two jobs. The first's result is the second's x, and exists only packed.
  void run_chained(char* workspace) const;

 private:
  bool shares_tokens(int index) const;
  char* packed_x(char* workspace, int index, int thread) const;
  void pack(char* workspace, Range indices, int round) const;
  void multiply(char* workspace, Range indices, int round, bool feeds_next) const;

  const Matmul& matmul;
  const Job* const jobs;
  const int count;
  const Split split;
  int64_t group_bytes = 0;
};

}  // namespace glu::cpu
