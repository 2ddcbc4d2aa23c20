#include "options.h"

#include <cstring>
#include <string>

#include "../core/gating.h"

namespace glu::python {
namespace {

Gating parse(py::handle given) {
  const py::object gating =
      py::module_::import("glu_ext.reference.gating").attr("as_gating")(given);
  const auto read_number = [&](const char* name, double& number) {
    const py::object value = gating.attr(name);
    if (!value.is_none()) number = value.cast<double>();
  };
  core::GatingOptions options;
  read_number("beta", options.beta);
  read_number("negative_slope", options.negative_slope);
  read_number("gate_scale", options.gate_scale);
  read_number("gate_limit", options.gate_limit);
  read_number("up_limit", options.up_limit);
  read_number("activation_limit", options.activation_limit);
  read_number("up_offset", options.up_offset);
  read_number("gate_softcap", options.gate_softcap);
  read_number("up_softcap", options.up_softcap);
  options.up_sigmoid = gating.attr("up_activation").cast<std::string>() == "sigmoid";
  return core::make_gating(gating.attr("activation").cast<std::string>(), options);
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

bool read_layout(py::handle name, core::Layout& layout) {
  layout = core::Layout::Separate;
  if (!PyUnicode_Check(name.ptr())) return name.is_none();
  Py_ssize_t length;
  const char* text = PyUnicode_AsUTF8AndSize(name.ptr(), &length);
  if (!text) PyErr_Clear();
  return text && core::find_layout({text, size_t(length)}, layout);
}

}  // namespace glu::python
