// The Python module glu_ext._C.
#include <pybind11/stl.h>

#include "../cpu/launch.h"
#include "device.h"
#include "gate.h"
#include "mlp.h"

PYBIND11_MODULE(_C, m) {
  using namespace glu;
  using namespace glu::ops;
  import_torch();

  m.def("gated", gated);
  m.def("gated_backward", gated_backward);
  m.def("mlp", mlp);
  m.def("linear", linear);
  m.def("gated_gemm", gated_gemm);
  m.def("gated_gemm_backward", gated_gemm_backward);
  m.def("new_matrix", new_matrix);

  m.def("launches", [] { return launches; });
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
