"""What each ATen op is in the provider's terms. A rule gives eager's result, with its roundings and its casts."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from wavesmith.provider.expressions import FIXED_EXPONENTS
from wavesmith.provider.graph import REDUCTIONS
from wavesmith.pytorch.steps import NOT_ZERO, Left, Range, Source, Step, value_of


def _as(op: str) -> Callable[..., str]:
    return lambda step, *inputs: step(op, *map(step.operand, inputs))


def _comparison(op: str) -> Callable[..., str]:
    def rule(step: Step, a: Any, b: Any) -> str:
        dtype = step.common_type(a, b)
        return step(op, step.operand(a, dtype), step.operand(b, dtype))

    return rule


def _sum(step: Step, op: str, a: Any, b: Any, alpha: Any) -> str:
    a, b = (step.operand(each, keeps_digits=step.is_on_gpu) for each in (a, b))
    return step(op, a, b if alpha == 1 else step("mul", b, step.operand(alpha, keeps_digits=step.is_on_gpu)))


def _scaling(step: Step, op: str, a: Any, b: Any) -> str:
    if op == "floor_divide" and not step.dtype.is_floating_point:
        step.require(b, NOT_ZERO)
    return step(op, step.operand(a, keeps_digits=step.is_on_gpu), step.operand(b, keeps_digits=True))


def _remainder(op: str) -> Callable[..., str]:
    def rule(step: Step, a: Any, b: Any) -> str:
        if not step.dtype.is_floating_point:
            step.require(b, NOT_ZERO)
        return step(op, step.operand(a), step.operand(b))

    return rule


def _divide(step: Step, a: Any, b: Any, rounding_mode: str | None = None) -> str:
    if rounding_mode == "trunc":
        raise Left("there is no division that rounds towards zero")
    return _scaling(step, "floor_divide" if rounding_mode else "div", a, b)


def _power(step: Step, x: Any, exponent: Any) -> str:
    if not step.dtype.is_floating_point:
        step.require(exponent, Range(0, math.inf))
    x = step.operand(x)
    if exponent in (3, -2) and (step.dtype == torch.bfloat16 or (step.dtype == torch.float16 and step.is_on_gpu)):
        square = step.cast(step("mul", x, x))
        return step("mul", square, x) if exponent == 3 else step("reciprocal", square)
    return step("pow", x, exponent if exponent in FIXED_EXPONENTS else step.operand(exponent))


def _clamp(step: Step, x: Any, min: Any = None, max: Any = None) -> str:
    x = step.operand(x) if min is None else step("maximum", step.operand(x), step.operand(min))
    return step("copy", x) if max is None else step("minimum", x, step.operand(max))


def _threshold_backward(step: Step, gradient: Any, x: Any, threshold: Any) -> str:
    wide = step.operand(x) if step.is_on_gpu else step.widened(x)
    return step("where", step("le", wide, threshold), 0, step.operand(gradient))


def _hardtanh_backward(step: Step, gradient: Any, x: Any, low: Any, high: Any) -> str:
    """At NaN, a GPU passes the gradient on and the CPU does not."""
    x, gradient = step.widened(x), step.operand(gradient)
    if step.is_on_gpu:
        return step("where", step("logical_or", step("le", x, low), step("ge", x, high)), 0, gradient)
    return step("where", step("logical_and", step("gt", x, low), step("lt", x, high)), gradient, 0)


def _only(plain: bool, value: str) -> str:
    if not plain:
        raise Left("only its default parameters are supported")
    return value


def _index(step: Step, x: fx.Node, indices: list[fx.Node | None]) -> str:
    mask = indices[0]
    if len(indices) > 1 or mask is None or value_of(mask).dtype != torch.bool:
        raise Left("only an index that is one mask is a select")
    return _select(step, x, mask)


def _select(step: Step, x: fx.Node, mask: fx.Node) -> str:
    if not _are_equal(value_of(x).shape, value_of(mask).shape):
        raise Left("the mask does not have the array's shape")
    return step("select", x, mask, count="count")


def _are_equal(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return bool(statically_known_true(sym_eq(tuple(first), tuple(second))))


def _product(step: Step, a: fx.Node, b: fx.Node) -> str:
    return step("matmul", Source(a, "a"), Source(b, "b"))


def _product_plus(step: Step, c: fx.Node, a: fx.Node, b: fx.Node, *, beta: Any = 1, alpha: Any = 1) -> str:
    """A beta of 0 hides whatever `c` holds."""
    step.require(beta if isinstance(beta, fx.Node) else 1, NOT_ZERO)
    product = _product(step, a, b) if alpha == 1 else step("mul", _product(step, a, b), alpha)
    return product if beta == 0 else step("add", product, c if beta == 1 else step("mul", c, beta))


def _scaled_product(
    step: Step,
    a: fx.Node,
    b: fx.Node,
    scale_a: fx.Node,
    scale_b: fx.Node,
    bias: fx.Node | None = None,
    scale_result: fx.Node | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> str:
    rows, columns = value_of(step.op).shape
    for scale, shape in ((value_of(scale_a), (rows, 1)), (value_of(scale_b), (1, columns))):
        is_one = scale.dim() <= 2 and _are_equal([scale.numel()], [1])
        if scale.dtype != torch.float32 or not (is_one or _are_equal(scale.shape, shape)):
            raise Left("its scales are not f32 numbers for each matrix, row or column")
    if scale_result is not None or step.dtype.itemsize == 1:
        raise Left("its result is scaled to 8 bits")
    scaled = step("mul", step("mul", _product(step, a, b), scale_a), scale_b)
    return step.cast(scaled if bias is None else step("add", scaled, bias))


def _reduction(op: str, step: Step, x: fx.Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> str:
    rank, result_type = value_of(x).dim(), step.dtype
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    step.reduced = tuple(sorted({each % rank for each in dims})) if rank else ()
    named = {"dtype": result_type} if op in ("sum", "mean") else {}
    step.on_rows = lambda rows: getattr(torch, op)(rows, -1, keepdim=True, **named).to(result_type)
    if op in ("any", "all"):
        if dim is not None and not isinstance(dim, int) and not dim:
            raise Left("it reduces no axis")
        return step.cast(step("amax" if op == "any" else "amin", step.cast(step.cast(x, torch.bool), torch.int32)))
    if not named:
        return step(op, x)
    total = step(op, step.operand(x))
    return total if result_type.is_floating_point or result_type == torch.int64 else step.cast(total)


def _softmax(step: Step, x: fx.Node, dim: int, half_to_float: bool) -> str:
    """It is one step, so that 16-bit values keep their type, whose exp is the quick one, and yet are not rounded."""
    rank, dtype = value_of(x).dim(), step.dtype
    step.reduced, step.on_rows = (dim % rank,) if rank else (), lambda rows: rows.softmax(-1, dtype)
    scores = step.operand(x)
    powers = step("exp", step("sub", scores, step("amax", scores)))
    return step("mul", powers, step("reciprocal", step("sum", powers)))


def _reducing(op: str) -> Callable[..., str]:
    return lambda *arguments, **named: _reduction(op, *arguments, **named)


def _constant(number: Any) -> Callable[..., str]:
    return lambda step, *arguments, **options: step.converted(number)


_SAME_NAME = """
    neg abs sign reciprocal copysign hypot minimum maximum floor ceil trunc bitwise_and bitwise_or bitwise_xor
    bitwise_not sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh
    acosh atanh relu sigmoid silu mish hardsigmoid hardswish erf erfc
"""
_TESTS = ("logical_and", "logical_or", "logical_not", "isnan", "isinf")
# Each takes a step, and then the ATen op's arguments.
RULES: dict[str, Callable[..., str]] = {
    **{name: _as(name) for name in _SAME_NAME.split()},
    **{name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: lambda step, *inputs, op=name: step(op, *inputs) for name in _TESTS},
    **{name: _remainder(name) for name in ("remainder", "fmod")},
    "add": lambda step, a, b, alpha=1: _sum(step, "add", a, b, alpha),
    "sub": lambda step, a, b, alpha=1: _sum(step, "sub", a, b, alpha),
    "rsub": lambda step, a, b, alpha=1: _sum(step, "sub", b, a, alpha),
    "mul": lambda step, a, b: _scaling(step, "mul", a, b),
    "div": _divide,
    "floor_divide": lambda step, a, b: _scaling(step, "floor_divide", a, b),
    "pow": _power,
    "sgn": _as("sign"),
    "round": lambda step, x, decimals=0: _only(decimals == 0, step("round", x)),
    "clamp": _clamp,
    "clamp_min": _as("maximum"),
    "clamp_max": _as("minimum"),
    "hardtanh": lambda step, x, min_val=-1, max_val=1: _clamp(step, x, min_val, max_val),
    "hardtanh_backward": _hardtanh_backward,
    "threshold_backward": _threshold_backward,
    "gelu": lambda step, x, approximate="none": step("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "leaky_relu": lambda step, x, negative_slope=0.01: step("leaky_relu", x, negative_slope),
    "elu": lambda step, x, alpha=1, scale=1, input_scale=1: _only(scale == input_scale == 1, step("elu", x, alpha)),
    "softplus": lambda step, x, beta=1, threshold=20: _only((beta, threshold) == (1, 20), step("softplus", x)),
    "where": lambda step, mask, a, b: step("where", mask, step.operand(a), step.operand(b)),
    "masked_fill": lambda step, x, mask, value: step("where", mask, step.cast(step.checked(value)), x),
    "logical_xor": lambda step, a, b: step("ne", step("logical_not", a), step("logical_not", b)),
    "clone": lambda step, x, memory_format=None: step.converted(x),
    "_to_copy": lambda step, x, **options: step.converted(x),
    "convert_element_type": lambda step, x, dtype: step.converted(x),
    "copy": lambda step, old, new, non_blocking=False: step.converted(new),
    "scalar_tensor": lambda step, number, **options: step.converted(number),
    **{name: lambda step, like, number, **options: step.converted(number) for name in ("full", "full_like", "fill")},
    "new_full": lambda step, like, sizes, number, **options: step.converted(number),
    **{name: _constant(0) for name in ("zeros", "zeros_like", "new_zeros")},
    **{name: _constant(1) for name in ("ones", "ones_like", "new_ones")},
    **{name: _reducing(name) for name in (*REDUCTIONS, "any", "all")},
    "_softmax": _softmax,
    "max": lambda step, x: _reduction("amax", step, x),
    "min": lambda step, x: _reduction("amin", step, x),
    **dict.fromkeys(("mm", "bmm", "_int_mm"), _product),
    **dict.fromkeys(("addmm", "baddbmm"), _product_plus),
    "_scaled_mm": _scaled_product,
    "masked_select": _select,
    "index": _index,
}
# For the ops of other libraries, which add their own.
LIBRARY_RULES: dict[Any, Callable[..., str]] = {}


def rule_for(node: fx.Node) -> Callable[..., str] | None:
    is_pytorchs = node.target.namespace in ("aten", "prims") and not node.target._schema.is_mutable
    return RULES.get(node.target.overloadpacket.__name__) if is_pytorchs else LIBRARY_RULES.get(node.target)


def step_for(node: fx.Node, rule: Callable[..., str]) -> Step:
    """Raises Left."""
    step = Step(node, value_of(node).dtype)
    try:
        result = rule(step, *node.args, **node.kwargs)
    except (TypeError, AttributeError):
        raise Left(f"there is no rule for its {node.target._overloadname} form") from None
    if step.is_widened:
        step.cast(result)
    return step
