// What the products' kernels are given, on any device: plain data, with no PyTorch in it.
#pragma once

#include "problem.h"

namespace glu {

// Dense rows at even distances.
struct Rows {
  char* data;
  int64_t stride;  // in bytes

  GLU_INLINE char* at(int64_t row) const { return data + row * stride; }
};

// How a weight's values are stored. Each has a file in cpu/matmul/formats.
enum class Format : uint8_t { Dense };

// K weights for each of N outputs.
struct Weight {
  Format format;
  bool is_transposed;  // a row for each input, where nn.Linear has one for each output
  Rows rows;
  // One for each `group` weights of a row. A dense weight has neither.
  Rows scales, zero_points;
  int64_t group;
};

// What becomes of the sums, after the bias.
enum class Epilogue : uint8_t {
  Store,  // out = x weight^T + bias
  Gate,   // that is the gate, and x w_up^T + b_up is up; the Gating's level must not be Full
  Add,    // it is added to what out holds
};

// One product. Inputs, biases and the result have one dtype.
struct Job {
  DType dtype;
  int64_t tokens, outputs, inputs;  // M, N and K
  Rows x, out;
  Weight weight;
  const char* bias;  // null where absent
  Epilogue epilogue;
  // For Epilogue::Gate.
  Weight w_up;
  const char* b_up;
  Gating gating;
  // For the CPU's many-token kernel alone.
  Rows gate, up;         // where the gate's inputs are kept, or null
  bool x_is_transposed;  // a row for each input
};

}  // namespace glu
