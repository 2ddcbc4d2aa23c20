#include "operators.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <map>
#include <vector>

#include "../core/gate.h"
#include "../core/gating.h"
#include "../core/layer.h"
#include "../core/library.h"

namespace glu::operators {
namespace {

using namespace core;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;

class OperatorHost final : public Host {
 public:
  void empty(const View& like, const int64_t* size, int ndim, View& result) override {
    own(Owned(like.device, like.dtype, size, ndim), result);
  }
  void empty_like(const View& like, View& result) override {
    View whole;
    describe(static_cast<AtenTensorHandle>(like.tensor), whole);
    empty_in_order_of(whole, whole.dtype, result);
  }
  void empty_in_order_of(const View& like, DType dtype, View& result) override {
    own(library::empty_like(like, dtype), result);
  }

  void begin_kernel(const char* name, bool) override {
    if (!name || aoti_record_function_start(name, nullptr, nullptr, 0, &event)) event = nullptr;
  }
  void end_kernel() override {
    if (event) aoti_record_function_end(event);
  }

  // A tensor that this host made.
  Tensor take(const View& view) {
    return Tensor(std::find_if(made, made + count, [&](const Owned& each) {
                    return each.get() == view.tensor;
                  })->release());
  }
  // Those of `views` that it made.
  template <size_t N>
  std::vector<Tensor> take_all(const View (&views)[N]) {
    std::vector<Tensor> tensors;
    for (const View& view : views) {
      if (view.is_given()) tensors.push_back(take(view));
    }
    return tensors;
  }

 private:
  void own(Owned tensor, View& view) {
    if (count == kMostResults) throw std::logic_error("a call made too many tensors");
    view = tensor.view();
    made[count++] = std::move(tensor);
  }

  Owned made[kMostResults];
  int count = 0;
  AtenRecordFunctionHandle event = nullptr;
};

// The public functions have named any fault by now, so this is for those who call an operator.
void require(bool fit) {
  if (fit) return;
  throw std::invalid_argument(
      "glu_ext's kernels cannot take these arguments: a tensor has the wrong shape, dtype or "
      "device, or no memory behind it");
}

void read(const Tensor& tensor, View& view) { require(describe(tensor.get(), view)); }
void read(const Optional& tensor, View& view) {
  if (tensor && tensor->defined()) read(*tensor, view);
}

// As `encode` in gating.py writes it.
Gating gating_of(const std::string& activation, const std::vector<double>& constants) {
  GatingOptions options;
  double up_sigmoid = 0;
  double* fields[] = {&options.beta,       &options.negative_slope, &options.gate_scale,
                      &options.gate_limit, &options.up_limit,       &options.activation_limit,
                      &options.up_offset,  &options.gate_softcap,   &options.up_softcap,
                      &up_sigmoid};
  require(constants.empty() || constants.size() == std::size(fields));
  for (size_t i = 0; i < constants.size(); ++i) {
    if (constants[i] != INFINITY) *fields[i] = constants[i];
  }
  options.up_sigmoid = up_sigmoid != 0;
  return make_gating(activation, options);
}

Layout layout_of(const std::optional<std::string>& name) {
  Layout layout = Layout::Separate;
  require(!name || find_layout(*name, layout));
  return layout;
}

// The lowest bit is the first tensor's.
template <size_t N>
void read_needs(int64_t bits, bool (&needs)[N]) {
  require(bits >= 0 && bits < 1 << N);
  for (size_t i = 0; i < N; ++i) needs[i] = bits >> i & 1;
}

void read_call(const Tensor& gate, std::initializer_list<const Optional*> others, GateCall& call) {
  read(gate, call.views[kGate]);
  int role = kUp;
  for (const Optional* tensor : others) read(*tensor, call.views[role++]);
}

Tensor gate_forward(Tensor gate, Optional up, std::string activation, std::vector<double> constants,
                    std::optional<std::string> layout, int64_t dim, Optional gate_bias,
                    Optional up_bias, Optional beta, Optional row_scale) {
  GateCall call{gating_of(activation, constants), layout_of(layout), dim};
  read_call(gate, {&up, &gate_bias, &up_bias, &beta, &row_scale}, call);
  OperatorHost host;
  require(core::gate_forward(host, call, /*checked=*/true));
  return host.take(call.views[kOut]);
}

std::vector<Tensor> gate_backward(Tensor grad_output, int64_t needs, Tensor gate, Optional up,
                                  std::string activation, std::vector<double> constants,
                                  std::optional<std::string> layout, int64_t dim,
                                  Optional gate_bias, Optional up_bias, Optional beta,
                                  Optional row_scale) {
  GateCall call{gating_of(activation, constants), layout_of(layout), dim};
  read_call(gate, {&up, &gate_bias, &up_bias, &beta, &row_scale}, call);
  read(grad_output, call.views[kGrad]);
  bool wanted[kInputs];
  read_needs(needs, wanted);
  OperatorHost host;
  require(core::gate_backward(host, call, wanted));
  std::vector<Tensor> gradients;
  for (int input = 0; input < kInputs; ++input) {
    if (wanted[input]) gradients.push_back(host.take(call.views[kGradients + input]));
  }
  return gradients;
}

void read_layer(std::initializer_list<Optional> tensors, Layer& layer) {
  int part = kX;
  for (const Optional& tensor : tensors) read(tensor, layer.parts[part++]);
}

// The result, and then the gate's inputs if they are to be kept.
std::vector<Tensor> mlp_forward(Tensor x, Tensor w_gate, Optional w_up, Tensor w_down,
                                Optional b_gate, Optional b_up, Optional b_down,
                                std::optional<std::string> layout, std::string activation,
                                std::vector<double> constants, bool keep) {
  Layer layer;
  layer.layout = layout_of(layout);
  read_layer({x, w_gate, w_up, w_down, b_gate, b_up, b_down}, layer);
  OperatorHost host;
  GateInputs kept;
  View result;
  require(run_layer(host, layer, gating_of(activation, constants), keep ? &kept : nullptr, result));
  return host.take_all({result, kept.gate, kept.up});
}

std::vector<Tensor> mlp_backward(Tensor grad_output, int64_t needs, Optional gate, Optional up,
                                 Optional x, Tensor w_gate, Optional w_up, Tensor w_down,
                                 Optional b_gate, Optional b_up, Optional b_down,
                                 std::optional<std::string> layout, std::string activation,
                                 std::vector<double> constants) {
  Layer layer;
  layer.layout = layout_of(layout);
  read_layer({x, w_gate, w_up, w_down, b_gate, b_up, b_down}, layer);
  View d_out;
  GateInputs kept;
  read(grad_output, d_out);
  read(gate, kept.gate);
  read(up, kept.up);
  Gradients gradients;
  read_needs(needs, gradients.needs);
  OperatorHost host;
  require(
      run_layer_backward(host, d_out, layer, kept, gating_of(activation, constants), gradients));
  return host.take_all(gradients.of);
}

Tensor linear_forward(Tensor x, Tensor weight, Optional bias) {
  View of_x, of_weight, of_bias, result;
  read(x, of_x);
  read(weight, of_weight);
  read(bias, of_bias);
  OperatorHost host;
  require(run_linear(host, of_x, of_weight, of_bias, result));
  return host.take(result);
}

// `needs` is for x, the weight and the bias. Each of the first two gradients takes the other
// tensor.
std::vector<Tensor> linear_backward(Tensor grad_output, int64_t needs, Optional x,
                                    Optional weight) {
  Layer layer;
  GateInputs d_out;
  read(grad_output, d_out.gate);
  read_layer({x, weight}, layer);
  bool wanted[3];
  read_needs(needs, wanted);
  Gradients gradients;
  gradients.needs[kX] = wanted[0];
  gradients.needs[kWGate] = wanted[1];
  gradients.needs[kBGate] = wanted[2];
  OperatorHost host;
  require(run_branches_backward(host, d_out, layer, gradients));
  return host.take_all(gradients.of);
}

}  // namespace

void register_kernel(const std::string& name, const std::string& kernel) {
  using torch::stable::detail::StableLibrary;
  static const std::map<std::string, void (*)(StableIValue*, uint64_t, uint64_t)> kernels{
      {"gate_forward", TORCH_BOX(&gate_forward)},
      {"gate_backward", TORCH_BOX(&gate_backward)},
      {"mlp_forward", TORCH_BOX(&mlp_forward)},
      {"mlp_backward", TORCH_BOX(&mlp_backward)},
      {"linear_forward", TORCH_BOX(&linear_forward)},
      {"linear_backward", TORCH_BOX(&linear_backward)},
  };
  // Never destroyed, as the dispatcher may be gone by then.
  static StableLibrary* const libraries[] = {
      new StableLibrary(StableLibrary::Kind::IMPL, "glu_ext", "CPU", __FILE__, __LINE__),
      new StableLibrary(StableLibrary::Kind::IMPL, "glu_ext", "CUDA", __FILE__, __LINE__)};
  for (StableLibrary* library : libraries) library->impl(name.c_str(), kernels.at(kernel));
}

}  // namespace glu::operators
