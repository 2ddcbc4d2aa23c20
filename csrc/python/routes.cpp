// Lets Python describe its libraries, and lets tests ask for routes and force them.
#include <pybind11/stl.h>

#include <algorithm>

#include "../core/device.h"
#include "../cpu/engine.h"
#include "bind.h"
#include "options.h"

namespace glu::python {
namespace {

using namespace core;

template <class Enum, size_t N>
Enum named(const char* const (&names)[N], const std::string& name) {
  const auto found = std::find(names, names + N, name);
  if (found == names + N) throw py::value_error("unknown name '" + name + "'");
  return Enum(found - names);
}

Product make_product(const std::string& purpose, const std::string& dtype, int64_t m, int64_t n,
                     int64_t k, py::handle gating, bool has_bias, bool is_dense,
                     const std::string& order) {
  return {named<Purpose>(kPurposeNames, purpose),
          Format::Dense,
          named<DType>(kDTypeNames, dtype),
          m,
          n,
          k,
          read_gating(gating).level,
          has_bias,
          is_dense,
          named<Order>(kOrderNames, order)};
}

py::object as_range(cpu::Range range) {
  return py::module_::import("builtins").attr("range")(range.begin, range.end);
}

// How the CPU's threads divide a product: for each round and each thread, its tokens, the inputs of
// those that it packs, and its outputs.
py::list shares(const std::string& route, const Product& product, int threads) {
  Job job{product.dtype, product.m, product.n, product.k};
  job.weight.is_transposed = product.order != Order::Rows;
  const cpu::Matmul* kernel = cpu_matmul(named<Route>(kRouteNames, route), job.weight, job.dtype);
  const cpu::Engine engine(kernel, &job, 1, threads);
  py::list rounds;
  for (int round = 0; round < engine.rounds(); ++round) {
    py::list of_threads;
    for (int thread = 0; thread < engine.threads(); ++thread) {
      const auto [tokens, inputs, outputs] = engine.share_of(job, round, thread);
      of_threads.append(py::make_tuple(as_range(tokens), as_range(inputs), as_range(outputs)));
    }
    rounds.append(of_threads);
  }
  return rounds;
}

}  // namespace

void bind_routes(py::module_& module) {
  using namespace py::literals;
  py::class_<Product>(module, "Product")
      .def(py::init(&make_product), "purpose"_a, "dtype"_a, "m"_a, "n"_a, "k"_a,
           "gating"_a = "silu", "has_bias"_a = false, "is_dense"_a = true, "order"_a = "rows");
  py::class_<Machine>(module, "Machine")
      .def(py::init<>())
      .def_readwrite("is_card", &Machine::is_card)
      .def_readwrite("has_few_tokens_kernel", &Machine::has_few_tokens_kernel)
      .def_readwrite("register_bytes", &Machine::register_bytes)
      .def_readwrite("has_amx", &Machine::has_amx)
      .def_readwrite("library_has_dtype", &Machine::library_has_dtype)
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
  module.def("set_cpu_library_lacks", [](const std::string& dtype) {
    cpu_library_has[int(named<DType>(kDTypeNames, dtype))] = false;
  });
  module.def("shares", shares, "route"_a, "product"_a, "threads"_a);
}

}  // namespace glu::python
