#include "products.h"

#include "plan.h"

namespace glu::core {
namespace {

bool is_matmul_kernel(Route route) {
  return route == Route::FewTokens || route == Route::ManyTokens;
}

Route route_for(const Matrix& x, const Product& product) {
  return choose_route(product, machine_for(x.device, product.format, product.dtype));
}

// Adds what `projection` asks of a route.
void require(const Projection& projection, Product& product) {
  const auto& [weight, bias] = projection;
  product.has_bias |= bias.has_value();
  product.is_dense &= weight.is_dense() && (!bias || bias->has_dense_rows());
  if (weight.is_transposed() != (product.order != Order::Rows)) product.order = Order::Other;
}

Product product_of(Purpose purpose, const Matrix& x, const Projection& projection) {
  Product product{purpose, Format::Dense, x.dtype, x.rows, projection.weight.rows, x.columns};
  product.is_dense = x.is_dense();
  if (projection.weight.is_transposed()) product.order = Order::WeightsTransposed;
  if (x.is_transposed()) product.order = Order::Other;
  require(projection, product);
  return product;
}

Weight as_weight(const Matrix& matrix) {
  return {Format::Dense, matrix.is_transposed(), matrix.lines(), {}, {}, 0};
}

Rows rows_of(const Matrix& matrix) { return {matrix.data, matrix.row_stride}; }

Job job_of(const Matrix& x, const Projection& projection, Rows out) {
  Job job{};
  job.dtype = x.dtype;
  job.tokens = x.rows;
  job.outputs = projection.weight.rows;
  job.inputs = x.columns;
  job.x = x.lines();
  job.x_is_transposed = x.is_transposed();
  job.out = out;
  job.weight = as_weight(projection.weight);
  job.bias = projection.bias ? projection.bias->data : nullptr;
  job.epilogue = Epilogue::Store;
  return job;
}

Branches<Matrix> apart(const Branches<Matrix>& branches) {
  if (branches.up) return branches;
  const auto [gate, up] = branches.gate.halves(branches.layout);
  return {gate, up, Layout::Separate};
}

bool rows_are_apart(const Matrix& matrix) {
  return matrix.row_stride >= matrix.columns * size_of(matrix.dtype);
}

cuda::GatedGemm gemm_for(const Matrix& x, int64_t outputs, const Gating& gating) {
  cuda::GatedGemm gemm{};
  gemm.gating = gating;
  gemm.dtype = x.dtype;
  gemm.tokens = x.rows;
  gemm.inputs = x.columns;
  gemm.outputs = outputs;
  gemm.x = rows_of(x);
  return gemm;
}

// Gate's and up's projections and the gate, as one product.
class GatedProduct {
 public:
  GatedProduct(const Branches<Projection>& given, const Gating& formula,
               const Branches<Matrix>* to_keep)
      : projections(given), gating(formula), kept(to_keep), gate(given.gate) {
    if (given.up) {
      up = *given.up;
      return;
    }
    const auto [w_gate, w_up] = gate.weight.transposed().halves(given.layout);
    gate.weight = w_gate.transposed();
    up.weight = w_up.transposed();
    if (given.gate.bias) std::tie(gate.bias, up.bias) = given.gate.bias->halves(given.layout);
  }

  Route route(const Matrix& x) const {
    Product product = product_of(kept ? Purpose::GateKeepInputs : Purpose::Gate, x, gate);
    require(up, product);
    product.level = gating.level;
    if (kept && kept->layout == Layout::Interleaved) product.is_dense = false;
    const int64_t distance = std::abs(up.weight.data - gate.weight.data);
    product.fits_copy_engine = rows_are_apart(x) && rows_are_apart(gate.weight) &&
                               up.weight.row_stride == gate.weight.row_stride && distance > 0 &&
                               distance < cuda::kMaxWeightDistance && (!kept || kept->up);
    return route_for(x, product);
  }

  Job job(const Matrix& x, Rows hidden) const {
    Job job = job_of(x, gate, hidden);
    job.epilogue = Epilogue::Gate;
    job.w_up = as_weight(up.weight);
    job.b_up = up.bias ? up.bias->data : nullptr;
    job.gating = gating;
    if (kept) {
      const Branches<Matrix> targets = apart(*kept);
      job.gate = rows_of(targets.gate);
      job.up = rows_of(*targets.up);
    }
    return job;
  }

  // `hidden` is contiguous.
  void run(Host& host, const Matrix& x, const Matrix& hidden) const {
    if (hidden.rows == 0 || hidden.columns == 0) return;
    const Route chosen = route(x);
    if (is_matmul_kernel(chosen)) {
      const Job whole = job(x, rows_of(hidden));
      launch(host, x.device, chosen, &whole, 1);
    } else if (chosen == Route::HopperGemm) {
      run_on_hopper(host, x, hidden);
    } else if (kept) {
      run_unfused(host, x, *kept, hidden);
    } else if (projections.up) {
      const Temporary room(x, x.rows, hidden.columns);
      run_unfused(host, x, {hidden, room.matrix, Layout::Separate}, hidden);
    } else {
      run_unfused(host, x, TemporaryBranches(x, hidden.columns, projections.layout).matrices,
                  hidden);
    }
  }

 private:
  void run_on_hopper(Host& host, const Matrix& x, const Matrix& hidden) const {
    cuda::GatedGemm gemm = gemm_for(x, hidden.columns, gating);
    gemm.w_gate = rows_of(gate.weight);
    gemm.w_up = rows_of(up.weight);
    gemm.hidden = hidden.data;
    if (kept) {
      gemm.gate = kept->gate.data;
      gemm.up = kept->up->data;
    }
    launch(host, x.device, gemm);
  }

  void run_unfused(Host& host, const Matrix& x, const Branches<Matrix>& branches,
                   const Matrix& hidden) const {
    compute_branches(host, x, projections, branches);
    apply_gate(host, branches, gating, hidden);
  }

  const Branches<Projection>& projections;
  const Gating& gating;
  const Branches<Matrix>* kept;
  Projection gate, up;
};

// A tile has at least this many tokens, and this many hidden elements. A CPU's GEMM is at its full
// rate from there on, and a GPU's has many waves of blocks per launch.
int64_t tile_tokens(const Matrix& x, int64_t d_ff) {
  const bool is_cpu = x.device == kCpu;
  const int64_t least = is_cpu ? 512 : 8192, elements = is_cpu ? 1 << 19 : 1 << 27;
  const int64_t most = std::max(least, elements / std::max(d_ff, int64_t{1}));
  if (x.rows <= most) return x.rows;
  const int64_t multiple = is_cpu ? 64 : 256;  // that GEMMs like
  return ceil_div(x.rows, ceil_div(x.rows, most) * multiple) * multiple;
}

}  // namespace

TemporaryBranches::TemporaryBranches(const Matrix& x, int64_t d_ff, Layout layout) {
  const bool is_separate = layout == Layout::Separate;
  matrices.layout = layout;
  matrices.gate = gate.emplace(x, x.rows, is_separate ? d_ff : 2 * d_ff).matrix;
  if (is_separate) matrices.up = up.emplace(x, x.rows, d_ff).matrix;
}

Route linear_route(const Matrix& x, const Projection& projection) {
  return route_for(x, product_of(Purpose::Linear, x, projection));
}

void multiply(Host& host, const Matrix& x, const Projection& projection, const Matrix& out,
              bool accumulates) {
  if (out.rows == 0 || out.columns == 0) return;
  Product product = product_of(Purpose::Linear, x, projection);
  product.accumulates = accumulates;
  const Route route = route_for(x, product);
  if (is_matmul_kernel(route)) {
    Job job = job_of(x, projection, rows_of(out));
    if (accumulates) job.epilogue = Epilogue::Add;
    return launch(host, x.device, route, &job, 1);
  }
  const View result = out.view();
  const View* addend = accumulates ? &result : nullptr;
  View bias;
  if (projection.bias) {
    bias = projection.bias->view();
    bias.ndim = 1;  // which a card's library adds in its epilogue
    bias.size[0] = projection.bias->columns;
    bias.stride[0] = projection.bias->column_stride;
    addend = &bias;
  }
  const KernelScope scope(host, nullptr, true);
  library::linear(x.view(), projection.weight.view(), addend, result);
}

void compute_branches(Host& host, const Matrix& x, const Branches<Projection>& projections,
                      const Branches<Matrix>& out) {
  if (projections.up && out.gate.rows && out.gate.columns) {
    const Route route = linear_route(x, projections.gate);
    const bool are_alike =
        projections.gate.weight.is_transposed() == projections.up->weight.is_transposed();
    if (is_matmul_kernel(route) && are_alike && linear_route(x, *projections.up) == route) {
      const Job jobs[] = {job_of(x, projections.gate, rows_of(out.gate)),
                          job_of(x, *projections.up, rows_of(*out.up))};
      return launch(host, x.device, route, jobs, 2);
    }
  }
  multiply(host, x, projections.gate, out.gate);
  if (projections.up) multiply(host, x, *projections.up, *out.up);
}

void apply_gate(Host& host, const Branches<Matrix>& branches, const Gating& gating,
                const Matrix& hidden) {
  if (hidden.rows == 0 || hidden.columns == 0) return;
  const Branches<Matrix> inputs = apart(branches);
  View views[kRoles];
  views[kGate] = inputs.gate.view();
  views[kUp] = inputs.up->view();
  views[kOut] = hidden.view();
  Plan(host, gating, views[kOut], views).run();
}

void compute_hidden(Host& host, const Matrix& x, const Branches<Projection>& projections,
                    const Gating& gating, const Branches<Matrix>& kept, const Matrix& hidden) {
  GatedProduct(projections, gating, &kept).run(host, x, hidden);
}

void compute_layer(Host& host, const Matrix& x, const Branches<Projection>& projections,
                   const Gating& gating, const Projection& down, const Branches<Matrix>* kept,
                   const Matrix& out) {
  if (x.rows == 0) return;
  const GatedProduct first(projections, gating, kept);
  const int64_t d_ff = down.weight.columns, element = size_of(x.dtype);
  const Matrix never_stored{nullptr, x.rows, d_ff, d_ff * element, element, x.dtype, x.device};
  if (out.columns && x.device == kCpu && first.route(x) == Route::ManyTokens &&
      linear_route(never_stored, down) == Route::ManyTokens) {
    return launch_layer(host, first.job(x, {}), job_of(never_stored, down, rows_of(out)));
  }
  const int64_t tile = kept ? x.rows : tile_tokens(x, d_ff);
  const Temporary room(x, tile, d_ff);
  for (int64_t top = 0; top < x.rows; top += tile) {
    const Matrix tokens = x.rows_from(top, tile), hidden = room.matrix.rows_from(0, tokens.rows);
    first.run(host, tokens, hidden);
    multiply(host, hidden, down, out.rows_from(top, tile));
  }
}

void compute_hidden_backward(Host& host, const Matrix& grad_output, const Matrix& w_down,
                             const Branches<Matrix>& kept, const Gating& gating,
                             const Branches<Matrix>& gradients, const Matrix& hidden,
                             bool rebuild) {
  if (hidden.rows == 0 || hidden.columns == 0) return;
  const Branches<Matrix> inputs = apart(kept), outputs = apart(gradients);
  Product product = product_of(Purpose::GateGradient, grad_output, {w_down});
  product.n = hidden.columns;
  product.level = gating.level;
  product.fits_copy_engine = rows_are_apart(grad_output) && rows_are_apart(w_down) && kept.up;
  for (const Matrix& branch : {inputs.gate, *inputs.up}) {
    product.fits_copy_engine &= branch.is_dense() && branch.is_contiguous();
  }
  if (route_for(grad_output, product) == Route::HopperGemm) {
    cuda::GatedGemm gemm = gemm_for(grad_output, hidden.columns, gating);
    gemm.w_down = rows_of(w_down);
    gemm.gate = inputs.gate.data;
    gemm.up = inputs.up->data;
    gemm.d_gate = outputs.gate.data;
    gemm.d_up = outputs.up->data;
    if (rebuild) gemm.hidden = hidden.data;
    return launch(host, grad_output.device, gemm);
  }
  multiply(host, grad_output, {w_down.transposed()}, hidden);
  View views[kRoles];
  views[kGate] = inputs.gate.view();
  views[kUp] = inputs.up->view();
  views[kGrad] = hidden.view();
  if (rebuild) views[kOut] = views[kGrad];  // it takes the place of its own gradient
  views[kGateGrad] = outputs.gate.view();
  views[kUpGrad] = outputs.up->view();
  Plan(host, gating, views[kGrad], views).run();
}

}  // namespace glu::core
