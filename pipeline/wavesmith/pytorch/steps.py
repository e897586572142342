"""One node of an ATen graph, as the provider's nodes that compute it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import fx
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from wavesmith.dtypes import BY_LONG_NAME
from wavesmith.provider import Node
from wavesmith.provider.graph import REDUCTIONS

aten = torch.ops.aten
_UNMARKED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_PRODUCT = re.compile(r"(^|_)((b?add)?b?m[mv]|gem[mv]|linear|matmul)($|_)")
_KINDS = {"matmul": "product", "quantized_linear": "product", "select": "select"} | dict.fromkeys(
    REDUCTIONS, "reduction"
)


class Left(Exception):
    """The reason that a node stays with PyTorch."""


class Range(NamedTuple):
    """The numbers for which a kernel gives what eager does. Outside them, eager wraps or raises in ways of its own."""

    low: float
    high: float
    has_zero: bool = True

    def holds(self, number: float) -> bool:
        if isinstance(number, int) and not -(2**63) <= number < 2**64:  # eager cannot even read it
            return False
        is_special = isinstance(number, float) and not math.isfinite(number) and isinstance(self.high, float)
        return is_special or (self.low <= number <= self.high and (self.has_zero or number != 0))


NOT_ZERO = Range(-math.inf, math.inf, has_zero=False)


class Source(NamedTuple):
    """With no role, it is broadcast over the op. `a` and `b` are a product's factors, and `flat` is read whole."""

    node: fx.Node
    role: Literal["", "a", "b", "flat"] = ""
    shape: tuple[int, ...] = ()  # that a flat one is given


@dataclass(eq=False)
class Step:
    """One ATen op. Its nodes read `in0`, `in1` and so on, which are its sources, and the last gives its result."""

    op: fx.Node
    dtype: Any
    nodes: list[Node] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    ranges: list[tuple[int, Range]] = field(default_factory=list)  # by the position of a source that is a number
    reduced: tuple[int, ...] = ()  # the axes of its first source that a reduction runs over
    on_rows: Callable[..., Any] | None = (
        None  # in eager, from the sources, if the op itself cannot take a kernel's views
    )
    is_widened: bool = False  # an operand has more digits than the result
    untimed_rows: int = 0  # up to so many, a product is known to beat PyTorch's
    # Says before each call whether a product's kernel may run, from the op's arguments that are listed.
    guard: tuple[Callable[..., bool], tuple[fx.Node, ...]] | None = None

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. Its inputs are ATen nodes, Sources, numbers, or what this returned before."""
        for each in inputs:
            if not isinstance(each, fx.Node | Source | str | bool | int | float):
                raise Left(f"it takes a {type(each).__name__}")
        names = tuple(f"in{self._position(each)}" if isinstance(each, fx.Node | Source) else each for each in inputs)
        self.nodes.append(Node(op, names, f"v{len(self.nodes)}", **attributes))
        return self.nodes[-1].output

    def _position(self, given: Any) -> int:
        source = given if isinstance(given, Source) else Source(given)
        if source not in self.sources:
            self.sources.append(source)
        return self.sources.index(source)

    @property
    def is_on_gpu(self) -> bool:
        return bool(value_of(self.op).is_cuda)

    @property
    def kind(self) -> str:
        return next((_KINDS[node.op] for node in self.nodes if node.op in _KINDS), "pointwise")

    def in_eager(self, *operands: Any) -> Any:
        """The operands are the sources' values over a kernel's loop."""
        if self.on_rows:
            return self.on_rows(*operands)
        given = {  # a tensor with no dimensions has less say in the result's type
            node: each[(0,) * each.dim()] if isinstance(each, torch.Tensor) and not value_of(node).dim() else each
            for (node, *_), each in zip(self.sources, operands, strict=True)
        }
        args, kwargs = fx.map_arg((self.op.args, self.op.kwargs), given.get)
        return self.op.target(*args, **{name: each for name, each in kwargs.items() if name != "memory_format"})

    def cast(self, value: Any, dtype: Any = None) -> str:
        return self("cast", value, dtype=type_name(dtype or self.dtype))

    def converted(self, value: Any) -> str:
        """The whole of an op that only copies a tensor, or spreads a number."""
        dtype, tensor = self.dtype, value_of(value) if isinstance(value, fx.Node) else None
        if isinstance(tensor, torch.Tensor):
            self.on_rows = lambda x: x.to(dtype)
            return self("copy", value) if tensor.dtype == dtype else self.cast(value)
        device = value_of(self.op).device
        self.on_rows = lambda number=value: torch.full((2,), number, dtype=dtype, device=device)[0]
        return self.cast(self.checked(value))

    def widened(self, value: Any) -> Any:
        return self.cast(value, torch.float32) if self.dtype.itemsize < 4 else value

    def common_type(self, *operands: Any) -> Any:
        values = [value_of(each) if isinstance(each, fx.Node) else each for each in operands]
        return elementwise_dtypes(*values, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]

    def operand(self, value: Any, dtype: Any = None, keeps_digits: bool = False) -> Any:
        """As eager hands it to an op on `dtype`. A few ops keep all of f32's digits in a number from the host."""
        dtype, tensor = dtype or self.dtype, value_of(value) if isinstance(value, fx.Node) else None
        is_narrow = dtype.is_floating_point and dtype.itemsize < 4
        if not isinstance(tensor, torch.Tensor):
            self.checked(value, torch.float32 if is_narrow and keeps_digits else dtype)
            return self.cast(value, dtype) if is_narrow and not keeps_digits else value
        if tensor.dtype == dtype:
            return value
        if is_narrow and keeps_digits and not tensor.dim() and not tensor.is_cuda:
            self.is_widened, dtype = True, torch.float32
        return self.cast(value, dtype)

    def checked(self, value: Any, dtype: Any = None) -> Any:
        """A number must fit the type."""
        dtype = dtype or self.dtype
        if dtype != torch.bool:
            info = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
            self.require(value, Range(info.min, info.max))
        return value

    def require(self, value: Any, allowed: Range) -> None:
        if isinstance(value, int | float) and not allowed.holds(value):
            raise Left("one of its numbers is out of range")
        if isinstance(value, fx.Node) and not isinstance(value_of(value), torch.Tensor):
            self.ranges.append((self._position(value), allowed))


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def type_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in BY_LONG_NAME:
        raise Left(f"there are no {name} kernels")
    return BY_LONG_NAME[name].name


def check_plain(tensor: Any) -> None:
    """Raises Left unless a kernel can address the tensor."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise Left(f"its tensors are on {tensor.device.type}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor():
        raise Left("a tensor is not plain, dense storage")
    type_name(tensor.dtype)


def is_operator(node: fx.Node) -> bool:
    return node.op == "call_function" and isinstance(node.target, torch._ops.OpOverload)


def is_view(node: fx.Node) -> bool:
    return is_operator(node) and (node.target.is_view or node.target in _UNMARKED_VIEWS)


def is_pointwise_or_linear(node: fx.Node) -> bool:
    """By PyTorch's own marks and names, whether or not we have a rule for it."""
    is_pointwise = torch.Tag.pointwise in node.target.tags or node.target is aten._to_copy.default
    return is_pointwise or bool(_PRODUCT.search(node.target.overloadpacket.__name__))
