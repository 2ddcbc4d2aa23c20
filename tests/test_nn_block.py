import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from glu_ext.nn import GatedMLP, TransformerBlock, init_weights

MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]])


def block(**options):
    """With no parameter at a value that could hide a mistake."""
    made = TransformerBlock(16, 4, **{"dtype": torch.float64} | options)
    for parameter in made.parameters():
        nn.init.normal_(parameter, 0.1, 0.3)
    return made


def sequences(**options):
    return torch.randn(3, 6, 16, **{"dtype": torch.float64} | options)


def results(module, x, function):
    x = x.detach().requires_grad_()
    y = function(x)
    names, parameters = zip(*module.named_parameters(), strict=True)
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view_as(y)
    gradients = torch.autograd.grad(y, [x, *parameters], weights)
    return dict(zip(["out", "x", *names], [y, *gradients], strict=True))


def test_state_dict_format():
    """Users' checkpoints hold these names and shapes."""
    weights = {
        "self_attn.q_proj.weight": (16, 16),
        "self_attn.k_proj.weight": (8, 16),
        "self_attn.v_proj.weight": (8, 16),
        "self_attn.o_proj.weight": (16, 16),
        "mlp.gate_proj.weight": (64, 16),
        "mlp.up_proj.weight": (64, 16),
        "mlp.down_proj.weight": (16, 64),
        "input_layernorm.weight": (16,),
        "post_attention_layernorm.weight": (16,),
    }
    biases = {key.replace("weight", "bias"): shape[:1] for key, shape in weights.items()}
    scales = {"attn_scale": (16,), "mlp_scale": (16,)}
    for options, expected in [
        ({"rope_theta": 1e4, "causal": True}, weights),
        ({"norm": "layer", "bias": True, "layer_scale": 0.1}, weights | biases | scales),
    ]:
        state = block(num_kv_heads=2, **options).state_dict()
        assert {key: x.shape for key, x in state.items()} == expected


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("num_kv_heads", [4, 2, 1])
def test_is_a_llama_layer(device, num_kv_heads, padded):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(
        hidden_size=16,
        intermediate_size=24,
        num_attention_heads=4,
        num_key_value_heads=num_kv_heads,
        num_hidden_layers=1,
        vocab_size=4,
        rms_norm_eps=1e-2,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        initializer_range=0.3,
    )
    model = llama.LlamaModel(config).to(device)
    model.norm = nn.Identity()
    theirs = model.layers[0]
    nn.init.normal_(theirs.input_layernorm.weight, 1, 0.3)
    options = {"causal": True, "rope_theta": 500, "norm_eps": 1e-2, "device": device}
    ours = TransformerBlock(16, 4, 24, num_kv_heads=num_kv_heads, **options)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    x, mask = sequences(device=device).float(), MASK.to(device) if padded else None
    real = mask.bool() if padded else ...

    def run_llama(x):
        return model(inputs_embeds=x, attention_mask=mask, use_cache=False)[0][real]

    got = results(ours, x, lambda x: ours(x, mask)[real])
    for name, expected in results(theirs, x, run_llama).items():
        assert_close(got[name], expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("norm_first", [True, False])
def test_is_pytorchs_encoder_layer_given_a_plain_ffn(device, norm_first):
    theirs = nn.TransformerEncoderLayer(16, 4, 20, 0, batch_first=True, norm_first=norm_first)
    theirs.to(device, torch.float64)
    mlp = nn.Sequential(theirs.linear1, nn.ReLU(), theirs.linear2)
    ours = block(
        mlp=mlp, norm="layer", norm_eps=1e-5, norm_first=norm_first, bias=True, device=device
    )
    theirs.norm1, theirs.norm2 = ours.input_layernorm, ours.post_attention_layernorm
    state = ours.self_attn.state_dict()
    theirs.self_attn.load_state_dict(
        {f"out_proj.{kind}": state[f"o_proj.{kind}"] for kind in ("weight", "bias")}
        | {
            f"in_proj_{kind}": torch.cat([state[f"{part}_proj.{kind}"] for part in "qkv"])
            for kind in ("weight", "bias")
        }
    )
    x, mask = sequences(device=device), MASK.to(device)
    assert_close(ours(x), theirs(x))
    assert_close(ours(x, mask), theirs(x, src_key_padding_mask=mask == 0))


@pytest.mark.parametrize("mask", [None, MASK])
def test_causal_hides_the_future(mask):
    x = sequences()
    changed = torch.cat((x[:, :3], torch.randn_like(x[:, 3:])), 1)
    for causal in (True, False):
        model = block(causal=causal, rope_theta=100)
        assert torch.allclose(model(x, mask)[:, :3], model(changed, mask)[:, :3]) == causal


@pytest.mark.parametrize("causal", [False, True])
def test_padding_on_either_side_changes_no_token(device, causal):
    model = block(causal=causal, rope_theta=100, num_kv_heads=2, device=device)
    x, mask = sequences(device=device), MASK.to(device).bool()
    y = model(x, mask)
    for row in range(3):
        assert_close(y[row, mask[row]], model(x[row, mask[row]][None])[0])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_nothing_but_padding_stays_finite(device, dtype, causal):
    model = block(causal=causal, device=device, dtype=dtype)
    mask = (MASK * torch.tensor([[0], [1], [1]])).to(device)
    got = results(model, sequences(device=device, dtype=dtype), lambda x: model(x, mask))
    assert all(tensor.isfinite().all() for tensor in got.values())


def test_rope_keeps_far_positions_apart_in_bfloat16():
    model = TransformerBlock(16, 1, causal=True, rope_theta=1e4).self_attn.bfloat16()
    nn.init.eye_(model.q_proj.weight)
    nn.init.eye_(model.k_proj.weight)
    x = 2 * torch.randn(1, 1500, 16).bfloat16()
    got = model(x).double()
    expected = model.double()(x.double())
    assert (got - expected).norm() < 0.02 * expected.norm()


def test_layer_scale():
    assert (TransformerBlock(16, 4, layer_scale=0.25).mlp_scale == 0.25).all()
    model, x = block(layer_scale=0.1), sequences()

    def written_out(x):
        x = x + model.attn_scale * model.self_attn(model.input_layernorm(x))
        return x + model.mlp_scale * model.mlp(model.post_attention_layernorm(x))

    assert_close(results(model, x, model), results(model, x, written_out))


def test_dropout_acts_in_training_only():
    model, without, x = block(dropout=0.5), block(), sequences()
    without.load_state_dict(model.state_dict())
    assert not torch.equal(model.self_attn(x), model.self_attn(x))
    # Where both branches are dropped, a quarter of the time, the input comes through alone.
    assert 0.15 < (model(x) == x).double().mean() < 0.35
    assert torch.equal(model.eval()(x), without(x))


def test_options_reach_the_mlp():
    mlp = block(d_ff=20, gating="gelu", recompute=True).mlp
    assert (mlp.d_ff, mlp.gating.activation, mlp.recompute) == (20, "gelu", True)


@pytest.mark.parametrize("shape", [(0, 6, 16), (2, 0, 16), (1, 1, 16)])
def test_empty_and_single_inputs(shape):
    model = block(causal=True, rope_theta=100)
    assert model(torch.randn(shape, dtype=torch.float64)).shape == shape


def test_compiles_whole():
    torch.compiler.reset()
    model, x = block(causal=True, rope_theta=100, num_kv_heads=2, layer_scale=0.1), sequences()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    got = results(model, x, lambda x: compiled(x, MASK))
    assert_close(got, results(model, x, lambda x: model(x, MASK)))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_keeps_a_fifth_less_than_plain_pytorch(device, norm, autocast):
    model = TransformerBlock(96, 3, causal=True, rope_theta=1e4, norm=norm, device=device)

    def kept(batch):
        saved, x = [], torch.randn(batch, 32, 96, device=device, requires_grad=True)
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
        with hooks, torch.autocast(device, torch.bfloat16, enabled=autocast):
            model(x)
        storages = [tensor.untyped_storage() for tensor in saved]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    ours, mlp = kept(4) - kept(2), model.mlp
    mlp.forward = lambda x: mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
    assert ours <= 0.8 * (kept(4) - kept(2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_heads": 3}, ValueError, "num_heads=3 must divide d_model=16; 2 or 4 would do"),
        ({"num_heads": 0}, ValueError, "num_heads must be a positive integer"),
        ({"num_kv_heads": 3}, ValueError, "num_kv_heads=3 must divide num_heads=4"),
        ({"num_heads": 16, "rope_theta": 1e4}, ValueError, "even head width"),
        ({"rope_theta": True}, TypeError, "rope_theta must be a number"),
        ({"rope_theta": 0}, ValueError, "rope_theta must be above 0"),
        ({"norm": "batch"}, ValueError, "norm must be one of 'rms', 'layer', got 'batch'"),
        ({"norm_first": "post"}, ValueError, "norm_first"),
        ({"layer_scale": True}, TypeError, "layer_scale must be a number"),
        ({"dropout": -0.1}, ValueError, "dropout"),
        ({"mlp": F.relu}, TypeError, "mlp must be an nn.Module"),
        ({"mlp": nn.Identity(), "gating": "gelu"}, ValueError, "leave them out with mlp="),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        TransformerBlock(**{"d_model": 16, "num_heads": 4} | options)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (MASK.T, ValueError, r"\(batch, length\) = \(3, 6\), got \(6, 3\)"),
        (MASK[:1], ValueError, r"got \(1, 6\)"),
        (MASK[:, None, None], ValueError, r"got \(3, 1, 1, 6\)"),
        (MASK.float().log(), TypeError, "bool or integer tensor.*got torch.float32"),
        (MASK.tolist(), TypeError, "got list"),
        (MASK.to("meta"), ValueError, "is on meta; move it to cpu"),
    ],
)
def test_bad_masks(mask, error, message):
    with pytest.raises(error, match=message):
        block()(sequences(), mask)


def test_bad_inputs():
    with pytest.raises(ValueError, match=r"\(batch, length, 16\), got \(6, 16\)"):
        block()(sequences()[0])
    with pytest.raises(ValueError, match=r"mlp must keep its input's shape .* got \(3, 6, 1\)"):
        block(mlp=nn.Linear(16, 1, dtype=torch.float64))(sequences())


@pytest.mark.parametrize("how", ["apply", "call"])
def test_init_weights_fills_a_model_made_on_meta(how):
    with torch.device("meta"):
        mlp = GatedMLP(64, bias=True, learnable_beta="channel", gate_rank=32)
        layer = TransformerBlock(64, 4, mlp=mlp, norm="layer", bias=True, layer_scale=0.125)
        model = nn.Sequential(
            nn.Embedding(99, 64, padding_idx=3), layer, nn.RMSNorm((4, 64)), nn.Conv1d(32, 32, 3)
        )
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.constant_(parameter, torch.nan)
    std = 0.02 if how == "apply" else 0.1
    model.apply(init_weights) if how == "apply" else init_weights(model, std=std)
    for name, p in model.named_parameters():
        if name.endswith(("bias", "scale")):
            assert (p == (0 if name.endswith("bias") else 0.125)).all(), name
        elif p.ndim == 1 or name == "2.weight":
            assert (p == 1).all(), name
        else:
            assert abs(p.mean()) < 0.1 * std and 0.9 * std < p.std() < 1.1 * std, name
    assert not model[0].weight[3].any()


def test_init_weights_leaves_other_parameters_alone():
    mlp = GatedMLP(8, gating=nn.PReLU(init=0.3))
    init_weights(mlp)
    assert mlp.activation.weight.item() == pytest.approx(0.3)


def test_init_weights_errors():
    with pytest.raises(ValueError, match="std must be at least 0 and finite, got -1"):
        init_weights(nn.Linear(2, 2), std=-1)
    with pytest.raises(TypeError, match=r"module must be an nn\.Module, got Tensor"):
        init_weights(torch.zeros(2, 2))
