"""Splits statements into one operation each, so that a gate is a run of whole statements.

Each piece has the statement that it came from as its ``origin``. Python looks a callee up before
it computes the arguments, so ``a.f(g(x))`` starts with a lookup, ``t0 = a.f``. The call keeps
``a.f`` for the analysis to read, and has ``t0`` as its ``callee`` for the code that is run.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import count
from types import CodeType
from typing import Any

from .functions import PREFIX, body_of, parse_at

TEMPORARY = PREFIX + "t"
# Not `try`: its handlers can see variables at any point, so its statements stay as they are.
COMPOUND = (ast.If, ast.For, ast.While, ast.With)


def replaced(node: Any, **fields: Any) -> Any:
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def with_arms(node: Any, change: Callable[[list[ast.stmt]], list[ast.stmt]]) -> Any:
    """A copy of a compound statement, with ``change`` applied to each block in it."""
    arms = [arm for arm in ("body", "orelse") if hasattr(node, arm)]
    return replaced(node, **{arm: change(getattr(node, arm)) for arm in arms})


def contains(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(part, kinds) for part in ast.walk(node))


def names_in(nodes: Iterable[ast.AST], *contexts: type) -> list[str]:
    """The names that are loaded, stored or deleted, as ``contexts`` says."""
    parts = (part for node in nodes for part in ast.walk(node))
    return [p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, contexts)]


def is_path(node: ast.expr) -> bool:
    """Whether ``node`` is like ``a`` or ``a.b.c``."""
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and is_path(node.value))


@lru_cache(maxsize=1024)
def own_variables(code: CodeType) -> set[str]:
    """The variables that no other function can set."""
    if any(contains(node, ast.Nonlocal, ast.NamedExpr) for node in body_of(code) or ()):
        return set(code.co_varnames) - set(code.co_cellvars)
    return {*code.co_varnames, *code.co_cellvars}


@lru_cache(maxsize=1024)
def flat_body(code: CodeType) -> list[ast.stmt] | None:
    """`body_of`, flattened. Operations keep their order."""
    body = body_of(code)
    return body and _Flattener(own_variables(code), code.co_varnames[0]).block(body)


class _Flattener:
    def __init__(self, variables: set[str], self_name: str) -> None:
        self.variables, self.self_name = variables, self_name
        self.numbers = count()
        self.lines: list[ast.stmt] = []

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        outer, self.lines = self.lines, []
        for statement in statements:
            start = len(self.lines)
            self.statement(statement)
            self.lines[start:] = [replaced(line, origin=statement) for line in self.lines[start:]]
        lines, self.lines = self.lines, outer
        return lines

    def statement(self, node: Any) -> None:
        simple = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr)
        if isinstance(node, COMPOUND):
            self.lines.append(with_arms(node, self.block))
        elif not isinstance(node, simple) or not node.value or contains(node, ast.NamedExpr):
            self.lines.append(node)
        elif isinstance(node, ast.AnnAssign) and self.is_variable(node.target):
            self.assign(node.target, node.value)
        elif isinstance(node, ast.Assign) and len(node.targets) == 1:
            self.assignment(node)
        elif isinstance(node, ast.AugAssign) and not self.is_variable(node.target):
            self.lines.append(node)  # its target is read before its value
        else:
            self.lines.append(replaced(node, value=self.operand(node.value)))

    def assignment(self, node: ast.Assign) -> None:
        target, value = node.targets[0], node.value
        if self.is_variable(target):
            self.assign(target, value)
        elif (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(target.elts) == len(value.elts)
            and all(map(self.is_variable, target.elts))
            and not contains(value, ast.Starred)
        ):
            for name, item in zip(target.elts, list(map(self.temporary, value.elts)), strict=True):
                self.assign(name, item)
        else:
            self.lines.append(replaced(node, value=self.operand(value)))

    def is_variable(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and (
            node.id in self.variables or node.id.startswith(TEMPORARY)
        )

    def assign(self, target: ast.expr, value: ast.expr) -> None:
        line: ast.stmt
        if isinstance(value, ast.IfExp):
            arms = [
                ast.copy_location(ast.Assign([target], a), a) for a in (value.body, value.orelse)
            ]
            line = ast.If(value.test, *(self.block([arm]) for arm in arms))
        else:
            line = ast.Assign([target], self.operation(value))
        self.lines.append(ast.copy_location(line, value))

    def look_up(self, call: ast.Call) -> str | None:
        """Keeps the callee in a temporary, if computing the arguments could change it."""
        path = call.func
        owner = path.value if isinstance(path, ast.Attribute) else path
        is_local = self.is_variable(owner) and ast.unparse(owner) != self.self_name
        has_effects = any(contains(part, ast.Call) for part in (*call.args, *call.keywords))
        if not has_effects or not is_path(path) or is_local:  # such as a tensor's method
            return None
        name = f"{TEMPORARY}{next(self.numbers)}"
        (line,) = parse_at(f"{name} = None", path)
        self.lines.append(replaced(line, value=path, is_lookup=True))
        return name

    def temporary(self, node: ast.expr) -> ast.expr:
        name = f"{TEMPORARY}{next(self.numbers)}"
        self.assign(ast.copy_location(ast.Name(name, ast.Store()), node), node)
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def operand(self, node: ast.expr) -> ast.expr:
        literal = isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)
        return node if literal or self.is_variable(node) else self.temporary(node)

    def operation(self, node: ast.expr) -> ast.expr:
        """``node`` on operands that are variables or literals, if it is of a kind to be split."""
        match node:
            case ast.BinOp(left, _, right):
                return replaced(node, left=self.operand(left), right=self.operand(right))
            case ast.UnaryOp(_, operand):
                return replaced(node, operand=self.operand(operand))
            case ast.Attribute(value) | ast.Subscript(value) if not is_path(node):
                return replaced(node, value=self.operand(value))
            case ast.Tuple(items) | ast.List(items) if not contains(node, ast.Starred):
                return replaced(node, elts=[self.operand(item) for item in items])
            case ast.Call(function, arguments, keywords) if all(
                word.arg for word in keywords
            ) and not any(isinstance(argument, ast.Starred) for argument in arguments):
                named = isinstance(function, (ast.Name, ast.Attribute))
                return replaced(
                    node,
                    callee=self.look_up(node),
                    func=self.operation(function) if named else self.operand(function),
                    args=[self.operand(argument) for argument in arguments],
                    keywords=[replaced(word, value=self.operand(word.value)) for word in keywords],
                )
        return node


def is_lookup(node: ast.AST) -> bool:
    return getattr(node, "is_lookup", False)


def callee_of(statement: ast.stmt) -> str | None:
    """The temporary that holds what the statement calls, if there is one."""
    return getattr(getattr(statement, "value", None), "callee", None)


def with_callees(block: list[ast.stmt]) -> list[ast.stmt]:
    """``block`` with each call going to the result of its lookup."""
    lines: list[Any] = list(block)
    for index, node in enumerate(lines):
        if isinstance(node, COMPOUND):
            lines[index] = with_arms(node, with_callees)
        elif name := callee_of(node):
            function = ast.copy_location(ast.Name(name, ast.Load()), node.value.func)
            lines[index] = replaced(node, value=replaced(node.value, func=function))
    return lines


def release_temporaries(block: list[ast.stmt], needed: frozenset[str]) -> list[ast.stmt]:
    """Drop each temporary after its last use, so that no tensor lives longer than it used to."""
    lines: list[ast.stmt] = []
    for node in reversed(block):
        read = {name for name in names_in([node], ast.Load) if name.startswith(TEMPORARY)}
        if isinstance(node, COMPOUND):
            node = with_arms(node, partial(release_temporaries, needed=needed))
        if read - needed:
            lines += parse_at(" = ".join(sorted(read - needed)) + " = None", node)
        lines.append(node)
        needed |= read
    return lines[::-1]
