"""Integer scalars. The host does their arithmetic, as Python would, and a kernel is passed only what comes of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wavesmith.bundle.manifest import Kernel
from wavesmith.bundle.scalars import ARITHMETIC, Passed, ScalarFormula, as_given, evaluator
from wavesmith.codegen.expression.nodes import Node, Weight, converted
from wavesmith.codegen.expression.syntax import COMPARISONS, LOGICAL, Number
from wavesmith.codegen.values import Value
from wavesmith.dtypes import BOOL, F64, I64, U64, DType, Kind
from wavesmith.errors import ArgumentError, SpecError

# An integer or a bool that has not met an array yet, so that it has no size. Its value is a formula.
OPEN = "open"
_KEEP_BOOLS = {"and", "or", "xor", "minimum", "maximum", "where"}


def number(value: Number) -> Node:
    if isinstance(value, float):
        return Node("constant", F64, Weight.SCALAR, value=value)
    return Node(OPEN, BOOL if isinstance(value, bool) else U64 if value >= 2**63 else I64, Weight.SCALAR, value=value)


def named(name: str, dtype: DType) -> Node:
    if dtype is F64:
        return Node("name", F64, Weight.SCALAR, value=name)
    return Node(OPEN, dtype, Weight.SCALAR, value=("scalar", name))


def is_literal(node: Node) -> bool:
    return node.op == OPEN and isinstance(node.value, int)


def _formula_of(node: Node, op: str) -> ScalarFormula | None:
    if node.op == OPEN:
        return node.value
    if op in COMPARISONS and node.weight == Weight.SCALAR and node.op == "name":
        return ("scalar", node.value)
    return node.value if op in COMPARISONS and node.op == "constant" and math.isfinite(node.value) else None


def _folded(formula: ScalarFormula) -> Any:
    try:
        return evaluator(formula)(())
    except ArgumentError as error:
        raise SpecError(str(error)) from None


def apply(op: str, args: Sequence[Node]) -> Node | None:
    """None unless the host can work it out."""
    op = "logical_not" if op == "invert" and args[0].dtype is BOOL else op
    formulas = [_formula_of(arg, op) for arg in args]
    if op not in ARITHMETIC or None in formulas:
        return None
    if not any(isinstance(each, tuple) for each in formulas):
        return number(_folded((op, *formulas)))
    if op == "pow" and is_literal(args[1]) and args[1].value < 0:
        return None  # a float, whatever the base
    is_bool = op in COMPARISONS | LOGICAL or (op in _KEEP_BOOLS and all(a.dtype is BOOL for a in args[op == "where" :]))
    return Node(OPEN, BOOL if is_bool else I64, Weight.SCALAR, value=(op, *formulas))


def closed(node: Node, dtype: DType, rounds: bool = False, within: tuple[int, int] | None = None) -> Node:
    """As a `dtype`. An integer type takes its low bits, or refuses it if it is not `within` a range."""
    if node.op != OPEN:
        return converted(node, dtype, rounds)
    formula = node.value
    is_plain = node.dtype is not U64 and not is_literal(node) and formula[0] == "scalar"
    if is_plain and (dtype.kind != Kind.INT or node.dtype is BOOL):
        return converted(Node("name", node.dtype, Weight.SCALAR, value=formula[1]), dtype, rounds)
    if dtype.kind == Kind.INT:
        formula, passed = ("low_bits", ("within", formula, *within) if within else formula), I64
    else:
        formula, passed = (("ne", formula, 0), BOOL) if dtype is BOOL else (("float", formula), F64)
    op, value = ("constant", _folded(formula)) if is_literal(node) else ("host", formula)
    return converted(Node(op, passed, Weight.SCALAR, value=value), dtype, rounds)


def names_in(formula: ScalarFormula) -> Iterator[str]:
    if isinstance(formula, tuple):
        yield from formula[1:] if formula[0] == "scalar" else (name for part in formula[1:] for name in names_in(part))


@dataclass(frozen=True)
class Scalars:
    """What a kernel is passed. Unless the host works something out, that is the call's scalars, in order."""

    leaves: tuple[Node, ...]

    @staticmethod
    def of(results: Sequence[Node], declared: Mapping[str, DType]) -> "Scalars":
        used = [leaf for node in results for leaf in node.leaves() if leaf.weight == Weight.SCALAR]
        worked_out = list(dict.fromkeys(leaf for leaf in used if leaf.op == "host"))
        replaced = {name for leaf in worked_out for name in names_in(leaf.value)}
        replaced -= {leaf.value for leaf in used if leaf.op == "name"}
        leaves = []
        for name, dtype in declared.items():
            leaves += [] if name in replaced else [Node("name", dtype, Weight.SCALAR, value=name)]
            leaves += [leaf for leaf in worked_out if next(names_in(leaf.value)) == name]
        return Scalars(tuple(leaves))

    def __len__(self) -> int:
        return len(self.leaves)

    @property
    def words(self) -> list[tuple[str, str]]:
        """Each one's name and type in MLIR."""
        return [(f"%scalar{i}", "f64" if leaf.dtype is F64 else "i64") for i, leaf in enumerate(self.leaves)]

    def inputs(self, words: Sequence[Value]) -> dict[Any, Value]:
        """For `lower`."""
        pairs = zip(self.leaves, words, strict=True)
        return {leaf.value: word.compare("ne", 0) if leaf.dtype is BOOL else word for leaf, word in pairs}

    def arguments(self, kernel: Kernel) -> dict[str, Passed]:
        """For a call of that kernel's function."""
        names = [each.name for each in kernel.inputs]

        def numbered(part: ScalarFormula) -> ScalarFormula:
            if not isinstance(part, tuple):
                return part
            return ("scalar", names.index(part[1])) if part[0] == "scalar" else tuple(map(numbered, part))

        return {
            word[1:]: Passed(kind, numbered(leaf.value))
            if leaf.op == "host"
            else as_given(names.index(leaf.value), kind)
            for leaf, (word, kind) in zip(self.leaves, self.words, strict=True)
        }
