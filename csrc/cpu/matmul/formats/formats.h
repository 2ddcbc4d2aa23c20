// The list of formats.
#pragma once

#include "../../kernels.h"
#include "dense.h"

namespace glu::cpu::GLU_ISA {

// Calls f with a value of the traits of `format` under inputs of `dtype`.
template <class Function>
void with_format(Format format, DType dtype, Function&& f) {
  with_type(dtype, [&](auto type) {
    switch (format) {
      case Format::Dense:
        return f(Dense<decltype(type)>{});
    }
  });
}

}  // namespace glu::cpu::GLU_ISA
