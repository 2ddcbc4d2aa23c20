"""The portable kernels as built for aarch64, with NEON, run under qemu-user."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from gate_checks import DTYPES, assert_accurate, assert_same_bits, each_dtype, randn

from glu_ext.reference import ACTIVATIONS

ROOT = Path(__file__).parents[1]
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
ROWS, COLUMNS, TOKENS = 257, 257, 21
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    program = tmp_path_factory.mktemp("arm") / "driver"
    sources = sorted(ROOT.glob("csrc/cpu/*/*.cpp"))
    flags = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-static"]
    command = [COMPILER, *flags, "-DGLU_ISA=portable", ROOT / "tests/portable_driver.cpp", *sources]
    subprocess.run([*command, "-o", program], check=True)
    return program


@pytest.mark.slow
@each_dtype()
def test_kernels_meet_the_contract(driver, dtype):
    gate, up, grad = randn(3, ROWS, COLUMNS, dtype=dtype)
    if dtype.itemsize == 2:
        gate.view(-1)[:65536] = torch.arange(65536).to(torch.int16).view(dtype)
    given = torch.stack([gate, up, grad]).view(torch.uint8).numpy().tobytes()
    for activation in ACTIVATIONS:
        arguments = [str(DTYPES.index(dtype)), activation, str(ROWS), str(COLUMNS)]
        written = subprocess.check_output([EMULATOR, driver, *arguments], input=given)
        values = torch.frombuffer(bytearray(written[: -8 * ROWS]), dtype=dtype)
        sums = torch.frombuffer(bytearray(written[-8 * ROWS :]), dtype=torch.float64)
        count = gate.numel()
        staged, direct, product, shared = values.split(
            [3 * count, 3 * count, 4 * TOKENS * ROWS, 2 * count]
        )

        results = dict(zip(("out", "gate", "up"), staged.view(3, ROWS, COLUMNS), strict=True))
        assert_accurate(results, gate, up, grad=grad, gating=activation)
        assert_same_bits(direct, staged)
        products = list(zip(product.view(4, TOKENS, ROWS), (up.T, up.T, up, up), strict=True))
        (first, _), *others = products
        if dtype != torch.float64:  # for which that kernel's registers are too narrow
            exact = (grad[:TOKENS].double() @ up.double().T).to(dtype)
            torch.testing.assert_close(first, exact, atol=1e-4, rtol=torch.finfo(dtype).eps)
        for got, weight in others:
            exact = grad[:TOKENS].double() @ weight.double()
            terms = grad[:TOKENS].double().abs() @ weight.double().abs()
            allowed = (
                2 * torch.finfo(torch.float32).eps * terms + torch.finfo(dtype).eps * exact.abs()
            )
            assert ((got.double() - exact).abs() <= allowed).all()
        results = dict(zip(("out", "up"), shared.view(2, ROWS, COLUMNS), strict=True))
        results["gate"] = sums.to(dtype).view(ROWS, 1)
        assert_accurate(results, gate[:, :1], up, grad=grad, gating=activation)
