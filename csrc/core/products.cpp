#include "products.h"

#include <stdexcept>

namespace glu::core {
namespace {

// A projection that the kernels can read.
struct Projection {
  Matrix weight;
  const char* bias;

  bool read(const Linear& linear, const View& x, int64_t inputs) {
    bias = linear.bias.data;
    if (!weight.read_weight(linear.weight, x, inputs)) return false;
    const View& b = linear.bias;
    return !b.is_given() || (b.same_dtype_and_device(x) && b.ndim == 1 &&
                             b.size[0] == weight.rows && b.is_contiguous());
  }
};

bool unpack(Branches& branches) {
  if (branches.layout == Layout::Separate) return true;
  for (View Linear::* member : {&Linear::weight, &Linear::bias}) {
    View &packed = branches.gate.*member, &up = branches.up.*member;
    if (up.is_given()) return false;
    if (!packed.is_given()) continue;
    if (packed.ndim == 0 || packed.size[0] % 2) return false;
    split(branches.layout, 0, packed, up);
  }
  return true;
}

// The first half of a layer.
struct GatedProjection {
  Matrix x;
  Projection gate, up;

  bool read(const View& tokens, Branches& branches) {
    return unpack(branches) && x.read(tokens) && gate.read(branches.gate, tokens, x.columns) &&
           up.read(branches.up, tokens, x.columns) && up.weight.rows == gate.weight.rows;
  }

  Product product(Purpose purpose, DType dtype, const Gating& gating) const {
    Product p{purpose, Format::Dense, dtype, x.rows, gate.weight.rows, x.columns, gating.level};
    p.has_bias = gate.bias || up.bias;
    const Rows &w_gate = gate.weight.memory, &w_up = up.weight.memory;
    const int64_t distance = std::abs(w_up.data - w_gate.data);
    p.fits_copy_engine = rows_are_apart(x, dtype) && rows_are_apart(gate.weight, dtype) &&
                         w_up.stride == w_gate.stride && distance > 0 &&
                         distance < cuda::kMaxWeightDistance;
    return p;
  }

  static bool rows_are_apart(const Matrix& matrix, DType dtype) {
    return matrix.memory.stride >= matrix.columns * size_of(dtype);
  }
};

Route route_on(const View& x, const Product& product) {
  return choose_route(product, machine_for(x.device, product.format, product.dtype));
}

// A tensor with the leading dimensions of `x`.
Rows allocate(Host& host, const View& x, int64_t columns, View& result) {
  int64_t size[kMaxRank];
  std::copy_n(x.size, x.ndim, size);
  size[x.ndim - 1] = columns;
  host.empty(x, size, x.ndim, result);
  return {result.data, columns * size_of(x.dtype)};
}

Job store_job(DType dtype, int64_t tokens, Rows x, const Projection& projection, Rows out) {
  Job job{};
  job.dtype = dtype;
  job.tokens = tokens;
  job.outputs = projection.weight.rows;
  job.inputs = projection.weight.columns;
  job.x = x;
  job.out = out;
  job.weight = projection.weight.as_weight();
  job.bias = projection.bias;
  job.epilogue = Epilogue::Store;
  return job;
}

Rows run_gate_job(Host& host, const View& x, const GatedProjection& p, const Gating& gating,
                  View& hidden) {
  const Rows out = allocate(host, x, p.gate.weight.rows, hidden);
  Job job = store_job(x.dtype, p.x.rows, p.x.memory, p.gate, out);
  job.epilogue = Epilogue::Gate;
  job.w_up = p.up.weight.as_weight();
  job.b_up = p.up.bias;
  job.gating = gating;
  launch(host, x.device, &job, 1);
  return out;
}

cuda::GatedGemm gemm_for(const Product& product, const Matrix& x, const Gating& gating) {
  cuda::GatedGemm gemm{};
  gemm.gating = gating;
  gemm.dtype = product.dtype;
  gemm.tokens = product.m;
  gemm.inputs = product.k;
  gemm.outputs = product.n;
  gemm.x = x.memory;
  return gemm;
}

bool read_layer(Layer& layer, GatedProjection& first, Projection& down) {
  return first.read(layer.x, layer.branches) &&
         down.read(layer.down, layer.x, first.gate.weight.rows);
}

void require_matrix(const View& view) {
  if (!view.is_given() || view.ndim != 2) throw std::invalid_argument("a product takes matrices");
}

}  // namespace

bool is_ordinary(Layer& layer) {
  GatedProjection first;
  Projection down;
  return read_layer(layer, first, down);
}

std::optional<Route> run_layer(Host& host, Layer& layer, const Gating& gating, View& result) {
  const View& x = layer.x;
  GatedProjection first;
  Projection down;
  if (!read_layer(layer, first, down)) return std::nullopt;
  const int64_t tokens = first.x.rows, d_out = down.weight.rows, d_ff = down.weight.columns;
  if (route_on(x, first.product(Purpose::Gate, x.dtype, gating)) != Route::FewTokens ||
      route_on(x, {Purpose::Linear, Format::Dense, x.dtype, tokens, d_out, d_ff}) !=
          Route::FewTokens) {
    const Route route = route_on(x, first.product(Purpose::Linear, x.dtype, {}));
    return route == Route::FewTokens ? Route::Unfused : route;
  }
  View hidden;
  const Rows hidden_rows = run_gate_job(host, x, first, gating, hidden);
  const Job job = store_job(x.dtype, tokens, hidden_rows, down, allocate(host, x, d_out, result));
  launch(host, x.device, &job, 1);
  return Route::FewTokens;
}

Route run_linears(Host& host, const View& x, const Linear* linears, int count, View* results) {
  constexpr int kMost = 2;
  const View& first = linears[0].weight;
  require_matrix(x);
  require_matrix(first);
  Product product{Purpose::Linear, Format::Dense, x.dtype, x.size[0], first.size[0], x.size[1]};
  Matrix tokens;
  Projection projections[kMost];
  product.has_dense_rows = count <= kMost && tokens.read(x);
  for (int i = 0; i < count && product.has_dense_rows; ++i) {
    product.has_dense_rows = projections[i].read(linears[i], x, product.k);
  }
  const Route route = route_on(x, product);
  if (route != Route::FewTokens) return route;
  Job jobs[kMost];
  for (int i = 0; i < count; ++i) {
    const Rows out = allocate(host, x, projections[i].weight.rows, results[i]);
    jobs[i] = store_job(x.dtype, product.m, tokens.memory, projections[i], out);
  }
  launch(host, x.device, jobs, count);
  return route;
}

Route run_hidden(Host& host, const View& x, Branches& branches, const Gating& gating, bool keep,
                 Hidden& results) {
  // Our kernels write gate and up apart, and a packed layer keeps them as one tensor.
  if (keep && branches.layout != Layout::Separate) return Route::Unfused;
  GatedProjection p;
  if (!p.read(x, branches)) return Route::Unfused;
  const Product product =
      p.product(keep ? Purpose::GateKeepInputs : Purpose::Gate, x.dtype, gating);
  const Route route = route_on(x, product);
  if (route == Route::FewTokens) run_gate_job(host, x, p, gating, results.hidden);
  if (route != Route::HopperGemm) return route;
  cuda::GatedGemm gemm = gemm_for(product, p.x, gating);
  gemm.w_gate = p.gate.weight.memory;
  gemm.w_up = p.up.weight.memory;
  gemm.hidden = allocate(host, x, product.n, results.hidden).data;
  if (keep) {
    gemm.gate = allocate(host, x, product.n, results.gate).data;
    gemm.up = allocate(host, x, product.n, results.up).data;
  }
  launch(host, x.device, gemm);
  return route;
}

Route run_hidden_backward(Host& host, const View& grad_output, const View& w_down, const View& gate,
                          const View& up, const Gating& gating, bool rebuild,
                          HiddenGradients& results) {
  Matrix x, down, kept;
  if (!x.read(grad_output) || !kept.read(gate) || !up.is_given() || !up.same_shape(gate) ||
      !down.read_weight(w_down, grad_output, kept.columns) || down.rows != x.columns ||
      kept.rows != x.rows) {
    return Route::Unfused;
  }
  const DType dtype = grad_output.dtype;
  Product product{Purpose::GateGradient, Format::Dense, dtype,       x.rows,
                  kept.columns,          x.columns,     gating.level};
  product.has_dense_rows = Matrix().read(up);
  product.fits_copy_engine =
      GatedProjection::rows_are_apart(x, dtype) && GatedProjection::rows_are_apart(down, dtype);
  for (const View* branch : {&gate, &up}) {
    if (!branch->same_dtype_and_device(grad_output) || !branch->is_contiguous())
      product.fits_copy_engine = false;
  }
  const Route route = route_on(grad_output, product);
  if (route != Route::HopperGemm) return route;
  cuda::GatedGemm gemm = gemm_for(product, x, gating);
  gemm.w_down = down.memory;
  gemm.gate = gate.data;
  gemm.up = up.data;
  gemm.d_gate = allocate(host, grad_output, product.n, results.d_gate).data;
  gemm.d_up = allocate(host, grad_output, product.n, results.d_up).data;
  if (rebuild) gemm.hidden = allocate(host, grad_output, product.n, results.hidden).data;
  launch(host, grad_output.device, gemm);
  return route;
}

Route gradient_route(Purpose purpose, const View& grad_output, const View& other) {
  require_matrix(grad_output);
  require_matrix(other);
  const int64_t tokens = grad_output.size[0], outputs = grad_output.size[1], inputs = other.size[1];
  Product product{purpose, Format::Dense, grad_output.dtype, tokens, inputs, outputs};
  if (purpose == Purpose::WeightGradient) std::swap(product.m, product.k);
  return route_on(grad_output, product);
}

}  // namespace glu::core
