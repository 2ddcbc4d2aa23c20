#include "mlp.h"

#include "../cpu/launch.h"
#include "device.h"
#include "gating.h"

namespace glu::ops {
namespace {

// A tensor as rows that are dense and evenly spaced. Its leading dimensions count as one.
struct Matrix {
  View view;
  int64_t rows = 1, columns = 0, stride = 0;

  bool read(py::handle tensor) {
    if (!view.read(tensor) || !view.present || view.ndim == 0 || !has_kernels(view.device))
      return false;
    columns = view.size[view.ndim - 1];
    stride = columns * size_of(view.dtype);
    if (columns > 1 && view.stride[view.ndim - 1] != size_of(view.dtype)) return false;
    for (int d = view.ndim - 2; d >= 0; rows *= view.size[d--]) {
      if (view.size[d] == 1 || !view.numel()) continue;
      if (rows == 1) stride = view.stride[d];
      if (view.stride[d] != rows * stride) return false;
    }
    // The CUDA kernels count in 32 bits, and load 16 bytes at a time.
    const bool aligned = (reinterpret_cast<uintptr_t>(view.data) | stride | columns * 2) % 16 == 0;
    return columns && std::max(rows, columns) < 1 << 30 && (view.device == kCpu || aligned);
  }

  bool goes_with(const View& other) const {
    return view.dtype == other.dtype && view.device == other.device;
  }

  bool read_weight(py::handle tensor, const Matrix& x, int64_t inputs) {
    return read(tensor) && view.ndim == 2 && rows && goes_with(x.view) && columns == inputs;
  }

  operator Projection::Matrix() const { return {view.data, stride}; }
};

bool read_bias(py::handle tensor, const Matrix& weight, const char*& data) {
  View bias;
  if (!bias.read(tensor)) return false;
  data = bias.data;
  return !bias.present || (weight.goes_with(bias) && bias.ndim == 1 &&
                           bias.size[0] == weight.rows && bias.is_contiguous());
}

struct Layer {
  Matrix x, gate, up, down;
  const char *b_gate, *b_up, *b_down;

  bool read(const py::handle (&given)[7]) {
    return x.read(given[0]) && gate.read_weight(given[1], x, x.columns) &&
           up.read_weight(given[2], x, x.columns) && up.rows == gate.rows &&
           down.read_weight(given[3], x, gate.rows) && read_bias(given[4], gate, b_gate) &&
           read_bias(given[5], up, b_up) && read_bias(given[6], down, b_down);
  }
};

bool is_few(const Matrix& x, const Matrix& weight) {
  const View& v = x.view;
  if (v.device == kCpu) {
    // So small a result is done before Python has got a library to start on it.
    constexpr int64_t kSmallResult = 8192;
    const int64_t most = cpu::few_tokens(v.dtype);
    return x.rows <= most || (most && x.rows * weight.rows <= kSmallResult);
  }
  return x.rows <= cuda::kFewTokens && size_of(v.dtype) == 2 && routes_on(v.device).few_tokens;
}

Projection projection(const Matrix& x, const Matrix& weight) {
  Projection p{};
  p.dtype = x.view.dtype;
  p.tokens = x.rows;
  p.inputs = weight.columns;
  p.outputs = weight.rows;
  p.x = x;
  p.weight = weight;
  return p;
}

// Allocates the result of `p`, with the leading dimensions of x.
py::object give_result(Projection& p, py::handle tensor, const Matrix& x) {
  View shape = x.view, out;
  shape.size[shape.ndim - 1] = p.outputs;
  py::object result = new_empty(tensor, shape.size, shape.ndim, out);
  p.out = {out.data, p.outputs * size_of(p.dtype)};
  return result;
}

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

py::object is_layer(py::handle x, py::handle w_gate, py::handle w_up, py::handle w_down,
                    py::handle b_gate, py::handle b_up, py::handle b_down) {
  Layer layer;
  return py::bool_(layer.read({x, w_gate, w_up, w_down, b_gate, b_up, b_down}));
}

py::object mlp(py::handle x, py::handle w_gate, py::handle w_up, py::handle w_down,
               py::handle b_gate, py::handle b_up, py::handle b_down, py::handle gating) {
  Layer layer;
  if (!layer.read({x, w_gate, w_up, w_down, b_gate, b_up, b_down}) || !is_few(layer.x, layer.gate))
    return py::none();
  Projection first = projection(layer.x, layer.gate), second = projection(layer.x, layer.down);
  first.gating = read_gating(gating);
  if (first.gating.level == math::Level::Full) return py::none();
  first.w_up = layer.up;
  first.bias = layer.b_gate, first.b_up = layer.b_up, second.bias = layer.b_down;

  const py::object hidden = give_result(first, x, layer.x);
  launch(layer.x.view.device, first);
  second.x = first.out;
  py::object result = give_result(second, x, layer.x);
  launch(layer.x.view.device, second);
  return result;
}

py::object linear(py::handle given_x, py::handle given_weight, py::handle bias) {
  Matrix x, weight;
  if (!x.read(given_x) || !weight.read_weight(given_weight, x, x.columns) || !is_few(x, weight))
    return py::none();
  Projection p = projection(x, weight);
  if (!read_bias(bias, weight, p.bias)) return py::none();
  py::object result = give_result(p, given_x, x);
  launch(x.view.device, p);
  return result;
}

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

py::object new_matrix(py::handle like, int64_t rows, int64_t columns) {
  const int64_t size[] = {rows, columns};
  View view;
  return new_empty(like, size, 2, view);
}

}  // namespace glu::ops
