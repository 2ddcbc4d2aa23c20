"""Runs the fused gate and MLP beside PyTorch's, on the tensors that real models make of a text.

Needs transformers, and downloads two small models the first time.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import glu_ext
from glu_ext import reference
from glu_ext._measure.baseline import Function, eager_gate, eager_mlp, step
from glu_ext._measure.self_check import as_array, relative_error
from glu_ext._measure.timing import format_seconds, medians

TEXT = (
    "The lighthouse keeper, who had not spoken to anyone since the supply boat left in October, "
    "climbed the hundred and twelve steps each evening, trimmed the wick, wound the clockwork, "
    "and wrote in the log the state of the wind, the sea and the sky, although he knew quite well "
    "that no ship had passed that way in years and that nobody would ever read what he wrote."
)
MODEL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
MOST_TOKENS = 512  # the shorter of the two models' contexts


@dataclass(frozen=True)
class Model:
    name: str
    variant: str
    activation: str
    loader: str  # a class of transformers
    mlp: str  # the layer to take, from the middle of the model
    projections: tuple[str, str, str]  # gate, up, down
    d_model: int
    d_ff: int


MODELS = [
    Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "SwiGLU",
        "silu",
        "AutoModel",
        "layers.15.mlp",
        ("gate_proj", "up_proj", "down_proj"),
        576,
        1536,
    ),
    Model(
        "google/flan-t5-small",
        "GEGLU",
        "gelu_tanh",
        "T5EncoderModel",
        "encoder.block.4.layer.1.DenseReluDense",
        ("wi_0", "wi_1", "wo"),
        512,
        1024,
    ),
]


def real_layer(model: Model, text: str) -> list[Tensor]:
    """The input that ``text`` gives one MLP of the model, and that MLP's three weights."""
    import huggingface_hub
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Offline this gives up at once, where `from_pretrained` would retry for most of a minute.
    folder = huggingface_hub.snapshot_download(model.name, allow_patterns=MODEL_FILES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = getattr(transformers, model.loader).from_pretrained(folder, dtype=torch.float32)
    mlp, seen = network.get_submodule(model.mlp), []
    mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=MOST_TOKENS)
    with torch.no_grad():
        network(input_ids=tokens.input_ids)
    return [seen[0], *(getattr(mlp, name).weight.detach() for name in model.projections)]


def random_layer(model: Model, tokens: int) -> list[Tensor]:
    shapes = [(model.d_ff, model.d_model), (model.d_ff, model.d_model), (model.d_model, model.d_ff)]
    return [torch.randn(tokens, model.d_model), *(torch.randn(s) * s[1] ** -0.5 for s in shapes)]


def compare(
    label: str,
    functions: dict[str, Function],
    exact: Callable[..., Any],
    inputs: list[Tensor],
    *,
    backward: bool,
    seconds: float,
) -> None:
    """Print a row. Going backward, the error is that of the least accurate gradient."""
    grad = torch.randn_like(inputs[0]) if backward else None
    arrays = [as_array(tensor) for tensor in inputs]
    expected = [exact(*arrays)] if grad is None else exact(as_array(grad), *arrays)
    calls = {name: step(function, inputs, grad) for name, function in functions.items()}
    errors = {
        name: max(map(relative_error, call() if backward else [call()], expected))
        for name, call in calls.items()
    }
    times = medians(calls, device=inputs[0].device, seconds=seconds, min_rounds=3)
    print(
        f"{label:<23}{str(inputs[0].dtype).removeprefix('torch.'):<9}"
        f"{format_seconds(times['PyTorch']):>9}{format_seconds(times['glu_ext']):>9}"
        f"{times['PyTorch'] / times['glu_ext']:>8.1f}x"
        f"{errors['PyTorch']:>11.1e}{errors['glu_ext']:>9.1e}",
        flush=True,
    )


def show(layer: list[Tensor], activation: str, device: str, seconds: float) -> None:
    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(function, gating=activation)

    gates = {"PyTorch": eager_gate(activation), "glu_ext": bound(glu_ext.gated)}
    mlps = {"PyTorch": eager_mlp(activation), "glu_ext": bound(glu_ext.gated_mlp)}
    x, w_gate, w_up, _ = layer
    halves, last = [F.linear(x, w_gate), F.linear(x, w_up)], [x[-1:], *layer[1:]]
    rows: list[tuple[str, dict[str, Function], Callable[..., Any], list[Tensor], bool]] = [
        ("gate forward", gates, reference.gated, halves, False),
        ("gate forward+backward", gates, reference.gated_backward, halves, True),
        ("MLP forward, 1 token", mlps, reference.gated_mlp, last, False),
        ("MLP forward", mlps, reference.gated_mlp, layer, False),
        ("MLP forward+backward", mlps, reference.gated_mlp_backward, layer, True),
    ]
    print(f"{'':32}{'time':^27}{'relative RMS error':>20}")
    print(f"{'':32}{'PyTorch':>9}{'glu_ext':>9}{'speed-up':>9}{'PyTorch':>11}{'glu_ext':>9}")
    for label, functions, exact, tensors, backward in rows:
        for dtype in (torch.float32, torch.bfloat16):
            inputs = [tensor.to(device, dtype) for tensor in tensors]
            compare(label, functions, bound(exact), inputs, backward=backward, seconds=seconds)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default=TEXT, help=f"cut at {MOST_TOKENS} tokens")
    parser.add_argument("--seconds", type=float, default=0.2, help="time for each row")
    args = parser.parse_args(argv)
    if not args.text.strip():
        parser.error("the text is empty; give a sentence, or leave it out")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"On {device}, with {glu_ext.build_info()}")
    print("Errors are against the float64 reference.")
    torch.manual_seed(0)
    for model in MODELS:
        print(f"\n{model.variant} in {model.name}", flush=True)
        try:
            layer = real_layer(model, args.text)
        except (ImportError, OSError) as error:
            cause = str(error).strip().partition("\n")[0]
            print(f"The model is not available (offline?), so these are RANDOM tensors: {cause}")
            layer = random_layer(model, min(len(args.text.split()), MOST_TOKENS))
        print(f"{len(layer[0])} tokens, {model.d_model} -> {model.d_ff}")
        show(layer, model.activation, device, args.seconds)


if __name__ == "__main__":
    main()
