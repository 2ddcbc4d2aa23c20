"""The cases of the wide sweeps: each a call of ours beside the same in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import glu_ext
from glu_ext import Gating, gated
from glu_ext._measure.baseline import Function, eager_gate, step

from .race import Race
from .tools import GPT_OSS, draw_weights, gated_by, randn

MODES = ["fwd", "train"]
SHAPE, ROW = (256, 1024), (1, 1024)
IMAGES = (8, 64, 32, 32)
swiglu = eager_gate("silu")

Draw = Callable[..., Tensor]
Pair = tuple[Function, Function]  # ours, plain


def run(
    race: Race,
    pair: Pair,
    inputs: Sequence[Tensor],
    elements: int | None = None,
    compiler: Callable[[Function], Function] | None = None,
) -> None:
    """Time both of ``pair``: as they are, or each through ``compiler``."""
    result = pair[0](*inputs).detach()
    grad = torch.randn_like(result) if race.mode == "train" else None
    ours, plain = map(compiler, pair) if compiler else pair
    peer, group = ("compile", "compiled wide") if compiler else ("eager", "wide")
    race.time(
        f"{inputs[0].device.type} {group}",
        {"ours": lambda: step(ours, inputs, grad), peer: lambda: step(plain, inputs, grad)},
        length=0.1,
        elements=result.numel() if elements is None else elements,
    )


def draw(device: str, dtype: str) -> Draw:
    return lambda *shape: randn(shape, dtype, device)


def layer_inputs(shape: Sequence[int], dtype: str, device: str) -> list[Tensor]:
    """``x`` and three weights, given tokens, d_model and d_ff."""
    x = randn(shape[:2], dtype, device, shape[1] ** -0.5)
    return [x, *draw_weights(shape[1:], dtype, device)]


# As users write them.
ACTIVATIONS = {
    **{
        name: eager_gate(name)
        for name in (
            "silu",
            "gelu",
            "gelu_tanh",
            "relu",
            "relu6",
            "leaky_relu",
            "sigmoid",
            "identity",
        )
    },
    "quick_gelu": lambda gate, up: _swish(gate, up, 1.702),
    "relu2": lambda gate, up: F.relu(gate).square() * up,
}


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


OPERANDS: dict[str, Callable[[Draw], Sequence[Tensor]]] = {
    "channels_last": lambda r: [channels_last(r(*IMAGES)) for _ in range(2)],
    "mixed_formats": lambda r: [channels_last(r(*IMAGES)), r(*IMAGES)],
    "transposed": lambda r: [r(*SHAPE).T, r(*SHAPE).T],
    "one_transposed": lambda r: [r(512, 512).T, r(512, 512)],
    "permuted_3d": lambda r: [r(16, 32, 512).transpose(0, 1) for _ in range(2)],
    "sliced_3d": lambda r: [r(16, 40, 600)[:, :32, :512] for _ in range(2)],
    "every_third": lambda r: [r(256, 3072)[:, ::3] for _ in range(2)],
    "narrow_halves": lambda r: r(50000, 8).chunk(2, -1),
    "unaligned": lambda r: [r(2**18 + 1)[1:] for _ in range(2)],
    "up_a_row": lambda r: [r(*SHAPE), r(*ROW)],
    "up_a_column": lambda r: [r(*SHAPE), r(256, 1)],
    "up_a_scalar": lambda r: [r(*SHAPE), r()],
    "gate_a_row": lambda r: [r(*ROW), r(*SHAPE)],
    "gate_a_column": lambda r: [r(256, 1), r(*SHAPE)],
    "gate_per_channel": lambda r: [r(8, 64, 1, 1), r(*IMAGES)],
    "gate_per_head": lambda r: [r(512, 8, 1), r(512, 8, 64)],
    "gate_per_four": lambda r: [r(256, 256, 1), r(256, 256, 4)],
    "gate_per_image": lambda r: [r(8, 64, 1, 1), channels_last(r(*IMAGES))],
    "gate_per_batch": lambda r: [r(1, 64, 512), r(8, 64, 512)],
    "gate_a_scalar": lambda r: [r(), r(*SHAPE)],
    "rows_of_20": lambda r: r(10000, 40).chunk(2, -1),
    "rows_of_100": lambda r: r(2500, 200).chunk(2, -1),
    "outer": lambda r: [r(256, 1), r(*ROW)],
    "up_in_fp16": lambda r: [r(*SHAPE), r(*SHAPE).half()],
}


def _swish(gate: Tensor, up: Tensor, beta: Tensor | float) -> Tensor:
    return gate * torch.sigmoid(beta * gate) * up


def _gpt_oss(gate: Tensor, up: Tensor) -> Tensor:
    return _swish(gate.clamp(max=7), up.clamp(-7, 7) + 1, 1.702)


def _softcaps(gate: Tensor, up: Tensor) -> Tensor:
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (4 * torch.tanh(up / 4))


_WITH_BETA: Pair = lambda g, u, beta: gated(g, u, beta=beta), _swish
# Each has the shapes of its further inputs, given rows and width.
OPTIONS: dict[str, tuple[Pair, Callable[[int, int], list[tuple[int, ...]]]]] = {
    "biases": (
        (
            lambda g, u, b, c: gated(g, u, gate_bias=b, up_bias=c),
            lambda g, u, b, c: swiglu(g + b, u + c),
        ),
        lambda rows, width: [(width,), (width,)],
    ),
    "row_scale": (
        (lambda g, u, s: gated(g, u, row_scale=s), lambda g, u, s: swiglu(g, u) * s),
        lambda rows, width: [(rows, 1)],
    ),
    "beta_per_channel": (_WITH_BETA, lambda rows, width: [(width,)]),
    "beta_scalar": (_WITH_BETA, lambda rows, width: [()]),
    "beta_number": ((partial(gated, beta=1.5), partial(_swish, beta=1.5)), lambda *_: []),
    "gpt_oss": ((gated_by(GPT_OSS), _gpt_oss), lambda *_: []),
    "softcaps": ((gated_by(Gating(gate_softcap=4, up_softcap=4)), _softcaps), lambda *_: []),
    "up_sigmoid": (
        (gated_by(Gating("relu", up_activation="sigmoid")), lambda g, u: g.relu() * u.sigmoid()),
        lambda *_: [],
    ),
}


def _halves(activation: str) -> Function:
    eager = eager_gate(activation)
    return lambda x: eager(*x.chunk(2, -1))


ON_CHANNELS: Pair = partial(glu_ext.glu, layout="gate_last", dim=1), partial(F.glu, dim=1)
PACKED: dict[str, Pair] = {
    "silu_and_mul": (glu_ext.silu_and_mul, _halves("silu")),
    "gelu_and_mul": (glu_ext.gelu_and_mul, _halves("gelu")),
    "gelu_tanh_and_mul": (glu_ext.gelu_tanh_and_mul, _halves("gelu_tanh")),
    "F.glu": (lambda x: glu_ext.glu(x, layout="gate_last"), F.glu),
    "interleaved": (
        lambda x: gated(x, layout="interleaved"),
        lambda x: swiglu(x[:, ::2], x[:, 1::2]),
    ),
}
SEPARATE: dict[str, Pair] = {
    "swiglu": (glu_ext.swiglu, swiglu),
    "geglu": (glu_ext.geglu, eager_gate("gelu")),
    "reglu": (glu_ext.reglu, eager_gate("relu")),
    "glu": (glu_ext.glu, eager_gate("sigmoid")),
    "bilinear": (glu_ext.bilinear, eager_gate("identity")),
}
