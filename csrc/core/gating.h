// A Gating's options as the kernels' constants.
#pragma once

#include <cmath>
#include <string_view>

#include "problem.h"

namespace glu::core {

struct GatingOptions {
  double beta = 1, negative_slope = 0.01, gate_scale = 1, up_offset = 0;
  double gate_limit = INFINITY, up_limit = INFINITY, activation_limit = INFINITY;
  double gate_softcap = 0, up_softcap = 0;  // 0 where absent
  bool up_sigmoid = false;
};

// Throws std::invalid_argument for an activation that has no kernel.
Gating make_gating(std::string_view activation, const GatingOptions& options);

}  // namespace glu::core
