"""What earlier releases wrote still opens whole.

stored/pickle-1.pt is `torch.save` of a dict, by commit 24c0085: a model in float64, its state dict,
an input and the output. stored/pickle-1-linears.pt has the same keys, for a model that was patched
with ``linears=True`` and ``skip="0.down"``.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from patching import routes
from products import forced, recorded
from torch.testing import assert_close

import glu_ext

PICKLE = Path(__file__).parent / "stored" / "pickle-1.pt"


def test_a_whole_pickle_of_format_1():
    stored = torch.load(PICKLE, weights_only=False)
    model = stored["model"]
    assert [type(part).__name__ for part in model] == [
        *("Separate", "Packed", "GatedMLP", "SwiGLUFFN", "GEGLUFFN"),
        *("TransformerBlock", "Linear", "Gate"),
    ]
    assert model[2].gating == glu_ext.Gating("silu", beta=1.5, up_limit=2)
    assert_close(model.state_dict(), stored["state_dict"], rtol=0, atol=0)
    assert_close(model(stored["x"]), stored["y"])
    with routes() as seen:
        model[:2](stored["x"])
    assert seen == ["mlp", "mlp"]


def test_a_patched_module_of_format_1_keeps_its_recompute():
    separate, packed, *_ = torch.load(PICKLE, weights_only=False)["model"]

    def keeps_its_branches(module):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), print):
            module(torch.ones(7, 4, dtype=torch.float64))
        return (7, 6) in shapes or (7, 12) in shapes

    assert keeps_its_branches(separate) and not keeps_its_branches(packed)


def test_a_pickle_keeps_its_linears_and_its_skips():
    stored = torch.load(PICKLE.with_stem("pickle-1-linears"), weights_only=False)
    model = stored["model"]
    assert_close(model.state_dict(), stored["state_dict"], rtol=0, atol=0)
    with torch.no_grad(), forced("many_tokens"), recorded() as products:
        assert_close(model(stored["x"]), stored["y"])
    assert products.routes == ["many_tokens", "many_tokens", "library", "many_tokens"]


@pytest.mark.slow
def test_a_pickle_opens_in_a_process_that_has_not_imported_glu_ext():
    script = (
        f"import sys, torch; sys.path[:0] = {[str(Path(glu_ext.__file__).parents[1])]}\n"
        f"stored = torch.load({str(PICKLE)!r}, weights_only=False)\n"
        "torch.testing.assert_close(stored['model'](stored['x']), stored['y'])\n"
        "import glu_ext; assert glu_ext.patch(stored['model']).patched == ['0', '1']"
    )
    subprocess.run([sys.executable, "-c", script], cwd=PICKLE.parents[1], check=True)
