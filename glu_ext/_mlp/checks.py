"""Errors for a layer whose tensors do not fit together."""

from typing import Any

from .._runtime.checks import check_device, check_tensor


def check_layer(layer: dict[str, Any], same_dtype: bool = True) -> None:
    """The MLP's tensors, by name, must fit together."""
    x, w_gate, w_down = layer["x"], layer["w_gate"], layer["w_down"]
    given = {name: t for name, t in layer.items() if t is not None or name[0] != "b"}
    for name, tensor in given.items():
        check_tensor(name, tensor)
        check_device(name, tensor, "x", x)
        if same_dtype and tensor.dtype != x.dtype:
            raise TypeError(
                f"{name} is {tensor.dtype} but x is {x.dtype}; cast one, or use torch.autocast"
            )
    fits = x.ndim > 0 and w_gate.ndim == 2 and w_down.ndim == 2
    if fits:
        d_model, d_ff, d_out = x.shape[-1], w_gate.shape[0], w_down.shape[0]
        wanted = [
            x.shape,
            (d_ff, d_model),
            (d_ff, d_model),
            (d_out, d_ff),
            (d_ff,),
            (d_ff,),
            (d_out,),
        ]
        fits = all(t is None or t.shape == s for t, s in zip(layer.values(), wanted, strict=True))
    if not fits:
        shapes = ", ".join([f"{name} {tuple(tensor.shape)}" for name, tensor in given.items()])
        raise ValueError(
            f"these shapes do not fit together: {shapes}. For x (..., d_model), w_gate and w_up "
            "must be (d_ff, d_model), w_down (d_out, d_ff), and a bias as long as its weight"
        )
