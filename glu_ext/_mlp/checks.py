"""Errors for a layer whose tensors do not fit together."""

from typing import Any

from .._runtime.checks import check_device, check_tensor
from .layer import Layer, tensors_of


def check_layer(layer: Layer, is_autocast: bool = False) -> None:
    """Under autocast, the weights may have any floating-point dtype."""
    optional = ("b_gate", "b_up", "b_down", *(["w_up"] if layer.layout else []))
    given: dict[str, Any] = {
        name: tensor
        for name, tensor in zip(Layer._fields, tensors_of(layer), strict=False)
        if tensor is not None or name not in optional
    }
    x = layer.x
    for name, tensor in given.items():
        check_tensor(name, tensor, any_float=is_autocast)
        check_device(name, tensor, "x", x)
        if not is_autocast and tensor.dtype != x.dtype:
            raise TypeError(
                f"{name} is {tensor.dtype} but x is {x.dtype}; cast one, or use torch.autocast"
            )
    if not _shapes_fit(layer, given):
        shapes = ", ".join([f"{name} {tuple(tensor.shape)}" for name, tensor in given.items()])
        raise ValueError(
            f"these shapes do not fit together: {shapes}. For x (..., d_model), w_gate and w_up "
            "must be (d_ff, d_model), w_down (d_out, d_ff), and a bias as long as its weight"
        )


def _shapes_fit(layer: Layer, given: dict[str, Any]) -> bool:
    if layer.x.ndim == 0 or layer.w_down.ndim != 2:
        return False
    d_model, (d_out, d_ff) = layer.x.shape[-1], layer.w_down.shape
    wanted = {"x": layer.x.shape, "w_down": (d_out, d_ff), "b_down": (d_out,)}
    if layer.layout is None:
        wanted |= {
            "w_gate": (d_ff, d_model),
            "w_up": (d_ff, d_model),
            "b_gate": (d_ff,),
            "b_up": (d_ff,),
        }
    elif layer.layout in ("gate_first", "gate_last"):
        wanted |= {"w_gate": (2 * d_ff, d_model), "b_gate": (2 * d_ff,)}
    return all(name in wanted and tensor.shape == wanted[name] for name, tensor in given.items())
