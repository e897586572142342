"""What an expression should give, computed by NumPy. It checks kernels; it never stands in for one."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.bundle.scalars import evaluator
from wavesmith.codegen.expression.lowering import constant_of
from wavesmith.codegen.expression.nodes import Node
from wavesmith.codegen.expression.syntax import ROW_FUNCTIONS
from wavesmith.dtypes import DType, Kind

WIDTH = "the width"  # among the inputs of an expression over rows
_SUM_STEPS = 8  # a long sum may be off by as much as this many steps on all its terms
Array = NDArray[Any]
Disturbance = Callable[[Array, Node], Array]

_erf = np.vectorize(math.erf, otypes=[float])
_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _integer_power(x: Array, y: Array) -> Array:
    wrapped = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, wrapped)


_EXACT: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("abs", "minimum", "maximum", "fmod", "mod", "copysign", "where")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite")},
    "neg": np.negative, "floordiv": np.floor_divide, "shl": np.left_shift, "shr": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "invert": np.invert,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "sign": lambda x: np.where(np.isnan(x), 0, np.sign(x)),
    "relu": lambda x: np.where(x < 0, 0, x),
}  # fmt: skip
_ROUNDED: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("add", "square", "sqrt", "reciprocal", "hypot", "exp", "exp2", "expm1")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh")},
    **{name: getattr(np, name) for name in ("tanh", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": lambda x, y: _integer_power(x, y) if x.dtype.kind in "iu" else np.power(x, y),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
    "erfc": _erfc,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (0.5 * _erfc(-x / math.sqrt(2))),
    "gelu_tanh": lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "softplus": lambda x: np.logaddexp(0, x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * (np.clip(x + 3, 0, 6) / 6),
}


def evaluate(node: Node, inputs: Mapping[str, Any], disturb: Disturbance | None = None) -> Array:
    """The value in its compute type. `disturb` may move each inexact f64 result before it is rounded."""
    return node.fold(lambda each, args: _evaluate_one(each, args, inputs, disturb))


def _evaluate_one(node: Node, args: list[Array], inputs: Mapping[str, Any], disturb: Disturbance | None) -> Array:
    compute = node.dtype.compute.numpy
    if node.op == "host":
        return np.asarray(evaluator(node.value)(inputs)).astype(compute)
    if node.op in ("name", "constant"):
        return np.asarray(inputs[node.value] if node.op == "name" else node.value).astype(compute)
    with np.errstate(all="ignore"):
        if node.op in ROW_FUNCTIONS:
            return np.asarray(_on_rows(node, args, inputs[WIDTH], disturb)).astype(compute)
        if node.op in ("cast", "convert"):
            return cast(args[0], node.dtype if node.op == "cast" else node.dtype.compute).astype(compute)
        if node.op in _EXACT:
            return np.asarray(_EXACT[node.op](*args)).astype(compute)
        if node.dtype.kind != Kind.FLOAT:
            return np.asarray(_ROUNDED[node.op](*args)).astype(compute)
        wide = [arg.astype(np.float64) for arg in args]
        exponent = constant_of(node.args[1]) if node.op == "pow" else None
        if exponent in (0.5, -0.5):
            exact = _ROUNDED["sqrt" if exponent == 0.5 else "rsqrt"](wide[0])
        else:
            exact = _ROUNDED[node.op](*wide)
        return np.asarray(disturb(np.asarray(exact), node) if disturb else exact).astype(compute)


def _on_rows(node: Node, args: list[Array], width: int, disturb: Disturbance | None) -> Any:
    if node.op in ("position", "width", "put"):
        return args[0] if args else np.arange(width) if node.op == "position" else width
    if node.op == "take":
        table, ids = args
        return table[(ids, *np.indices(table.shape[1:], sparse=True))]
    rows, is_float = np.broadcast_to(args[0], (*args[0].shape[:-1], width)), args[0].dtype.kind == "f"
    if node.op.startswith("arg"):
        return getattr(np, node.op)(rows, -1, keepdims=True)
    if node.op != "sum":
        low, high = (
            (-np.inf, np.inf) if is_float else (False, True) if node.dtype.kind == Kind.BOOL else node.dtype.limits
        )
        return getattr(np, node.op)(rows, -1, keepdims=True, initial=low if node.op == "amax" else high)
    total = rows.sum(-1, np.longdouble if is_float else None, keepdims=True)
    if not (disturb and is_float):
        return total
    size = _SUM_STEPS * np.nan_to_num(np.abs(rows).sum(-1, np.float64, keepdims=True), posinf=0)
    return total + (disturb(size, node) - size)


def cast(values: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        if dtype.kind == Kind.INT and values.dtype.kind == "f":
            wide = np.iinfo(dtype.numpy if dtype.size >= 4 else np.int32)
            whole = np.nan_to_num(values.astype(np.float64), nan=0)
            inside = np.clip(whole, wide.min, np.nextafter(float(wide.max + 1), 0)).astype(wide.dtype)
            return np.where(whole >= float(wide.max + 1), wide.dtype.type(wide.max), inside).astype(dtype.numpy)
        computed = values.astype(dtype.compute.numpy)
        return np.asarray(np.clip(computed, -448, 448) if dtype.name == "f8e4m3fn" else computed).astype(dtype.numpy)
