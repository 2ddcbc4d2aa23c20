#include "gate.h"

#include <algorithm>

#include "../cpu/launch.h"
#include "device.h"
#include "gating.h"
#include "plan.h"

namespace glu::ops {
namespace {

enum class Layout { Separate, GateFirst, GateLast, Interleaved };

// The arguments of a call as views that broadcast against the result.
struct Call {
  Gating gating;
  Layout layout = Layout::Separate;
  int dim;
  View views[kRoles];
  View result;  // the shape, dtype and device alone

  bool read(const py::handle (&inputs)[kInputs], py::handle given_gating, py::handle given_layout,
            py::handle given_dim) {
    for (int role = 0; role < kInputs; ++role) {
      if (!views[role].read(inputs[role])) return false;
    }
    View &gate = views[kGate], &up = views[kUp];
    if (!gate.present || !has_kernels(gate.device) || !PyLong_CheckExact(given_dim.ptr()))
      return false;
    gating = read_gating(given_gating);

    const int ndim = std::max({gate.ndim, up.present ? up.ndim : 0, 1});
    int overflow;
    const long asked = PyLong_AsLongAndOverflow(given_dim.ptr(), &overflow);
    if (overflow || asked < -ndim || asked >= ndim) return false;
    dim = (asked + ndim) % ndim;

    if (up.present != given_layout.is_none()) return false;
    if (!up.present) {
      if (!read_layout(given_layout) || gate.ndim == 0 || gate.size[dim] % 2) return false;
      split(kGate);
    }
    result = gate.ndim >= up.ndim ? gate : up;
    for (const View* branch : {&gate, &up}) {
      for (int d = 0; d < branch->ndim; ++d) {
        int64_t& size = result.size[result.ndim - branch->ndim + d];
        if (size == 1) size = branch->size[d];
      }
    }
    for (int role = kUp; role < kInputs; ++role) {
      if (views[role].present && (views[role].device != gate.device || !fits(role))) return false;
    }
    return broadcasts(gate) && (!views[kBeta].present || is_silu());
  }

  // Makes the packed view in `role` the gate's half, and the next one up's.
  void split(int role) {
    View &gate = views[role], &up = views[role + 1];
    const int64_t step = gate.stride[dim], width = gate.size[dim] /= 2;
    if (layout == Layout::Interleaved) gate.stride[dim] *= 2;
    up = gate;
    if (!gate.data) return;
    if (layout == Layout::Interleaved) up.data += step;
    if (layout == Layout::GateFirst) up.data += width * step;
    if (layout == Layout::GateLast) gate.data += width * step;
  }

  // Gives one value per channel the trailing dimensions by which it broadcasts along `dim`.
  void align(int role) {
    View& view = views[role];
    for (; view.ndim && view.ndim < result.ndim - dim; ++view.ndim) {
      view.size[view.ndim] = 1;
      view.stride[view.ndim] = 0;
    }
  }

  bool has_shape_of_result(const View& view) const {
    return view.device == result.device && view.same_shape(result);
  }

 private:
  bool read_layout(py::handle name) {
    if (!PyUnicode_Check(name.ptr())) return false;
    const auto is = [&](const char* text) {
      return !PyUnicode_CompareWithASCIIString(name.ptr(), text);
    };
    layout = is("gate_first")    ? Layout::GateFirst
             : is("gate_last")   ? Layout::GateLast
             : is("interleaved") ? Layout::Interleaved
                                 : Layout::Separate;
    return layout != Layout::Separate;
  }

  bool is_silu() const {
    bool silu = false;
    math::Activations::with(gating.activation,
                            [&](auto a) { silu = std::is_same_v<decltype(a), math::Silu>; });
    return silu;
  }

  bool broadcasts(const View& view) const {
    if (view.ndim > result.ndim) return false;
    for (int d = 0; d < view.ndim; ++d) {
      const int64_t size = view.size[d];
      if (size != 1 && size != result.size[result.ndim - view.ndim + d]) return false;
    }
    return true;
  }

  bool fits(int role) {
    const View& view = views[role];
    if (role == kRowScale) {
      const int d = dim - (result.ndim - view.ndim);
      if (d >= 0 && d < view.ndim && view.size[d] != 1) return false;
    } else if (role != kUp) {
      const bool scalar = role == kBeta && view.ndim <= 1 && view.numel() == 1;
      const bool channels = view.ndim == 1 && result.ndim && view.size[0] == result.size[dim];
      if (!scalar && !channels) return false;
      align(role);
    }
    return broadcasts(view);
  }
};

// The easy cases of Python's `empty_result`, or None.
py::object allocate(Call& call, py::handle gate, py::handle up) {
  const View &gate_view = call.views[kGate], &up_view = call.views[kUp];
  View& out = call.views[kOut];
  if (call.layout != Layout::Separate) {
    if (!gate_view.is_row_major()) return py::none();
    return new_empty(gate, call.result.size, call.result.ndim, out);
  }
  const auto is_whole = [&](const View& v) {
    return v.same_shape(call.result) && !v.is_expanded();
  };
  if (is_whole(gate_view)) return empty_like(gate, out);
  if (is_whole(up_view)) return empty_like(up, out);
  return new_empty(gate, call.result.size, call.result.ndim, out);
}

bool is_safe_to_write(const Call& call) {
  const View& out = call.views[kOut];
  if (out.dtype != call.result.dtype || out.may_overlap_itself()) return false;
  for (int role = 0; role < kInputs; ++role) {
    const View& input = call.views[role];
    if (input.present && out.may_overlap(input) && !(role <= kUp && out.is(input))) return false;
  }
  return true;
}

}  // namespace

py::object gated(py::handle gate, py::handle up, py::handle gate_bias, py::handle up_bias,
                 py::handle beta, py::handle row_scale, py::handle gating, py::handle layout,
                 py::handle dim, py::handle out, bool checked) {
  Call call;
  if (!call.read({gate, up, gate_bias, up_bias, beta, row_scale}, gating, layout, dim))
    return py::none();
  const View &gate_view = call.views[kGate], &up_view = call.views[kUp];
  if (!checked && gate_view.dtype != up_view.dtype) return py::none();

  View& target = call.views[kOut];
  py::object result = py::reinterpret_borrow<py::object>(out);
  if (out.is_none()) {
    result = allocate(call, gate, up);
    if (result.is_none()) return result;
  } else if (!target.read(out) || !call.has_shape_of_result(target) ||
             !(checked || is_safe_to_write(call))) {
    return py::none();
  } else if (checked && target.device == kCpu && !target.may_overlap_itself()) {
    cpu::advise_huge_pages(target.data, target.numel() * size_of(target.dtype));
  }
  if (target.numel()) Plan(call.gating, target, call.views).run();
  return result;
}

py::object gated_backward(py::handle grad, py::handle needs, py::handle given, py::handle gating,
                          py::handle layout, py::handle dim, py::handle out) {
  if (!PyTuple_Check(needs.ptr()) || !PyTuple_Check(given.ptr())) return py::none();
  const int count = PyTuple_GET_SIZE(given.ptr());
  if (count > kInputs || PyTuple_GET_SIZE(needs.ptr()) != count) return py::none();
  py::handle inputs[kInputs];
  for (int i = 0; i < kInputs; ++i)
    inputs[i] = i < count ? PyTuple_GET_ITEM(given.ptr(), i) : Py_None;
  Call call;
  View &incoming = call.views[kGrad], &rebuilt = call.views[kOut];
  if (!call.read(inputs, gating, layout, dim) || !incoming.read(grad) || !rebuilt.read(out))
    return py::none();
  if (!incoming.present || !call.has_shape_of_result(incoming)) return py::none();
  const DType dtype = incoming.dtype;
  if (dtype != call.views[kGate].dtype && dtype != call.views[kUp].dtype && size_of(dtype) != 4) {
    return py::none();
  }
  if (rebuilt.present && !call.has_shape_of_result(rebuilt)) return py::none();

  py::tuple gradients(count);
  bool any = rebuilt.present;
  for (int i = 0; i < count; ++i) {
    const int role = kGradients + i;
    gradients[i] = py::none();
    if (PyTuple_GET_ITEM(needs.ptr(), i) != Py_True) continue;
    if (inputs[i].is_none()) return py::none();
    any = true;
    gradients[i] = empty_like(inputs[i], call.views[role]);
    if (incoming.numel() == 0) gradients[i].attr("zero_")();
    if (i == kGate && call.layout != Layout::Separate) call.split(role);
    if (i >= kGateBias && i <= kBeta) call.align(role);
  }
  if (!any || incoming.numel() == 0) return gradients;

  Plan plan(call.gating, incoming, call.views);
  py::object partial_sums[kInputs];
  for (int i = 0; i < kInputs; ++i) {
    if (!call.views[kGradients + i].present || !plan.is_broadcast(kGradients + i)) continue;
    partial_sums[i] = plan.make_partial_sums(kGradients + i, gradients[i]);
  }
  plan.run();
  for (int i = 0; i < kInputs; ++i) {
    if (partial_sums[i]) plan.finish_sum(kGradients + i, partial_sums[i], gradients[i]);
  }
  return gradients;
}

}  // namespace glu::ops
