#include "gemm.h"

#include "gating.h"
#include "matrix.h"

namespace glu::ops {
namespace {

// Fills in what the two directions share. False where cuBLAS and the fused gate are to serve.
bool prepare_gemm(cuda::GatedGemm& g, const Matrix& x, int64_t outputs, py::handle gating) {
  const View& v = x.view;
  if (v.device == kCpu || !x.rows || !routes_on(v.device).hopper_gemm || size_of(v.dtype) != 2)
    return false;
  g.gating = read_gating(gating);
  g.dtype = v.dtype;
  g.tokens = x.rows;
  g.inputs = x.columns;
  g.outputs = outputs;
  g.x = x;
  return g.gating.level == math::Level::Plain && outputs % 8 == 0 && x.stride >= 2 * x.columns;
}

// The forward GEMM saves passes over gate and up, but its large tiles leave part of the card idle
// in the last wave. This weighs the two, and agrees with an H100 from 64 to 32,768 tokens.
bool forward_gemm_pays(const cuda::GatedGemm& g, int device) {
  constexpr double kSavedInputs = 400;  // the saved passes take as long as this much more depth
  const int64_t clusters = routes_on(device).multiprocessors / 2, rows = 2 * cuda::kForwardRows;
  const int64_t tiles = ceil_div(g.tokens, rows) * ceil_div(g.outputs, cuda::kForwardOutputs);
  const double padded = ceil_div(tiles, clusters) * clusters * rows * cuda::kForwardOutputs;
  return g.tokens * g.outputs * (1 + kSavedInputs / g.inputs) >= padded;
}

// The backward GEMM's epilogue is heavy, so it needs a long main loop to hide behind, and many
// waves. Behind a longer one still, cuBLAS's larger tiles gain more than the epilogue saves.
bool backward_gemm_pays(const cuda::GatedGemm& g) {
  return g.inputs > 3072 && g.inputs <= 4096 && g.tokens >= 4096;
}

py::object gemm_output(py::handle like, const cuda::GatedGemm& g, bool wanted, char*& data) {
  if (!wanted) return py::none();
  const int64_t size[] = {g.tokens, g.outputs};
  View view;
  py::object tensor = new_empty(like, size, 2, view);
  data = view.data;
  return tensor;
}

}  // namespace

py::object gated_gemm(py::handle given_x, py::handle w_gate, py::handle w_up, py::handle gating,
                      bool keep) {
  Matrix x, gate, up;
  cuda::GatedGemm g{};
  if (!x.read(given_x) || !gate.read_weight(w_gate, x, x.columns) ||
      !up.read_weight(w_up, x, x.columns) || up.rows != gate.rows || up.stride != gate.stride ||
      gate.stride < 2 * gate.columns || !prepare_gemm(g, x, gate.rows, gating)) {
    return py::none();
  }
  const int64_t distance = std::abs(up.view.data - gate.view.data);
  if (distance == 0 || distance >= cuda::kMaxWeightDistance) return py::none();
  if (!forward_gemm_pays(g, x.view.device)) return py::none();
  g.w_gate = gate;
  g.w_up = up;
  py::object results =
      py::make_tuple(gemm_output(given_x, g, true, g.hidden), gemm_output(given_x, g, keep, g.gate),
                     gemm_output(given_x, g, keep, g.up));
  launch(x.view.device, g);
  return results;
}

py::object gated_gemm_backward(py::handle grad, py::handle w_down, py::handle given_gate,
                               py::handle given_up, py::handle gating, bool rebuild) {
  Matrix x, down, gate, up;
  cuda::GatedGemm g{};
  if (!x.read(grad) || !gate.read(given_gate) || !up.read(given_up) ||
      !down.read_weight(w_down, x, gate.columns) || down.rows != x.columns ||
      down.stride < 2 * down.columns || !prepare_gemm(g, x, gate.columns, gating)) {
    return py::none();
  }
  for (const Matrix* saved : {&gate, &up}) {
    const bool fits = saved->rows == g.tokens && saved->columns == g.outputs;
    if (!fits || !saved->goes_with(x.view) || !saved->view.is_contiguous()) return py::none();
  }
  if (!backward_gemm_pays(g)) return py::none();
  g.w_down = down;
  g.gate = gate.view.data;
  g.up = up.view.data;
  py::object results =
      py::make_tuple(gemm_output(grad, g, true, g.d_gate), gemm_output(grad, g, true, g.d_up),
                     gemm_output(grad, g, rebuild, g.hidden));
  launch(x.view.device, g);
  return results;
}

}  // namespace glu::ops
