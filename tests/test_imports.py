"""Inside the package, imports point one way."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from wavesmith.files import PACKAGE
from wavesmith.ops import FAMILIES

# A part may import itself and those in earlier rows, and those before it in its own row.
ORDER = """
    errors forks dtypes files targets
    isa bundle sim runtime schedules codegen compiler jit ops
    __init__ provider triton pytorch bitsandbytes transformers
    checkpoints tuning bench cli __main__
""".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports_of(tree):
    """Those inside functions count too."""
    for node in ast.walk(tree):
        assert not getattr(node, "level", 0), "a relative import"
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            top, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if top == "wavesmith":
                yield next((name for n in (len(parts), -1) if (name := ".".join(parts[:n])) in MODULES), "__init__")


GRAPH = {name: set(imports_of(tree)) - {name} for name, tree in MODULES.items()}


def test_every_module_imports_only_parts_below_its_own():
    def rank(module):
        return ORDER.index(module.partition(".")[0])

    assert [(name, other) for name, others in GRAPH.items() for other in others if rank(other) > rank(name)] == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


@pytest.mark.parametrize("part", ["runtime", "bundle"])
def test_no_family_is_named_outside_the_migration(part):
    names = {*FAMILIES, "matmul", "dequantize", "cumsum", "nonzero"}
    for name, tree in MODULES.items():
        if name.partition(".")[0] == part and name != "bundle.migration":
            prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
            fields = [value for node in ast.walk(tree) if id(node) not in prose for _, value in ast.iter_fields(node)]
            words = {value for value in fields if isinstance(value, str) and " " not in value} | {name}
            found = {each for each in names for word in words if re.search(f"(?<![a-z]){each}(?![a-z])", word.lower())}
            assert found <= ({"select"} if name == "bundle.formula" else set()), name  # a formula's operation
            assert "family" not in {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}, name


def test_importing_wavesmith_loads_nothing_heavy():
    program = "import sys, wavesmith; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60).split()
    assert {"torch", "bitsandbytes", "iree.compiler", "jinja2", "wavesmith.sim", "wavesmith.compiler"}.isdisjoint(
        loaded
    )
