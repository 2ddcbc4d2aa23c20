// What the gate's kernels are given, on any device: plain data, with no PyTorch in it.
#pragma once

#include <cstdint>

#include "../math/gate.h"

namespace glu {

enum class DType : uint8_t { Float32, BFloat16, Float16, Float64 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

GLU_INLINE constexpr int64_t size_of(DType dtype) {
  return dtype == DType::Float32 ? 4 : dtype == DType::Float64 ? 8 : 2;
}
GLU_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
GLU_INLINE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// Calls f with a value of the type that `dtype` is stored as.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
GLU_INLINE void with_type(DType dtype, F&& f) {
  switch (dtype) {
    case DType::Float32:
      return f(float{});
    case DType::BFloat16:
      return f(BFloat16{});
    case DType::Float16:
      return f(Float16{});
    case DType::Float64:
      return f(double{});
  }
}

struct Gating {
  int activation;     // index into math::Activations
  math::Level level;  // the lowest that covers the constants
  math::Constants<float> in_float;
  math::Constants<double> in_double;

  template <class S>
  GLU_INLINE const math::Constants<S>& constants() const {
    if constexpr (std::is_same_v<S, float>) {
      return in_float;
    } else {
      return in_double;
    }
  }
};

// The gradient of input `i` has the role kGradients + i.
enum Role { kGate, kUp, kGateBias, kUpBias, kBeta, kRowScale, kGrad, kOut, kGradients };
constexpr int kInputs = kGrad;
constexpr int kRoles = kGradients + kInputs;
constexpr int kGateGrad = kGradients + kGate, kUpGrad = kGradients + kUp;

// Dimension 0 is the innermost (columns), and 1 the next (rows). A Plan merges dimensions
// where it can, and loops over any beyond these.
constexpr int kMaxDims = 5;

// The gradient of a broadcast input is written as float64 partial sums, one per Block along the
// dimension named here. A Plan adds them up, so the order never depends on the threads.
enum class Sum : uint8_t { None, Columns, Rows };
struct Block {
  int64_t columns, rows;
};

struct Operand {
  char* data;                // null where absent
  int64_t stride[kMaxDims];  // in bytes; per Block along a summed dimension
  DType dtype;
  Sum sum;
};

// The forward pass writes kOut. The backward pass has kGrad, and writes whichever of kOut and the
// gradients are present.
struct Problem {
  Gating gating;
  DType dtype;  // of the result
  int ndim;     // 2 or more
  int64_t size[kMaxDims];
  Operand operand[kRoles];

  GLU_INLINE bool has(int role) const { return operand[role].data != nullptr; }

  GLU_INLINE int64_t planes() const {
    int64_t count = 1;
    for (int d = 2; d < ndim; ++d) count *= size[d];
    return count;
  }

  // Where a plane of rows and columns starts in an operand.
  GLU_INLINE char* plane_start(int role, int64_t plane) const {
    char* at = operand[role].data;
    for (int d = 2; d < ndim; ++d) {
      const bool last = d == ndim - 1;
      at += (last ? plane : plane % size[d]) * operand[role].stride[d];
      if (!last) plane /= size[d];
    }
    return at;
  }

  // Whether the elements of `role` and of the next role alternate in memory.
  GLU_INLINE bool paired(int role) const {
    const Operand &first = operand[role], &second = operand[role + 1];
    const int64_t element = size_of(dtype);
    bool pairs = first.data && second.data == first.data + element;
    for (int d = 0; d < ndim; ++d) pairs = pairs && first.stride[d] == second.stride[d];
    return pairs && first.stride[0] == 2 * element;
  }

  // Whether the direct kernels apply: one dtype, gate and up alone, and rows that are dense or
  // paired. An input may be constant along a row.
  GLU_INLINE bool is_direct() const {
    if (gating.level == math::Level::Full) return false;
    const bool pairs_in = paired(kGate), pairs_out = paired(kGateGrad);
    for (int role = 0; role < kRoles; ++role) {
      const Operand& o = operand[role];
      if (!o.data) continue;
      if ((role >= kGateBias && role < kInputs) || o.dtype != dtype || o.sum != Sum::None)
        return false;
      const bool in_pair = role < kInputs ? pairs_in : role >= kGradients && pairs_out;
      const bool constant = role < kOut && o.stride[0] == 0;
      if (o.stride[0] != size_of(dtype) && !in_pair && !constant) return false;
    }
    return true;
  }
};

}  // namespace glu
