"""DDP, FSDP2 and tensor parallelism on two CPU ranks. Run as a script, this file is one rank."""

import copy
import itertools
import traceback

import pytest
import torch
import torch.distributed as dist
import two_ranks
from patching import assert_close, linear_calls, routes
from torch import nn

import glu_ext

pytestmark = [two_ranks.needs_gloo, pytest.mark.slow]


class Eager(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(8, 16), nn.Linear(8, 16)
        self.down_proj, self.act_fn = nn.Linear(16, 8), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Tiled(nn.Sequential):
    def forward(self, x):
        return torch.cat([nn.Sequential.forward(self, tile) for tile in x.chunk(2)])


def ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model, mesh, kinds=(Eager, glu_ext.nn.GatedMLP)):
    from torch.distributed.fsdp import fully_shard

    for module in model.modules():
        if isinstance(module, kinds):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh, local=True):
    from torch.distributed.tensor import parallel

    columns = parallel.ColwiseParallel(use_local_output=local)
    plan = {"*.gate_proj": columns, "*.up_proj": columns, "*.down_proj": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


# How to spread a model, and the route that must then run.
SCHEMES = {
    "ddp": (ddp, "mlp"),
    "fsdp": (fsdp, "mlp"),
    "fsdp_root_only": (lambda model, mesh: fsdp(model, mesh, ()), "mlp"),
    "fsdp_per_linear": (lambda model, mesh: fsdp(model, mesh, nn.Linear), "gate"),
    "tensor_parallel": (tensor_parallel, "gate"),
    "tensor_parallel_dtensors": (lambda model, mesh: tensor_parallel(model, mesh, False), "gate"),
}
SUBJECTS = ["patched_before", "patched_after", "recompute", "module", "module_recompute"]
SUBJECTS += ["linears"]
CASES = list(itertools.product(SCHEMES, SUBJECTS))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(model, x):
    """Two steps' outputs and gradients, the collectives, and how often each gradient arrived."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    found, arrivals = [], []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: arrivals.append(name))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        for _ in range(2):
            optimizer.zero_grad()
            leaf = x.clone().requires_grad_()
            out = model(leaf)
            out.square().mean().backward()
            found += [out, leaf.grad, *(parameter.grad for parameter in model.parameters())]
            optimizer.step()
        with torch.no_grad():
            found.append(model(x))
    events = [event for event in profile.function_events if event.name.startswith("c10d::")]
    collectives = sorted((event.name, event.input_shapes) for event in events)
    return list(map(whole, found)), collectives, sorted(arrivals)


def check(mesh, scheme, subject):
    spread, route = SCHEMES[scheme]
    container = Tiled if scheme == "ddp" else nn.Sequential
    torch.manual_seed(0)
    stock = container(Eager(), Eager()).double()
    model = copy.deepcopy(stock)
    recompute = subject.endswith("recompute")
    if subject.startswith("module"):
        layers = (glu_ext.nn.SwiGLUFFN(8, 16, bias=True, recompute=recompute) for _ in range(2))
        model = container(*layers).double()
        model.load_state_dict(stock.state_dict())
    elif subject != "patched_after":
        glu_ext.patch(model, recompute=recompute, linears=subject == "linears")
    stock, model = spread(stock, mesh), spread(model, mesh)
    if subject == "patched_after":
        assert len(glu_ext.patch(model).patched) == 2
    torch.manual_seed(0 if scheme.startswith("tensor") else dist.get_rank())
    x = torch.randn(6, 8, dtype=torch.float64)
    expected = train(stock, x)
    with routes() as seen, linear_calls(model) as calls:
        got = train(model, x)
    assert set(seen) == {route}
    assert bool(calls) == (subject == "linears" and route == "gate")
    assert_close(got[0], expected[0])
    assert expected[1], "the profiler should see the collectives"
    assert got[1:] == expected[1:], (got[1:], expected[1:])
    if not subject.startswith("module"):
        glu_ext.unpatch(model)
        with routes() as seen:
            assert_close(train(model, x)[0], train(stock, x)[0])
        assert seen == []


def work(mesh):
    passed, failure = [], None
    try:  # the first failure ends the rank, or else the other could wait for it in vain
        for case in CASES:
            check(mesh, *case)
            dist.barrier()
            passed.append(case)
    except Exception:
        failure = f"in {case}: {traceback.format_exc()}"
    return passed, failure


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return two_ranks.launch(__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("scheme", "subject"), CASES)
def test_same_results_and_communication_as_eager(outcomes, scheme, subject):
    failures = "\n".join(failure or "" for _, failure in outcomes)
    assert all([scheme, subject] in passed for passed, _ in outcomes), failures


if __name__ == "__main__":
    two_ranks.serve(work)
