"""Runs a test file as two CPU ranks, each of which calls `serve`."""

import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import glu_ext

needs_gloo = pytest.mark.skipif(
    not (dist.is_available() and dist.is_gloo_available()), reason="no gloo in this PyTorch"
)


def launch(script, folder):
    """What each rank's work returned."""
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join([str(Path(glu_ext.__file__).parents[1]), *sys.path]),
    }
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), folder], env=environment)
        for rank in range(2)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def serve(work):
    """Joins the other rank, and hands `work(mesh)` to `launch`."""
    from torch.distributed.device_mesh import init_device_mesh

    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=10)
    )
    (folder / f"{rank}.json").write_text(json.dumps(work(init_device_mesh("cpu", (2,)))))
    os._exit(0)  # gloo's threads may still hold tensors, and abort a Python that is shutting down
