#include "plan.h"

#include <algorithm>

#include "device.h"
#include "gating.h"

namespace glu::core {
namespace {

// Adding up this many partial sums here takes as long as PyTorch's three calls do to start.
constexpr int64_t kSmallSum = 2048;

// Writes `values` to a dense tensor in its dtype: the identity gate, times 1, rounds them.
void round_into(Host& host, double* values, const View& dense) {
  View views[kRoles];
  View &source = views[kGate], &one = views[kUp], &out = views[kOut];
  out = dense;
  out.ndim = 1;
  out.size[0] = dense.numel();
  out.stride[0] = size_of(out.dtype);
  source = out;
  source.data = reinterpret_cast<char*>(values);
  source.dtype = DType::Float64;
  source.stride[0] = sizeof(double);
  double unit = 1;
  one = source;
  one.data = reinterpret_cast<char*>(&unit);
  one.ndim = 0;
  static const Gating identity = make_gating("identity", {});
  Plan(host, identity, source, views).run();
}

}  // namespace

Plan::Plan(Host& caller, const Gating& gating, const View& result, const View (&views)[kRoles])
    : host(caller), device(result.device) {
  problem.gating = gating;
  problem.dtype = result.dtype;
  for (int role = 0; role < kRoles; ++role) {
    const View& view = views[role];
    problem.operand[role] = {view.data, {}, view.is_given() ? view.dtype : result.dtype, Sum::None};
    if (view.is_given()) roles[role_count++] = role;
  }
  const auto each_role = [&](auto f) { std::for_each(roles, roles + role_count, f); };

  // Drop dimensions of one element, and sort the others into the order of memory.
  for (int back = 1; back <= result.ndim; ++back) {
    if (result.size[result.ndim - back] == 1) continue;
    size[ndim] = result.size[result.ndim - back];
    each_role([&](int role) {
      const View& view = views[role];
      const int d = view.ndim - back;
      stride[role][ndim] = d >= 0 && view.size[d] > 1 ? view.stride[d] : 0;
    });
    for (int d = ndim++; d > 0 && belongs_inside(d, d - 1); --d) {
      std::swap(size[d], size[d - 1]);
      each_role([&](int role) { std::swap(stride[role][d], stride[role][d - 1]); });
    }
  }

  // Merge neighbours that every operand walks as one.
  int kept = 0;
  for (int d = 0; d < ndim; ++d) {
    bool merges = kept > 0;
    each_role([&](int role) {
      merges = merges && stride[role][d] == stride[role][kept - 1] * size[kept - 1];
    });
    if (merges) {
      size[kept - 1] *= size[d];
    } else {
      size[kept] = size[d];
      each_role([&](int role) { stride[role][kept] = stride[role][d]; });
      ++kept;
    }
  }
  for (ndim = kept; ndim < 2; ++ndim) {
    size[ndim] = 1;
    each_role([&](int role) { stride[role][ndim] = 0; });
  }
}

bool Plan::belongs_inside(int a, int b) const {
  for (const int role : {kOut, kGate, kUp, kGrad}) {
    if (!problem.has(role)) continue;
    const int64_t first = stride[role][a], second = stride[role][b];
    if (first && second && first != second) return first < second;
  }
  return false;
}

bool Plan::is_broadcast(int role) const {
  for (int d = 0; d < ndim; ++d) {
    if (size[d] > 1 && stride[role][d] == 0) return true;
  }
  return false;
}

Owned Plan::make_partial_sums(int role) {
  Operand& o = problem.operand[role];
  int64_t* strides = stride[role];
  for (int d = 0; d < ndim; ++d) final_stride[role - kGradients][d] = strides[d] / size_of(o.dtype);

  const Block block = block_for(device, problem.dtype, size[0]);
  int64_t shape[kMaxRank];  // outermost first
  std::reverse_copy(size, size + ndim, shape);
  if (strides[0] == 0) {
    o.sum = Sum::Columns;
    shape[ndim - 1] = ceil_div(size[0], block.columns);
  } else if (strides[1] == 0) {
    o.sum = Sum::Rows;
    shape[ndim - 2] = ceil_div(size[1], block.rows);
  }
  Owned owned(device, DType::Float64, shape, ndim);
  const View partial_sums = owned.view();
  o.data = partial_sums.data;
  o.dtype = partial_sums.dtype;
  std::reverse_copy(partial_sums.stride, partial_sums.stride + ndim, strides);
  return owned;
}

void Plan::finish_small_sum(int role, const View& partial_sums, const View& gradient) const {
  const int64_t* steps = final_stride[role - kGradients];
  const auto* parts = reinterpret_cast<const double*>(partial_sums.data);
  double sums[kSmallSum];
  std::fill_n(sums, gradient.numel(), 0);
  int64_t index[kMaxRank] = {}, to = 0;
  const int64_t count = partial_sums.numel();
  for (int64_t from = 0; from < count; ++from) {
    sums[to] += parts[from];
    for (int d = 0; d < ndim; ++d) {  // counts on, carrying into the next dimension
      to += steps[d];
      if (++index[d] < partial_sums.size[ndim - 1 - d]) break;
      to -= index[d] * steps[d];
      index[d] = 0;
    }
  }
  round_into(host, sums, gradient);
}

void Plan::finish_sum(int role, const View& partial_sums, const View& gradient) const {
  if (device == kCpu && partial_sums.numel() <= kSmallSum) {
    return finish_small_sum(role, partial_sums, gradient);
  }
  View target = gradient;
  target.ndim = ndim;
  for (int axis = 0; axis < ndim; ++axis) {
    const int d = ndim - 1 - axis;
    const int64_t step = final_stride[role - kGradients][d];
    target.size[axis] = step == 0 ? 1 : size[d];
    target.stride[axis] = step * size_of(gradient.dtype);
  }
  library::sum_into(partial_sums, target);
}

void Plan::run() {
  problem.ndim = std::min(ndim, kMaxDims);
  std::copy_n(size, problem.ndim, problem.size);
  for (int k = 0; k < role_count; ++k) {
    std::copy_n(stride[roles[k]], problem.ndim, problem.operand[roles[k]].stride);
  }
  run_from(ndim - 1);
}

void Plan::run_from(int dim) {
  if (dim < kMaxDims) return launch(host, device, problem);
  const auto advance = [&](int64_t steps) {
    for (int k = 0; k < role_count; ++k) {
      problem.operand[roles[k]].data += steps * stride[roles[k]][dim];
    }
  };
  for (int64_t i = 0; i < size[dim]; ++i) {
    run_from(dim - 1);
    advance(1);
  }
  advance(-size[dim]);
}

}  // namespace glu::core
