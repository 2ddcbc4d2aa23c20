"""A patched module's class passes for the stock one, in all but `type(m) is B`."""

import abc
import copy
import inspect
import io
import pickle
from unittest import mock

import pytest
import torch
from patching import MLP, Packed, compare, twins
from torch import nn
from torch.nn.utils import parametrize

import glu_ext


class Abstract(MLP, abc.ABC):
    pass


@pytest.mark.parametrize("kind", [MLP, Abstract])
def test_the_type_does_what_the_class_does(monkeypatch, kind):
    stock, patched, _ = twins(kind())
    own = type(patched)
    assert own is not kind and patched.__class__ is kind
    assert own == kind and kind == own and not own != kind and own != Packed  # noqa: SIM202
    assert {kind: 2}[own] == 2 and own in {kind} and own in (kind,)
    assert isinstance(stock, own) and issubclass(kind, own) and not isinstance(Packed(), own)
    assert type(own()) is kind
    monkeypatch.setattr(own, "shared", 5, raising=False)
    assert stock.shared == 5
    for reading in (inspect.getsource, inspect.signature):
        assert reading(own) == reading(kind)
    assert pickle.loads(pickle.dumps(own)) is kind


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = MLP()

    def forward(self, x):
        factor = 3 if type(self.mlp) == MLP else 1  # noqa: E721
        return self.mlp(x) * factor * {MLP: 2}[type(self.mlp)]


def test_a_parent_that_goes_by_the_type():
    assert compare(*twins(Parent())[:2]) == ["mlp"]


class Base(MLP):
    def scale(self):
        return 2

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x)) * self.scale()


class SuperOfClass(Base):
    def scale(self):
        return 1 + super(self.__class__, self).scale()


class SuperOfType(Base):
    def scale(self):
        return 1 + super(type(self), self).scale()


class IsItsType(Base):
    def scale(self):
        return 3 if type(self) is IsItsType else 1


class InATable(Base):
    def scale(self):
        return {InATable: 3}[type(self)]


class InAClassMethod(Base):
    @classmethod
    def scale(cls):
        return 3 if cls is InAClassMethod else 1


class HarmlessUses(Base):
    factor = 3

    def scale(self):
        return type(self).factor + isinstance(self, type(self))

    def is_like(self, other):
        return type(other) is type(self)


def test_harmless_uses_of_the_type_are_patched():
    assert compare(*twins(HarmlessUses())[:2]) == ["mlp"]


@pytest.mark.parametrize("home", [type, lambda _: Base])
def test_a_forward_that_is_wrapped_after_patching(monkeypatch, home):
    stock, patched, _ = twins(Base())
    x, inner = torch.ones(2, 8, dtype=torch.float64), type(patched).forward
    expected = 2 * stock(x)
    with monkeypatch.context() as patching:
        patching.setattr(home(patched), "forward", lambda self, x: 2 * inner(self, x))
        torch.testing.assert_close(patched(x), expected)
        assert Base.forward.__name__ == "<lambda>"
    assert compare(stock, patched) == ["mlp"]


def test_mocking_a_method_through_the_type():
    stock, patched, _ = twins(HarmlessUses())
    with mock.patch.object(type(patched), "scale", lambda self: 7):
        assert stock.scale() == patched.scale() == 7
    assert stock.scale() == patched.scale() == 4


@pytest.mark.parametrize("kind", [SuperOfClass, SuperOfType, IsItsType, InATable, InAClassMethod])
def test_a_method_that_needs_the_exact_type_is_left_alone(kind):
    stock, patched, report = twins(kind())
    assert "its scale depends on the module's exact class" in report.skipped[""]
    assert compare(stock, patched) == []


def rebuilt(kind, state):
    module = kind().double()
    module.load_state_dict(state)
    module.was_rebuilt = True
    return module


class ReducesToAFunction(MLP):
    def __reduce__(self):
        return rebuilt, (type(self), self.state_dict())


class ReducesToItsClass(MLP):
    def __reduce__(self):
        return self.__class__, (), vars(self) | {"was_rebuilt": True}


class CopiesItself(MLP):
    def __deepcopy__(self, memo):
        return rebuilt(self.__class__, self.state_dict())

    __reduce__ = ReducesToAFunction.__reduce__


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("kind", [ReducesToAFunction, ReducesToItsClass, CopiesItself])
def test_a_class_that_says_how_it_is_copied(kind, duplicate):
    stock, patched, _ = twins(kind())
    vars(patched).pop("was_rebuilt")
    clone = duplicate(patched)
    assert clone.was_rebuilt
    assert compare(stock, clone) == ["mlp"]


def test_loading_with_weights_only():
    stock, patched, _ = twins(nn.Sequential(MLP(), Packed()))
    torch.save(patched, buffer := io.BytesIO())
    with torch.serialization.safe_globals(list({type(module) for module in stock.modules()})):
        loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert compare(stock, loaded) == ["mlp", "mlp"]
    assert "MLP" not in str(torch.serialization.get_safe_globals())
    with (
        torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.SiLU, Packed]),
        pytest.raises(pickle.UnpicklingError, match="MLP"),
    ):
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def test_a_copy_of_a_parametrized_module_is_patched():
    stock, patched, _ = twins(MLP(scale=nn.Parameter(torch.ones(8))))
    for module in (stock, patched):
        parametrize.register_parametrization(module, "scale", nn.Tanh())
    assert compare(stock, copy.deepcopy(patched)) == ["mlp"]


def test_a_subclass_of_the_type_is_patched_until_unpatch():
    stock, patched, _ = twins(MLP())
    patched.__class__ = type("Wrapped", (type(patched),), {"extra": 1})
    assert compare(stock, patched) == ["mlp"]
    glu_ext.unpatch(patched)
    assert compare(stock, patched) == [] and patched.extra == 1


def test_a_class_with_another_forward_ends_the_patch():
    class Other(MLP):
        def forward(self, x):
            return -x

    stock, patched, _ = twins(MLP())
    stock.__class__ = patched.__class__ = Other
    assert type(patched) is Other and compare(stock, patched) == []


def test_tools_that_read_a_forward_find_the_authors():
    _, patched, _ = twins(Packed())
    for reading in (inspect.getsource, inspect.getmodule, lambda f: inspect.getsource(f.__code__)):
        assert reading(patched.forward) == reading(Packed.forward)
    assert inspect.getfullargspec(patched.forward).args == ["self", "x"]
    assert patched.forward.__globals__ is Packed.forward.__globals__


def test_the_function_hides_no_package_and_the_report_has_a_name():
    assert inspect.isfunction(glu_ext.patch) and "PatchReport" in glu_ext.__all__
    assert type(glu_ext.patch(MLP())) is glu_ext.PatchReport
