import copy
import pickle
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gatings import GPT_OSS
from torch import nn
from torch.nn.modules import module as hooks
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from glu_ext import Gating, reference
from glu_ext.nn import GEGLUFFN, Gate, GatedMLP, SwiGLUFFN, _projections
from glu_ext.nn._projections import plain_weights

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
WEIGHTS = [f"{name}.weight" for name in PROJECTIONS]
BIASES = [f"{name}.bias" for name in PROJECTIONS]
VARIANTS = {
    "plain": {},
    "bias": {"bias": True},
    "beta": {"learnable_beta": "channel"},
    "low_rank": {"gate_rank": 3},
    "grouped": {"group_size": 4, "learnable_beta": True},
    "callable": {"gating": F.mish},
}
every_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


def layer(**options):
    return GatedMLP(8, 12, **{"dtype": torch.float64} | options)


def tokens(*shape, **options):
    return torch.randn(*(shape or (2, 5)), 8, **{"dtype": torch.float64} | options)


def eager(mlp, x):
    return mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def results(mlp, x, function=GatedMLP.__call__):
    """The output and every gradient, with the same random numbers each time."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    mlp.zero_grad()
    y = function(mlp, x)
    y.backward(torch.randn_like(y))
    return [y, x.grad, *(p.grad for p in mlp.parameters() if p.requires_grad)]


def array(x):
    return x.detach().cpu().numpy()


def kept_bytes(mlp, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        mlp(x.requires_grad_())
    weights = {p.untyped_storage().data_ptr() for p in mlp.parameters()}
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    return sum(size for address, size in sizes.items() if address not in weights)


@pytest.fixture
def fused(monkeypatch):
    """The options of each call in which a module's whole layer is fused."""
    calls, run_layer = [], _projections.run_layer

    def spy(layer, gating, recompute):
        calls.append({"gating": gating, "recompute": recompute})
        return run_layer(layer, gating, recompute)

    monkeypatch.setattr(_projections, "run_layer", spy)
    return calls


# Users' checkpoints hold these names and shapes.
@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {}),
        ({"dropout": 0.1, "recompute": True, "gating": "gelu"}, {}),
        ({"bias": True}, {"gate_proj.bias": (12,), "up_proj.bias": (12,), "down_proj.bias": (8,)}),
        ({"bias": "up"}, {"up_proj.bias": (12,)}),
        ({"d_out": 5}, {"down_proj.weight": (5, 12)}),
        ({"learnable_beta": True}, {"beta": (1,)}),
        ({"learnable_beta": "channel"}, {"beta": (12,)}),
        (
            {"group_size": 4, "learnable_beta": "channel"},
            {"gate_proj.weight": (3, 8), "beta": (3,)},
        ),
        (
            {"gate_rank": 2},
            {
                "gate_proj.weight": None,
                "gate_proj.reduce.weight": (2, 8),
                "gate_proj.expand.weight": (12, 2),
            },
        ),
        ({"gating": nn.PReLU()}, {"activation.weight": (1,)}),
    ],
)
def test_state_dict_format(options, changes):
    usual = {"gate_proj.weight": (12, 8), "up_proj.weight": (12, 8), "down_proj.weight": (8, 12)}
    expected = {key: shape for key, shape in (usual | changes).items() if shape}
    assert {key: x.shape for key, x in layer(**options).state_dict().items()} == expected


@pytest.mark.parametrize("bias", [False, True])
def test_llama_state_dicts_load_both_ways(bias):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(
        hidden_size=8, intermediate_size=12, num_attention_heads=2, mlp_bias=bias
    )
    x = tokens()
    for direction in (1, -1):
        source, target = [llama.LlamaMLP(config).double(), layer(bias=bias)][::direction]
        target.load_state_dict(source.state_dict(), strict=True)
        assert_close(results(target, x), results(source, x))


@pytest.mark.parametrize(
    ("d_model", "multiple_of", "d_ff"),
    [(768, 64, 2048), (4096, 256, 11008), (576, 64, 1536), (100, 64, 320), (10, 1, 27)],
)
def test_default_width(d_model, multiple_of, d_ff):
    assert GatedMLP(d_model, multiple_of=multiple_of, device="meta").up_proj.out_features == d_ff


@pytest.mark.parametrize("bias", [False, True, "up"])
@pytest.mark.parametrize("gating", ["silu", "gelu_new", GPT_OSS], ids=str)
def test_against_the_reference(device, fused, gating, bias):
    mlp, x = layer(gating=gating, bias=bias, d_out=3, device=device), 9 * tokens(device=device)
    names = dict(zip(["w_gate", "w_up", "w_down", "b_gate", "b_up", "b_down"], WEIGHTS + BIASES))  # noqa: B905
    known = dict(mlp.named_parameters())
    given = {name: known[key] for name, key in names.items() if key in known}
    arrays = {name: array(p) for name, p in given.items()}
    y = mlp(x.requires_grad_())
    grad = torch.randn_like(y)
    got = [y, *torch.autograd.grad(y, [x, *given.values()], grad)]
    expected = [
        reference.gated_mlp(array(x), **arrays, gating=gating),
        *reference.gated_mlp_backward(array(grad), array(x), **arrays, gating=gating),
    ]
    assert_close([array(t) for t in got], expected)
    assert len(fused) == 1


@pytest.mark.parametrize(
    ("make", "gating"),
    [
        (SwiGLUFFN, Gating("silu")),
        (lambda *sizes: SwiGLUFFN(*sizes, beta=1.5), Gating(beta=1.5)),
        (GEGLUFFN, Gating("gelu")),
        (lambda *sizes: GEGLUFFN(*sizes, approximate="tanh"), Gating("gelu_tanh")),
        (lambda *sizes: GEGLUFFN(*sizes, approximate="sigmoid"), Gating("quick_gelu")),
    ],
)
def test_presets(make, gating):
    mlp, x = make(8, 12).double(), tokens()
    weights = [array(mlp.get_parameter(key)) for key in WEIGHTS]
    assert_close(array(mlp(x)), reference.gated_mlp(array(x), *weights, gating=gating))


@pytest.mark.parametrize("group_size", [1, 4, 12])
@pytest.mark.parametrize("learnable_beta", [False, True, "channel"])
@pytest.mark.parametrize("gate_rank", [None, 3])
def test_variants_against_a_closed_form(device, gate_rank, learnable_beta, group_size):
    mlp = layer(
        gating=Gating(beta=1.5),
        gate_rank=gate_rank,
        learnable_beta=learnable_beta,
        group_size=group_size,
        bias=True,
        device=device,
    )
    if learnable_beta:
        assert (mlp.beta == 1.5).all()
        nn.init.uniform_(mlp.beta, 0.5, 2)

    def closed_form(mlp, x):
        last = mlp.gate_proj.expand if gate_rank else mlp.gate_proj
        weight = last.weight @ mlp.gate_proj.reduce.weight if gate_rank else last.weight
        gate = x @ weight.T + last.bias
        swish = gate * torch.sigmoid((mlp.beta if learnable_beta else 1.5) * gate)
        return mlp.down_proj(swish.repeat_interleave(group_size, -1) * mlp.up_proj(x))

    x = tokens(device=device)
    assert_close(results(mlp, x), results(mlp, x, closed_form))


def test_grouped_gate_keeps_no_expanded_copy(device):
    x = tokens(10, device=device)
    # x, the gate, up and the hidden tensor; an expanded gate would be 12 wide, not 3.
    assert kept_bytes(layer(group_size=4, device=device), x) == 10 * (8 + 3 + 12 + 12) * 8


@pytest.mark.parametrize("group_size", [1, 3])
@pytest.mark.parametrize("activation", [F.mish, nn.RReLU(), nn.PReLU()], ids=["mish", "R", "P"])
def test_any_callable_is_an_activation(activation, group_size):
    mlp = layer(gating=activation, group_size=group_size).double()

    def written_out(mlp, x):
        opened = activation(mlp.gate_proj(x)).repeat_interleave(group_size, -1)
        return mlp.down_proj(opened * mlp.up_proj(x))

    x = tokens()
    for training in (True, False):
        mlp.train(training)
        assert_close(results(mlp, x), results(mlp, x, written_out))
        assert getattr(activation, "training", training) == training


def test_dropout_acts_on_the_output_in_training_only(device):
    mlp, x = layer(dropout=0.25, device=device), tokens(500, device=device)
    whole, dropped = eager(mlp, x), mlp(x)
    assert_close(dropped, torch.where(dropped == 0, 0, whole / 0.75))
    assert 0.2 < (dropped == 0).double().mean() < 0.3
    assert_close(mlp.eval()(x), whole)


@pytest.mark.parametrize(
    "options", [*VARIANTS.values(), {"gating": nn.RReLU()}], ids=[*VARIANTS, "random"]
)
def test_recompute_keeps_the_input_alone_and_changes_no_gradient(device, options):
    mlp, x = layer(dropout=0.3, device=device, **options), tokens(device=device)
    twin = layer(dropout=0.3, recompute=True, device=device, **options)
    twin.load_state_dict(mlp.state_dict())
    assert_close(results(twin, x), results(mlp, x))
    twin.dropout = 0
    assert kept_bytes(twin, x) == x.nbytes


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(device, reentrant):
    mlp, x = layer(bias=True, dropout=0.2, device=device), tokens(device=device)
    got = results(mlp, x, lambda mlp, x: checkpoint(mlp, x, use_reentrant=reentrant))
    assert_close(got, results(mlp, x))


@every_variant
def test_zero_tokens_give_zero_gradients(device, options):
    y, *gradients = results(layer(device=device, **options), tokens(0, device=device))
    assert y.shape == (0, 8)
    assert not any(gradient.any() for gradient in gradients)


@every_variant
def test_autocast_with_backward_outside(device, options):
    def in_bfloat16(mlp, x):
        with torch.autocast(device, torch.bfloat16):
            return mlp(x)

    mlp, x = layer(device=device, **options).float(), tokens(device=device).float()
    y, *gradients = results(mlp, x, lambda *args: in_bfloat16(*args).float())
    assert in_bfloat16(mlp, x).dtype == torch.bfloat16
    for got, expected in zip([y, *gradients], results(mlp, x), strict=True):
        assert_close(got, expected, rtol=0, atol=0.03 * max(expected.abs().max().item(), 1))


@pytest.mark.parametrize("name", PROJECTIONS)
@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_a_hook_fires_once_and_fusion_returns_without_it(fused, name, kind):
    mlp, x, fired = layer(), tokens(), []
    with getattr(getattr(mlp, name), f"register_{kind}")(lambda *_: fired.append(1)):
        hooked = results(mlp, x)
    assert (len(fired), len(fused)) == (1, 0)
    assert_close(results(mlp, x), hooked)
    assert (len(fired), len(fused)) == (1, 1)


@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_a_global_hook_sees_the_projections(monkeypatch, kind):
    # PyTorch remembers for good which kind of global backward hook has been used.
    monkeypatch.setattr(hooks, "_global_is_full_backward_hook", None)
    mlp, seen = layer(), []
    with getattr(hooks, f"register_module_{kind}")(lambda module, *_: seen.append(module)):
        results(mlp, tokens())
    assert [seen.count(child) for child in mlp.children()] == [1, 1, 1]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Halving(torch.Tensor):
    """Stands for a quantized weight: only `F.linear` knows what it means."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return F.linear(*args) / 2


def subclass(linear):
    linear.__class__ = Doubling


def replace_forward(linear):
    linear.forward = lambda x: 3 * nn.Linear.forward(linear, x)


def wrap(name):
    def change(linear):
        tensor = getattr(linear, name).detach().as_subclass(Halving)
        setattr(linear, name, nn.Parameter(tensor, requires_grad=False))

    return change


def make_attribute(linear):
    weight = 2 * linear.weight.detach()
    del linear.weight
    linear.weight = weight


def make_sparse(linear):
    linear.weight = nn.Parameter(linear.weight.detach().to_sparse_csr(), requires_grad=False)


CHANGES = {
    "subclass": subclass,
    "own_forward": replace_forward,
    "parametrized": parametrizations.weight_norm,
    "pruned": lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
    "weight_subclass": wrap("weight"),
    "bias_subclass": wrap("bias"),
    "weight_is_no_parameter": make_attribute,
    "sparse": make_sparse,
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", PROJECTIONS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_unusual_projection_is_called(fused, name, change):
    mlp, x = layer(bias=True), tokens(5)
    assert plain_weights(getattr(mlp, name)) is not None
    change(getattr(mlp, name))
    assert plain_weights(getattr(mlp, name)) is None
    assert_close(results(mlp, x), results(mlp, x, eager))
    assert not fused


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_forward_replaced_for_every_linear_is_called(monkeypatch):
    mlp, x = layer(), tokens()
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 2 * F.linear(x, self.weight))
    assert_close(mlp(x), eager(mlp, x))
    # And if that was done before the import.
    fresh = runpy.run_module(plain_weights.__module__)
    assert fresh["plain_weights"](mlp.up_proj) is None


def test_the_gate_stays_fused_when_projections_are_called(device):
    mlp, x = layer(device=device), tokens(10, device=device)
    replace_forward(mlp.up_proj)
    # x, gate, up and the hidden tensor; eager keeps the activation too.
    assert kept_bytes(mlp, x) == 10 * (8 + 3 * 12) * 8


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("targets", [["gate_proj"], ["down_proj"], list(PROJECTIONS)])
def test_lora(fused, targets, recompute):
    peft = pytest.importorskip("peft")
    mlp, x = layer(recompute=recompute), tokens()
    before = eager(mlp, x)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, lora_dropout=0.2)
    model = peft.get_peft_model(nn.Sequential(mlp), config).train()
    assert_close(results(mlp, x), results(mlp, x, eager))
    adapted = model.eval()(x)
    assert not fused and not torch.allclose(adapted, before)
    assert_close(model.merge_and_unload()(x), adapted)
    assert len(fused) == 1


@pytest.mark.filterwarnings("ignore")
def test_quantized_projections():
    quantization = pytest.importorskip("torch.ao.quantization")
    if torch.backends.quantized.engine == "none":
        pytest.skip("this PyTorch has no quantized engine")
    mlp, x = quantization.quantize_dynamic(layer().float(), {nn.Linear}), tokens().float()
    assert type(mlp.up_proj) is not nn.Linear
    assert_close(mlp(x), eager(mlp, x), rtol=0, atol=1e-3)


def test_offloaded_projections():
    accelerate = pytest.importorskip("accelerate")
    mlp, x = layer(bias=True), tokens()
    expected = eager(mlp, x)
    accelerate.cpu_offload(mlp, execution_device="cpu")
    assert mlp.up_proj.weight.is_meta
    assert_close(mlp(x), expected)


def test_a_replaced_child_or_weight_is_seen_by_the_next_call():
    mlp, x = layer(), tokens()
    mlp(x)
    mlp.up_proj = nn.Linear(8, 12, dtype=torch.float64)
    mlp.gate_proj.weight = nn.Parameter(torch.randn(12, 8, dtype=torch.float64))
    assert_close(mlp(x), eager(mlp, x))


@every_variant
@pytest.mark.slow
def test_compiles_to_one_graph_for_any_length(options):
    torch.compiler.reset()
    mlp = layer(recompute=True, **options)
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((3, "default"), (7, "fail_on_recompile")):
        x = tokens(length)
        with torch.compiler.set_stance(stance):
            got = results(mlp, x, lambda _, x: compiled(x))
        assert_close(got, results(mlp, x))


def test_compiled_code_calls_an_unusual_projection():
    torch.compiler.reset()
    mlp, x = layer(), tokens()
    mlp.down_proj.register_forward_hook(lambda module, args, y: y + 1)
    assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), eager(mlp, x))


@every_variant
def test_export(options):
    mlp, x = layer(**options), tokens()
    assert_close(torch.export.export(mlp, (tokens(),)).module()(x), mlp(x))


@every_variant
def test_per_sample_gradients(options):
    mlp, x = layer(**options), tokens(3)
    weights = {name: p.detach() for name, p in mlp.named_parameters()}
    gradient = torch.func.grad(lambda w, x: torch.func.functional_call(mlp, w, (x,)).sum())
    got = torch.func.vmap(gradient, (None, 0))(weights, x)
    mlp(x[1]).sum().backward()
    assert_close({k: g[1] for k, g in got.items()}, {k: p.grad for k, p in mlp.named_parameters()})


@every_variant
def test_copies_and_meta(options):
    mlp, x = layer(**options), tokens()
    late = layer(device="meta", **options)
    assert late(x.to("meta")).shape == x.shape
    late.to_empty(device="cpu").load_state_dict(mlp.state_dict())
    for twin in (copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp)), late):
        assert torch.equal(twin(x), mlp(x))


def test_repr_shows_what_is_not_default():
    text = repr(layer(gating="gelu", group_size=2, dropout=0.5))
    assert "gating=Gating('gelu'), group_size=2, dropout=0.5\n" in text
    assert "activation=mish\n" in repr(layer(gating=F.mish))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"d_model": 0}, ValueError, "d_model must be a positive integer, got 0"),
        ({"d_ff": 8 * 8 / 3}, TypeError, "d_ff must be a positive integer, got 21.3"),
        ({"d_out": -1}, ValueError, "d_out"),
        ({"multiple_of": 0}, ValueError, "multiple_of"),
        ({"gate_rank": True}, TypeError, "gate_rank"),
        ({"d_ff": 12, "group_size": 5}, ValueError, "group_size=5 must divide d_ff=12; 4 or 6"),
        ({"dropout": 1.5}, ValueError, "dropout must be at least 0 and at most 1, got 1.5"),
        ({"dropout": float("nan")}, ValueError, "dropout"),
        ({"bias": "gate"}, ValueError, "bias must be one of False, True, 'up', got 'gate'"),
        ({"recompute": "no"}, ValueError, "recompute"),
        ({"learnable_beta": "channels"}, ValueError, "learnable_beta.*'channel'"),
        ({"learnable_beta": True, "gating": "gelu"}, ValueError, "silu' only, got 'gelu'"),
        ({"learnable_beta": True, "gating": F.silu}, ValueError, "silu' only"),
        ({"gating": "swiglu"}, ValueError, "unknown activation 'swiglu'"),
        ({"gating": nn.SiLU}, TypeError, "class SiLU; pass an instance"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        GatedMLP(**{"d_model": 8} | options)


def test_bad_approximation():
    with pytest.raises(ValueError, match="'none', 'tanh' or 'sigmoid', got 'fast'"):
        GEGLUFFN(8, approximate="fast")


@every_variant
def test_an_input_of_the_wrong_width(options):
    with pytest.raises(ValueError, match=r"\(2, 7\)"):
        layer(**options)(torch.randn(2, 7, dtype=torch.float64))


def test_sizes_may_be_numpy_integers():
    assert GatedMLP(np.int64(8), np.int32(12))(torch.randn(8)).shape == (8,)


@pytest.mark.parametrize("layout", [None, "gate_first", "gate_last", "interleaved"])
def test_gate_module(device, layout):
    inputs = 9 * torch.randn(1 if layout else 2, 3, 6, 4, dtype=torch.float64, device=device)
    gate = Gate(GPT_OSS, layout=layout, dim=1)
    expected = reference.gated(*array(inputs), gating=GPT_OSS, layout=layout, dim=1)
    assert_close(array(gate(*inputs)), expected)
    assert not gate.state_dict()


def test_gate_module_errors():
    with pytest.raises(ValueError, match="layout must be one of None, 'gate_first'"):
        Gate("silu", layout="first")
    with pytest.raises(TypeError, match="dim must be an integer"):
        Gate("silu", dim=1.0)
    with pytest.raises(ValueError, match="gate_first"):
        Gate("silu")(torch.randn(2, 4))
