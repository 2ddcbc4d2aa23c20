// The MLP's entry points. Each gives None, with nothing done, for tensors that it can't read or
// that don't fit together. Python then names the fault, or finds another way.
#include "../core/layer.h"

#include "bind.h"
#include "options.h"

namespace glu::python {
namespace {

using core::GateInputs, core::Gradients, core::Layer, core::Route;
using core::kBDown, core::kParts, core::kWDown, core::kWGate, core::kWUp, core::kX;

// From a tuple of its tensors and its layout.
bool read_layer(py::handle fields, Layer& layer) {
  if (!PyTuple_Check(fields.ptr()) || PyTuple_GET_SIZE(fields.ptr()) != kParts + 1) {
    throw std::invalid_argument("a layer is a tuple of its tensors and its layout");
  }
  for (int part = 0; part < kParts; ++part) {
    if (!read(PyTuple_GET_ITEM(fields.ptr(), part), layer.parts[part])) return false;
  }
  return read_layout(PyTuple_GET_ITEM(fields.ptr(), kParts), layer.layout);
}

bool read_inputs(py::handle gate, py::handle up, GateInputs& inputs) {
  return read(gate, inputs.gate) && read(up, inputs.up);
}

void read_needs(py::handle needs, Gradients& gradients) {
  if (!PyTuple_Check(needs.ptr()) || PyTuple_GET_SIZE(needs.ptr()) != kParts) {
    throw std::invalid_argument("needs is a tuple with an entry for each tensor of a layer");
  }
  for (int part = 0; part < kParts; ++part) {
    gradients.needs[part] = PyTuple_GET_ITEM(needs.ptr(), part) == Py_True;
  }
}

py::object tuple_of(const Gradients& gradients) {
  py::tuple tuple(int{kParts});
  for (int part = 0; part < kParts; ++part) tuple[part] = tensor_of(gradients.of[part]);
  return tuple;
}

py::object is_ordinary_layer(py::handle fields) {
  Layer layer;
  return py::bool_(read_layer(fields, layer) && fits(layer));
}

bool read_own_linear(py::handle x, py::handle weight, py::handle bias, View (&views)[3]) {
  if (!read(x, views[0]) || !read(weight, views[1]) || !read(bias, views[2])) return false;
  return linear_route(views[0], views[1], views[2]).value_or(Route::Library) != Route::Library;
}

// Whether a kernel of ours would compute `linear`.
py::object is_own_linear(py::handle x, py::handle weight, py::handle bias) {
  View views[3];
  return py::bool_(read_own_linear(x, weight, bias, views));
}

// With `only_own`, it gives None too where the library would compute it.
py::object linear(py::handle x, py::handle weight, py::handle bias, bool only_own) {
  View views[3], result;
  const bool is_read = only_own
                           ? read_own_linear(x, weight, bias, views)
                           : read(x, views[0]) && read(weight, views[1]) && read(bias, views[2]);
  Host host;
  if (!is_read || !run_linear(host, views[0], views[1], views[2], result)) return py::none();
  return tensor_of(result);
}

py::object mlp(py::handle fields, py::handle gating) {
  Layer layer;
  Host host;
  View result;
  if (!read_layer(fields, layer) || !run_layer(host, layer, read_gating(gating), nullptr, result)) {
    return py::none();
  }
  return tensor_of(result);
}

// Gives (gate, up, hidden).
py::object hidden(py::handle fields, py::handle gating) {
  Layer layer;
  Host host;
  GateInputs kept;
  View result;
  if (!read_layer(fields, layer) || !run_hidden(host, layer, read_gating(gating), kept, result)) {
    return py::none();
  }
  return py::make_tuple(tensor_of(kept.gate), tensor_of(kept.up), tensor_of(result));
}

// Gives the gradients of gate, up, w_down and b_down.
py::object down_backward(py::handle given_grad, py::handle gate, py::handle up, py::handle w_down,
                         py::handle layout, py::handle gating, bool need_branches, bool need_weight,
                         bool need_bias) {
  View grad_output;
  Layer layer;
  GateInputs kept, d_kept;
  Gradients gradients;
  gradients.needs[kWDown] = need_weight;
  gradients.needs[kBDown] = need_bias;
  Host host;
  if (!read(given_grad, grad_output) || !read_inputs(gate, up, kept) ||
      !read(w_down, layer.parts[kWDown]) || !read_layout(layout, layer.layout) ||
      !run_down_backward(host, grad_output, layer, kept, read_gating(gating),
                         need_branches ? &d_kept : nullptr, gradients)) {
    return py::none();
  }
  return py::make_tuple(tensor_of(d_kept.gate), tensor_of(d_kept.up),
                        tensor_of(gradients.of[kWDown]), tensor_of(gradients.of[kBDown]));
}

// `needs` and the result have an entry for each tensor of a layer.
py::object branches_backward(py::handle d_gate, py::handle d_up, py::handle x, py::handle w_gate,
                             py::handle w_up, py::handle needs) {
  GateInputs d_kept;
  Layer layer;
  Gradients gradients;
  read_needs(needs, gradients);
  Host host;
  if (!read_inputs(d_gate, d_up, d_kept) || !read(x, layer.parts[kX]) ||
      !read(w_gate, layer.parts[kWGate]) || !read(w_up, layer.parts[kWUp]) ||
      !run_branches_backward(host, d_kept, layer, gradients)) {
    return py::none();
  }
  return tuple_of(gradients);
}

// The same, for the whole layer with nothing kept.
py::object layer_backward(py::handle given_grad, py::handle fields, py::handle gating,
                          py::handle needs) {
  View grad_output;
  Layer layer;
  Gradients gradients;
  read_needs(needs, gradients);
  Host host;
  if (!read(given_grad, grad_output) || !read_layer(fields, layer) ||
      !run_layer_backward(host, grad_output, layer, {}, read_gating(gating), gradients)) {
    return py::none();
  }
  return tuple_of(gradients);
}

}  // namespace

void bind_layer(py::module_& module) {
  def_direct<is_ordinary_layer>(module, "is_ordinary_layer");
  def_direct<is_own_linear>(module, "is_own_linear");
  def_direct<linear>(module, "linear");
  def_direct<mlp>(module, "mlp");
  def_direct<hidden>(module, "hidden");
  def_direct<down_backward>(module, "down_backward");
  def_direct<branches_backward>(module, "branches_backward");
  def_direct<layer_backward>(module, "layer_backward");
}

}  // namespace glu::python
