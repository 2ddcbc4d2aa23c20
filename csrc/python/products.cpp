// The products' entry points. Each gives its result if the route that it chose is one of our
// kernels, and otherwise the name of the route, for Python to take.
#include "../core/products.h"

#include "bind.h"
#include "options.h"

namespace glu::python {
namespace {

using core::Route;

py::object name_of(Route route) {
  static PyObject* names[std::size(core::kRouteNames)] = {};
  PyObject*& name = names[int(route)];
  if (!name) name = PyUnicode_InternFromString(core::kRouteNames[int(route)]);
  return py::reinterpret_borrow<py::object>(name);
}

bool is_ours(Route route) { return route == Route::FewTokens || route == Route::HopperGemm; }

bool read_linear(py::handle weight, py::handle bias, core::Linear& linear) {
  return read(weight, linear.weight) && read(bias, linear.bias);
}

bool read_branches(py::handle w_gate, py::handle w_up, py::handle b_gate, py::handle b_up,
                   py::handle layout, core::Branches& branches) {
  return read_linear(w_gate, b_gate, branches.gate) && read_linear(w_up, b_up, branches.up) &&
         read_layout(layout, branches.layout);
}

py::object is_ordinary_layer(py::handle x, py::handle w_gate, py::handle w_up, py::handle w_down,
                             py::handle b_gate, py::handle b_up, py::handle b_down,
                             py::handle layout) {
  core::Layer layer;
  return py::bool_(read(x, layer.x) &&
                   read_branches(w_gate, w_up, b_gate, b_up, layout, layer.branches) &&
                   read_linear(w_down, b_down, layer.down) && core::is_ordinary(layer));
}

// Gives None for a layer that is not ordinary.
py::object mlp(py::handle x, py::handle w_gate, py::handle w_up, py::handle w_down,
               py::handle b_gate, py::handle b_up, py::handle b_down, py::handle layout,
               py::handle gating) {
  core::Layer layer;
  if (!read(x, layer.x) || !read_branches(w_gate, w_up, b_gate, b_up, layout, layer.branches) ||
      !read_linear(w_down, b_down, layer.down)) {
    return py::none();
  }
  Host host;
  View result;
  const std::optional<Route> route = core::run_layer(host, layer, read_gating(gating), result);
  if (!route) return py::none();
  return is_ours(*route) ? tensor_of(result) : name_of(*route);
}

// Gives two results. The second weight may be None, and then so is its result.
py::object linears(py::handle given_x, py::handle weight, py::handle bias, py::handle second_weight,
                   py::handle second_bias) {
  View x, results[2];
  core::Linear both[2];
  if (!read(given_x, x) || !read_linear(weight, bias, both[0]) ||
      !read_linear(second_weight, second_bias, both[1])) {
    return name_of(Route::Library);
  }
  Host host;
  const Route route = core::run_linears(host, x, both, second_weight.is_none() ? 1 : 2, results);
  if (!is_ours(route)) return name_of(route);
  return py::make_tuple(tensor_of(results[0]), tensor_of(results[1]));
}

// Gives (gate, up, hidden), the first two None unless `keep`.
py::object hidden(py::handle given_x, py::handle w_gate, py::handle w_up, py::handle b_gate,
                  py::handle b_up, py::handle layout, py::handle gating, bool keep) {
  View x;
  core::Branches branches;
  if (!read(given_x, x) || !read_branches(w_gate, w_up, b_gate, b_up, layout, branches)) {
    return name_of(Route::Unfused);
  }
  Host host;
  core::Hidden results;
  const Route route = core::run_hidden(host, x, branches, read_gating(gating), keep, results);
  if (!is_ours(route)) return name_of(route);
  return py::make_tuple(tensor_of(results.gate), tensor_of(results.up), tensor_of(results.hidden));
}

// Gives (gradient of gate, gradient of up, hidden), the last None unless `rebuild`.
py::object hidden_backward(py::handle given_grad, py::handle given_w_down, py::handle given_gate,
                           py::handle given_up, py::handle gating, bool rebuild) {
  View grad_output, w_down, gate, up;
  if (!read(given_grad, grad_output) || !read(given_w_down, w_down) || !read(given_gate, gate) ||
      !read(given_up, up)) {
    return name_of(Route::Unfused);
  }
  Host host;
  core::HiddenGradients results;
  const Route route = core::run_hidden_backward(host, grad_output, w_down, gate, up,
                                                read_gating(gating), rebuild, results);
  if (!is_ours(route)) return name_of(route);
  return py::make_tuple(tensor_of(results.d_gate), tensor_of(results.d_up),
                        tensor_of(results.hidden));
}

template <core::Purpose kPurpose>
py::object gradient_route(py::handle given_grad, py::handle given_other) {
  View grad_output, other;
  if (!read(given_grad, grad_output) || !read(given_other, other)) return name_of(Route::Library);
  return name_of(core::gradient_route(kPurpose, grad_output, other));
}

// An empty matrix with the dtype and device of `like`, on huge pages if it is large.
py::object new_matrix(py::handle like, int64_t rows, int64_t columns) {
  const int64_t size[] = {rows, columns};
  Host host;
  View model, result;
  model.tensor = like.ptr();
  host.empty(model, size, 2, result);
  return tensor_of(result);
}

}  // namespace

void bind_products(py::module_& module) {
  def_direct<is_ordinary_layer>(module, "is_ordinary_layer");
  def_direct<mlp>(module, "mlp");
  def_direct<linears>(module, "linears");
  def_direct<hidden>(module, "hidden");
  def_direct<hidden_backward>(module, "hidden_backward");
  def_direct<gradient_route<core::Purpose::InputGradient>>(module, "input_gradient_route");
  def_direct<gradient_route<core::Purpose::WeightGradient>>(module, "weight_gradient_route");
  module.def("new_matrix", new_matrix);
}

}  // namespace glu::python
