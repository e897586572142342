"""Give every term a type, by PyTorch's rules, and make each conversion explicit."""

from collections.abc import Mapping, Sequence
from functools import reduce

from wavesmith.codegen.expression import scalars
from wavesmith.codegen.expression.nodes import Node, Weight, converted
from wavesmith.codegen.expression.scalars import OPEN, closed, is_literal, number
from wavesmith.codegen.expression.syntax import COMPARISONS, FLOAT_FUNCTIONS, LOGICAL, ROW_FUNCTIONS, Expression, Term
from wavesmith.dtypes import BOOL, DTYPES, F32, F64, I32, I64, U64, DType, Kind
from wavesmith.errors import SpecError

_TO_FLOAT = FLOAT_FUNCTIONS | {"div", "atan2", "hypot", "copysign", "leaky_relu", "elu"}
_TESTS = frozenset({"isnan", "isinf", "isfinite"})
_REMAINDERS = frozenset({"mod", "fmod"})
# An operand's last bit can change their results by any amount, so they see it as it would be stored.
_DECIDING = COMPARISONS | LOGICAL | _TESTS | _REMAINDERS | {"floordiv", "floor", "ceil", "trunc", "round", "sign"}
# Their results' low bits need only their operands' low bits.
_WRAPPING = frozenset({"add", "sub", "mul", "and", "or", "xor"})
_ON_BITS = frozenset({"and", "or", "xor", "invert", "shl", "shr"})
_ON_BOOL = COMPARISONS | _TESTS | {"add", "mul", "and", "or", "xor", "invert", "minimum", "maximum", "where"}
_SYMBOLS = {"sub": "-", "neg": "-", "floordiv": "//", "mod": "%", "and": "&", "or": "|", "xor": "^", "invert": "~",
            "shl": "<<", "shr": ">>", "add": "+", "mul": "*", "div": "/"}  # fmt: skip


def assign_types(
    expression: Expression, inputs: Mapping[str, tuple[DType, Weight]], unrounded: str = ""
) -> tuple[Node, ...]:
    """One typed tree for each result. The input named `unrounded` has all the digits of its compute type."""

    typed: dict[int, Node] = {}

    def visit(term: Term) -> Node:
        if id(term) not in typed:
            typed[id(term)] = first_visit(term)
        return typed[id(term)]

    def first_visit(term: Term) -> Node:
        if term.op == "name":
            name, (dtype, weight) = str(term.value), inputs[str(term.value)]
            if name == unrounded and dtype is not dtype.compute:
                return Node("convert", dtype, weight, (Node("name", dtype.compute, weight, value=name),))
            return scalars.named(name, dtype) if weight == Weight.SCALAR else Node("name", dtype, weight, value=name)
        if term.op == "constant":
            assert not isinstance(term.value, str)
            return number(term.value)
        args = list(map(visit, term.args))
        if any(arg.op == "put" for arg in args):
            raise SpecError("put(x, ids) must be a whole result")
        if term.op in ROW_FUNCTIONS:
            return _on_rows(term.op, *(_exactly(arg, _common_type([arg], Weight.ARRAY)) for arg in args))
        if term.op == "cast":
            return _cast(args[0], DTYPES[str(term.value)])
        return as_stored(args[0]) if term.op == "stored" else _apply(term.op, *args)

    return tuple(_exactly(node, _common_type([node], Weight.ARRAY)) for node in map(visit, expression.results))


def _on_rows(op: str, x: Node, *ids: Node) -> Node:
    if op in ("position", "width"):
        return Node(op, I64, Weight.ARRAY)
    if ids:
        if any(each.op != "name" or each.weight == Weight.SCALAR for each in (*ids, *[x] * (op == "take"))):
            raise SpecError(f"the {'table and the ' * (op == 'take')}ids of {op} must be names of arrays")
        if ids[0].dtype.kind != Kind.INT:
            raise SpecError(f"the ids of {op} must be integers, not {ids[0].dtype}")
        return Node(op, x.dtype, Weight.ARRAY, (x, *ids))
    if x.dtype.is_fp8:
        raise SpecError(f"{x.dtype} is a storage type and has no {op!r}; write cast(x, 'f32') first")
    if op.startswith("arg") and x.dtype.size == 8:  # a narrower value shares a word with its position
        is_best = _apply("logical_or", _apply("eq", x, _on_rows(f"a{op[3:]}", x)), _apply("isnan", x))
        return _on_rows("amin", _apply("where", is_best, _on_rows("position", x), _on_rows("width", x)))
    if op.startswith("arg"):
        return Node(op, I64, Weight.ARRAY, (as_stored(x),))
    if op in ("sum", "mean") and x.dtype.kind != Kind.FLOAT:
        x = converted(x, F32 if op == "mean" else U64 if x.dtype is U64 else I64)
    if op == "mean":
        width = Node("convert", x.dtype, Weight.ARRAY, (_on_rows("width", x),))
        return Node("div", x.dtype, Weight.ARRAY, (_on_rows("sum", x), width))
    return Node(op, x.dtype, Weight.ARRAY, (x,))


def _cast(node: Node, dtype: DType) -> Node:
    source = closed(node, dtype.compute) if node.op == OPEN else node if dtype.kind == Kind.FLOAT else as_stored(node)
    return Node("cast", dtype, max(node.weight, Weight.ZERO_DIM), (source,))


def as_stored(node: Node) -> Node:
    """A 16-bit float is held in f32, with more digits than its type has."""
    is_exact = node.dtype is node.dtype.compute or node.op in ("name", "cast", "take")
    return node if is_exact else Node("cast", node.dtype, node.weight, (node,))


def _exactly(node: Node, dtype: DType) -> Node:
    return closed(node, dtype, within=dtype.limits if dtype.kind == Kind.INT else None)


def _apply(op: str, *args: Node) -> Node:
    weight = max(arg.weight for arg in args)
    if weight == Weight.SCALAR and (worked_out := scalars.apply(op, args)):
        return worked_out
    if op in _DECIDING:
        args = tuple(map(as_stored, args))
    if op in LOGICAL:
        truths = tuple(closed(arg, BOOL) for arg in args)
        return Node(op.removeprefix("logical_").replace("not", "invert"), BOOL, weight, truths)
    conditions = (closed(as_stored(args[0]), BOOL),) if op == "where" else ()
    operands = args[len(conditions) :]
    dtype = _operation_type(op, operands, weight)
    if dtype.kind == Kind.INT:
        return _on_integers(op, conditions, operands, dtype, weight)
    typed = tuple(closed(each, dtype, rounds=op in COMPARISONS | _REMAINDERS) for each in operands)
    return Node(op, BOOL if op in COMPARISONS | _TESTS else dtype, weight, conditions + typed)


def _operation_type(op: str, operands: Sequence[Node], weight: Weight) -> DType:
    dtype = _common_type(operands, weight)
    if dtype.kind < Kind.FLOAT and op in _TO_FLOAT:
        dtype = F32 if weight > Weight.SCALAR else F64
    if weight == Weight.SCALAR and dtype is BOOL and op not in _ON_BOOL - {"add", "mul"}:
        dtype = I64  # as in Python, True + True is 2
    arrays = [each.dtype for each in operands if each.weight > Weight.SCALAR]
    if op in COMPARISONS and dtype is F32 and all(each.kind == Kind.INT and each.size > 2 for each in arrays):
        dtype = F64  # f32 would merge neighbouring integers

    shown = _SYMBOLS.get(op, op)
    if dtype.is_fp8 and op != "where":
        raise SpecError(f"{dtype} is a storage type and has no {shown!r}; write cast(x, 'f32') first")
    if (dtype is BOOL and op not in _ON_BOOL) or (dtype.kind == Kind.FLOAT and op in _ON_BITS):
        raise SpecError(f"{shown!r} does not apply to {dtype}; cast it to an integer type first")
    if op == "pow" and dtype.kind == Kind.INT and is_literal(operands[1]) and operands[1].value < 0:
        if weight > Weight.SCALAR:
            raise SpecError(f"{dtype} cannot be raised to a negative power; cast it to a float type first")
        dtype = F64
    return dtype


def _on_integers(op: str, conditions: Sequence[Node], operands: Sequence[Node], dtype: DType, weight: Weight) -> Node:
    """A lighter operand may lie outside `dtype`. It counts by its value, or is refused."""
    low, high = dtype.limits

    def plain(*typed: Node) -> Node:
        return Node(op, BOOL if op in COMPARISONS | _TESTS else typed[0].dtype, weight, (*conditions, *typed))

    def with_outsider(replacement: Node, wide: DType = dtype, within: tuple[int, int] | None = None) -> Node:
        typed = closed(replacement, wide, within=within or wide.limits)
        return plain(*(typed if each is outsider else converted(each, wide) for each in operands))

    outsider = next((each for each in operands if not _surely_fits(each, dtype)), None)
    is_typed_by_array = any(each.dtype is dtype and each.op != OPEN for each in operands)
    if outsider is None or op == "where" or not is_typed_by_array:
        is_power = op == "pow" and outsider is not None and operands[1].op == OPEN
        last = closed(operands[-1], dtype, within=(0, high)) if is_power else _exactly(operands[-1], dtype)
        return plain(*(_exactly(each, dtype) for each in operands[:-1]), last)
    if op in _WRAPPING or (op in ("shl", "pow") and outsider is operands[0]):
        return plain(*(closed(each, dtype) for each in operands))
    is_variable = outsider.op == OPEN and not is_literal(outsider)
    wide = I32 if is_variable and dtype.size < 4 else I64 if dtype.size < 8 else dtype
    if op in COMPARISONS and dtype is outsider.dtype is I64 and is_variable and outsider.value[0] == "scalar":
        return with_outsider(outsider)
    if op in COMPARISONS and is_variable and wide is not dtype:
        return with_outsider(_nearest(outsider, wide), wide)
    if op in COMPARISONS:
        nearest = _nearest(outsider, dtype)
        beyond = _apply(op, *(each if each is outsider else number(0) for each in operands))
        return _apply("where", _apply("eq", nearest, outsider), with_outsider(nearest), beyond)
    if op in ("minimum", "maximum"):
        bound = _apply(op, outsider, number(high if op == "minimum" else low))
        return with_outsider(bound if outsider.op == OPEN else _nearest(outsider, dtype))
    wide = dtype if is_variable and dtype.size == 4 else wide  # a GPU divides 64-bit integers slowly
    return converted(with_outsider(outsider, wide, (0, wide.limits[1]) if op == "pow" else None), dtype)


def _surely_fits(node: Node, dtype: DType) -> bool:
    low, high = dtype.limits
    if is_literal(node):
        return bool(low <= node.value <= high)
    if node.op == OPEN:
        return node.dtype is BOOL
    return node.dtype is BOOL or (low <= node.dtype.limits[0] and node.dtype.limits[1] <= high)


def _nearest(node: Node, dtype: DType) -> Node:
    low, high = dtype.limits
    return _apply("minimum", _apply("maximum", node, number(low)), number(high))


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
