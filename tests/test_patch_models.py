"""The patcher on the models of transformers, timm and diffusers, and with their tools."""

import copy
import importlib
from pathlib import Path

import pytest
import torch
from patching import assert_close, compare, routes, twins, wide_input
from tiny_models import CONFIGS, batch, timm_mlps, tiny
from torch import nn

import glu_ext
from glu_ext._patch.install import modules
from glu_ext.nn import _projections
from glu_ext.reference.gating import ACTIVATIONS, ALIASES, Gating

transformers = pytest.importorskip("transformers")

# These models do their norms, softmax and loss in float32 whatever their dtype.
TOLERANCE = 2e-5
ROUTES = dict.fromkeys(CONFIGS, frozenset({"mlp"}))
ROUTES |= {name: {"gate"} for name in ("mixtral", "qwen3_moe", "gpt_oss")}
ROUTES |= {name: {"gate", "mlp"} for name in ("deepseek_v3", "llama4_text")}


def agree(stock, patched, tolerance=TOLERANCE):
    return compare(stock, patched, tolerance=tolerance, **batch(stock))


@pytest.mark.parametrize("name", CONFIGS)
def test_tiny_model(device, name):
    stock = tiny(name).to(device)
    patched = copy.deepcopy(stock)
    report = glu_ext.patch(patched)
    assert report.skipped == {}
    assert len(report.patched) == {"deepseek_v3": 3, "llama4_text": 4}.get(name, 2)
    for training in (False, True):
        stock.train(training), patched.train(training)
        drops_out = training and name == "t5"
        assert set(agree(stock, patched, 1e-4)) == ({"gate"} if drops_out else ROUTES[name])


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_every_experts_implementation_is_fused(name, implementation):
    stock = tiny(name)
    stock.set_experts_implementation(implementation)
    patched = copy.deepcopy(stock)
    glu_ext.patch(patched)
    assert set(agree(stock, patched, 1e-4)) == {"gate"}


def test_gpt_oss_reaches_its_clamps():
    model = tiny("gpt_oss")
    gating = Gating("quick_gelu", gate_limit=7, up_limit=7, up_offset=1)
    assert set(glu_ext.patch(model).details.values()) == {
        f"GptOssExperts: gate only, {gating}, interleaved"
    }
    ids = batch(model)["input_ids"]
    limited = model(ids).logits
    for layer in model.model.layers:
        layer.mlp.experts.limit = 1e9
    assert (model(ids).logits - limited).abs().max() > 1e-2


def test_experts_without_a_gate_are_left_alone():
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(has_gate=False)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn = nn.SiLU()

        def forward(self, x):
            return self.act_fn(x)

    assert glu_ext.patch(Experts(None)).patched == []


def test_every_activation_of_transformers_is_taken_for_what_it_is():
    from transformers.activations import ACT2FN

    model = tiny("llama")
    x = wide_input(width=32)
    for name in ACT2FN:
        module = copy.deepcopy(model.model.layers[0].mlp)
        module.act_fn = ACT2FN[name]  # the config goes on saying silu
        stock, patched, report = twins(module)
        compare(stock, patched, x)
        if name in (*ACTIVATIONS, *ALIASES):
            assert report.details[""].endswith(repr(Gating(name)))
        else:
            assert report.skipped or name in ("gelu_10", "tanh")  # limits and soft caps cover those


def test_t5_keeps_its_cast_to_a_float32_output_projection():
    stock = tiny("t5").encoder.block[0].layer[1].DenseReluDense.half()
    stock.wo.float()
    patched = copy.deepcopy(stock)
    glu_ext.patch(patched)
    assert compare(stock, patched, torch.randn(3, 32).half(), tolerance=5e-3) == ["gate"]


def test_modernbert_activates_its_first_half():
    assert set(glu_ext.patch(tiny("modernbert")).details.values()) == {
        "ModernBertMLP: whole MLP, Gating('gelu'), gate_first"
    }


@pytest.mark.parametrize(
    ("name", "options", "route"),
    [
        ("SwiGLU", {}, "mlp"),
        ("SwiGLU", {"norm_layer": nn.LayerNorm}, "gate"),
        ("SwiGLU", {"drop": 0.3}, "gate"),
        ("GluMlp", {}, "mlp"),
        ("GluMlp", {"gate_last": False, "act_layer": nn.SiLU}, "mlp"),
        ("GluMlp", {"use_conv": True}, "gate"),
    ],
)
def test_timm(name, options, route):
    stock, patched, _ = twins(getattr(timm_mlps(), name)(8, 16, **options))
    assert compare(stock, patched, wide_input(2, 8, 3)) == [route]


@pytest.mark.parametrize("activation", ["geglu", "swiglu"])
def test_diffusers(activation):
    attention = pytest.importorskip("diffusers.models.attention")
    stock, patched, report = twins(attention.FeedForward(8, activation_fn=activation))
    assert (report.patched, report.skipped) == (["net.0"], {})
    assert compare(stock, patched) == ["mlp"]


def test_one_of_two_llamas():
    first, second = tiny("llama"), tiny("llama")
    glu_ext.patch(first)
    with routes() as seen:
        second(**batch(second))
    assert seen == []
    assert type(second.model.layers[0].mlp) is transformers.models.llama.modeling_llama.LlamaMLP


def test_saved_model_loads_strictly_into_a_stock_one(tmp_path):
    model = tiny("llama")
    glu_ext.patch(model)
    model.save_pretrained(tmp_path)
    loaded, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_seven_billion_parameters_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    report = glu_ext.patch(model)
    assert (len(report.patched), report.skipped) == (32, {})


@pytest.mark.parametrize("name", ["llama", "t5", "mixtral"])
def test_generate(device, name):
    model = tiny(name).to(device)
    ids = batch(model)["input_ids"]
    expected = model.generate(ids, do_sample=False, max_new_tokens=8)
    glu_ext.patch(model)
    with routes() as seen:
        assert torch.equal(model.generate(ids, do_sample=False, max_new_tokens=8), expected)
    assert seen


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gradient_checkpointing(reentrant):
    stock, patched, _ = twins(tiny("llama", use_cache=False).train())
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert set(agree(stock, patched)) == {"mlp"}


@pytest.mark.parametrize("name", ["llama", "gemma2", "t5", "gpt_oss"])
@pytest.mark.slow
def test_compiles_as_one_fused_graph(name):
    torch.compiler.reset()
    stock, graphs = tiny(name, use_cache=False), []
    if name == "gpt_oss":
        stock.set_experts_implementation("batched_mm")
    patched = copy.deepcopy(stock)
    glu_ext.patch(patched)
    patched.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    agree(stock, patched, 1e-4)
    assert "install/runtime.py" in "".join(node.stack_trace or "" for node in graphs[0].graph.nodes)


def test_export():
    stock, patched, _ = twins(tiny("llama", use_cache=False))
    ids = batch(stock)["input_ids"]
    exported = torch.export.export(patched, (ids,)).module()
    assert_close([exported(ids).logits], [stock(ids).logits], TOLERANCE)


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("targets", [["gate_proj"], ["down_proj"], "all-linear"])
def test_lora(targets, patched_first):
    peft = pytest.importorskip("peft")
    stock = tiny("llama").double()
    patched = copy.deepcopy(stock)
    if patched_first:
        glu_ext.patch(patched)

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_dropout=0.1)
        return peft.get_peft_model(model, config).train()

    stock, patched = adapted(stock), adapted(patched)
    if not patched_first:
        assert len(glu_ext.patch(patched).patched) == 2
    assert agree(stock, patched) == ["gate"] * 2
    assert all(p.grad.any() for key, p in patched.named_parameters() if "lora" in key)
    stock, patched = (model.merge_and_unload().requires_grad_() for model in (stock, patched))
    assert agree(stock, patched) == ["mlp"] * 2


@pytest.mark.parametrize("patched_first", [False, True])
def test_weights_offloaded_by_accelerate(patched_first):
    accelerate = pytest.importorskip("accelerate")
    model = tiny("llama")
    ids = batch(model)["input_ids"]
    expected = model(ids).logits
    if patched_first:
        glu_ext.patch(model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    if not patched_first:
        glu_ext.patch(model)
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    with routes() as seen:
        assert_close([model(ids).logits], [expected], TOLERANCE)
        glu_ext.unpatch(model)
        assert torch.equal(model(ids).logits, expected)
    assert seen == ["gate"] * 2


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.slow
def test_trainer(tmp_path, device, bf16):
    pytest.importorskip("accelerate")
    stock = tiny("llama")
    patched, start = copy.deepcopy(stock), copy.deepcopy(stock)
    glu_ext.patch(patched)
    rows = [{"input_ids": ids, "labels": ids} for ids in batch(stock, 6)["input_ids"]]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=0.1,
        bf16=bf16,
        use_cpu=device == "cpu",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    with routes() as seen:
        for model in (stock, patched):
            transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert len(seen) >= 6
    steps = [
        [p.cpu() - before for p, before in zip(m.parameters(), start.parameters(), strict=True)]
        for m in (patched, stock)
    ]
    assert_close(*steps, 0.1 if bf16 else 5e-3)


def pretrained(name, auto):
    try:
        model = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} could not be downloaded")


@pytest.mark.parametrize(
    ("name", "auto", "layers"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", 30),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", 16),
        ("answerdotai/ModernBERT-base", "AutoModelForMaskedLM", 22),
    ],
)
@pytest.mark.slow
@torch.no_grad()
def test_real_weights_give_the_same_tokens(name, auto, layers):
    model, tokenizer = pretrained(name, auto)
    text = "Translate to German: The capital of France is [MASK], and its river is the"
    inputs = tokenizer(text, return_tensors="pt")

    def tokens():
        if "Masked" in auto:
            return model(**inputs).logits.topk(5).indices
        return model.generate(**inputs, do_sample=False, min_new_tokens=16, max_new_tokens=16)

    expected = tokens()
    report = glu_ext.patch(model)
    assert (len(report.patched), report.skipped) == (layers, {})
    with routes() as seen:
        assert torch.equal(tokens(), expected)
    assert len(seen) >= layers


@pytest.fixture
def census(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    torch.set_default_dtype(torch.float64)
    yield importlib.import_module("bench.patch_census").census
    torch.set_default_dtype(torch.float32)


def test_census_of_some_odd_families(census):
    verdicts, _ = census(["bitnet", "dbrx", "falcon_h1", "gemma3n", "jetmoe", "moshi"])
    assert len(verdicts) == 6
    assert set(verdicts.values()) == {"whole MLP", "gate only"}


def test_census_notices_a_wrong_patch(census, monkeypatch):
    monkeypatch.setattr(modules, "_is_proved", lambda *_: True)
    run_layer = _projections.run_layer
    monkeypatch.setattr(
        _projections, "run_layer", lambda x, *_: run_layer(x, Gating("gelu"), False)
    )
    assert census(["gemma2"])[0] == {"Gemma2MLP": "WRONG"}
