#include "layer.h"

#include "products.h"

namespace glu::core {
namespace {

// Checks.

bool is_rows(const View& view) {
  return view.is_given() && view.ndim > 0 && has_kernels(view.device);
}

int64_t width_of(const View& view) { return view.size[view.ndim - 1]; }

// Whether `view` has a row of `width` for each token of `x`.
bool lines_up(const View& view, const View& x, int64_t width) {
  return view.is_given() && view.same_dtype_and_device(x) && view.ndim == x.ndim &&
         std::equal(x.size, x.size + x.ndim - 1, view.size) && width_of(view) == width;
}

bool is_weight(const View& view, const View& x) {
  return view.is_given() && view.ndim == 2 && view.same_dtype_and_device(x);
}

bool projects(const View& weight, const View& bias, const View& x, int64_t inputs) {
  if (!is_weight(weight, x) || weight.size[1] != inputs) return false;
  return !bias.is_given() ||
         (bias.same_dtype_and_device(x) && bias.ndim == 1 && bias.size[0] == weight.size[0]);
}

int64_t branch_width(int64_t d_ff, Layout layout) {
  return layout == Layout::Separate ? d_ff : 2 * d_ff;
}

// Whether the weights and biases fit one another, with the dtype and device of `like`.
bool parameters_fit(const Layer& layer, const View& like, int64_t d_model) {
  const View* parts = layer.parts;
  if (!is_weight(parts[kWDown], like)) return false;
  const int64_t d_ff = parts[kWDown].size[1];
  if (!projects(parts[kWDown], parts[kBDown], like, d_ff) ||
      !projects(parts[kWGate], parts[kBGate], like, d_model) ||
      parts[kWGate].size[0] != branch_width(d_ff, layer.layout)) {
    return false;
  }
  if (layer.layout != Layout::Separate) return !parts[kWUp].is_given() && !parts[kBUp].is_given();
  return projects(parts[kWUp], parts[kBUp], like, d_model) && parts[kWUp].size[0] == d_ff;
}

bool down_fits(const View& grad_output, const Layer& layer) {
  const View& w_down = layer.parts[kWDown];
  return is_rows(grad_output) && is_weight(w_down, grad_output) &&
         w_down.size[0] == width_of(grad_output);
}

bool kept_fits(const GateInputs& kept, const View& grad_output, const Layer& layer) {
  const int64_t width = branch_width(layer.parts[kWDown].size[1], layer.layout);
  if (!lines_up(kept.gate, grad_output, width)) return false;
  return layer.layout == Layout::Separate ? lines_up(kept.up, grad_output, width)
                                          : !kept.up.is_given();
}

// Whether the layer has what is needed of the branches that have a gradient, `width` for each token
// of `like`.
bool branches_fit(const Layer& layer, const View& like, int64_t width, bool has_gate, bool has_up,
                  const bool (&needs)[kParts]) {
  const View &x = layer.parts[kX], &w_gate = layer.parts[kWGate], &w_up = layer.parts[kWUp];
  if ((needs[kWGate] || needs[kWUp]) && !(is_rows(x) && lines_up(x, like, width_of(x))))
    return false;
  const auto leads_back = [&](const View& weight) {
    return is_weight(weight, like) && weight.size[0] == width;
  };
  if (!needs[kX]) return true;
  if ((has_gate && !leads_back(w_gate)) || (has_up && !leads_back(w_up))) return false;
  return !has_gate || !has_up || w_gate.same_shape(w_up);
}

// Tensors as matrices.

Projection projection_of(const View& weight, const View& bias) {
  return {*Matrix::of(weight), bias.is_given() ? Matrix::of(bias) : std::nullopt};
}

Branches<Projection> branches_of(const Layer& layer) {
  const View* parts = layer.parts;
  Branches<Projection> branches{projection_of(parts[kWGate], parts[kBGate]), {}, layer.layout};
  if (parts[kWUp].is_given()) branches.up = projection_of(parts[kWUp], parts[kBUp]);
  return branches;
}

class KeptMatrices {
 public:
  KeptMatrices(const GateInputs& kept, Layout layout) : gate(kept.gate) {
    matrices = {gate.matrix, {}, layout};
    if (kept.up.is_given()) matrices.up = up.emplace(kept.up).matrix;
  }

  Branches<Matrix> matrices;

 private:
  Tokens gate;
  std::optional<Tokens> up;
};

// A tensor with a row of `width` for each token of `x`.
Matrix allocate_rows(Host& host, const View& x, int64_t width, View& result) {
  int64_t size[kMaxRank];
  std::copy_n(x.size, x.ndim, size);
  size[x.ndim - 1] = width;
  host.empty(x, size, x.ndim, result);
  return *Matrix::of(result);
}

Branches<Matrix> allocate_branches(Host& host, const View& x, int64_t d_ff, Layout layout,
                                   GateInputs& result) {
  Branches<Matrix> branches{
      allocate_rows(host, x, branch_width(d_ff, layout), result.gate), {}, layout};
  if (layout == Layout::Separate) branches.up = allocate_rows(host, x, d_ff, result.up);
  return branches;
}

// Writes the gradients that are needed. `like` has the dtype, device and leading dimensions of x.
class Backward {
 public:
  Backward(Host& caller, const View& model, const Layer& of_layer, Gradients& results)
      : host(caller), like(model), parts(of_layer.parts), gradients(results) {}

  // `d_kept` may be null.
  void down(const Matrix& grad_output, const Branches<Matrix>& kept, const Gating& gating,
            const Branches<Matrix>* d_kept) {
    const Matrix w_down = *Matrix::of(parts[kWDown]);
    if (d_kept || gradients.needs[kWDown]) {
      const Temporary hidden(grad_output, grad_output.rows, w_down.columns);
      if (d_kept) {
        compute_hidden_backward(host, grad_output, w_down, kept, gating, *d_kept, hidden.matrix,
                                gradients.needs[kWDown]);
      } else {
        apply_gate(host, kept, gating, hidden.matrix);
      }
      weight_gradient(kWDown, grad_output, hidden.matrix);
    }
    bias_gradient(kBDown, grad_output);
  }

  // Either gradient may be null.
  void branches(const Matrix* d_gate, const Matrix* d_up) {
    std::optional<Tokens> x;
    if (gradients.needs[kWGate] || gradients.needs[kWUp]) x.emplace(parts[kX]);
    if (d_gate) branch(*d_gate, x, kWGate, kBGate);
    if (d_up) branch(*d_up, x, kWUp, kBUp);
  }

 private:
  void branch(const Matrix& grad_output, const std::optional<Tokens>& x, Part weight, Part bias) {
    if (gradients.needs[kX]) {
      View& d_x = gradients.of[kX];
      const bool accumulates = d_x.is_given();
      if (!accumulates) allocate_rows(host, like, parts[weight].size[1], d_x);
      multiply(host, grad_output, {Matrix::of(parts[weight])->transposed()}, *Matrix::of(d_x),
               accumulates);
    }
    if (x) weight_gradient(weight, grad_output, x->matrix);
    bias_gradient(bias, grad_output);
  }

  void weight_gradient(Part weight, const Matrix& grad_output, const Matrix& x) {
    if (!gradients.needs[weight]) return;
    const int64_t size[] = {grad_output.columns, x.columns};
    host.empty(like, size, 2, gradients.of[weight]);
    multiply(host, grad_output.transposed(), {x.transposed()}, *Matrix::of(gradients.of[weight]));
  }

  void bias_gradient(Part bias, const Matrix& grad_output) {
    if (!gradients.needs[bias]) return;
    host.empty(like, &grad_output.columns, 1, gradients.of[bias]);
    library::sum_into(grad_output.view(), Matrix::of(gradients.of[bias])->view());
  }

  Host& host;
  const View& like;
  const View* parts;
  Gradients& gradients;
};

}  // namespace

bool fits(const Layer& layer) {
  const View& x = layer.parts[kX];
  return is_rows(x) && parameters_fit(layer, x, width_of(x));
}

std::optional<Route> linear_route(const View& x, const View& weight, const View& bias) {
  if (!is_rows(x) || !projects(weight, bias, x, width_of(x))) return std::nullopt;
  std::optional<Matrix> tokens = Matrix::of(x);
  if (!tokens || !tokens->has_dense_rows()) {  // as they will be once they are copied
    const int64_t width = width_of(x), element = size_of(x.dtype);
    tokens = {nullptr, x.numel() / width, width, width * element, element, x.dtype, x.device};
  }
  return linear_route(*tokens, projection_of(weight, bias));
}

bool run_linear(Host& host, const View& x, const View& weight, const View& bias, View& result) {
  if (!is_rows(x) || !projects(weight, bias, x, width_of(x))) return false;
  const Matrix out = allocate_rows(host, x, weight.size[0], result);
  multiply(host, Tokens(x).matrix, projection_of(weight, bias), out);
  return true;
}

bool run_layer(Host& host, const Layer& layer, const Gating& gating, GateInputs* kept,
               View& result) {
  if (!fits(layer)) return false;
  const View& x = layer.parts[kX];
  const Projection down = projection_of(layer.parts[kWDown], layer.parts[kBDown]);
  Branches<Matrix> branches;
  if (kept) branches = allocate_branches(host, x, down.weight.columns, layer.layout, *kept);
  const Matrix out = allocate_rows(host, x, down.weight.rows, result);
  compute_layer(host, Tokens(x).matrix, branches_of(layer), gating, down,
                kept ? &branches : nullptr, out);
  return true;
}

bool run_hidden(Host& host, const Layer& layer, const Gating& gating, GateInputs& kept,
                View& hidden) {
  if (!fits(layer)) return false;
  const View& x = layer.parts[kX];
  const int64_t d_ff = layer.parts[kWDown].size[1];
  const Branches<Matrix> branches = allocate_branches(host, x, d_ff, layer.layout, kept);
  compute_hidden(host, Tokens(x).matrix, branches_of(layer), gating, branches,
                 allocate_rows(host, x, d_ff, hidden));
  return true;
}

bool run_down_backward(Host& host, const View& grad_output, const Layer& layer,
                       const GateInputs& kept, const Gating& gating, GateInputs* d_kept,
                       Gradients& gradients) {
  if (!down_fits(grad_output, layer) || !kept_fits(kept, grad_output, layer)) return false;
  const int64_t d_ff = layer.parts[kWDown].size[1];
  Branches<Matrix> d_branches;
  if (d_kept) d_branches = allocate_branches(host, grad_output, d_ff, layer.layout, *d_kept);
  Backward(host, grad_output, layer, gradients)
      .down(Tokens(grad_output).matrix, KeptMatrices(kept, layer.layout).matrices, gating,
            d_kept ? &d_branches : nullptr);
  return true;
}

bool run_branches_backward(Host& host, const GateInputs& d_kept, const Layer& layer,
                           Gradients& gradients) {
  const bool has_gate = d_kept.gate.is_given(), has_up = d_kept.up.is_given();
  const View& like = has_gate ? d_kept.gate : d_kept.up;
  if (!is_rows(like) || (has_up && !lines_up(d_kept.up, like, width_of(like))) ||
      !branches_fit(layer, like, width_of(like), has_gate, has_up, gradients.needs)) {
    return false;
  }
  std::optional<Tokens> d_gate, d_up;
  if (has_gate) d_gate.emplace(d_kept.gate);
  if (has_up) d_up.emplace(d_kept.up);
  Backward(host, like, layer, gradients)
      .branches(d_gate ? &d_gate->matrix : nullptr, d_up ? &d_up->matrix : nullptr);
  return true;
}

bool run_layer_backward(Host& host, const View& grad_output, const Layer& layer,
                        const GateInputs& kept, const Gating& gating, Gradients& gradients) {
  const View& x = layer.parts[kX];
  const auto& needs = gradients.needs;
  const bool recomputes = !kept.gate.is_given() && !kept.up.is_given();
  const bool has_up = layer.layout == Layout::Separate;
  if (!down_fits(grad_output, layer) || (!has_up && (needs[kWUp] || needs[kBUp]))) return false;
  const int64_t d_ff = layer.parts[kWDown].size[1];
  const bool has_branches = recomputes ? fits(layer) && lines_up(x, grad_output, width_of(x))
                                       : kept_fits(kept, grad_output, layer);
  if (!has_branches ||
      !branches_fit(layer, grad_output, branch_width(d_ff, layer.layout), true, has_up, needs)) {
    return false;
  }

  const Tokens d_out(grad_output);
  Backward backward(host, grad_output, layer, gradients);
  std::optional<TemporaryBranches> d_kept;
  if (needs[kX] || needs[kWGate] || needs[kWUp] || needs[kBGate] || needs[kBUp]) {
    d_kept.emplace(d_out.matrix, d_ff, layer.layout);
  }
  const Branches<Matrix>* d_branches = d_kept ? &d_kept->matrices : nullptr;
  if (recomputes) {
    const TemporaryBranches again(d_out.matrix, d_ff, layer.layout);
    compute_branches(host, Tokens(x).matrix, branches_of(layer), again.matrices);
    backward.down(d_out.matrix, again.matrices, gating, d_branches);
  } else {
    backward.down(d_out.matrix, KeptMatrices(kept, layer.layout).matrices, gating, d_branches);
  }
  if (d_branches) backward.branches(&d_branches->gate, d_branches->up ? &*d_branches->up : nullptr);
  return true;
}

}  // namespace glu::core
