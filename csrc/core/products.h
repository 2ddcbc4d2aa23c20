// The MLP's steps on matrices that fit together, each by the route that is chosen for it.
#pragma once

#include "device.h"
#include "matrix.h"

namespace glu::core {

// Gate's and up's: their projections, their values or their gradients. Unless they are separate,
// `gate` holds both.
template <class T>
struct Branches {
  T gate;
  std::optional<T> up;
  Layout layout;
};

Route linear_route(const Matrix& x, const Projection& projection);

// out = x weight^T + bias. If it `accumulates`, that is added to `out`, and there is no bias.
void multiply(Host& host, const Matrix& x, const Projection& projection, const Matrix& out,
              bool accumulates = false);

void compute_branches(Host& host, const Matrix& x, const Branches<Projection>& projections,
                      const Branches<Matrix>& out);

// `hidden` may be a separate gate.
void apply_gate(Host& host, const Branches<Matrix>& branches, const Gating& gating,
                const Matrix& hidden);

// `kept` gets the gate's inputs.
void compute_hidden(Host& host, const Matrix& x, const Branches<Projection>& projections,
                    const Gating& gating, const Branches<Matrix>& kept, const Matrix& hidden);

// The whole layer. The hidden matrix exists for a tile of tokens at most. `kept` may be null.
void compute_layer(Host& host, const Matrix& x, const Branches<Projection>& projections,
                   const Gating& gating, const Projection& down, const Branches<Matrix>* kept,
                   const Matrix& out);

// From the gradient of the layer's result to those of the branches. `hidden` is working space, in
// which the hidden matrix is left if it is to be rebuilt.
void compute_hidden_backward(Host& host, const Matrix& grad_output, const Matrix& w_down,
                             const Branches<Matrix>& kept, const Gating& gating,
                             const Branches<Matrix>& gradients, const Matrix& hidden, bool rebuild);

// Room for gate and up.
class TemporaryBranches {
 public:
  TemporaryBranches(const Matrix& x, int64_t d_ff, Layout layout);

  Branches<Matrix> matrices;

 private:
  std::optional<Temporary> gate, up;
};

}  // namespace glu::core
