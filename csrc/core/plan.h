// Turns the operands of a call, whatever their ranks and strides, into Problems.
#pragma once

#include "host.h"
#include "library.h"

namespace glu::core {

class Plan {
 public:
  // `result` gives the shape and dtype. Every view that is given must broadcast to it.
  Plan(Host& host, const Gating& gating, const View& result, const View (&views)[kRoles]);

  // Whether the tensor in `role` has fewer elements than the result.
  bool is_broadcast(int role) const;
  // Redirects the gradient in `role`, which is broadcast, to a new tensor of partial sums.
  Owned make_partial_sums(int role);
  // Adds those up into the gradient.
  void finish_sum(int role, const View& partial_sums, const View& gradient) const;

  void run();

 private:
  bool belongs_inside(int a, int b) const;
  void finish_small_sum(int role, const View& partial_sums, const View& gradient) const;
  void run_from(int dim);

  Host& host;
  Problem problem;
  int device, ndim = 0;
  int roles[kRoles], role_count = 0;
  // Innermost first.
  int64_t size[kMaxRank], stride[kRoles][kMaxRank];
  // In elements: the strides that each summed gradient had before it was redirected.
  int64_t final_stride[kInputs][kMaxRank];
};

}  // namespace glu::core
