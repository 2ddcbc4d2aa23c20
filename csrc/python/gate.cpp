// The gate's entry points. Each returns None for arguments that it does not take, before it has
// written anything. Python then names the fault, or finds another way.
#include "../core/gate.h"

#include "bind.h"
#include "options.h"

namespace glu::python {
namespace {

bool read_call(const py::handle (&inputs)[kInputs], py::handle gating, py::handle layout,
               py::handle dim, py::handle out, core::GateCall& call) {
  for (int role = 0; role < kInputs; ++role) {
    if (!read(inputs[role], call.views[role])) return false;
  }
  if (!read(out, call.views[kOut]) || !read_layout(layout, call.layout)) return false;
  if (!PyLong_CheckExact(dim.ptr())) return false;
  int overflow;
  call.dim = PyLong_AsLongAndOverflow(dim.ptr(), &overflow);
  call.gating = read_gating(gating);
  return !overflow;
}

py::object gated(py::handle gate, py::handle up, py::handle gate_bias, py::handle up_bias,
                 py::handle beta, py::handle row_scale, py::handle gating, py::handle layout,
                 py::handle dim, py::handle out, bool checked) {
  Host host;
  core::GateCall call;
  if (!read_call({gate, up, gate_bias, up_bias, beta, row_scale}, gating, layout, dim, out, call) ||
      !core::gate_forward(host, call, checked)) {
    return py::none();
  }
  return tensor_of(call.views[kOut]);
}

// `wanted` and `given` are tuples that start with `gate`. Gives a gradient for each, or None.
py::object gated_backward(py::handle grad_output, py::handle wanted, py::handle given,
                          py::handle gating, py::handle layout, py::handle dim, py::handle out) {
  if (!PyTuple_Check(wanted.ptr()) || !PyTuple_Check(given.ptr())) return py::none();
  const int count = PyTuple_GET_SIZE(given.ptr());
  if (count > kInputs || PyTuple_GET_SIZE(wanted.ptr()) != count) return py::none();
  py::handle inputs[kInputs];
  bool needs[kInputs];
  for (int i = 0; i < kInputs; ++i) {
    inputs[i] = i < count ? PyTuple_GET_ITEM(given.ptr(), i) : Py_None;
    needs[i] = i < count && PyTuple_GET_ITEM(wanted.ptr(), i) == Py_True;
  }
  Host host;
  core::GateCall call;
  if (!read_call(inputs, gating, layout, dim, out, call) || !read(grad_output, call.views[kGrad]) ||
      !core::gate_backward(host, call, needs)) {
    return py::none();
  }
  py::tuple gradients(count);
  for (int i = 0; i < count; ++i) {
    gradients[i] = needs[i] ? tensor_of(call.views[kGradients + i]) : py::none();
  }
  return gradients;
}

}  // namespace

void bind_gate(py::module_& module) {
  def_direct<gated>(module, "gated");
  def_direct<gated_backward>(module, "gated_backward");
}

}  // namespace glu::python
