// The MLP's products, on views. Each function chooses a route and returns it. If the route is one
// of our kernels, the function has also allocated its results and run. The others are the caller's.
#pragma once

#include "matrix.h"

namespace glu::core {

struct Layer {
  View x;
  Branches branches;
  Linear down;
};

// Whether the tensors fit together and have dense rows, so that they need no other check.
bool is_ordinary(Layer& layer);

// The whole layer, with Route::FewTokens. Otherwise the route that its first products would take,
// or Route::Unfused if it has to go step by step. Nothing, if the layer is not ordinary.
std::optional<Route> run_layer(Host& host, Layer& layer, const Gating& gating, View& result);

// One or two projections of the matrix `x`, with weights of one shape.
Route run_linears(Host& host, const View& x, const Linear* linears, int count, View* results);

struct Hidden {
  View hidden, gate, up;
};

// The hidden matrix, and `gate` and `up` too if they are to be kept.
Route run_hidden(Host& host, const View& x, Branches& branches, const Gating& gating, bool keep,
                 Hidden& results);

struct HiddenGradients {
  View d_gate, d_up, hidden;
};

// From the layer's `grad_output` to the gradients of `gate` and `up`, and `hidden` if `rebuild`.
Route run_hidden_backward(Host& host, const View& grad_output, const View& w_down, const View& gate,
                          const View& up, const Gating& gating, bool rebuild,
                          HiddenGradients& results);

// The route of a gradient's product. No kernel of ours computes one.
Route gradient_route(Purpose purpose, const View& grad_output, const View& other);

}  // namespace glu::core
