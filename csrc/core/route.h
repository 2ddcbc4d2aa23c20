// Chooses what computes a matrix product. It goes by rule and never by timing, so results repeat.
#pragma once

#include <optional>

#include "job.h"

namespace glu::core {

// In the order of preference.
enum class Route : uint8_t {
  FewTokens,   // our kernel, which reads each weight once
  HopperGemm,  // our CUTLASS GEMM, with the gate as its epilogue
  OneDnn,      // PyTorch's oneDNN in float32, on panels of the operands where it has to
  Library,     // torch.mm
  Unfused,     // for a product with a gate: each step by itself, on a route of its own
};
constexpr const char* kRouteNames[] = {"few_tokens", "hopper_gemm", "onednn", "library", "unfused"};

// What the product is for.
enum class Purpose : uint8_t {
  Linear,          // x weight^T + bias
  Gate,            // two of those and the gate
  GateKeepInputs,  // the same, and the gate's inputs are results too
  InputGradient,   // grad_output weight
  WeightGradient,  // grad_output^T x, whose K counts the tokens
  GateGradient,    // the input gradient of the down projection, and the gate's derivative
};
constexpr const char* kPurposeNames[] = {
    "linear", "gate", "gate_keep_inputs", "input_gradient", "weight_gradient", "gate_gradient"};

// An M x K matrix times a K x N one.
struct Product {
  Purpose purpose;
  Format format;
  DType dtype;
  int64_t m, n, k;
  math::Level level = math::Level::Plain;  // of the gate, if there is one
  bool has_bias = false;
  bool has_dense_rows = true;    // every operand; on a card they are aligned to 16 bytes too
  bool fits_copy_engine = true;  // Hopper's can step through the operands
};

// What the device offers for a product's format and dtype.
struct Machine {
  bool is_card = false;
  bool has_few_tokens_kernel = true;
  bool is_portable = false;  // the CPU kernels use no more than 16-byte registers
  bool has_amx = false;
  bool has_onednn = false;
  bool library_is_fast = true;  // torch.mm is as good as oneDNN in float32 would be
  bool has_hopper_gemm = false;
  int multiprocessors = 0;
  std::optional<Route> forced;  // by a test: it serves whatever it can, fast or not
};

// Why `route` is not to serve `product`, or null if it may.
const char* refusal(Route route, const Product& product, const Machine& machine);

// The first route that is not refused. There always is one.
Route choose_route(const Product& product, const Machine& machine);

}  // namespace glu::core
