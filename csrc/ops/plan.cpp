#include "plan.h"

#include <algorithm>

#include "device.h"
#include "gating.h"

namespace glu::ops {

Plan::Plan(const Gating& gating, const View& result, const View (&views)[kRoles])
    : device(result.device) {
  problem.gating = gating;
  problem.dtype = result.dtype;
  for (int role = 0; role < kRoles; ++role) {
    const View& view = views[role];
    problem.operand[role] = {view.data, {}, view.present ? view.dtype : result.dtype, Sum::None};
    if (view.present) roles[role_count++] = role;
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

py::object Plan::make_partial_sums(int role, py::handle gradient) {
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
  View view;
  py::object partial_sums = new_empty(gradient, shape, ndim, view, true);
  o.data = view.data;
  o.dtype = view.dtype;
  std::reverse_copy(view.stride, view.stride + ndim, strides);
  return partial_sums;
}

bool Plan::finish_small_sum(int role, py::handle partial_sums, py::handle gradient) const {
  constexpr int64_t kMost = 2048;  // this many take as long as PyTorch's three calls do to start
  View parts, views[kRoles];
  View &total = views[kGate], &one = views[kUp], &out = views[kOut];
  if (!parts.read(partial_sums) || parts.numel() > kMost || !out.read(gradient)) return false;

  const int64_t* steps = final_stride[role - kGradients];
  const int64_t count = out.numel();
  double sums[kMost], unit = 1;
  std::fill_n(sums, count, 0);
  int64_t index[kMaxRank] = {}, to = 0;
  for (int64_t left = parts.numel(), from = 0; left; --left) {
    sums[to] += reinterpret_cast<const double*>(parts.data)[from++];
    for (int d = 0; d < ndim; to -= std::exchange(index[d], 0) * steps[d], ++d) {
      to += steps[d];
      if (++index[d] < parts.size[ndim - 1 - d]) break;
    }
  }

  // The gradient is dense. Multiplying by 1 rounds the sums into it.
  out.ndim = 1, out.size[0] = count, out.stride[0] = size_of(out.dtype);
  total = out;
  total.data = reinterpret_cast<char*>(sums), total.dtype = DType::Float64,
  total.stride[0] = sizeof(double);
  one = total;
  one.data = reinterpret_cast<char*>(&unit), one.ndim = 0;
  static const py::handle identity = py::str("identity").release();
  Plan(read_gating(identity), total, views).run();
  return true;
}

void Plan::finish_sum(int role, py::handle partial_sums, py::handle gradient) const {
  if (device == kCpu && finish_small_sum(role, partial_sums, gradient)) return;
  const py::tuple extents = partial_sums.attr("shape");
  py::list summed, shape, strides;
  for (int axis = 0; axis < ndim; ++axis) {
    const int d = ndim - 1 - axis;
    const int64_t step = final_stride[role - kGradients][d];
    if (step == 0 && extents[axis].cast<int64_t>() > 1) summed.append(axis);
    shape.append(step == 0 ? 1 : size[d]);
    strides.append(step);
  }
  const py::object total = summed.empty() ? py::reinterpret_borrow<py::object>(partial_sums)
                                          : partial_sums.attr("sum")(summed, true);
  gradient.attr("as_strided")(shape, strides).attr("copy_")(total);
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
  if (dim < kMaxDims) return launch(device, problem);
  const auto advance = [&](int64_t steps) {
    for (int k = 0; k < role_count; ++k) {
      problem.operand[roles[k]].data += steps * stride[roles[k]][dim];
    }
  };
  for (int64_t i = 0; i < size[dim]; ++i, advance(1)) run_from(dim - 1);
  advance(-size[dim]);
}

}  // namespace glu::ops
