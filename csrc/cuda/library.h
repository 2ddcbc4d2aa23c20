// What the CUDA library offers to the bindings. It links to neither Python nor PyTorch.
#pragma once

#include "../core/job.h"
#include "../core/problem.h"

namespace glu::cuda {

// A thread of the general kernel covers one block: 16 bytes across, and as many rows as float32
// adds up well within the accuracy contract.
GLU_INLINE constexpr Block block_for(DType dtype) { return {16 / size_of(dtype), 32}; }

// How far apart the gate's and up's weights may lie: the copy engine's strides have 40 bits.
constexpr int64_t kMaxWeightDistance = int64_t{1} << 40;
// A block's tile in the forward GEMM: the largest whose accumulators fit in the registers.
constexpr int kForwardRows = 128, kForwardOutputs = 96;
// The most tokens that `project` takes.
constexpr int64_t kFewTokens = 16;

struct Queue {
  int device;
  void* stream;
};

// A GEMM with the gate as its epilogue. Matrices are 16-bit, with dense rows aligned to 16 bytes.
//   forward:  hidden = gated(x w_gate^T, x w_up^T), and `gate` and `up` where they are present
//   backward: from x w_down, where x is the incoming gradient: d_gate, d_up and `hidden` if present
struct GatedGemm {
  Gating gating;
  DType dtype;
  int64_t tokens, inputs, outputs;
  Rows x, w_gate, w_up, w_down;
  char *gate, *up, *hidden, *d_gate, *d_up;  // contiguous
};

// Which of the kernels run on a card.
struct Routes {
  bool gate, few_tokens, hopper_gemm;
  int multiprocessors;
};

// Each function returns null, or the text of the error.
struct Library {
  const char* archs;
  const char* routes;
  const char* (*probe)(int device, Routes*);
  const char* (*gate)(const Problem&, Queue);
  const char* (*project)(const Job&, Queue);
  // Null in a build without CUTLASS.
  const char* (*gemm_forward)(const GatedGemm&, Queue);
  const char* (*gemm_backward)(const GatedGemm&, Queue);
};

// The parts of the library.
const char* probe(int device, Routes*);
const char* gate(const Problem&, Queue);
const char* project(const Job&, Queue);
const char* gemm_forward(const GatedGemm&, Queue);
const char* gemm_backward(const GatedGemm&, Queue);

}  // namespace glu::cuda
