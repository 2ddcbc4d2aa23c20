"""Random forwards: whatever the patcher makes of one, it must go on computing the same."""

import importlib
import random

import pytest
from patching import assert_close, results, routes, twins, wide_input
from torch import nn

HEAD = """
import torch
import torch.nn.functional as F
from patching import MLP
"""
PROJECTIONS = [
    ["{g} = self.gate(x)", "{u} = self.up(x)"],
    ["{u}, {g} = self.up(x), self.gate(x)"],
    ["{g}, {u} = self.both(x).chunk(2, -1)"],
    ["{n} = self.both(x)", "{g}, {u} = {n}[..., 1::2], {n}[..., ::2]"],
]
ACTIVATIONS = [
    "{g} = self.act({g})",
    "{g} = F.gelu({g} * self.scale)",
    "{g} = {g} * torch.sigmoid(self.scale * {g})",
    "{g} = F.silu({g}, inplace=True)",
    "{g} = F.relu({g}) if self.flag else F.silu({g})",
]
PRODUCTS = ["{n} = {g} * {u}", "{n} = {u} * {g}", "{g} *= {u}\n{n} = {g}"]
# {v} and {w} are any variables.
DISTURBANCES = [
    "{v} = {w}",
    "{v}, {w} = {w}, {v}",
    "{v} = {w} + 1",
    "{v} = {v}.clamp(max=self.limit)",
    "{v} = {v}.clamp(-limit, limit)",
    "{v} = self.drop({v})",
    "{v} = self.overwrite({w})",
    "{v}.mul_(1.5)",
    "{v} *= 2",
    "kept.append({v})",
    "self.last = {v}",
    "limit = self.limit",
    "self.limit = 5 - self.limit",
    "self.flag = not self.flag",
    "x = x * 0.5",
    "x.add_(1)",
    "kept += [{v} * k for k in (1, 2)]",
    "peek = lambda: {v}",
    "kept.append(peek())",
    "if self.flag:\n    {v} = {w}",
    "if self.flag:\n    {v} = {v}.clamp(max=self.limit)",
    "if not self.flag:\n    kept.append({v})",
    "if self.flag:\n    limit = 1.5",
    "if self.training:\n    {v} = {v} * 2",
    "if x.sum() > 0:\n    {v} = {w}.tanh()",
    "if self.flag:\n    return {v}",
]
WRAPPERS = [None, None, "for _ in range(2):", "if x.ndim > 1:", "if self.scale > 0:"]


def random_class(name, rng):
    names = list("abcd")
    g, u = rng.sample(names, 2)
    lines = [*rng.choice(PROJECTIONS), rng.choice(ACTIVATIONS), rng.choice(PRODUCTS)]
    lines.append("{o} = self.down({n})")
    if len(lines) == 5 and rng.random() < 0.5 and "self.up" in lines[1]:
        lines[1], lines[2] = lines[2], lines[1]
    for _ in range(rng.randrange(4)):
        lines.insert(rng.randrange(len(lines) + 1), rng.choice(DISTURBANCES))
    fixed = {"g": g, "u": u, "n": rng.choice(names), "o": rng.choice(["y", *names])}
    text = "\n".join(
        line.format(v=rng.choice(names), w=rng.choice(names), **fixed) for line in lines
    )
    if wrapper := rng.choice(WRAPPERS):
        text = "\n    ".join([wrapper, *text.splitlines()])
    body = [
        "a, b, c, d = (x.repeat(1, 1, 2) * k for k in (1, 2, 3, 4))",
        "kept, limit, peek = [], 2.5, list",
        *text.splitlines(),
        f"return {fixed['o']}, kept, self.last, peek(), {rng.choice([*names, 'x', 'x', 'x', 'x'])}",
    ]
    return "\n        ".join([f"class {name}(MLP):\n    def forward(self, x):", *body]) + "\n"


def outcome(module, x):
    """The results, or None for one of the many random programs that can't run."""
    module.last = None
    try:
        return results(module, x)
    except RuntimeError:
        return None


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_random_forwards(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    sources = {f"Random{index}": random_class(f"Random{index}", rng) for index in range(100)}
    (tmp_path / f"random_mlps_{seed}.py").write_text(HEAD + "\n".join(sources.values()))
    monkeypatch.syspath_prepend(tmp_path)
    classes = vars(importlib.import_module(f"random_mlps_{seed}"))
    taken = []
    for name, source in sources.items():
        parts = {
            "both": nn.Linear(8, 32),
            "drop": nn.Dropout(0.3),
            "overwrite": nn.ELU(inplace=True),
        }
        module = classes[name](flag=rng.random() < 0.5, limit=2.0, scale=0.5, last=None, **parts)
        stock, patched, _ = twins(module.train(rng.random() < 0.5))
        for change in ({}, {"flag": not module.flag}, {"training": False}, {"limit": 1.0}):
            x = wide_input()
            for twin in (stock, patched):
                vars(twin).update(change)
            if (expected := outcome(stock, x)) is None:
                break
            with routes() as seen:
                got = outcome(patched, x)
            assert got is not None, source
            try:
                assert_close(got, expected)
            except AssertionError as error:
                raise AssertionError(source) from error
            taken += seen
    assert taken.count("mlp") > 10
    assert taken.count("gate") > 30
