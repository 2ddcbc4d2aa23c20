"""Works out what an expression computes, without running any of the model's code.

It follows calls into activation modules and helper functions. Whatever it takes for granted on
the way (a limit's value, a module's class, the lack of hooks) becomes a `Guard`, which
the patched method tests on every call. Anything that it doesn't fully understand is `Opaque`.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import math
import operator
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...nn._projections import code_if_from, runs_only
from ..source.functions import body_of, closure_of
from . import guards
from .guards import Attribute, Contents, Guard, Held, Item, Literal, Name, Path
from .terms import OPERATIONS, Operation, Term, half, is_short

_SCALARS = (bool, int, float, str, type(None))
_DEEPEST_CALL = 8
_ARITHMETIC = {
    ast.Mult: ("mul", operator.mul),
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Div: ("div", operator.truediv),
    ast.Pow: ("pow", operator.pow),
}
_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# What is read as other operations.
_SHORTHANDS = {
    "clip": OPERATIONS["clamp"],
    "clamp_max": Operation(None, {"max": None}),
    "clamp_min": Operation(None, {"min": None}),
    "chunk": Operation(None, {"chunks": None, "dim": 0}),
    "glu": Operation(None, {"dim": -1}),
}
_SIGNATURES = OPERATIONS | _SHORTHANDS
# By identity, so that a function that someone has replaced is not taken for PyTorch's.
_FUNCTIONS = {
    function: name
    for home in (torch, F)
    for name in _SIGNATURES
    if isinstance(function := getattr(home, name, None), BuiltinFunctionType)
    or code_if_from(function, F)
}


class Opaque(Exception):
    """Says what could not be understood."""


@dataclass(frozen=True, eq=False)
class Known:
    """An object, with the way to it at run time; None for a literal."""

    value: Any
    path: Path | None = None


Meaning = Term | Known | list  # a list stands for a tuple of meanings
Scope = Callable[[str], Meaning]


class Reader:
    """Reads one method. ``guards`` and ``in_place`` gather until the caller resets them."""

    def __init__(self, rewritten: Collection[FunctionType]) -> None:
        self.rewritten = rewritten
        self.guards: list[Guard] = []
        self.followed: list[Any] = []
        self.in_place = False
        self._depth = 0

    def _require(self, test: Callable[..., bool], *arguments: Path) -> None:
        self.guards.append(Guard(test, arguments))

    def scalar(self, meaning: Meaning) -> Any:
        if not isinstance(meaning, Known) or type(meaning.value) not in _SCALARS:
            raise Opaque("it takes a value that is not a plain number")
        if meaning.path:
            self._require(guards.equals, meaning.path, Literal(meaning.value))
        return meaning.value

    def outer_name(self, function: FunctionType, name: str, owner: Path | None = None) -> Known:
        """A name in the closure or the globals of ``function``, which is found at ``owner``.

        Without an ``owner`` it is the method itself, which sees the name as it stands.
        """
        cells = closure_of(function)
        if owner is None:
            visible = ChainMap(function.__globals__, vars(builtins))
            return Known(cells[name].cell_contents if name in cells else visible[name], Name(name))
        if name in cells and isinstance(owner, Held):
            return Known(cells[name].cell_contents, Contents(Held(cells[name])))
        if name in cells:  # of whichever function is there, and Dynamo must not see a cell
            self._require(guards.is_uncompiled)
            cell = Item(Attribute(owner, "__closure__"), list(cells).index(name))
            return Known(cells[name].cell_contents, Attribute(cell, "cell_contents"))
        if name in function.__globals__:
            return Known(function.__globals__[name], Item(Held(function.__globals__), name))
        raise Opaque(f"it uses {name}")

    def read(self, node: ast.expr, scope: Scope) -> Meaning:
        """The meaning of ``node``, or `Opaque`."""
        try:
            return self._read(node, scope)
        except Opaque:
            raise
        except Exception as error:  # such as a missing attribute, or arithmetic on None
            raise Opaque(f"{type(error).__name__}: {error}") from None

    def holds(self, test: ast.expr, scope: Scope) -> bool:
        return bool(self.scalar(self.read(test, scope)))

    def _read(self, node: ast.expr | None, scope: Scope) -> Meaning:
        read = functools.partial(self._read, scope=scope)
        match node:
            case None:
                return Known(None)
            case ast.Constant(value):
                return Known(value)
            case ast.Name(name):
                return scope(name)
            case ast.Tuple(items):
                return list(map(read, items))
            case ast.Attribute(owner, name):
                return self._attribute(read(owner), name)
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                return self._arithmetic(type(sign), read(left), read(right))
            case ast.UnaryOp(ast.USub(), operand):
                self._require(guards.is_stock_operation, Literal("neg"), Literal("__neg__"))
                return self._arithmetic(ast.Mult, read(operand), Known(-1))
            case ast.UnaryOp(ast.Not(), operand):
                return Known(not self.holds(operand, scope))
            case ast.BoolOp(sign, [*tests, last]):
                for test in tests:
                    if self.holds(test, scope) == isinstance(sign, ast.Or):
                        return read(test)
                return read(last)
            case ast.IfExp(test, body, orelse):
                return read(body if self.holds(test, scope) else orelse)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as sign], [ast.Constant(None)]):
                return Known(self._is_none(read(left)) == isinstance(sign, ast.Is))
            case ast.Compare(left, [sign], [right]) if type(sign) in _COMPARISONS:
                compare = _COMPARISONS[type(sign)]
                return Known(compare(self.scalar(read(left)), self.scalar(read(right))))
            case ast.Subscript(owner, ast.Tuple([ast.Constant(value), ast.Slice() as s])) if (
                value is ... and isinstance(packed := read(owner), Term)
            ):
                start, stop, stride = (self.scalar(read(n)) for n in (s.lower, s.upper, s.step))
                if start in (None, 0, 1) and stop is None and stride == 2:
                    return half(packed, start or 0, -1, interleaved=True)
            case ast.Subscript(owner, index) if isinstance(pieces := read(owner), list):
                return pieces[self.scalar(read(index))]
            case ast.Call(function, arguments, keywords) if all(word.arg for word in keywords):
                given = list(map(read, arguments))
                named = {str(word.arg): read(word.value) for word in keywords}
                if not isinstance(function, ast.Attribute):
                    return self._call(read(function), given, named)
                if isinstance(receiver := read(function.value), Term):
                    return self._operate(function.attr, [receiver, *given], named, [function.attr])
                return self._call(self._attribute(receiver, function.attr), given, named)
        raise Opaque(f"`{ast.unparse(node)}` is no part of any Gating")

    def _is_none(self, meaning: Meaning) -> bool:
        if not isinstance(meaning, Known):
            raise Opaque("it depends on an argument")
        if meaning.path:
            test = operator.is_ if meaning.value is None else operator.is_not
            self._require(test, meaning.path, Literal(None))
        return meaning.value is None

    def _attribute(self, owner: Meaning, name: str) -> Known:
        if not isinstance(owner, Known) or not owner.path or isinstance(owner.value, torch.Tensor):
            raise Opaque(f"it reads a tensor's {name}")
        stored = inspect.getattr_static(owner.value, name, Opaque)
        if stored is Opaque and isinstance(owner.value, nn.Module):
            return Known(nn.Module.__getattr__(owner.value, name), Attribute(owner.path, name))
        inert = isinstance(stored, (FunctionType, MethodType, staticmethod, MemberDescriptorType))
        inert = inert or isinstance(stored, functools.partial) or not hasattr(stored, "__get__")
        if stored is Opaque or not inert:
            raise Opaque(f"{name} is computed on demand")
        return Known(getattr(owner.value, name), Attribute(owner.path, name))

    def _arithmetic(self, sign: type[ast.operator], left: Meaning, right: Meaning) -> Meaning:
        name, compute = _ARITHMETIC[sign]
        if isinstance(left, Known) and isinstance(right, Known):
            return Known(compute(self.scalar(left), self.scalar(right)))
        prefixes = ["r"] if isinstance(left, Known) else ["", "i"]  # reflected, or maybe in place
        methods = [f"__{prefix}{compute.__name__}__" for prefix in prefixes]
        return self._operate(name, [left, right], {}, methods)

    def _operate(
        self,
        name: str,
        given: list[Meaning],
        named: dict[str, Meaning],
        methods: Sequence[str] = (),
    ) -> Meaning:
        """``methods`` are those of `Tensor` through which the operation is reached."""
        if name.endswith("_"):
            name, self.in_place = name[:-1], True
        if name not in _SIGNATURES:
            raise Opaque(f"{name} is no part of any Gating")
        self._require(guards.is_stock_operation, *map(Literal, (name, *methods)))
        parameters = _SIGNATURES[name].parameters
        slots = ["input", *parameters]
        if name.endswith(("lu", "lu6", "hardtanh")):
            slots.append("inplace")
        bound = dict(zip(slots, given, strict=False), **named)
        if len(bound) != len(given) + len(named) or not bound.keys() <= set(slots):
            raise Opaque(f"{name} has unusual arguments")
        self.in_place |= bool(self.scalar(bound.pop("inplace", Known(False))))
        free = ("input", "other") if name in ("mul", "add", "sub") else ("input",)
        values: dict[str, Any] = {"input": None, **parameters} | {
            key: item if key in free and isinstance(item, Term) else self.scalar(item)
            for key, item in bound.items()
        }
        x = values["input"]
        if not any(isinstance(item, Term) for item in values.values()):
            raise Opaque(f"{name} is given no tensor")
        if not is_short(Term(name, tuple(values.values()))):
            raise Opaque("the formula is longer than any Gating's")
        if name == "chunk":
            if values["chunks"] != 2:
                raise Opaque("it makes more than two chunks")
            return [half(x, index, values["dim"]) for index in (0, 1)]
        if name == "glu":
            up, gate = (half(x, index, values["dim"]) for index in (0, 1))
            return Term("mul", (up, Term("sigmoid", (gate,))))
        if name in _SHORTHANDS:
            return Term("clamp", (x, values.get("min"), values.get("max")))
        return Term(name, tuple(values.values()))

    def _call(self, callee: Meaning, given: list[Meaning], named: dict[str, Meaning]) -> Meaning:
        if not isinstance(callee, Known) or not callee.path:
            raise Opaque("it calls a function that is chosen at run time")
        value, path = callee.value, callee.path
        if isinstance(value, nn.Module):
            kind: Any = type(value)
            code = getattr(kind.forward, "__code__", None)
            if not runs_only(value, kind, code):
                raise Opaque(f"its {kind.__name__} has hooks, or a forward of its own")
            self._require(runs_only, path, Held(kind), Held(code))
            if kind.forward.__closure__ or kind.forward.__defaults__ or kind.forward.__kwdefaults__:
                self._require(operator.is_, Attribute(Held(kind), "forward"), Held(kind.forward))
            self.followed.append(value)
            return self._inline(kind.forward, Held(kind.forward), [callee, *given], named)
        if type(value) is MethodType:
            self._require(guards.is_method, path)
            self._require(operator.is_, Attribute(path, "__func__"), Held(value.__func__))
            function = Known(value.__func__, Held(value.__func__))
            return self._call(
                function, [Known(value.__self__, Attribute(path, "__self__")), *given], named
            )
        if type(value) is functools.partial and not value.args:
            self._require(guards.is_partial, path, Literal(tuple(value.keywords)))
            keywords = Attribute(path, "keywords")
            fixed = {key: Known(v, Item(keywords, key)) for key, v in value.keywords.items()}
            return self._call(Known(value.func, Attribute(path, "func")), given, fixed | named)
        # A function is known by its code, since each layer may have made its own in `__init__`.
        if isinstance(value, FunctionType):
            self._require(guards.has_code, path, Held(value.__code__))
        else:
            self._require(operator.is_, path, Held(value))
        if value is math.sqrt:
            return Known(math.sqrt(*map(self.scalar, given)))
        if value in _FUNCTIONS:
            return self._operate(_FUNCTIONS[value], given, named)
        return self._inline(value, path, given, named)

    def _inline(
        self, function: Any, path: Path, given: list[Meaning], named: dict[str, Meaning]
    ) -> Meaning:
        name = getattr(function, "__name__", type(function).__name__)
        if (
            not isinstance(function, FunctionType)
            or function.__globals__ is vars(F)
            or function in self.rewritten
        ):
            raise Opaque(f"{name} is no part of any Gating")
        body = body_of(function.__code__)
        if body is None or self._depth == _DEEPEST_CALL or function.__code__.co_cellvars:
            raise Opaque(f"the code of {function.__qualname__} can't be read")
        signature = inspect.signature(function, follow_wrapped=False)
        variables = signature.bind(*given, **named).arguments
        for parameter in signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise Opaque(f"{name} takes any arguments")
            variables.setdefault(parameter.name, _default(parameter, function, path))

        def scope(name: str) -> Meaning:
            if name in function.__code__.co_varnames:
                return variables[name]
            return self.outer_name(function, name, owner=path)

        self.followed.append(function)
        self._depth += 1
        try:
            result = self._run(body, variables, scope)
        finally:
            self._depth -= 1
        return Known(None) if result is None else result

    def _run(
        self, block: list[ast.stmt], variables: dict[str, Meaning], scope: Scope
    ) -> Meaning | None:
        """What ``block`` returns, or None if it runs off its end."""
        for node in block:
            match node:
                case ast.Return(value):
                    return self._read(value, scope)
                case ast.If(test, body, orelse):
                    result = self._run(
                        body if self.holds(test, scope) else orelse, variables, scope
                    )
                    if result is not None:
                        return result
                case ast.Assign([target], value):
                    variables.update(bindings(target, self._read(value, scope)))
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case _:
                    raise Opaque(f"it runs `{ast.unparse(node).splitlines()[0]}`")
        return None


def _default(parameter: inspect.Parameter, function: FunctionType, path: Path) -> Known:
    if parameter.kind is parameter.KEYWORD_ONLY:
        return Known(parameter.default, Item(Attribute(path, "__kwdefaults__"), parameter.name))
    code = function.__code__
    from_the_end = code.co_varnames.index(parameter.name) - code.co_argcount
    return Known(parameter.default, Item(Attribute(path, "__defaults__"), from_the_end))


def bindings(target: ast.expr, meaning: Meaning) -> dict[str, Meaning]:
    """The variables that an assignment to ``target`` sets."""
    if isinstance(target, ast.Name):
        return {target.id: meaning}
    if isinstance(target, ast.Tuple) and isinstance(meaning, list):
        names = [item.id for item in target.elts if isinstance(item, ast.Name)]
        if len(names) == len(target.elts) == len(meaning):
            return dict(zip(names, meaning, strict=True))
    raise Opaque(f"it sets {ast.unparse(target)}")
