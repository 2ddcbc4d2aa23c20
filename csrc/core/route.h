// Chooses what computes a matrix product. It goes by rule and never by timing, so results repeat.
#pragma once

#include <optional>

#include "job.h"

namespace glu::core {

// In the order of preference.
enum class Route : uint8_t {
  FewTokens,   // our kernel that reads each weight once, with the inputs in the lanes
  ManyTokens,  // our CPU kernel with the tokens in the lanes
  HopperGemm,  // our CUTLASS GEMM, with the gate as its epilogue
  Library,     // torch.mm
  Unfused,     // for a product with a gate: each step by itself, on a route of its own
};
constexpr const char* kRouteNames[] = {"few_tokens", "many_tokens", "hopper_gemm", "library",
                                       "unfused"};

// What the product is for.
enum class Purpose : uint8_t {
  Linear,          // x weight^T + bias
  Gate,            // two of those and the gate
  GateKeepInputs,  // the same, and the gate's inputs are results too
  GateGradient,    // the input gradient of the down projection, and the gate's derivative
};
constexpr const char* kPurposeNames[] = {"linear", "gate", "gate_keep_inputs", "gate_gradient"};

// How the operands are stored.
enum class Order : uint8_t {
  Rows,               // x has a row for each token, and a weight one for each output
  WeightsTransposed,  // a weight has a row for each input, as in the gradient of x
  Other,              // x has one too, as in a weight's gradient, or gate's and up's weights differ
};
constexpr const char* kOrderNames[] = {"rows", "weights_transposed", "other"};

// An M x K matrix times a K x N one.
struct Product {
  Purpose purpose;
  Format format;
  DType dtype;
  int64_t m, n, k;
  math::Level level = math::Level::Plain;  // of the gate, if there is one
  bool has_bias = false;
  bool is_dense = true;  // every operand, in its rows or its columns; on a card, aligned too
  Order order = Order::Rows;
  bool accumulates = false;      // it is added to an earlier result
  bool fits_copy_engine = true;  // Hopper's can step through the operands
};

// What the device offers for a product's format and dtype.
struct Machine {
  bool is_card = false;
  bool has_few_tokens_kernel = true;
  int register_bytes = 64;  // of the CPU's kernels; 16 in the portable ones, which serve Arm
  bool has_amx = false;
  bool library_has_dtype = true;  // otherwise torch.mm is a plain loop
  bool has_hopper_gemm = false;
  int multiprocessors = 0;
  std::optional<Route> forced;  // by a test: it serves whatever it can, fast or not
};

// Why `route` is not to serve `product`, or null if it may.
const char* refusal(Route route, const Product& product, const Machine& machine);

// The first route that is not refused. There always is one.
Route choose_route(const Product& product, const Machine& machine);

}  // namespace glu::core
