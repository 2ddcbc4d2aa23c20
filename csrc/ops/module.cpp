// The Python module glu_ext._C.
#include <pybind11/stl.h>

#include "../cpu/launch.h"
#include "device.h"
#include "gate.h"
#include "gemm.h"
#include "mlp.h"

namespace {

namespace py = pybind11;

template <class T>
T argument(PyObject* object) {
  if constexpr (std::is_same_v<T, bool>) return object == Py_True;
  if constexpr (!std::is_same_v<T, bool>) return object;
}

template <class... A, size_t... I>
py::object call(py::object (*f)(A...), PyObject* const* given, std::index_sequence<I...>) {
  return f(argument<A>(given[I])...);
}

template <class... A>
py::object call(py::object (*f)(A...), PyObject* const* given, Py_ssize_t count) {
  if (count != sizeof...(A)) throw std::runtime_error("wrong number of arguments");
  return call(f, given, std::index_sequence_for<A...>{});
}

py::object call(bool (*f)(PyObject* const*, size_t), PyObject* const* given, Py_ssize_t count) {
  return py::bool_(f(given, count));
}

// Binds F without pybind11's dispatcher, which takes a fifth of the time of a small call.
template <auto F>
void def_direct(py::module_& module, const char* name) {
  const auto entry = +[](PyObject*, PyObject* const* given, Py_ssize_t count) -> PyObject* {
    try {
      return call(F, given, count).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef methods[] = {
      {name, PyCFunction(reinterpret_cast<void*>(entry)), METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), methods)) throw py::error_already_set();
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  using namespace glu;
  using namespace glu::ops;
  import_torch();

  def_direct<any_requires_grad>(m, "any_requires_grad");
  def_direct<gated>(m, "gated");
  def_direct<gated_backward>(m, "gated_backward");
  def_direct<is_layer>(m, "is_layer");
  def_direct<mlp>(m, "mlp");
  def_direct<linear>(m, "linear");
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
