"""Errors for arguments that are no tensors of ours."""

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object, any_float: bool = False) -> None:
    """``value`` must be a dense floating-point tensor, of our dtypes unless ``any_float``."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in DTYPES and not (any_float and value.is_floating_point()):
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}")
    if value.is_nested and value.layout != torch.jagged:
        raise TypeError(f"{name} is a strided nested tensor; make it with layout=torch.jagged")
    if value.layout not in (torch.strided, torch.jagged):
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}; call .to_dense()")


def check_device(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(
            f"{name} is on {tensor.device} but {first_name} is on {first.device}; "
            "move them to one device"
        )
