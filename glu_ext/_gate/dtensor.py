"""Runs the gate on each rank's shard of DTensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .operands import Operands, branches


def is_dtensor(tensor: object) -> bool:
    """Known by its attribute, since importing the class takes a third of a second."""
    return hasattr(tensor, "device_mesh")


def on_shards(
    function: Callable[[Operands, int], Tensor], operands: Operands, layout: str | None, dim: int
) -> Tensor:
    """``function(local operands, dim)`` as a DTensor, sharded as ``gate`` is, or else ``up``."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    gate: Any
    gate, up = branches(operands, layout, dim)
    operands = Operands(gate, up, *operands[2:])
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None and not isinstance(tensor, DTensor):
            raise TypeError(f"{name} is a plain tensor among DTensors; distribute it too")
    shape = torch.broadcast_shapes(gate.shape, up.shape)

    def axes(tensor: Tensor, per_channel: bool = False) -> list[int | None]:
        """The result's axis for each of the tensor's, or None where it is broadcast."""
        first = dim % len(shape) if per_channel and tensor.ndim else len(shape) - tensor.ndim
        return [first + i if n == shape[first + i] else None for i, n in enumerate(tensor.shape)]

    def split_axis(branch: Any, mesh_dim: int) -> int | None:
        placement = branch.placements[mesh_dim]
        return axes(branch)[placement.dim] if type(placement) is Shard else None

    mesh = gate.device_mesh
    splits = [
        split_axis(up, m) if split_axis(gate, m) is None else split_axis(gate, m)
        for m in range(mesh.ndim)
    ]

    def local(tensor: Any, per_channel: bool) -> Tensor:
        own = axes(tensor, per_channel)
        held = [Shard(own.index(s)) if s is not None and s in own else Replicate() for s in splits]
        # A tensor that every rank holds whole gets a part of its gradient from each.
        summed = [
            Partial() if s is not None and s not in own else placement
            for s, placement in zip(splits, held, strict=True)
        ]
        return tensor.redistribute(mesh, held).to_local(grad_placements=summed)

    shards: list[Any] = [
        None if tensor is None else local(tensor, name in ("gate_bias", "up_bias", "beta"))
        for name, tensor in zip(Operands._fields, operands, strict=True)
    ]
    return DTensor.from_local(
        function(Operands(*shards), dim).contiguous(),
        mesh,
        [Replicate() if s is None else Shard(s) for s in splits],
        shape=shape,
        stride=torch.empty(shape, device="meta").stride(),
    )
