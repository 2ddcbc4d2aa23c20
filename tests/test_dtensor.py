"""DTensor on two CPU ranks. Run as a script, this file is one rank."""

import traceback

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import two_ranks
from gate_checks import extras, randn, run, tensors_of
from torch.testing import assert_close

import glu_ext

pytestmark = [two_ranks.needs_gloo, pytest.mark.slow]

# A tensor is sharded along a dimension, or is one of these.
WHOLE, PARTIAL = "replicate", "partial"
# Each tensor's placement, the other arguments, and the placement that the result must keep.
CASES = {
    "columns": ({"gate": -1, "up": -1}, {}, -1),
    "rows": ({"gate": 0, "up": 0}, {"gating": "gelu"}, 0),
    "replicated": ({"gate": WHOLE, "up": WHOLE}, {}, WHOLE),
    "mixed": ({"gate": 0, "up": 1}, {}, None),
    "partial": ({"gate": PARTIAL, "up": PARTIAL}, {}, None),
    "packed_rows": ({"gate": 0}, {"layout": "gate_first"}, 0),
    "packed_columns": ({"gate": 1}, {"layout": "gate_first"}, None),
    "whole_pairs": ({"gate": 0}, {"layout": "interleaved", "dim": 0}, None),
    "pairs_split_between_ranks": ({"gate": 1}, {"layout": "interleaved"}, None),
    "sums_over_rows": (
        {"gate": 0, "up": 0, "gate_bias": WHOLE, "beta": WHOLE, "row_scale": 0},
        {},
        0,
    ),
    "sums_over_columns": ({"gate": 1, "up": 1, "up_bias": 0, "row_scale": WHOLE}, {}, 1),
    "whole_bias_on_columns": ({"gate": 1, "up": 1, "gate_bias": WHOLE}, {}, None),
}


def placement(kind, ndim):
    from torch.distributed.tensor import Partial, Replicate, Shard

    return (
        {WHOLE: Replicate(), PARTIAL: Partial()}[kind]
        if isinstance(kind, str)
        else Shard(kind % ndim)
    )


def distribute(x, kind, mesh):
    from torch.distributed.tensor import DTensor, distribute_tensor

    if kind == PARTIAL:
        return DTensor.from_local(x / 2, mesh, [placement(kind, x.ndim)])
    return distribute_tensor(x, mesh, [placement(kind, x.ndim)])


def check_gate(mesh, placements, options, kept):
    # Five rows, and five columns to a half: neither splits evenly.
    tensors = {"gate": randn(5, 10), "up": randn(5, 10), **extras((5, 10))}
    if options.get("dim") == 0:
        tensors["gate"] = randn(8, 10)
    call = {name: tensors[name] for name in placements} | options
    sharded = call | {k: distribute(x, placements[k], mesh) for k, x in tensors_of(call).items()}
    before = glu_ext._C.launches()
    inferred, got = glu_ext.gated(**sharded), run(**sharded)
    launches = glu_ext._C.launches() - before
    expected = run(**call)
    assert_close({name: x.full_tensor() for name, x in got.items()}, expected)
    assert_close(inferred.full_tensor(), expected["out"])
    if kept is not None:
        assert got["out"].placements == inferred.placements == (placement(kept, 2),)
        assert launches >= 3, "the kernels should run on the local shards"


def check_mlp(mesh):
    def eager(x, w_gate, w_up, w_down, b_down):
        return F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down, b_down)

    shapes = {"x": (3, 8), "w_gate": (12, 8), "w_up": (12, 8), "w_down": (8, 12), "b_down": (8,)}
    whole = {name: randn(*shape, scale=0.5).requires_grad_() for name, shape in shapes.items()}
    sharded = {
        name: distribute(x.detach(), kind, mesh).requires_grad_()
        for (name, x), kind in zip(whole.items(), (WHOLE, 0, 0, 1, WHOLE), strict=True)
    }
    expected, got = eager(**whole), glu_ext.gated_mlp(**sharded).full_tensor()
    (expected.square().sum() + got.square().sum()).backward()
    assert_close(got, expected)
    for name, x in whole.items():
        assert_close(sharded[name].grad.full_tensor(), x.grad)
    with torch.no_grad():
        assert_close(glu_ext.gated_mlp(**sharded).full_tensor(), expected)


def work(mesh):
    failures = {}
    for name in [*CASES, "mlp"]:
        torch.manual_seed(0)
        try:
            check_mlp(mesh) if name == "mlp" else check_gate(mesh, *CASES[name])
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
    dist.barrier()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return two_ranks.launch(__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [*CASES, "mlp"])
def test_two_ranks(failures, name):
    for rank in failures:
        assert rank[name] is None, rank[name]


if __name__ == "__main__":
    two_ranks.serve(work)
