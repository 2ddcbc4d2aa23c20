// Turns the operands of a call, whatever their ranks and strides, into Problems.
#pragma once

#include "tensor.h"

namespace glu::ops {

class Plan {
 public:
  // `result` gives the shape and dtype. Every view that is present must broadcast to it.
  Plan(const Gating& gating, const View& result, const View (&views)[kRoles]);

  // Whether the tensor in `role` has fewer elements than the result.
  bool is_broadcast(int role) const;
  // Redirects the gradient in `role`, which is broadcast, to a new tensor of partial sums.
  py::object make_partial_sums(int role, py::handle gradient);
  // Adds those up into the gradient.
  void finish_sum(int role, py::handle partial_sums, py::handle gradient) const;

  void run();

 private:
  bool belongs_inside(int a, int b) const;
  bool finish_small_sum(int role, py::handle partial_sums, py::handle gradient) const;
  void run_from(int dim);

  Problem problem;
  int device, ndim = 0;
  int roles[kRoles], role_count = 0;
  // Innermost first.
  int64_t size[kMaxRank], stride[kRoles][kMaxRank];
  // In elements: the strides that each summed gradient had before it was redirected.
  int64_t final_stride[kInputs][kMaxRank];
};

}  // namespace glu::ops
