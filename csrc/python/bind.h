// Binds functions without pybind11's dispatcher, which takes a fifth of the time of a small call.
#pragma once

#include "../core/library.h"
#include "host.h"

namespace glu::python {

void bind_gate(py::module_& module);
void bind_layer(py::module_& module);
void bind_routes(py::module_& module);

template <class T>
T argument(PyObject* object) {
  if constexpr (std::is_same_v<T, bool>) {
    return object == Py_True;
  } else {
    return object;
  }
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

inline py::object call(bool (*f)(PyObject* const*, size_t), PyObject* const* given,
                       Py_ssize_t count) {
  return py::bool_(f(given, count));
}

// F takes handles and bools, or any number of objects.
template <auto F>
void def_direct(py::module_& module, const char* name) {
  const auto entry = +[](PyObject*, PyObject* const* given, Py_ssize_t count) -> PyObject* {
    try {
      return call(F, given, count).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::bad_alloc&) {
      set_out_of_memory_error("glu_ext ran out of memory for a kernel's working space");
    } catch (const core::OutOfMemory& error) {
      set_out_of_memory_error(error.what());
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef methods[] = {
      {name, PyCFunction(reinterpret_cast<void*>(entry)), METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), methods)) throw py::error_already_set();
}

}  // namespace glu::python
