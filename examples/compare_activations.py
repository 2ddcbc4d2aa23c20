"""Trains one small byte-level language model with nine feed-forward layers, and compares them.

All have the same number of parameters and see the same batches. Needs matplotlib and tqdm.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sysconfig
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

from glu_ext.nn import GatedMLP, TransformerBlock, init_weights

PLAIN = {"ReLU": nn.ReLU, "LeakyReLU": nn.LeakyReLU, "GELU": nn.GELU, "Swish": nn.SiLU}
GATED = {
    "GLU": "sigmoid",
    "Bilinear": "identity",
    "ReGLU": "relu",
    "GEGLU": "gelu",
    "SwiGLU": "silu",
}
VOCABULARY = 256
HEADS = 4
HELD_OUT_WINDOWS = 1024  # at most; spread evenly over the last tenth of the text


def feed_forward(variant: str, width: int) -> nn.Module:
    """Two matrices of 4 × width², or three of 8/3 × width²."""
    if variant in GATED:
        return GatedMLP(width, 8 * width // 3, gating=GATED[variant])
    return nn.Sequential(
        nn.Linear(width, 4 * width, bias=False),
        PLAIN[variant](),
        nn.Linear(4 * width, width, bias=False),
    )


def language_model(variant: str, width: int, layers: int, seed: int) -> nn.Module:
    blocks = [
        TransformerBlock(
            width, HEADS, causal=True, rope_theta=1e4, mlp=feed_forward(variant, width)
        )
        for _ in range(layers)
    ]
    head = nn.Linear(width, VOCABULARY, bias=False)
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.RMSNorm(width, 1e-6), head)
    torch.manual_seed(seed)
    init_weights(model)
    return model


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def learning_rate(step: int, steps: int, peak: float) -> float:
    """A linear warm-up over a tenth of the steps, then a cosine down to a tenth of the peak."""
    warm_up = max(1, steps // 10)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    return peak * (0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / (steps - warm_up)))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    matrices = [p for p in model.parameters() if p.ndim > 1]
    factors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": factors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, windows: Tensor, rate: float
) -> float:
    for group in optimizer.param_groups:
        group["lr"] = rate
    loss = next_byte_loss(model, windows)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()  # this waits for a GPU, so the step can be timed


@torch.no_grad()
def held_out_loss(model: nn.Module, windows: Tensor) -> float:
    total = sum(next_byte_loss(model, part).item() * len(part) for part in windows.split(64))
    return total / len(windows)


def kept_bytes(model: nn.Module, windows: Tensor) -> int:
    """What a forward pass keeps for backward, parameters aside."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        next_byte_loss(model, windows)
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    saved.clear()
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


@dataclass
class Result:
    losses: list[float] = field(default_factory=list)  # one per seed
    seconds: list[float] = field(default_factory=list)  # one per step
    parameters: int = 0
    kept: int = 0

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)

    @property
    def spread(self) -> float:
        return torch.tensor(self.losses).std().item() if len(self.losses) > 1 else 0.0

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.seconds)


def compare(text: bytes, args: argparse.Namespace) -> dict[str, Result]:
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    split, window = len(data) - len(data) // 10, args.context + 1
    training = data[:split].unfold(0, window, 1)
    stride = max(args.context, math.ceil((len(data) - split) / HELD_OUT_WINDOWS))
    held_out = data[split:].unfold(0, window, stride).to(args.device, torch.long)

    results = {variant: Result() for variant in (*PLAIN, *GATED)}
    for seed in range(args.seeds):
        models = {v: language_model(v, args.width, args.layers, seed) for v in results}
        optimizers = {v: make_optimizer(model.to(args.device)) for v, model in models.items()}
        generator = torch.Generator().manual_seed(seed)
        progress = tqdm(range(args.steps), f"seed {seed + 1} of {args.seeds}", unit="step")
        for step in progress:
            starts = torch.randint(len(training), (args.batch,), generator=generator)
            windows = training[starts].to(args.device, torch.long)
            rate = learning_rate(step, args.steps, args.lr)
            # The models take turns, so that a busy machine slows them all alike.
            for variant, model in models.items():
                start = time.perf_counter()
                loss = train_step(model, optimizers[variant], windows, rate)
                results[variant].seconds.append(time.perf_counter() - start)
            progress.set_postfix({f"{variant} loss": f"{loss:.3f}"}, refresh=False)
        for variant, model in models.items():
            results[variant].losses.append(held_out_loss(model, held_out))
            results[variant].parameters = sum(p.numel() for p in model.parameters())
            results[variant].kept = kept_bytes(model, windows)
    return results


def print_table(results: dict[str, Result], seeds: int) -> None:
    print(f"{'':10}{'parameters':>12}{'held-out loss':>17}{'ms per step':>13}{'MB kept':>10}")
    for variant, result in results.items():
        loss = f"{result.loss:.3f}" + (f" ± {result.spread:.3f}" if seeds > 1 else "")
        print(
            f"{variant:10}{result.parameters:12,}{loss:>17}"
            f"{result.milliseconds:13.1f}{result.kept / 1e6:10.1f}"
        )
    print("Loss is in nats per byte. MB kept is what a step keeps for backward, weights aside.")
    if seeds > 1:
        print(
            f"± is the standard deviation over {seeds} seeds. Distrust a gap under three times it."
        )
    else:
        print("One seed can't tell a difference from noise: use --seeds 3 or more.")


def plot(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    loss, seconds, memory = figure.subplots(1, 3, sharey=True)
    for variant, result in results.items():
        color = "C0" if variant in GATED else "gray"
        loss.errorbar(result.loss, variant, xerr=result.spread, fmt="o", color=color, capsize=3)
        seconds.barh(variant, result.milliseconds, color=color)
        memory.barh(variant, result.kept / 1e6, color=color)
    loss.set_xlabel("held-out loss (nats per byte)")
    seconds.set_xlabel("ms per step")
    memory.set_xlabel("MB kept for backward")
    loss.invert_yaxis()
    figure.savefig(path)


def read_text(path: Path | None, context: int) -> bytes:
    if path is None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        text = b"".join(file.read_bytes() for file in files)
    else:
        try:
            text = path.read_text(encoding="utf-8-sig").encode()
        except OSError as error:
            raise ValueError(f"can't read {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from None
    name, needed = path or "the standard library's source", 10 * (context + 1)
    if not text.strip():
        raise ValueError(f"{name} is empty; give a text of at least {needed:,} bytes")
    if b"\0" in text:
        raise ValueError(f"{name} is not UTF-8 text, as it has NUL bytes; save it as UTF-8")
    if len(text) < needed:
        raise ValueError(f"{name} has {len(text):,} bytes; --context {context} needs {needed:,}")
    return text


def main(argv: list[str] | None = None) -> dict[str, Result]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a UTF-8 file; without one, Python's standard library")
    add("--seeds", type=int, default=1, help="runs of each model")
    add("--steps", type=int, default=1400, help="training steps per run")
    add("--width", type=int, default=96, help="d_model, a multiple of 24")
    add("--layers", type=int, default=2, help="Transformer blocks")
    add("--context", type=int, default=64, help="bytes per sequence")
    add("--batch", type=int, default=16, help="sequences per step")
    add("--lr", type=float, default=3e-3, help="peak learning rate")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where to train")
    add("--plot", type=Path, default="compare_activations.png", help="a .png, .svg or .pdf file")
    args = parser.parse_args(argv)
    for name in ("seeds", "steps", "width", "layers", "context", "batch", "lr"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name} must be positive and finite, got {getattr(args, name)}")
    if args.width % 24:
        parser.error(f"--width must be a multiple of 24 for equal parameters, got {args.width}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a CUDA card and a PyTorch built for it")
    if args.plot.suffix not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir():
        parser.error(f"--plot must be a .png, .svg or .pdf in an existing folder, got {args.plot}")
    try:
        text = read_text(args.text, args.context)
    except ValueError as error:
        parser.error(str(error))

    passes = args.steps * args.batch * args.context / (0.9 * len(text))
    print(f"{len(text):,} bytes of text; each model makes {passes:.2f} passes over nine tenths")
    results = compare(text, args)
    print_table(results, args.seeds)
    plot(results, args.plot)
    print(f"Wrote {args.plot}")
    return results


if __name__ == "__main__":
    main()
