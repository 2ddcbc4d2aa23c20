#include "mlp.h"

#include "../cpu/launch.h"
#include "gating.h"
#include "matrix.h"

namespace glu::ops {
namespace {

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
  if (v.device == kCpu) return cpu::projection_pays(v.dtype, x.rows, weight.columns, weight.rows);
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

}  // namespace

py::object is_layer(py::handle x, py::handle w_gate, py::handle w_up, py::handle w_down,
                    py::handle b_gate, py::handle b_up, py::handle b_down) {
  Layer layer;
  return py::bool_(layer.read({x, w_gate, w_up, w_down, b_gate, b_up, b_down}));
}

py::object mlp(py::handle x, py::handle w_gate, py::handle w_up, py::handle w_down,
               py::handle b_gate, py::handle b_up, py::handle b_down, py::handle gating) {
  Layer layer;
  if (!layer.read({x, w_gate, w_up, w_down, b_gate, b_up, b_down}) ||
      !is_few(layer.x, layer.gate) || !is_few(layer.x, layer.down))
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

py::object new_matrix(py::handle like, int64_t rows, int64_t columns) {
  const int64_t size[] = {rows, columns};
  View view;
  return new_empty(like, size, 2, view);
}

}  // namespace glu::ops
