"""Shows what was built, checks it against the reference, and times it beside eager PyTorch."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator

import torch

from . import build_info, gated, gated_mlp
from ._measure.baseline import Function, eager_gate, eager_mlp, step
from ._measure.self_check import DTYPES, check_gate, check_mlp
from ._measure.timing import format_seconds, medians
from ._runtime.extension import has_kernels

# Rows and width of the gate; tokens, d_model and d_ff of the MLP.
GATE_SHAPES = {"cpu": [(1, 11008), (512, 3072)], "cuda": [(1, 11008), (4096, 11008)]}
MLP_SHAPES = {
    "cpu": [(1, 1024, 2816), (128, 1024, 2816)],
    "cuda": [(1, 4096, 14336), (8192, 768, 3072)],
}
SECONDS_PER_CELL = 0.05


def _describe_build() -> None:
    info = build_info()
    cpu = f"{info.cpu_isa} (of {', '.join(info.cpu_isas)})" if info.cpu_isa else "not built"
    cuda = ", ".join(info.cuda_archs) or "not built"
    routes = f" (MLP routes: {', '.join(info.cuda_routes)})" if info.cuda_routes else ""
    print(f"glu_ext with PyTorch {torch.__version__}")
    print(f"CPU kernels:  {cpu}")
    print(f"CUDA kernels: {cuda}{routes}")


def _describe_device(device: str) -> None:
    threads = torch.get_num_threads()
    name = torch.cuda.get_device_name(device) if device != "cpu" else f"threads: {threads}"
    backend = "native kernels" if has_kernels(torch.device(device)) else "the slower torch back end"
    print(f"\n{device} ({name}), on {backend}")


def _check(device: str) -> bool:
    passed = True
    for what, check in (("gate", check_gate), ("MLP", check_mlp)):
        errors = {f"{case} in {dtype}": e for dtype in DTYPES for case, e in check(device, dtype)}
        wrong = {case: error for case, error in errors.items() if not error <= 1}
        for case, error in wrong.items():
            print(f"  {what}: MISMATCH for {case}: {error:.3g} times the allowed error")
        if not wrong:
            print(f"  {what}: all {len(errors)} cases match the reference, forward and backward")
        passed = passed and not wrong
    return passed


def _speed_cases(kind: str) -> Iterator[tuple[str, Function, Function, list[tuple[int, int]]]]:
    for rows, width in GATE_SHAPES[kind]:
        yield f"SwiGLU {rows} x {width}", gated, eager_gate("silu"), [(rows, width)] * 2
    for tokens, d_model, d_ff in MLP_SHAPES[kind]:
        shapes = [(tokens, d_model), (d_ff, d_model), (d_ff, d_model), (d_model, d_ff)]
        yield f"MLP {tokens} x {d_model} -> {d_ff}", gated_mlp, eager_mlp("silu"), shapes


def _show_speed(device: str) -> None:
    print(f"  {'time, and speed-up over eager':<35}{'forward':>17}{'forward + backward':>21}")
    for name, ours, eager, shapes in _speed_cases(torch.device(device).type):
        drawn = [torch.randn(shape, device=device) for shape in shapes]
        drawn[1:] = [tensor * tensor.shape[1] ** -0.5 for tensor in drawn[1:]]
        for dtype in DTYPES[:2]:
            inputs = [tensor.to(getattr(torch, dtype)) for tensor in drawn]
            cells = []
            for grad in (None, inputs[0].flip(1)):
                calls = {"ours": step(ours, inputs, grad), "eager": step(eager, inputs, grad)}
                times = medians(calls, device=device, seconds=SECONDS_PER_CELL, min_rounds=3)
                cells.append(
                    f"{format_seconds(times['ours'])} {times['eager'] / times['ours']:5.1f}x"
                )
            print(f"  {name:<26}{dtype:<9}{cells[0]:>17}{cells[1]:>21}", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m glu_ext", description=__doc__)
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="instead, report what patching gains on a transformers model (hub name or folder)",
    )
    name = parser.parse_args(argv).model
    if name is not None:
        from ._measure import model_report

        return model_report.main(name)

    _describe_build()
    passed = True
    for device in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        _describe_device(device)
        if _check(device):
            _show_speed(device)
        else:
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
