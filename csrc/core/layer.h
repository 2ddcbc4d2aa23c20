// The MLP's passes on tensors: one call for each node of its graph. Each function returns false,
// with nothing done, if the tensors don't fit together. Otherwise it allocates its results.
#pragma once

#include "host.h"
#include "route.h"

namespace glu::core {

// In the order that the front ends and the gradients share. With a layout, kWGate and kBGate hold
// both projections, and there is no kWUp or kBUp.
enum Part { kX, kWGate, kWUp, kWDown, kBGate, kBUp, kBDown, kParts };

struct Layer {
  View parts[kParts];
  Layout layout;
};

// The gate's inputs or their gradients, with the leading dimensions of x. With a layout, `gate`
// holds both.
struct GateInputs {
  View gate, up;
};

struct Gradients {
  bool needs[kParts] = {};
  View of[kParts];
};

bool fits(const Layer& layer);

// The route that `run_linear` would take, if the tensors fit.
std::optional<Route> linear_route(const View& x, const View& weight, const View& bias);
bool run_linear(Host& host, const View& x, const View& weight, const View& bias, View& result);

// `kept` may be null.
bool run_layer(Host& host, const Layer& layer, const Gating& gating, GateInputs* kept,
               View& result);
// The layer up to its down projection.
bool run_hidden(Host& host, const Layer& layer, const Gating& gating, GateInputs& kept,
                View& hidden);

// The gradients of kWDown and kBDown, and of the gate's inputs unless `d_kept` is null. Of the
// layer it takes kWDown alone.
bool run_down_backward(Host& host, const View& grad_output, const Layer& layer,
                       const GateInputs& kept, const Gating& gating, GateInputs* d_kept,
                       Gradients& gradients);
// The other gradients, from those of one or both of the gate's inputs. Of the layer it takes only
// what the needs call for: kX for a weight's gradient, and the weights for that of kX. With no
// `d_kept.up`, this is the backward pass of a single projection.
bool run_branches_backward(Host& host, const GateInputs& d_kept, const Layer& layer,
                           Gradients& gradients);
// Both. If nothing was kept, the gate's inputs are computed again.
bool run_layer_backward(Host& host, const View& grad_output, const Layer& layer,
                        const GateInputs& kept, const Gating& gating, Gradients& gradients);

}  // namespace glu::core
