// The MLP's entry points. Like the gate's, each returns None for what it does not take.
#pragma once

#include "tensor.h"

namespace glu::ops {

// True for an ordinary layer on a device with kernels, which then needs no other check.
py::object is_layer(py::handle x, py::handle w_gate, py::handle w_up, py::handle w_down,
                    py::handle b_gate, py::handle b_up, py::handle b_down);

// The whole layer, for a few tokens.
py::object mlp(py::handle x, py::handle w_gate, py::handle w_up, py::handle w_down,
               py::handle b_gate, py::handle b_up, py::handle b_down, py::handle gating);

// F.linear, for a few tokens.
py::object linear(py::handle x, py::handle weight, py::handle bias);

// An empty matrix with the dtype and device of `like`, on huge pages if it is large.
py::object new_matrix(py::handle like, int64_t rows, int64_t columns);

}  // namespace glu::ops
