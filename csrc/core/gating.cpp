#include "gating.h"

#include <stdexcept>
#include <string>

namespace glu::core {
namespace {

template <class S>
math::Constants<S> constants_of(const GatingOptions& options) {
  const auto inverse = [](S cap) { return cap == 0 ? cap : 1 / cap; };
  math::Constants<S> c;
  c.beta = options.beta;
  c.negative_slope = options.negative_slope;
  c.gate_scale = options.gate_scale;
  c.gate_limit = options.gate_limit;
  c.up_limit = options.up_limit;
  c.activation_limit = options.activation_limit;
  c.up_offset = options.up_offset;
  if (c.up_offset == 0) c.up_offset = S(-0.0);  // which leaves the sign of a zero alone
  c.gate_softcap = options.gate_softcap;
  c.inverse_gate_softcap = inverse(c.gate_softcap);
  c.up_softcap = options.up_softcap;
  c.inverse_up_softcap = inverse(c.up_softcap);
  c.up_sigmoid = options.up_sigmoid;
  return c;
}

math::Level level_of(const math::Constants<float>& c) {
  if (c.up_sigmoid || c.gate_softcap != 0 || c.up_softcap != 0 || c.beta == 0 ||
      std::isfinite(c.activation_limit)) {
    return math::Level::Full;
  }
  const bool limited = std::isfinite(c.gate_limit) || std::isfinite(c.up_limit);
  return limited || c.gate_scale != 1 || c.up_offset != 0 ? math::Level::Limited
                                                          : math::Level::Plain;
}

}  // namespace

Gating make_gating(std::string_view activation, const GatingOptions& options) {
  Gating gating{-1, {}, constants_of<float>(options), constants_of<double>(options)};
  gating.level = level_of(gating.in_float);
  for (int i = 0; i < math::Activations::size; ++i) {
    math::Activations::with(i, [&](auto each) {
      if (activation == each.name) gating.activation = i;
    });
  }
  if (gating.activation < 0) {
    throw std::invalid_argument("this build has no kernel for " + std::string(activation));
  }
  return gating;
}

}  // namespace glu::core
