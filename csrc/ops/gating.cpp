#include "gating.h"

#include <string>

namespace glu::ops {
namespace {

template <class S>
math::Constants<S> read_constants(py::handle gating) {
  const auto number = [&](const char* name, double absent = 0) {
    const py::object value = gating.attr(name);
    return static_cast<S>(value.is_none() ? absent : value.cast<double>());
  };
  const auto inverse = [](S cap) { return cap == 0 ? cap : 1 / cap; };
  math::Constants<S> c;
  c.beta = number("beta");
  c.negative_slope = number("negative_slope");
  c.gate_scale = number("gate_scale");
  c.gate_limit = number("gate_limit", INFINITY);
  c.up_limit = number("up_limit", INFINITY);
  c.activation_limit = number("activation_limit", INFINITY);
  c.up_offset = number("up_offset") == 0 ? S(-0.0) : number("up_offset");
  c.gate_softcap = number("gate_softcap");
  c.inverse_gate_softcap = inverse(c.gate_softcap);
  c.up_softcap = number("up_softcap");
  c.inverse_up_softcap = inverse(c.up_softcap);
  c.up_sigmoid = gating.attr("up_activation").cast<std::string>() == "sigmoid";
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

Gating parse(py::handle given) {
  const py::object gating =
      py::module_::import("glu_ext.reference.gating").attr("as_gating")(given);
  const std::string name = gating.attr("activation").cast<std::string>();
  Gating parsed{-1, {}, read_constants<float>(gating), read_constants<double>(gating)};
  parsed.level = level_of(parsed.narrow);
  for (int i = 0; i < math::Activations::size; ++i) {
    math::Activations::with(i, [&](auto activation) {
      if (name == activation.name) parsed.activation = i;
    });
  }
  if (parsed.activation < 0) throw py::value_error("this build has no kernel for " + name);
  return parsed;
}

}  // namespace

Gating read_gating(py::handle gating) {
  // Gatings and names are immutable, so each is parsed once. The cache is emptied when full.
  constexpr size_t kMostCached = 1024;
  static const py::handle cache = py::dict().release();
  static py::handle last_key;
  static Gating last;
  if (gating.is(last_key)) return last;

  Gating parsed;
  if (PyObject* bytes = PyDict_GetItem(cache.ptr(), gating.ptr())) {
    std::memcpy(&parsed, PyBytes_AS_STRING(bytes), sizeof parsed);
  } else {
    parsed = parse(gating);
    if (py::len(cache) == kMostCached) PyDict_Clear(cache.ptr());
    cache[gating] = py::bytes(reinterpret_cast<const char*>(&parsed), sizeof parsed);
  }
  last = parsed;
  std::exchange(last_key, gating.inc_ref()).dec_ref();
  return parsed;
}

}  // namespace glu::ops
