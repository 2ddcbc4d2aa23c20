#include "operators.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <map>

#include "../core/gate.h"
#include "../core/gating.h"
#include "../core/layer.h"
#include "stack.h"

namespace glu::operators {
namespace {

using namespace core;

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

  // Hands over the tensor behind a view that this host made, or none if the view is not given.
  Owned take(const View& view) {
    const auto is_it = [&](const Owned& tensor) { return tensor.get() == view.tensor; };
    return view.is_given() ? std::move(*std::find_if(made, made + count, is_it)) : Owned();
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

void read(const Owned& tensor, View& view) { require(!tensor || describe(tensor.get(), view)); }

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

// The schemas are in Python: SCHEMA in _gate/native.py, and the others in _mlp.
struct GateArguments {
  explicit GateArguments(Stack& stack) {
    tensors[kGate] = stack.tensor();
    tensors[kUp] = stack.optional_tensor();
    activation = stack.text();
    if (stack.is_read()) return;  // the short form
    constants = stack.numbers();
    layout = stack.optional_text();
    dim = stack.integer();
    for (int role = kGateBias; role < kInputs; ++role) tensors[role] = stack.optional_tensor();
  }

  void fill(GateCall& call) const {
    call.gating = gating_of(activation, constants);
    call.layout = layout_of(layout);
    call.dim = dim;
    for (int role = 0; role < kInputs; ++role) read(tensors[role], call.views[role]);
  }

  Owned tensors[kInputs];
  std::string activation;
  std::vector<double> constants;
  std::optional<std::string> layout;
  int64_t dim = -1;
};

void gate_forward(Stack& stack) {
  const GateArguments arguments(stack);
  GateCall call;
  arguments.fill(call);
  OperatorHost host;
  require(core::gate_forward(host, call, /*checked=*/true));
  stack.give(host.take(call.views[kOut]));
}

void gate_backward(Stack& stack) {
  const Owned grad_output = stack.tensor();
  const int64_t bits = stack.integer();
  const GateArguments arguments(stack);
  GateCall call;
  arguments.fill(call);
  read(grad_output, call.views[kGrad]);
  bool needs[kInputs];
  read_needs(bits, needs);
  OperatorHost host;
  require(core::gate_backward(host, call, needs));
  for (int input = 0; input < stack.results(); ++input) {
    stack.give_optional(needs[input] ? host.take(call.views[kGradients + input]) : Owned());
  }
}

struct LayerArguments {
  explicit LayerArguments(Stack& stack) {
    for (Owned& tensor : tensors) tensor = stack.optional_tensor();
    layout = stack.optional_text();
    activation = stack.text();
    constants = stack.numbers();
  }

  void fill(Layer& layer) const {
    layer.layout = layout_of(layout);
    for (int part = 0; part < kParts; ++part) read(tensors[part], layer.parts[part]);
  }
  Gating gating() const { return gating_of(activation, constants); }

  Owned tensors[kParts];
  std::optional<std::string> layout;
  std::string activation;
  std::vector<double> constants;
};

void mlp_forward(Stack& stack) {
  const LayerArguments arguments(stack);
  const bool keep = stack.flag();
  Layer layer;
  arguments.fill(layer);
  OperatorHost host;
  GateInputs kept;
  View result;
  require(run_layer(host, layer, arguments.gating(), keep ? &kept : nullptr, result));
  stack.give(host.take(result));
  stack.give_optional(host.take(kept.gate));
  stack.give_optional(host.take(kept.up));
}

void mlp_backward(Stack& stack) {
  const Owned given_grad = stack.tensor();
  const int64_t bits = stack.integer();
  const Owned gate = stack.optional_tensor(), up = stack.optional_tensor();
  const LayerArguments arguments(stack);
  Layer layer;
  View grad_output;
  GateInputs kept;
  Gradients gradients;
  arguments.fill(layer);
  read(given_grad, grad_output);
  read(gate, kept.gate);
  read(up, kept.up);
  read_needs(bits, gradients.needs);
  OperatorHost host;
  require(run_layer_backward(host, grad_output, layer, kept, arguments.gating(), gradients));
  for (const View& gradient : gradients.of) stack.give_optional(host.take(gradient));
}

void linear_forward(Stack& stack) {
  const Owned given_x = stack.tensor(), given_weight = stack.tensor();
  const Owned given_bias = stack.optional_tensor();
  View x, weight, bias, result;
  read(given_x, x);
  read(given_weight, weight);
  read(given_bias, bias);
  OperatorHost host;
  require(run_linear(host, x, weight, bias, result));
  stack.give(host.take(result));
}

// It is that of a gate's projection by itself.
void linear_backward(Stack& stack) {
  constexpr Part kOwnParts[] = {kX, kWGate, kBGate};
  const Owned grad_output = stack.tensor();
  const int64_t bits = stack.integer();
  const Owned x = stack.optional_tensor(), weight = stack.optional_tensor();
  Layer layer;
  GateInputs d_kept;
  read(grad_output, d_kept.gate);
  read(x, layer.parts[kX]);
  read(weight, layer.parts[kWGate]);
  bool needs[std::size(kOwnParts)];
  read_needs(bits, needs);
  Gradients gradients;
  for (size_t i = 0; i < std::size(kOwnParts); ++i) gradients.needs[kOwnParts[i]] = needs[i];
  OperatorHost host;
  require(run_branches_backward(host, d_kept, layer, gradients));
  for (const Part part : kOwnParts) stack.give_optional(host.take(gradients.of[part]));
}

template <void (*kKernel)(Stack&)>
void boxed(StableIValue* values, uint64_t arguments, uint64_t results) {
  Stack stack(values, arguments, results);
  kKernel(stack);
}

}  // namespace

void register_kernel(const std::string& name, const std::string& kernel) {
  using torch::stable::detail::StableLibrary;
  static const std::map<std::string, void (*)(StableIValue*, uint64_t, uint64_t)> kernels{
      {"gate_forward", boxed<gate_forward>},     {"gate_backward", boxed<gate_backward>},
      {"mlp_forward", boxed<mlp_forward>},       {"mlp_backward", boxed<mlp_backward>},
      {"linear_forward", boxed<linear_forward>}, {"linear_backward", boxed<linear_backward>},
  };
  // Never destroyed, as the dispatcher may be gone by then.
  static StableLibrary* const libraries[] = {
      new StableLibrary(StableLibrary::Kind::IMPL, "glu_ext", "CPU", __FILE__, __LINE__),
      new StableLibrary(StableLibrary::Kind::IMPL, "glu_ext", "CUDA", __FILE__, __LINE__)};
  for (StableLibrary* library : libraries) library->impl(name.c_str(), kernels.at(kernel));
}

}  // namespace glu::operators
