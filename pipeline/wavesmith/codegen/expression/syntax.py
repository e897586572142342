"""Parse an expression against a list of what is allowed. Nothing is ever evaluated as Python."""

import ast
import math
import warnings
from dataclasses import dataclass, field
from functools import reduce

from wavesmith.dtypes import find_dtype
from wavesmith.errors import SpecError, suggest

MAX_CHARACTERS = 4000
MAX_OPERATIONS = 256
MAX_DEPTH = 64

Number = bool | int | float


@dataclass(frozen=True)
class Term:
    """A call of `op`. The leaves are `name` and `constant`; a `cast` keeps its type's name in `value`."""

    op: str
    args: tuple["Term", ...] = ()
    value: str | Number = ""


@dataclass(frozen=True)
class Expression:
    text: str
    results: tuple[Term, ...] = field(repr=False, compare=False)
    names: tuple[str, ...]  # in the order that they first appear


FLOAT_FUNCTIONS = frozenset(
    {
        *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "erf", "erfc"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        *("sigmoid", "silu", "gelu", "gelu_tanh", "softplus", "mish", "hardsigmoid", "hardswish"),
    }
)
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
LOGICAL = frozenset({"logical_and", "logical_or", "logical_not"})
_UNARY = ("abs", "sign", "square", "relu", "floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite", "stored")
_BINARY = ("pow", "fmod", "minimum", "maximum", "atan2", "hypot", "copysign")
# Each function's parameters after its first, and the defaults that some have.
_FUNCTIONS: dict[str, dict[str, Number | None]] = {
    **{name: {} for name in (*sorted(FLOAT_FUNCTIONS), *_UNARY)},
    **{name: {"other": None} for name in _BINARY},
    "where": {"input": None, "other": None},
    "clamp": {"min": None, "max": None},
    "cast": {"dtype": None},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
}
REDUCTIONS = ("sum", "mean", "amax", "amin", "argmax", "argmin")
# These need to know which axis is a row's.
ROW_FUNCTIONS: dict[str, dict[str, Number | None]] = {
    **{name: {} for name in (*REDUCTIONS, "position", "width")},
    **{name: {"ids": None} for name in ("take", "put")},
}
_ALIASES = {"min": "minimum", "max": "maximum", "clip": "clamp"}
_CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
# What documents and web pages put in place of an expression's own characters.
_TYPESET = str.maketrans(
    dict(zip("\u2212\u2013\u00d7\u2018\u2019\u201c\u201d", "--*''\"\"", strict=True))
    | {"\u2264": "<=", "\u2265": ">=", "\u2260": "!=", "\u200b": "", "\ufeff": ""}
)
_CALL_OPTIONS = ("out", "device", "stream", "launcher")
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr",
    ast.USub: "neg", ast.Invert: "invert", ast.Not: "logical_not", ast.And: "logical_and", ast.Or: "logical_or",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip


def parse(text: str, rowwise: bool = False) -> Expression:
    if not isinstance(text, str):
        raise SpecError(f"an expression is a string, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise SpecError(f"the expression has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    line = " ".join(word for part in text.translate(_TYPESET).splitlines() for word in part.partition("#")[0].split())
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(line, mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise SpecError(f"cannot parse the expression {line!r}: {error.args[0]}") from None
    except (RecursionError, MemoryError):
        raise SpecError(f"the expression is nested more than {MAX_DEPTH} deep") from None
    reader = _Reader(line, _FUNCTIONS | ROW_FUNCTIONS if rowwise else _FUNCTIONS)
    results = tuple(reader.read(node, 0) for node in (tree.elts if isinstance(tree, ast.Tuple) else [tree]))
    if not reader.columns:
        raise SpecError(f"the expression {line!r} names no array")
    return Expression(line, results, tuple(sorted(reader.columns, key=reader.columns.__getitem__)))


class _Reader:
    def __init__(self, text: str, functions: dict[str, dict[str, Number | None]]) -> None:
        self.text, self.functions = text, functions
        self.bound: dict[str, Term] = {}
        self.columns: dict[str, int] = {}
        self.operations = 0

    def read(self, node: ast.expr, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise SpecError(f"the expression is nested more than {MAX_DEPTH} deep")
        is_leaf = isinstance(node, ast.Name | ast.Constant | ast.NamedExpr)
        self.operations += len(node.values) - 1 if isinstance(node, ast.BoolOp) else not is_leaf
        self.operations += len(node.ops) - 1 if isinstance(node, ast.Compare) else 0
        if self.operations > MAX_OPERATIONS:
            raise SpecError(f"the expression has more than {MAX_OPERATIONS} operations")

        def each(*nodes: ast.expr) -> tuple[Term, ...]:
            return tuple(self.read(child, depth + 1) for child in nodes)

        match node:
            case ast.Constant(value=bool() | int() | float() as value):
                return Term("constant", value=value)
            case ast.Name(id=name):
                return self._name(name, node)
            case ast.NamedExpr(target=ast.Name(id=name), value=value):
                self.bound[name] = term = each(value)[0]
                if name in self.columns or name in _CONSTANTS:
                    raise self._error(f"{name!r} has a meaning already, so := cannot give it another", node)
                return term
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return each(operand)[0]
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
                return Term("constant", value=-value)
            case ast.UnaryOp(op=op, operand=operand):
                return Term(_OPERATORS[type(op)], each(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                # Python's tree for a + b + c leans left, though nothing is nested in the text.
                return Term(_OPERATORS[type(op)], (self.read(left, depth), *each(right)))
            case ast.BoolOp(op=op, values=values):
                return _chain(_OPERATORS[type(op)], each(*values))
            case ast.Compare(left=left, ops=ops, comparators=others) if all(type(op) in _OPERATORS for op in ops):
                pairs = zip(ops, [left, *others], others, strict=False)
                return _chain("logical_and", tuple(Term(_OPERATORS[type(op)], each(a, b)) for op, a, b in pairs))
            case ast.IfExp(test=test, body=chosen, orelse=otherwise):
                return Term("where", each(test, chosen, otherwise))
            case ast.Call(func=ast.Name(id=name)):
                return self._call(_ALIASES.get(name, name), node, depth + 1)
        raise self._error(f"{ast.get_source_segment(self.text, node)!r} is not allowed", node)

    def _name(self, name: str, node: ast.expr) -> Term:
        if name in self.bound:
            return self.bound[name]
        if name in _CONSTANTS:
            return Term("constant", value=_CONSTANTS[name])
        if name in _CALL_OPTIONS:
            raise self._error(f"{name!r} is an option of every call, so it cannot name an input", node)
        self.columns[name] = min(node.col_offset, self.columns.get(name, node.col_offset))
        return Term("name", value=name)

    def _call(self, name: str, node: ast.Call, depth: int) -> Term:
        if name not in self.functions:
            advice = "only ws.rowwise has it" if name in ROW_FUNCTIONS else suggest(name, self.functions)
            raise self._error(f"unknown function {name!r}", node, advice)
        parameters = self.functions[name]
        usage = f"the call should be {name}({', '.join(['x', *parameters])})"
        given = dict(zip(parameters, node.args[1:], strict=False))
        if not 1 <= len(node.args) <= 1 + len(parameters):
            raise self._error(usage, node)
        for keyword in node.keywords:
            if keyword.arg not in parameters or keyword.arg in given:
                raise self._error(usage, node)
            given[str(keyword.arg)] = keyword.value
        given = {key: arg for key, arg in given.items() if not (isinstance(arg, ast.Constant) and arg.value is None)}
        first = self.read(node.args[0], depth)

        if name == "cast":
            dtype = given.get("dtype")
            if not (isinstance(dtype, ast.Constant) and isinstance(dtype.value, str)):
                raise self._error("cast needs a type in quotes, as in cast(x, 'f16')", node)
            return Term("cast", (first,), find_dtype(dtype.value).name)
        if name == "clamp" and given:
            for bound, op in (("min", "maximum"), ("max", "minimum")):
                if bound in given:
                    first = Term(op, (first, self.read(given[bound], depth)))
            return first
        args = [first]
        for key, default in parameters.items():
            if key in given:
                args.append(self.read(given[key], depth))
            elif default is not None:
                args.append(Term("constant", value=default))
            else:
                raise self._error(usage, node)
        return Term(name, tuple(args))

    def _error(self, problem: str, node: ast.expr, advice: str = "") -> SpecError:
        place = f"at column {node.col_offset + 1} of {self.text!r}"
        return SpecError(f"{problem} {place}; {advice}" if advice else f"{problem} {place}")


def _chain(op: str, terms: tuple[Term, ...]) -> Term:
    return reduce(lambda left, right: Term(op, (left, right)), terms)
