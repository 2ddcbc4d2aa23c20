"""Forces the routes of matrix products, and records which products ran."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

import glu_ext

ROUTES = ("few_tokens", "many_tokens", "hopper_gemm", "library")
_EVENTS = {
    "glu_ext::few_tokens_kernel": "few_tokens",
    "glu_ext::many_tokens_kernel": "many_tokens",
    "glu_ext::hopper_gemm_kernel": "hopper_gemm",
    "aten::mm": "library",
    "aten::addmm": "library",
    "aten::bmm": "library",
}


def has_hopper_gemm():
    is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
    return is_hopper and "hopper_gemm" in glu_ext.build_info().cuda_routes


@contextmanager
def forced(route):
    glu_ext._C.force_route(route)
    try:
        yield
    finally:
        glu_ext._C.force_route(None)


@dataclass
class Products:
    routes: list = field(default_factory=list)
    shapes: list = field(default_factory=list)  # of each one's arguments

    def __len__(self):
        return len(self.routes)


@contextmanager
def recorded(has_run=lambda event: True):
    """By the profiler, which unlike a mode changes no route. Read the result after the block."""
    products = Products()
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield products
    for event in profile.function_events:
        # A mode's call of an operator is recorded within the call that it has caught.
        is_inner = any(parent.name in _EVENTS for parent in _parents(event))
        if event.name in _EVENTS and not is_inner and has_run(event):
            products.routes.append(_EVENTS[event.name])
            products.shapes.append([shape for shape in event.input_shapes if math.prod(shape) > 1])


def _parents(event):
    while event := event.cpu_parent:
        yield event


def _reaches_blas(event):
    """Not so a product at which a checkpoint's repeat stops, or one that it takes from a cache."""
    return event.name == "aten::resolve_conj" or any(map(_reaches_blas, event.cpu_children))


@contextmanager
def counted():
    """As `recorded`, on a CPU, with each product as one call of the library."""
    with forced("library"), recorded(_reaches_blas) as products:
        yield products
