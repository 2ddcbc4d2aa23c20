"""`linear`: one projection by itself."""

import torch.nn.functional as F
from torch import Tensor

from .._runtime import backend
from .._runtime.autocast import may_autocast
from .._runtime.extension import kernels
from .._runtime.interception import are_products_replaced
from .._runtime.operators import needs_gradients
from .._runtime.torch_private import is_plain_eager
from .layer import as_rows, from_rows


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``torch.nn.functional.linear``, on our kernels wherever they are faster."""
    if (
        backend.prefers_native
        and is_plain_eager()
        and not (may_autocast() or are_products_replaced() or needs_gradients((x, weight, bias)))
        and kernels.are_readable(x, weight, bias)
        and x.ndim > 0
        and weight.ndim == 2
    ):
        found = kernels.linears(as_rows(x), weight, bias, None, None)
        if type(found) is not str:
            return from_rows(found[0], x.shape[:-1])
    return F.linear(x, weight, bias)
