"""`patch(linears=True)`: each plain `nn.Linear` runs on `linear`, and stays an `nn.Linear`."""

import copy
import io
import pickle
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from patching import MLP, Packed, assert_close, compare, linear_calls, routes, twins, wide_input
from products import recorded
from tiny_models import batch, tiny
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import glu_ext


class Normed(MLP):
    def __init__(self):
        super().__init__(norm=nn.LayerNorm(16))

    def forward(self, x):
        return self.down(self.norm(self.act(self.gate(x)) * self.up(x)))


def stack():
    return nn.Sequential(nn.Linear(8, 8), MLP(), Normed(), nn.Linear(8, 4, bias=False))


CALLED = ["0", "2.gate", "2.up", "2.down", "3"]  # the others are in a whole MLP


def agree(stock, patched, *args, **kwargs):
    """The fused routes that ran, and the names of the modules that `linear` ran for."""
    with linear_calls(patched) as names:
        return compare(stock, patched, *args, **kwargs), names


def test_linears_run_beside_whole_and_partly_fused_mlps():
    stock, patched, report = twins(stack(), linears=True)
    assert agree(stock, patched) == (["mlp", "gate"], CALLED)
    assert report.patched == ["1", "2"]
    assert report.linears == [n for n, m in stock.named_modules() if isinstance(m, nn.Linear)]
    assert str(report).splitlines() == [
        "glu_ext patched 2 and skipped 0 modules",
        "  glu_ext.linear runs 0 and 7 more",
        "  patched 1: MLP: whole MLP, Gating('silu')",
        "  patched 2: Normed: gate only, Gating('silu')",
    ]


def test_they_are_left_alone_by_default():
    stock, patched, report = twins(stack())
    assert (report.linears, agree(stock, patched)) == ([], (["mlp", "gate"], []))
    assert type(patched[0]) is nn.Linear


def test_our_kernel_runs_in_place_of_the_librarys():
    kernels = pytest.importorskip("glu_ext._C")
    module, x = nn.Linear(256, 32), torch.randn(1, 256)
    expected = module(x)
    assert str(glu_ext.patch(module, linears=True)).splitlines() == [
        "glu_ext found no gated MLP",
        "  glu_ext.linear runs the model",
    ]
    before = kernels.launches()
    with torch.no_grad(), recorded() as products:
        torch.testing.assert_close(module(input=x), expected)
    assert kernels.launches() > before and "library" not in products.routes


def test_structure_is_unchanged_and_unpatch_restores_the_classes():
    stock, patched, _ = twins(stack(), linears=True)
    assert repr(patched) == repr(stock)
    assert [set(vars(m)) for m in patched.modules()] == [set(vars(m)) for m in stock.modules()]
    torch.testing.assert_close(patched.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert type(patched[0]) is not nn.Linear and patched[0].__class__ is nn.Linear
    kept = patched[0].forward
    patched[0].forward = lambda x: kept(x)
    glu_ext.unpatch(patched)
    assert all(type(a) is type(b) for a, b in zip(patched.modules(), stock.modules(), strict=True))
    assert agree(stock, patched, tolerance=0) == ([], [])


def test_the_last_patch_decides():
    stock, patched, report = twins(stack(), linears=True)
    kind = type(patched[0])
    assert glu_ext.patch(patched, linears=True) == report
    assert type(patched[0]) is kind
    glu_ext.patch(patched)
    assert agree(stock, patched) == (["mlp", "gate"], [])


def test_hooked_projection_keeps_its_hook_and_runs_on_linear():
    stock, patched, _ = twins(MLP(), linears=True)
    handles = [m.up.register_forward_hook(lambda _, __, out: out + 1) for m in (stock, patched)]
    assert agree(stock, patched) == (["gate"], ["gate", "up", "down"])
    for handle in handles:
        handle.remove()
    assert agree(stock, patched) == (["mlp"], [])


def test_in_place_activation_is_still_fused():
    stock, patched, _ = twins(Normed(), linears=True)
    stock.act.inplace = patched.act.inplace = True
    glu_ext.patch(patched, linears=True)
    assert agree(stock, patched) == (["gate"], ["gate", "up", "down"])


def test_our_own_mlp_stays_whole():
    stock, patched, report = twins(glu_ext.nn.SwiGLUFFN(8), linears=True)
    assert (len(report.linears), agree(stock, patched)) == (3, (["mlp"], []))


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_subclasses_and_forwards_on_the_instance_are_left_alone():
    stock, patched, _ = twins(nn.Sequential(Doubled(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)))
    stock[1].forward = patched[1].forward = torch.tanh
    assert glu_ext.patch(patched, linears=True).skipped == {
        "0": "Doubled: it is no plain nn.Linear",
        "1": "Linear: its forward has been replaced on the instance",
    }
    assert agree(stock, patched) == ([], ["2"])


def test_subclass_of_a_patched_linears_class_is_no_plain_projection():
    stock, patched, _ = twins(MLP(), linears=True)
    for up in (stock.up, patched.up):
        forward = {"forward": lambda self, x: 2 * F.linear(x, self.weight)}
        up.__class__ = type("Twice", (type(up),), forward)
    assert agree(stock, patched) == (["gate"], ["gate", "down"])


def test_replaced_forward_of_the_class_runs():
    def scaled(self, x, scale=2):
        return scale * F.linear(x, self.weight, self.bias)

    stock, patched, _ = twins(stack(), linears=True)
    with mock.patch.object(nn.Linear, "forward", scaled):
        assert agree(stock, patched) == (["gate", "gate"], [])
        x = wide_input()
        assert_close([patched[0](x=x, scale=3)], [stock[0](x, 3)], tolerance=0)
        report = glu_ext.patch(nn.Linear(2, 2), linears=True)
    assert report.skipped == {"": "Linear: the forward of nn.Linear has been replaced"}
    assert agree(stock, patched) == (["mlp", "gate"], CALLED)


@pytest.mark.parametrize("before", [False, True])
def test_accelerates_hooks_come_and_go(before):
    hooks = pytest.importorskip("accelerate.hooks")

    class Shift(hooks.ModelHook):
        def post_forward(self, module, output):
            return output + 1

    stock, patched, _ = twins(MLP(), linears=not before)
    for module in (stock, patched):
        hooks.add_hook_to_module(module.up, Shift())
    if before:
        glu_ext.patch(patched, linears=True)
    assert agree(stock, patched) == (["gate"], ["gate", "up", "down"])
    for module in (stock, patched):
        hooks.remove_hook_from_module(module.up)
    assert agree(stock, patched) == (["mlp"], [])


def test_parametrization_comes_and_goes():
    stock, patched, _ = twins(MLP(), linears=True)
    for module in (stock, patched):
        parametrize.register_parametrization(module.up, "weight", nn.Tanh())
    for each in (patched, copy.deepcopy(patched)):
        seen, names = agree(stock, each)
        assert (seen, len(names)) == (["gate"], 3)
    for module in (stock, patched):
        parametrize.remove_parametrizations(module.up, "weight")
    assert agree(stock, patched) == (["mlp"], [])
    assert agree(stock.up, patched.up) == ([], [""])


def test_pruned_weight_is_the_one_that_is_used():
    stock, patched, _ = twins(nn.Linear(8, 8), linears=True)
    for module in (stock, patched):
        prune.l1_unstructured(module, "weight", 0.5)
    assert agree(stock, patched) == ([], [""])


def through_torch_save(model, weights_only):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    with torch.serialization.safe_globals([m.__class__ for m in model.modules()]):
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=weights_only)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model: through_torch_save(model, False),
    "weights_only": lambda model: through_torch_save(model, True),
}


@pytest.mark.parametrize("how", COPIERS)
def test_copies_keep_their_linears_and_what_was_skipped(how):
    stock, patched, _ = twins(stack(), linears=True, skip=["1.up", "3"])
    clone = COPIERS[how](patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert agree(stock, clone) == (["gate", "gate"], ["0", "1.gate", "1.down", *CALLED[1:4]])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(reentrant):
    stock, patched, _ = twins(stack(), linears=True)
    inner = patched.forward
    patched.forward = lambda x: checkpoint(inner, x, use_reentrant=reentrant)
    seen, names = agree(stock, patched)
    assert (set(seen), set(names)) == ({"mlp", "gate"}, set(CALLED))


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        pytest.param(
            lambda model, x: torch.export.export(model, (x,), strict=True).module(),
            marks=pytest.mark.slow,
        ),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "strict export", "jit.trace", "jit.script", "fx"],
)
@pytest.mark.parametrize("make", [stack, lambda: nn.Linear(8, 8)], ids=["stack", "bare"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_captured(capture, make):
    stock, patched, report = twins(make(), linears=True)
    x = wide_input()
    captured = capture(patched, wide_input())
    assert report.linears and not re.search(r"glu_ext(::|\.)", str(captured.graph))
    assert_close([captured(x)], [stock(x)])


@pytest.mark.slow
def test_compile_makes_one_graph_with_the_whole_mlp(fresh_compiler):
    stock, patched, _ = twins(stack().append(nn.Linear(4, 8)).append(Packed()), linears=True)
    graphs = []
    compiled = torch.compile(patched, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(2):
        compare(stock, compiled)
    (graph,) = graphs
    assert [str(node.target) for node in graph.graph.nodes].count("glu_ext.gated_mlp.default") == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_dynamic_quantization_takes_them():
    stock, x = stack().eval(), torch.randn(3, 8)
    patched = copy.deepcopy(stock)
    glu_ext.patch(patched, linears=True)
    stock, patched = map(torch.ao.quantization.quantize_dynamic, (stock, patched))
    assert repr(patched) == repr(stock) and "DynamicQuantizedLinear" in repr(stock)
    with routes() as seen:
        torch.testing.assert_close(patched(x), stock(x), atol=1e-2, rtol=0)
    assert seen == ["gate", "gate"]


def test_monitor_sees_the_gates_alone():
    stock, patched, _ = twins(stack(), linears=True)
    with glu_ext.monitor(patched) as report:
        patched(wide_input())
    assert list(report.layers) == ["1", "2"]
    assert agree(stock, patched) == (["mlp", "gate"], CALLED)


def llamas(**changes):
    stock = tiny("llama", **changes)
    patched = copy.deepcopy(stock)
    glu_ext.patch(patched, linears=True)
    return stock, patched


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_compiled_model_is_one_graph(fresh_compiler, name):
    stock, patched, _ = twins(tiny(name), linears=True)
    graphs = []
    compiled = torch.compile(patched, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    compare(stock, compiled, tolerance=1e-4, use_cache=False, **batch(stock))
    (graph,) = graphs
    assert [str(node.target) for node in graph.graph.nodes].count("glu_ext.gated_mlp.default") == 2


def test_tied_head_is_saved_and_resized(tmp_path):
    stock, patched = llamas(tie_word_embeddings=True)
    seen, names = agree(stock, patched, tolerance=1e-4, **batch(stock))
    assert (seen, len(names)) == (["mlp", "mlp"], 9)
    assert patched.lm_head.weight is patched.model.embed_tokens.weight
    patched.save_pretrained(tmp_path)
    loaded, info = type(stock).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    for model in (stock, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(80, mean_resizing=False)
    assert patched.lm_head.weight is patched.model.embed_tokens.weight
    assert len(agree(stock, patched, tolerance=1e-4, **batch(stock))[1]) >= 8


@pytest.mark.parametrize("before", [False, True])
def test_lora_and_its_merge(before):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock, patched = llamas()
    if before:
        glu_ext.unpatch(patched)
    stock, patched = adapted(stock), adapted(patched)
    if before:
        glu_ext.patch(patched, linears=True)
    inputs = batch(stock)
    seen, names = agree(stock, patched, tolerance=1e-4, **inputs)
    assert seen == ["gate", "gate"]
    assert sum(name.endswith("base_layer") for name in names) == 4
    stock, patched = stock.merge_and_unload(), patched.merge_and_unload()
    with torch.no_grad(), routes() as seen, linear_calls(patched) as names:
        assert_close([patched(**inputs).logits], [stock(**inputs).logits], tolerance=1e-4)
    assert (seen, len(names)) == (["mlp", "mlp"], 9)
