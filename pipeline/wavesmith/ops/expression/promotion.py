"""Give every term a type, by PyTorch's rules, and make each conversion explicit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

from wavesmith.dtypes import BOOL, DTYPES, F32, F64, I64, U64, DType, Kind
from wavesmith.errors import SpecError
from wavesmith.ops.expression.syntax import FLOAT_FUNCTIONS, Expression, Number, Term


class Weight(IntEnum):
    """A lighter operand changes the result's type only if it is of a higher kind."""

    SCALAR = 0
    ZERO_DIM = 1
    ARRAY = 2


@dataclass(frozen=True)
class Node:
    """Its value is held in `dtype.compute`. A `cast` rounds to `dtype`; a `convert` only to `dtype.compute`."""

    op: str
    dtype: DType
    weight: Weight
    args: tuple["Node", ...] = ()
    value: str | Number = ""


COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_TO_FLOAT = FLOAT_FUNCTIONS | {"div", "atan2", "hypot", "copysign", "leaky_relu", "elu"}
_TESTS = frozenset({"isnan", "isinf", "isfinite"})
_LOGICAL = frozenset({"logical_and", "logical_or", "logical_not"})
_ON_BITS = frozenset({"and", "or", "xor", "invert", "shl", "shr"})
_ON_BOOL = COMPARISONS | _TESTS | {"add", "mul", "and", "or", "xor", "invert", "minimum", "maximum", "where"}
_SYMBOLS = {"sub": "-", "neg": "-", "floordiv": "//", "mod": "%", "and": "&", "or": "|", "xor": "^", "invert": "~",
            "shl": "<<", "shr": ">>", "add": "+", "mul": "*", "div": "/"}  # fmt: skip


def assign_types(expression: Expression, inputs: Mapping[str, tuple[DType, Weight]]) -> tuple[Node, ...]:
    """One typed tree for each result."""
    has_f64 = any(dtype is F64 and weight > Weight.SCALAR for dtype, weight in inputs.values())

    def visit(term: Term) -> Node:
        if term.op == "name":
            return Node("name", *inputs[str(term.value)], value=term.value)
        if term.op == "constant":
            return Node("constant", _constant_type(term.value), Weight.SCALAR, value=term.value)
        args = [visit(arg) for arg in term.args]
        if term.op == "cast":
            return Node("cast", DTYPES[str(term.value)], max(args[0].weight, Weight.ZERO_DIM), tuple(args))
        return _apply(term.op, args, scalar_math=F64 if has_f64 else F32)

    results = [visit(term) for term in expression.results]
    return tuple(_converted(node, _common_type([node], Weight.ARRAY)) for node in results)


def _constant_type(value: str | Number) -> DType:
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, int):
        return I64 if value < 2**63 else U64
    return F64


def _apply(op: str, args: Sequence[Node], scalar_math: DType) -> Node:
    weight = max(arg.weight for arg in args)
    if op in _LOGICAL:
        return Node(op.removeprefix("logical_").replace("not", "invert"), BOOL, weight, _all_converted(args, BOOL))
    conditions = _all_converted(args[:1], BOOL) if op == "where" else ()
    operands = args[len(conditions) :]
    dtype = _common_type(operands, weight)
    if dtype.kind < Kind.FLOAT and op in _TO_FLOAT:
        dtype = F32 if weight > Weight.SCALAR else F64
    if weight == Weight.SCALAR and op in ("sin", "cos", "tan"):
        dtype = scalar_math  # the CPU has these only in f32
    if weight == Weight.SCALAR and dtype is BOOL and op not in _ON_BOOL - {"add", "mul"}:
        dtype = I64  # as in Python, True + True is 2

    shown = _SYMBOLS.get(op, op)
    if dtype.is_fp8 and op != "where":
        raise SpecError(f"{dtype} is a storage type and has no {shown!r}; write cast(x, 'f32') first")
    if (dtype is BOOL and op not in _ON_BOOL) or (dtype.kind == Kind.FLOAT and op in _ON_BITS):
        raise SpecError(f"{shown!r} does not apply to {dtype}; cast it to an integer type first")
    is_negative_power = op == "pow" and args[1].op == "constant" and float(args[1].value) < 0
    if is_negative_power and dtype.kind == Kind.INT:
        if weight > Weight.SCALAR:
            raise SpecError(f"{dtype} cannot be raised to a negative power; cast it to a float type first")
        dtype = F64
    converted = _all_converted(operands, dtype, rounds=op in COMPARISONS)
    return Node(op, BOOL if op in COMPARISONS | _TESTS else dtype, weight, conditions + converted)


def _all_converted(nodes: Sequence[Node], dtype: DType, rounds: bool = False) -> tuple[Node, ...]:
    return tuple(_converted(node, dtype, rounds) for node in nodes)


def _converted(node: Node, dtype: DType, rounds: bool = False) -> Node:
    if node.dtype is dtype:
        return node
    # A scalar factor keeps f32's range and precision, even beside a 16-bit array.
    return Node("cast" if rounds or node.weight == Weight.ARRAY else "convert", dtype, node.weight, (node,))


def _common_type(nodes: Sequence[Node], result_weight: Weight) -> DType:
    common = None
    for weight in reversed(Weight):
        dtypes = [node.dtype for node in nodes if node.weight == weight]
        if not dtypes:
            continue
        if weight == Weight.SCALAR:
            dtype = max(dtypes, key=lambda scalar: (scalar.kind, scalar is U64))
            dtype = F32 if dtype is F64 and result_weight > Weight.SCALAR else dtype
        else:
            dtype = reduce(promote, dtypes)
        if common is None or dtype.kind > common.kind:
            common = dtype
    assert common is not None
    return common


def promote(a: DType, b: DType) -> DType:
    """The type of an operation on two arrays."""
    if a is b:
        return a
    low, high = sorted((a, b), key=lambda dtype: (dtype.kind, dtype.size))
    has_wide_unsigned = any(not dtype.is_signed and dtype.size > 1 for dtype in (a, b))
    if a.is_fp8 or b.is_fp8 or (has_wide_unsigned and high.kind != Kind.FLOAT):
        raise SpecError(f"{a} and {b} have no common type; cast one of them, as in cast(x, '{high.compute}')")
    if (low.kind, low.size) != (high.kind, high.size):
        return high
    return F32 if high.kind == Kind.FLOAT else DTYPES["i16"]
