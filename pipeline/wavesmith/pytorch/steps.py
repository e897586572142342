"""What each node of an ATen graph is in the provider's terms, or why it is none of ours."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from wavesmith.dtypes import BY_LONG_NAME
from wavesmith.provider import Node

aten = torch.ops.aten
VIEWS = (aten.view.default, aten._unsafe_view.default)
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
# PyTorch writes these in terms of the ops below.
DECOMPOSED = [
    getattr(aten, name)
    for name in (
        *("silu_backward", "gelu_backward", "tanh_backward", "sigmoid_backward", "threshold_backward", "elu_backward"),
        *("leaky_relu_backward", "softplus_backward", "mish_backward", "hardswish_backward", "hardsigmoid_backward"),
        *("hardtanh_backward", "native_dropout_backward", "addcmul", "addcdiv", "lerp"),
    )
]


class Left(Exception):
    """The reason that a node stays with PyTorch."""


@dataclass(eq=False)
class Step:
    """One ATen op. The provider's nodes name values as the ATen graph does, and the last gives `result`."""

    op: fx.Node
    result: fx.Node  # `op`, or the view that unflattens its product
    nodes: list[Node] = field(default_factory=list)
    sources: dict[str, fx.Node] = field(default_factory=dict)

    def __call__(self, op: str, *inputs: Any, **attributes: str) -> str:
        """Add a node. Its inputs are ATen nodes, numbers, or what this returned before."""
        for each in inputs:
            if isinstance(each, fx.Node):
                self.sources[each.name] = each
            elif not isinstance(each, str | bool | int | float):
                raise Left(f"it takes a {type(each).__name__}")
        names = tuple(each.name if isinstance(each, fx.Node) else each for each in inputs)
        self.nodes.append(Node(op, names, f"{self.result.name}.{len(self.nodes)}", **attributes))
        return self.nodes[-1].output

    def cast(self, value: Any) -> str:
        return self("cast", value, dtype=type_name(value_of(self.result).dtype))

    @property
    def kind(self) -> str:
        return next((node.op for node in self.nodes if node.op in ("matmul", "select")), "pointwise")


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def type_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in BY_LONG_NAME:
        raise Left(f"there are no {name} kernels")
    return BY_LONG_NAME[name].name


def _scaled(step: Step, value: Any, alpha: Any) -> Any:
    return value if alpha == 1 else step("mul", step.cast(value) if isinstance(value, fx.Node) else value, alpha)


def _divide(step: Step, a: Any, b: Any, rounding_mode: str | None = None) -> str:
    if rounding_mode == "trunc":
        raise Left("there is no division that rounds towards zero")
    return step("floor_divide" if rounding_mode else "div", a, b)


def _clamp(step: Step, x: Any, min: Any = None, max: Any = None) -> str:
    x = x if min is None else step("maximum", x, min)
    return step("copy", x) if max is None else step("minimum", x, max)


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


def _unflattened(step: Step, a: fx.Node, b: fx.Node, bias: fx.Node | None) -> tuple[fx.Node, fx.Node]:
    """ATen flattens a product's batches with views. Seeing through them lets what follows it join its kernel."""
    view, *others = step.op.users or [step.op]
    if others or view.target not in VIEWS or (bias is not None and value_of(bias).dim() > 1):
        return a, b
    flattened, kept = ([a, b], 2) if step.op.target is aten.bmm.default else ([a], 1)
    shape, wholes = value_of(view).shape, []
    for operand in flattened:
        if operand.target not in VIEWS:
            return a, b
        wholes.append(operand.args[0])
        if not _are_equal(value_of(wholes[-1]).shape, (*shape[:-kept], *value_of(operand).shape[-kept:])):
            return a, b
    if len(shape) < 2 or not _are_equal(shape[-kept:], value_of(step.op).shape[-kept:]):
        return a, b
    step.result = view
    return wholes[0], wholes[1] if kept == 2 else b


def _product(step: Step, a: fx.Node, b: fx.Node, bias: fx.Node | None = None) -> str:
    product = step("matmul", *_unflattened(step, a, b, bias))
    return product if bias is None else step("add", product, bias)


def _as(op: str) -> Callable[..., str]:
    return lambda step, *inputs: step(op, *inputs)


_SAME_NAME = """
    mul floor_divide remainder fmod pow neg abs sign reciprocal copysign hypot minimum maximum where floor ceil trunc
    eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or logical_not isnan isinf
    sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    relu sigmoid silu mish hardsigmoid hardswish erf erfc
"""
# Each takes a step, and then the ATen op's arguments.
_RULES: dict[str, Callable[..., str]] = {
    **{name: _as(name) for name in _SAME_NAME.split()},
    "add": lambda step, a, b, alpha=1: step("add", a, _scaled(step, b, alpha)),
    "sub": lambda step, a, b, alpha=1: step("sub", a, _scaled(step, b, alpha)),
    "rsub": lambda step, a, b, alpha=1: step("sub", b, _scaled(step, a, alpha)),
    "div": _divide,
    "sgn": _as("sign"),
    "round": lambda step, x, decimals=0: _only(decimals == 0, step("round", x)),
    "clamp": _clamp,
    "clamp_min": _as("maximum"),
    "clamp_max": _as("minimum"),
    "hardtanh": lambda step, x, min_val=-1, max_val=1: _clamp(step, x, min_val, max_val),
    "gelu": lambda step, x, approximate="none": step("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "leaky_relu": lambda step, x, negative_slope=0.01: step("leaky_relu", x, negative_slope),
    "elu": lambda step, x, alpha=1, scale=1, input_scale=1: _only(scale == input_scale == 1, step("elu", x, alpha)),
    "softplus": lambda step, x, beta=1, threshold=20: _only((beta, threshold) == (1, 20), step("softplus", x)),
    "masked_fill": lambda step, x, mask, value: step("where", mask, step.cast(value), x),
    "logical_xor": lambda step, a, b: step("ne", step("logical_not", a), step("logical_not", b)),
    "clone": lambda step, x, memory_format=None: step("copy", x),
    "_to_copy": lambda step, x, **options: step.cast(x),
    "convert_element_type": lambda step, x, dtype: step.cast(x),
    "scalar_tensor": lambda step, number, **options: step.cast(number),
    "mm": _product,
    "bmm": _product,
    "addmm": lambda step, bias, a, b, beta=1, alpha=1: _only(alpha == beta == 1, _product(step, a, b, bias)),
    "masked_select": _select,
    "index": _index,
}


def is_operator(node: fx.Node) -> bool:
    return node.op == "call_function" and isinstance(node.target, torch._ops.OpOverload)


def is_pointwise_or_linear(node: fx.Node) -> bool:
    """By PyTorch's own marks, whether or not we have a rule for it."""
    others = (*_PRODUCTS, aten.baddbmm.default, aten._to_copy.default)
    return torch.Tag.pointwise in node.target.tags or node.target in others


def step_for(node: fx.Node) -> Step:
    """Raises Left."""
    name = node.target.overloadpacket.__name__
    if node.target.namespace not in ("aten", "prims") or name not in _RULES:
        raise Left("there is no rule for it" if is_pointwise_or_linear(node) else "it is of no family of ours")
    result = value_of(node)
    if not isinstance(result, torch.Tensor) or node.target._schema.is_mutable:
        raise Left("it does not give one new tensor")
    for tensor in (result, *map(value_of, node.all_input_nodes)):
        if isinstance(tensor, torch.Tensor):
            _check_tensor(tensor, result.device)
    if node.kwargs.get("pin_memory"):
        raise Left("it pins memory")
    step = Step(node, node)
    try:
        _RULES[name](step, *node.args, **node.kwargs)
    except TypeError:
        raise Left(f"there is no rule for its {node.target._overloadname} form") from None
    last = step.nodes.pop()
    step.nodes.append(Node(last.op, last.inputs, step.result.name, last.dtype, last.count))
    return step


def _check_tensor(tensor: Any, device: Any) -> None:
    if tensor.device != device:
        raise Left("its tensors are on different devices")
    if device.type not in ("cpu", "cuda"):
        raise Left(f"its tensors are on {device.type}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor():
        raise Left("a tensor is not plain, dense storage")
    type_name(tensor.dtype)
