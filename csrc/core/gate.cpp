#include "gate.h"

#include <algorithm>

#include "../cpu/launch.h"
#include "device.h"
#include "plan.h"

namespace glu::core {
namespace {

bool is_silu(const Gating& gating) {
  bool silu = false;
  math::Activations::with(gating.activation,
                          [&](auto a) { silu = std::is_same_v<decltype(a), math::Silu>; });
  return silu;
}

// The result of a call, and how the other tensors broadcast against it.
struct Result {
  View view;  // the shape, dtype and device alone
  int dim;    // of the channels

  // Splits a packed input, and lines all inputs up with the result. False if they don't fit.
  bool derive(GateCall& call) {
    View &gate = call.views[kGate], &up = call.views[kUp];
    if (!gate.is_given() || !has_kernels(gate.device)) return false;
    const int ndim = std::max({gate.ndim, up.is_given() ? up.ndim : 0, 1});
    if (call.dim < -ndim || call.dim >= ndim) return false;
    dim = (call.dim + ndim) % ndim;

    const bool is_packed = call.layout != Layout::Separate;
    if (up.is_given() == is_packed) return false;
    if (is_packed) {
      if (gate.ndim == 0 || gate.size[dim] % 2) return false;
      split(call.layout, dim, gate, up);
    }
    view = gate.ndim >= up.ndim ? gate : up;
    for (const View* branch : {&gate, &up}) {
      for (int d = 0; d < branch->ndim; ++d) {
        int64_t& size = view.size[view.ndim - branch->ndim + d];
        if (size == 1) size = branch->size[d];
      }
    }
    for (int role = kUp; role < kInputs; ++role) {
      View& input = call.views[role];
      if (input.is_given() && (input.device != gate.device || !fits(role, input))) return false;
    }
    return broadcasts(gate) && (!call.views[kBeta].is_given() || is_silu(call.gating));
  }

  // Gives one value per channel the trailing dimensions by which it broadcasts along `dim`.
  void align(View& channels) const {
    for (; channels.ndim && channels.ndim < view.ndim - dim; ++channels.ndim) {
      channels.size[channels.ndim] = 1;
      channels.stride[channels.ndim] = 0;
    }
  }

  bool has_shape_and_device_of(const View& other) const {
    return other.device == view.device && other.same_shape(view);
  }

 private:
  bool broadcasts(const View& input) const {
    if (input.ndim > view.ndim) return false;
    for (int d = 0; d < input.ndim; ++d) {
      const int64_t size = input.size[d];
      if (size != 1 && size != view.size[view.ndim - input.ndim + d]) return false;
    }
    return true;
  }

  bool fits(int role, View& input) const {
    if (role == kRowScale) {
      const int d = dim - (view.ndim - input.ndim);
      if (d >= 0 && d < input.ndim && input.size[d] != 1) return false;
    } else if (role != kUp) {
      const bool scalar = role == kBeta && input.ndim <= 1 && input.numel() == 1;
      const bool channels = input.ndim == 1 && view.ndim && input.size[0] == view.size[dim];
      if (!scalar && !channels) return false;
      align(input);
    }
    return broadcasts(input);
  }
};

// PyTorch's promotion, in which a 0-d tensor gives way to one with dimensions.
DType result_dtype(const View& gate, const View& up) {
  if ((gate.ndim == 0) != (up.ndim == 0)) return gate.ndim ? gate.dtype : up.dtype;
  if (gate.dtype == up.dtype) return gate.dtype;
  const bool has_float64 = gate.dtype == DType::Float64 || up.dtype == DType::Float64;
  return has_float64 ? DType::Float64 : DType::Float32;
}

// In the order of the first branch that is not broadcast, as `empty_result` in Python predicts.
void allocate_result(Host& host, GateCall& call, const View& result) {
  const View &gate = call.views[kGate], &up = call.views[kUp];
  View& out = call.views[kOut];
  const bool is_packed = call.layout != Layout::Separate;
  if (is_packed && gate.is_row_major()) return host.empty(gate, result.size, result.ndim, out);
  const DType dtype = result_dtype(gate, up);
  const auto is_whole = [&](const View& branch) {
    return branch.numel() == result.numel() && !branch.is_expanded();
  };
  const View& first = is_whole(gate) || !is_whole(up) ? gate : up;
  if (first.dtype == dtype) {
    if (!is_whole(first)) return host.empty(first, result.size, result.ndim, out);
    if (!is_packed && first.same_shape(result)) return host.empty_like(first, out);
  }
  View model = first;
  model.ndim = result.ndim;
  std::copy_n(result.size, result.ndim, model.size);
  std::fill_n(model.stride, result.ndim, 0);  // which stands for the usual order
  if (is_whole(first) && result.numel() > 0) {
    std::copy_n(first.stride, first.ndim, model.stride + result.ndim - first.ndim);
  }
  host.empty_in_order_of(model, dtype, out);
}

bool is_safe_to_write(const GateCall& call, const View& result) {
  const View& out = call.views[kOut];
  if (out.dtype != result.dtype || out.may_overlap_itself()) return false;
  for (int role = 0; role < kInputs; ++role) {
    const View& input = call.views[role];
    if (input.is_given() && out.may_overlap(input) && !(role <= kUp && out.is(input))) return false;
  }
  return true;
}

}  // namespace

bool gate_forward(Host& host, GateCall& call, bool checked) {
  Result result;
  if (!result.derive(call)) return false;
  if (!checked && call.views[kGate].dtype != call.views[kUp].dtype) return false;

  View& out = call.views[kOut];
  if (!out.is_given()) {
    allocate_result(host, call, result.view);
  } else if (!result.has_shape_and_device_of(out)) {
    return false;
  } else if (!checked) {
    if (!is_safe_to_write(call, result.view)) return false;
  } else if (out.device == kCpu && !out.may_overlap_itself()) {
    cpu::advise_huge_pages(out.data, out.numel() * size_of(out.dtype));
  }
  if (out.numel()) Plan(host, call.gating, out, call.views).run();
  return true;
}

bool gate_backward(Host& host, GateCall& call, const bool (&needs)[kInputs]) {
  View(&views)[kRoles] = call.views;
  for (int input = 0; input < kInputs; ++input) {
    if (needs[input] && !views[input].is_given()) return false;
  }
  const View &grad_output = views[kGrad], &rebuilt = views[kOut];
  Result result;
  if (!result.derive(call)) return false;
  if (!grad_output.is_given() || !result.has_shape_and_device_of(grad_output)) return false;
  if (rebuilt.is_given() && !result.has_shape_and_device_of(rebuilt)) return false;
  const DType dtype = grad_output.dtype;
  if (dtype != views[kGate].dtype && dtype != views[kUp].dtype && dtype != DType::Float32) {
    return false;
  }

  bool has_work = rebuilt.is_given();
  for (int input = 0; input < kInputs; ++input) {
    if (!needs[input]) continue;
    has_work = true;
    View& gradient = views[kGradients + input];
    host.empty_like(views[input], gradient);
    if (grad_output.numel() == 0) library::fill_with_zeros(gradient);
    if (input == kGate && call.layout != Layout::Separate) {
      split(call.layout, result.dim, gradient, views[kUpGrad]);
    }
    if (input >= kGateBias && input <= kBeta) result.align(gradient);
  }
  if (!has_work || grad_output.numel() == 0) return true;

  Plan plan(host, call.gating, grad_output, views);
  Owned partial_sums[kInputs];
  for (int input = 0; input < kInputs; ++input) {
    const int role = kGradients + input;
    if (views[role].is_given() && plan.is_broadcast(role)) {
      partial_sums[input] = plan.make_partial_sums(role);
    }
  }
  plan.run();
  for (int input = 0; input < kInputs; ++input) {
    const int role = kGradients + input;
    if (partial_sums[input]) plan.finish_sum(role, partial_sums[input].view(), views[role]);
  }
  return true;
}

}  // namespace glu::core
