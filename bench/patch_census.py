"""Counts the gated MLP classes of the installed transformers that `glu_ext.patch` takes.

    python -m bench.patch_census [--verbose] [FAMILY ...]

Each class that could be an MLP is built from a shrunken config and run. Whether it is gated is
judged from the operators that it executes, with no help from the patcher. It counts as patched
if a fused call then really runs, and outputs and gradients stay the same in float64.
"""

from __future__ import annotations

import argparse
import ast
import copy
import importlib
import inspect
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import glu_ext
from glu_ext.nn import _watch

WIDTH, HIDDEN, EXPERTS, TOKENS = 32, 48, 4, 16
NOISE = 1e-12  # some gradients, such as that of a key's bias, are nothing but rounding
FUSED = ("whole MLP", "gate only")
CANDIDATE = re.compile(
    r"MLP|Mlp|FFN|Ffn|FeedForward|GLU|Glu|GatedAct|GatedACT|GatedLinear|Expert|Mo[Ee]$"
    r"|Merger|Projector|Adapter|Intermediate"
)
SIZES = {
    r"(^|_)n(um)?_.*experts$|^num_experts$": EXPERTS,
    r"per_tok|top_?k$|shared_experts$": 2,
    r"intermediate|ffn|d_ff|ff_dim|dim_ff|mlp_(dim|size)|hidden_(features|dim)$|inner": HIDDEN,
    r"hidden_size$|d_model$|_dim$|^dim(_in|_out)?$|(in|out)(put)?_(size|features)$|channels": WIDTH,
}
MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
PIECES = ("split", "split_with_sizes", "slice", "select", "unbind")


class GateSpotter(TorchDispatchMode):
    """Notes the modules that multiply two projections of one input, element by element.

    Each tensor carries labels (input, product, piece) of the matrix products that it stems from.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.labels: dict[Tensor, frozenset[tuple[Any, ...]]] = {}
        self.running: list[nn.Module] = []
        self.gated: list[nn.Module] = []
        for module in model.modules():
            if list(module.parameters()):
                module.register_forward_pre_hook(lambda m, _: self.running.append(m))
                module.register_forward_hook(lambda *_: self.running.pop() and None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__.rstrip("_")
        inputs = [a for a in tree_leaves(args) if isinstance(a, Tensor)]
        labels = [self.labels.get(tensor, frozenset()) for tensor in inputs]
        merged = frozenset().union(*labels)
        if (
            name == "mul"
            and len(inputs) == 2
            and inputs[0].shape == inputs[1].shape == result.shape
        ):
            origins = [{label[0] for label in side} for side in labels]
            apart = not labels[0] & labels[1] and result.shape[-1:] > (EXPERTS,)
            if apart and origins[0] & origins[1]:
                self.gated += self.running[-1:]
        if name in MATRIX_PRODUCTS:
            merged = frozenset({(merged, len(self.labels), ())})
        for index, out in enumerate(tree_leaves(result)):
            if isinstance(out, Tensor) and out.is_floating_point():
                piece = (index, repr(args[1:])) if name in PIECES else ()
                self.labels[out] = frozenset((a, b, c + piece) for a, b, c in merged)
        return result


class FusedCalls:
    """A watcher that collects the layers whose fused code ran."""

    def __init__(self) -> None:
        self.layers: set[nn.Module] = set()
        self.whole: set[nn.Module] = set()

    def see_gate(self, layer: nn.Module, *_: Any, **__: Any) -> None:
        self.layers.add(layer)

    def see_mlp(self, layer: nn.Module, *_: Any) -> None:
        self.layers.add(layer)
        self.whole.add(layer)


def size_for(name: str) -> int | None:
    return next((size for pattern, size in SIZES.items() if re.search(pattern, name)), None)


def shrink(config: Any) -> Any:
    for name, value in vars(config).items():
        size = size_for(name)
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif size and (type(value) is int or (value is None and "head" not in name)):
            vars(config)[name] = size
        elif size and isinstance(value, list) and all(type(item) is int for item in value):
            vars(config)[name] = [size] * len(value)
    return config


def configs_of(module: Any) -> list[Any]:
    configs = []
    for kind in vars(module).values():
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedConfig):
            with suppress(Exception):
                config = shrink(kind())
                inner = vars(config).values()
                configs += [
                    config,
                    *(c for c in inner if isinstance(c, transformers.PreTrainedConfig)),
                ]
    return configs


def guess_argument(name: str, config: Any) -> Any:
    if "config" in name:
        return copy.deepcopy(config)
    if "act" in name.split("_") or "activation" in name:
        return "silu"
    if "limit" in name:
        return 7.0
    return size_for(name) or (WIDTH if re.search("size|dim", name) else int(name.startswith("num")))


def required(function: Any) -> list[str]:
    """Its parameters without a default, and those whose default of None tends not to do."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    needed = re.compile("rout|layer_idx|intermediate_size|block")
    return [p.name for p in named if p.default is p.empty or needed.search(p.name)]


def guess_inputs(module: nn.Module) -> Iterator[list[Any]]:
    first = next((m for m in module.modules() if isinstance(m, nn.Linear)), None)
    widths = dict.fromkeys((WIDTH, first.in_features if first else WIDTH, WIDTH // 4))
    leads = ((TOKENS,), (1, TOKENS), (1, 4, 4))
    for width, lead, layer in itertools.product(widths, leads, (0, None)):
        inputs = []
        for name in required(type(module).forward):
            if re.search("index|indices", name):
                inputs.append(torch.rand(TOKENS, EXPERTS).argsort()[:, :2])
            elif re.search("weights|gammas", name):
                inputs.append(torch.rand(*lead, 2))
            else:
                inputs.append(layer if name == "layer_idx" else torch.randn(*lead, width))
        yield inputs


def instances(kind: type, configs: list[Any]) -> Iterator[tuple[nn.Module, list[Any]]]:
    """Small instances of ``kind``, each with inputs that it accepts."""
    for config in configs:
        with suppress(Exception):
            arguments = {name: guess_argument(name, config) for name in required(kind.__init__)}
            with torch.device("meta"):
                if sum(p.numel() for p in kind(**arguments).parameters()) > 5e6:
                    continue
            module = kind(**arguments).double().eval()
            for parameter in module.parameters():
                nn.init.normal_(parameter, std=WIDTH**-0.5)
            for inputs in guess_inputs(module):
                with suppress(Exception):
                    module(*copy.deepcopy(inputs))
                    yield module, inputs
                    break


def results(module: nn.Module, inputs: list[Any], scale: float) -> list[Tensor]:
    """Outputs and gradients, with the first input scaled."""
    torch.manual_seed(0)
    x = (inputs[0] * scale).requires_grad_()
    outputs = [t for t in tree_leaves(module(x.clone(), *inputs[1:])) if isinstance(t, Tensor)]
    loss = sum((out * torch.randn_like(out)).sum() for out in outputs if out.requires_grad)
    wanted = [x, *(p for p in module.parameters() if p.requires_grad)]
    return [*outputs, *torch.autograd.grad(loss, wanted, materialize_grads=True)]


def set_experts(module: nn.Module, implementation: str) -> None:
    for part in module.modules():
        if hasattr(part, "has_gate"):
            part.config._experts_implementation = implementation


def examine(module: nn.Module, inputs: list[Any]) -> Iterator[tuple[str, str]]:
    """(class, verdict) for each gated module within ``module``, and for any wrong patch."""
    spied, patched = copy.deepcopy(module), copy.deepcopy(module)
    with GateSpotter(spied) as spotter, torch.no_grad():
        spied(*copy.deepcopy(inputs))
    report = glu_ext.patch(patched)
    calls, right = FusedCalls(), True
    _watch.watchers.append(calls)
    for implementation, scale in itertools.product(("eager", "batched_mm"), (1.0, 30.0)):
        set_experts(module, implementation)
        set_experts(patched, implementation)
        if report.patched:
            pairs = zip(
                results(patched, inputs, scale), results(module, inputs, scale), strict=True
            )
            right &= all((a - b).abs().max() <= 1e-5 * b.abs().max() + NOISE for a, b in pairs)
    _watch.watchers.remove(calls)
    if not right:
        yield type(module).__name__, "WRONG"
    for name, part in spied.named_modules():
        if part in spotter.gated:
            twin = patched.get_submodule(name)
            own = [twin, *(m for m in twin.children() if not list(m.parameters()))]
            verdict = f"missed: {report.skipped.get(name, 'not recognised')}"
            if calls.layers.intersection(own):
                verdict = "whole MLP" if twin in calls.whole else "gate only"
            yield type(part).__name__, verdict


def census(families: list[str]) -> tuple[dict[str, str], list[str]]:
    """Each gated class's verdict, and the candidates that could not be built or run."""
    verdicts: dict[str, str] = {}
    unbuilt = []
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if families and file.parent.name not in families:
            continue
        classes = [n for n in ast.parse(file.read_bytes()).body if isinstance(n, ast.ClassDef)]
        names = [node.name for node in classes if CANDIDATE.search(node.name)]
        try:
            module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
        except ImportError:
            unbuilt += names
            continue
        configs = configs_of(module) if names else []
        for name in names:
            kind = getattr(module, name)
            if not issubclass(kind, nn.Module) or issubclass(kind, transformers.PreTrainedModel):
                continue
            torch.manual_seed(0)
            built = next(instances(kind, configs), None)
            if built is None:
                unbuilt.append(name)
            for found, verdict in examine(*built) if built else ():
                if verdicts.get(found, FUSED[0]) in FUSED or verdict == "WRONG":
                    verdicts[found] = verdict  # a class keeps its worst verdict
    return verdicts, [name for name in unbuilt if name not in verdicts]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", help="such as llama; by default all")
    parser.add_argument("--verbose", action="store_true", help="list every class")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_default_dtype(torch.float64)
    verdicts, unbuilt = census(options.families)
    if not verdicts:
        parser.error("found no gated class in those families")
    for name, verdict in verdicts.items():
        if options.verbose or verdict not in FUSED:
            print(f"{name}: {verdict}")
    if options.verbose:
        print("not built:", *unbuilt)
    whole, gate, wrong = map(list(verdicts.values()).count, (*FUSED, "WRONG"))
    print(
        f"transformers {transformers.__version__}: {whole + gate} of {len(verdicts)} gated classes "
        f"patched ({(whole + gate) / len(verdicts):.1%}; {whole} whole, {gate} gate only), "
        f"{wrong} wrongly. {len(unbuilt)} other candidates, gated or not, could not be built."
    )
    return int(wrong > 0)


if __name__ == "__main__":
    raise SystemExit(main())
