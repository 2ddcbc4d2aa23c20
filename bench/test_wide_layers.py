"""The MLP, the modules and patched models against eager, on unusual sizes."""

from __future__ import annotations

from typing import Any

import pytest
import torch
from torch import Tensor

import glu_ext
from glu_ext import nn
from glu_ext._measure.baseline import eager_mlp, step
from glu_ext._measure.model_report import twin_of

from .race import Race
from .tools import DEVICES, DTYPES, compiled, grid, randn, sizes
from .wide import MODES, Pair, layer_inputs, run, swiglu

# Tokens x d_model x d_ff.
LAYERS = ["0x64x128", "1x8x16", "1x64x171", "7x100x333", "40x64x256", "4000x16x32", "100x256x700"]
LAYERS += ["3x1x1", "2x32x100000", "300x3000x8", "20000x48x100"]


@grid(device=DEVICES, function=["gated_mlp"], shape=LAYERS, dtype=list(DTYPES), mode=MODES)
def test_layer(race: Race, device: str, function: str, shape: str, dtype: str, mode: str) -> None:
    tokens, _, d_ff = sizes(shape)
    inputs = layer_inputs(sizes(shape), dtype, device)
    run(race, (glu_ext.gated_mlp, eager_mlp("silu")), inputs, tokens * d_ff)


class _EagerGate(torch.nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return swiglu(gate, up)


class _EagerMLP(torch.nn.Module):
    """A GatedMLP's formula, on its parameters."""

    def __init__(self, twin: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = twin.gate_proj, twin.up_proj, twin.down_proj
        self.beta, self.group_size = twin.beta, twin.group_size

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if self.beta is not None:
            return self.down_proj(gate * torch.sigmoid(self.beta * gate) * up)
        if self.group_size > 1:
            up = up.unflatten(-1, (-1, self.group_size))
            return self.down_proj(swiglu(gate.unsqueeze(-1), up).flatten(-2))
        return self.down_proj(swiglu(gate, up))


MLPS: dict[str, dict[str, Any]] = {
    "nn.GatedMLP": {},
    "bias": {"bias": True},
    "learnable_beta": {"learnable_beta": "channel"},
    "gate_rank": {"gate_rank": 32},
    "group_size": {"group_size": 8},
}


@grid(
    device=DEVICES, module=["nn.Gate", *MLPS], tokens=[1, 128], dtype=["fp32", "bf16"], mode=MODES
)
def test_module(race: Race, device: str, module: str, tokens: int, dtype: str, mode: str) -> None:
    run(race, *_module_case(device, module, tokens, dtype), tokens * 1024)


@grid(
    device=DEVICES,
    module=["nn.Gate", "nn.GatedMLP"],
    tokens=[1, 128],
    dtype=["fp32", "bf16"],
    mode=MODES,
)
def test_compiled_module(
    race: Race, device: str, module: str, tokens: int, dtype: str, mode: str
) -> None:
    run(race, *_module_case(device, module, tokens, dtype), tokens * 1024, compiled)


def _module_case(device: str, module: str, tokens: int, dtype: str) -> tuple[Pair, list[Tensor]]:
    if module == "nn.Gate":
        inputs = [randn((tokens, 1024), dtype, device) for _ in range(2)]
        pair: Pair = nn.Gate("silu"), _EagerGate()
    else:
        inputs = [randn((tokens, 256), dtype, device)]
        mlp = nn.GatedMLP(256, 1024, **MLPS[module], device=device, dtype=DTYPES[dtype])
        pair = mlp.requires_grad_(False), _EagerMLP(mlp)
    return pair, inputs


# One for each way of writing the layer: separate, packed, with dropout, and experts.
MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma2": {},
    "phi3": {},
    "modernbert": {"cls_token_id": 0, "sep_token_id": 0},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
D_MODEL, D_FF = 192, 520


def _model_race(
    race: Race, device: str, name: str, tokens: int, dtype: str, compiles: bool
) -> None:
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        name,
        hidden_size=D_MODEL,
        intermediate_size=D_FF,
        num_hidden_layers=2,
        head_dim=D_MODEL // 4,
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 4),
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        vocab_size=8,
        use_cache=False,
        **MODELS[name],
    )
    stock = transformers.AutoModel.from_config(config).to(device, DTYPES[dtype])
    stock.requires_grad_(race.mode == "train").train(race.mode == "train")
    patched = twin_of(stock)
    assert glu_ext.patch(patched).patched
    x = randn((1, tokens, D_MODEL), dtype, device)
    learned = [p for key, p in stock.named_parameters() if key.startswith("layers.")]

    def call(model: Any) -> Any:
        def forward(x: Tensor) -> Tensor:
            return model(inputs_embeds=x).last_hidden_state

        function = compiled(forward) if compiles else forward
        if race.mode == "fwd":
            return step(function, [x])
        return lambda: (y := function(x), torch.autograd.grad(y, learned, x))

    race.time(
        f"{device} {'compiled ' * compiles}wide",
        {"ours": lambda: call(patched), "compile" if compiles else "eager": lambda: call(stock)},
        elements=tokens * D_FF,
    )


@grid(device=DEVICES, model=list(MODELS), tokens=[1, 24, 600], dtype=["fp32", "bf16"], mode=MODES)
def test_patched(race: Race, device: str, model: str, tokens: int, dtype: str, mode: str) -> None:
    _model_race(race, device, model, tokens, dtype, compiles=False)


@grid(device=DEVICES, model=["llama"], tokens=[1, 600], dtype=["fp32", "bf16"], mode=MODES)
def test_patched_and_compiled(
    race: Race, device: str, model: str, tokens: int, dtype: str, mode: str
) -> None:
    _model_race(race, device, model, tokens, dtype, compiles=True)
