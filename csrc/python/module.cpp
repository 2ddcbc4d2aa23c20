// The Python module glu_ext._C.
#include <pybind11/stl.h>

#include "../core/device.h"
#include "../cpu/launch.h"
#include "../operators/operators.h"
#include "bind.h"

namespace {

using namespace glu;
using namespace glu::core;

// Of one kind of kernel, or of all.
int64_t count_launches(const std::optional<std::string>& kind) {
  if (!kind) {
    return launches.gate + launches.few_tokens + launches.many_tokens + launches.hopper_gemm;
  }
  if (kind == "gate") return launches.gate;
  if (kind == "few_tokens") return launches.few_tokens;
  if (kind == "many_tokens") return launches.many_tokens;
  if (kind == "hopper_gemm") return launches.hopper_gemm;
  throw std::invalid_argument("no kernel is called " + *kind);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  python::import_torch();
  python::bind_gate(m);
  python::bind_layer(m);
  python::bind_routes(m);
  python::def_direct<python::any_requires_grad>(m, "any_requires_grad");
  python::def_direct<python::are_readable>(m, "are_readable");
  m.def("register_kernel", operators::register_kernel);
  m.def("watch_profiler_flag", python::watch_profiler_flag);

  m.def("launches", count_launches, pybind11::arg("kind") = pybind11::none());
  m.def("cpu_isa", cpu::isa);
  m.def("cpu_isas", cpu::isas);
  m.def("set_cpu_isa", cpu::set_isa);
  m.def("attach_cuda",
        [](uintptr_t address) { cuda_library = reinterpret_cast<const cuda::Library*>(address); });
  m.def("simulate_cuda", [](uintptr_t address) {
    cuda_simulation = reinterpret_cast<decltype(cuda_simulation)>(address);
  });
  m.def("cuda_build", [] { return std::pair(cuda_library->archs, cuda_library->routes); });
  m.def("enable_cuda_device", enable_cuda_device);
}
