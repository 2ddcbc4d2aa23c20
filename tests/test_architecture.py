"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import glu_ext

PACKAGE = Path(glu_ext.__file__).parent
# Each may import those before it.
LAYERS = ["reference", "gating", "_runtime", "_gate", "functional", "_mlp", "mlp", "nn"]
LAYERS += ["integrations", "_patch", "diagnostics", "_measure"]


def imports():
    """The package's modules that each of them imports, by name."""
    files = {*PACKAGE.rglob("*.py"), *PACKAGE.glob("reference/*.py")}
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in files
    }
    paths = {
        name.removesuffix(".__init__"): (path, name.rpartition(".")[0])
        for name, path in paths.items()
    }
    found = {name: set() for name in paths}
    for name, (path, package) in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                parts = (f"{base}.{alias.name}" for alias in node.names)
                found[name] |= {part if part in paths else base for part in parts}
    return found


def test_no_module_reaches_a_layer_above_its_own():
    graph, reach = imports(), {}
    for name in graphlib.TopologicalSorter(graph).static_order():  # raises on a cycle
        reach[name] = graph[name].union(*(reach[other] for other in graph[name]))
    layer = {
        name: LAYERS.index(top) for name in graph if (top := [*name.split("."), ""][1]) in LAYERS
    }
    assert "glu_ext.functional" in reach["glu_ext._patch"]
    upward = [(a, b) for a in layer for b in reach[a] if layer.get(b, 0) > layer[a]]
    assert not upward
