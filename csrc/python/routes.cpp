// Lets Python describe its libraries, and lets tests ask for routes and force them.
#include <pybind11/stl.h>

#include <algorithm>

#include "../core/device.h"
#include "bind.h"
#include "options.h"

namespace glu::python {
namespace {

using namespace core;

constexpr const char* kDTypeNames[] = {"float32", "bfloat16", "float16", "float64"};

template <class Enum, size_t N>
Enum named(const char* const (&names)[N], const std::string& name) {
  const auto found = std::find(names, names + N, name);
  if (found == names + N) throw py::value_error("unknown name '" + name + "'");
  return Enum(found - names);
}

Product make_product(const std::string& purpose, const std::string& dtype, int64_t m, int64_t n,
                     int64_t k, py::handle gating, bool has_bias, bool has_dense_rows) {
  return {named<Purpose>(kPurposeNames, purpose),
          Format::Dense,
          named<DType>(kDTypeNames, dtype),
          m,
          n,
          k,
          read_gating(gating).level,
          has_bias,
          has_dense_rows};
}

}  // namespace

void bind_routes(py::module_& module) {
  using namespace py::literals;
  py::class_<Product>(module, "Product")
      .def(py::init(&make_product), "purpose"_a, "dtype"_a, "m"_a, "n"_a, "k"_a,
           "gating"_a = "silu", "has_bias"_a = false, "has_dense_rows"_a = true);
  py::class_<Machine>(module, "Machine")
      .def(py::init<>())
      .def_readwrite("is_card", &Machine::is_card)
      .def_readwrite("has_few_tokens_kernel", &Machine::has_few_tokens_kernel)
      .def_readwrite("is_portable", &Machine::is_portable)
      .def_readwrite("has_amx", &Machine::has_amx)
      .def_readwrite("has_onednn", &Machine::has_onednn)
      .def_readwrite("library_is_fast", &Machine::library_is_fast)
      .def_readwrite("has_hopper_gemm", &Machine::has_hopper_gemm)
      .def_readwrite("multiprocessors", &Machine::multiprocessors);

  module.def("machine_for", [](int device, const std::string& dtype) {
    return machine_for(device, Format::Dense, named<DType>(kDTypeNames, dtype));
  });
  module.def("choose_route", [](const Product& product, const Machine& machine) {
    return kRouteNames[int(choose_route(product, machine))];
  });
  module.def("refusal",
             [](const std::string& route, const Product& product, const Machine& machine) {
               return refusal(named<Route>(kRouteNames, route), product, machine);
             });
  module.def("force_route", [](const std::optional<std::string>& route) {
    forced_route = route ? std::optional(named<Route>(kRouteNames, *route)) : std::nullopt;
  });
  module.def("set_cpu_libraries", [](bool has_onednn, const std::vector<std::string>& slow_dtypes) {
    cpu_libraries = {};
    cpu_libraries.has_onednn = has_onednn;
    for (const std::string& dtype : slow_dtypes) {
      cpu_libraries.mm_is_fast[int(named<DType>(kDTypeNames, dtype))] = false;
    }
  });
}

}  // namespace glu::python
