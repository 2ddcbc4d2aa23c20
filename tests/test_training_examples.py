import importlib.util
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

TINY = ["--width=24", "--layers=1", "--context=8", "--batch=8"]
TEXT = "A naïve café sells “crème” by the jar.\n" * 40


def load(name):
    path = Path(__file__).parents[1] / "examples" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"example_{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def variants():
    return load("variants")


@pytest.fixture(scope="module")
def compare():
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    return load("compare_activations")


def randomized(module):
    for parameter in module.double().parameters():
        nn.init.normal_(parameter)
    return module, {name: p.detach().numpy() for name, p in module.named_parameters()}


def test_every_variant_trains(variants):
    losses = variants.main(steps=30)
    assert len(losses) == 10
    assert all(curve[-1] < 0.9 * curve[0] for curve in losses.values())


def test_activations_start_as_they_say(variants):
    x = torch.linspace(-6, 6, 64).view(8, 8)
    torch.testing.assert_close(variants.ACON(8)(x), F.silu(x))
    torch.testing.assert_close(variants.DynamicReLU(8)(x), F.relu(x))
    torch.testing.assert_close(variants.PAU()(x), F.silu(x), rtol=0, atol=0.02)


def test_acon_is_a_smooth_maximum_of_two_lines(variants):
    (acon, p), x = randomized(variants.ACON(8)), np.random.randn(5, 8)
    lines = np.stack([p["p1"] * x, p["p2"] * x])
    expected = np.average(lines, 0, np.exp(p["beta"] * lines))
    np.testing.assert_allclose(acon(torch.tensor(x)).detach(), expected)


def test_dynamic_relu_is_the_larger_of_two_lines(variants):
    (unit, p), x = randomized(variants.DynamicReLU(8, 2)), np.random.randn(5, 8)
    squeezed = np.maximum(x @ p["squeeze.weight"].T + p["squeeze.bias"], 0)
    shifts = np.tanh((squeezed @ p["excite.weight"].T + p["excite.bias"]) / 2).reshape(5, 4, 8)
    lines = (np.array([[1], [0]]) + shifts[:, :2]) * x[:, None] + 0.5 * shifts[:, 2:]
    np.testing.assert_allclose(unit(torch.tensor(x)).detach(), lines.max(1), atol=1e-12)


def test_pau_is_a_ratio_of_polynomials(variants):
    (pau, p), x = randomized(variants.PAU()), np.random.randn(5, 8)
    value = np.polynomial.polynomial.polyval
    expected = value(x, p["numerator"]) / (1 + abs(value(x, [0, *p["denominator"]])))
    np.testing.assert_allclose(pau(torch.tensor(x)).detach(), expected)


def test_comparison_from_end_to_end(compare, device, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    plot = tmp_path / "plot.png"
    options = ["--steps=15", "--seeds=2", "--lr=0.02", f"--plot={plot}", f"--device={device}"]
    results = compare.main([str(tmp_path / "text.txt"), *TINY, *options])
    assert " ".join(results) == "ReLU LeakyReLU GELU Swish GLU Bilinear ReGLU GEGLU SwiGLU"
    assert len({result.parameters for result in results.values()}) == 1
    losses = [loss for result in results.values() for loss in result.losses]
    assert len(set(losses)) == 18 and max(losses) < 0.7 * math.log(256)
    assert results["ReLU"].kept < results["GELU"].kept
    out, err = capsys.readouterr()
    assert f"{np.mean(losses[-2:]):.3f} ± {np.std(losses[-2:], ddof=1):.3f}" in out
    assert "15/15" in err and plot.read_bytes().startswith(b"\x89PNG")


def test_held_out_text_is_not_trained_on(compare, tmp_path):
    (tmp_path / "text.txt").write_text("ab" * 450 + "cd" * 50)
    options = ["--steps=10", "--lr=0.02", f"--plot={tmp_path / 'plot.svg'}"]
    results = compare.main([str(tmp_path / "text.txt"), *TINY, *options])
    assert min(result.loss for result in results.values()) > 4  # on "abab" it is under 2


def test_learning_rate_warms_up_and_decays(compare):
    rates = [compare.learning_rate(step, 100, 2.0) for step in (0, 9, 10, 55, 99)]
    assert rates == pytest.approx([0.2, 2, 2, 1.1, 0.2], abs=1e-3)


def test_default_text_is_python_source(compare):
    assert compare.read_text(None, 64).count(b"def ") > 1000


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_text_reads_the_same_however_it_was_saved(compare, tmp_path, encoding, newline):
    (tmp_path / "text.txt").write_text(TEXT, encoding=encoding, newline=newline)
    assert compare.read_text(tmp_path / "text.txt", 8) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "text.txt: No such file"),
        (b"", [], "text.txt is empty"),
        (b" \n" * 999, [], "text.txt is empty"),
        (b"brief", [], "has 5 bytes; --context 8 needs 90"),
        (TEXT.encode("cp1252"), [], "save it as UTF-8"),
        (TEXT.encode("utf-16"), [], "save it as UTF-8"),
        (("plain " * 99).encode("utf-16-le"), [], "save it as UTF-8"),
        (TEXT.encode(), ["--seeds=0"], "--seeds must be positive"),
        (TEXT.encode(), ["--width=64"], "multiple of 24"),
        (TEXT.encode(), ["--plot=missing/plot.png"], "existing folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_stops_before_training(compare, tmp_path, capsys, content, options, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        compare.main([str(tmp_path / "text.txt"), *TINY, *options])
    assert message in capsys.readouterr().err
