"""Turn an ATen graph into tasks: kernels for each op that has a rule, and a call of PyTorch for each other.

A view makes no task. It is only an offset and strides into the buffer of the op before it.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from wavesmith.pytorch.buffers import Access, Axis, Buffer, Extra, View
from wavesmith.pytorch.kernels import Kernel, Store, Value, applied, by_stride
from wavesmith.pytorch.movements import MOVEMENTS
from wavesmith.pytorch.rules import rule_for, step_for
from wavesmith.pytorch.sizes import size_of, symbols_in, tidy, typical, volume
from wavesmith.pytorch.steps import (
    Left,
    Source,
    Step,
    aten,
    check_plain,
    is_operator,
    is_pointwise_or_linear,
    is_view,
    value_of,
)
from wavesmith.pytorch.tasks import Call, Formula, Product, Task

_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


class Lowered:
    """`check` raises Left for a kernel that is not to be ours, and so does `stand_in` for an op that we run whole."""

    def __init__(
        self,
        module: fx.GraphModule,
        graph: fx.Graph,
        check: Callable[[Kernel], None],
        stand_in: Callable[[fx.Node], Any],
    ) -> None:
        self._module, self._check, self._stand_in = module, check, stand_in
        self._places: dict[fx.Node, Any] = {}  # a View, a list of them, or a Buffer that is opaque
        self._symbols: set[Any] = set()
        self.tasks: list[list[Task]] = []  # for each op
        self.left: dict[fx.Node, str] = {}
        self.changes: dict[Buffer, list[int]] = {}  # for memory that is written in place, the ops that do so
        placeholders = graph.find_nodes(op="placeholder")
        self.input_symbols = [self._revealed_by(node) for node in placeholders]
        self.inputs = [self._define(node, "input") for node in placeholders]
        for node in graph.nodes:
            if node.op != "placeholder" and not self._resolve_view(node):
                self.tasks.append(self._lower(node))

    def _revealed_by(self, node: fx.Node) -> tuple[tuple[Any, str], ...]:
        """The symbols that are first known from this value."""
        value, found = value_of(node), {}
        if isinstance(value, torch.SymInt):
            found[size_of(value)] = ""
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            found |= {size_of(each): f".stride({axis})" for axis, each in enumerate(value.stride())}
            found |= {size_of(each): f".size({axis})" for axis, each in enumerate(value.shape)}
        new = {size: how for size, how in found.items() if getattr(size, "is_Symbol", False)}
        new = {symbol: how for symbol, how in new.items() if symbol not in self._symbols}
        self._symbols |= new.keys()
        return tuple(new.items())

    def _described(self, tensor: Any, origin: str) -> Buffer:
        """Raises Left unless kernels can address it."""
        if not isinstance(tensor, torch.Tensor):
            raise Left("it does not give one tensor")
        check_plain(tensor)
        buffer = Buffer.like(tensor, origin)
        if not self._symbols.issuperset(symbols_in((*buffer.sizes, *buffer.strides))):
            raise Left("its sizes do not follow from those of the graph's inputs")
        if any(not isinstance(size, int) and typical(size) < 2 for size in buffer.sizes):
            raise Left("a size that may vary was traced as 0 or 1, so it is not known whether it broadcasts")
        return buffer

    def _define(self, node: fx.Node, origin: Any) -> Buffer:
        try:
            self._places[node] = (buffer := self._described(value_of(node), origin)).whole
        except Left:
            self._places[node] = buffer = Buffer(origin)
        return buffer

    def _resolve_view(self, node: fx.Node) -> bool:
        parent = self._places.get(node.args[0]) if node.args and isinstance(node.args[0], fx.Node) else None
        if node.target is operator.getitem and isinstance(parent, list):
            self._places[node] = parent[node.args[1]]
        # The offset that as_strided takes counts from the storage's start, which may differ from call to call.
        elif is_view(node) and isinstance(parent, View) and node.target is not aten.as_strided.default:
            with suppress(Left):
                views = [self._view(each, value_of(node.args[0]), parent) for each in tree_leaves(value_of(node))]
                self._places[node] = views if isinstance(value_of(node), list | tuple) else views[0]
        return node in self._places

    def _view(self, tensor: Any, traced_parent: Any, parent: View) -> View:
        described = self._described(tensor, "")
        shift = tidy(size_of(tensor.storage_offset()) - size_of(traced_parent.storage_offset()))
        if tensor.dtype != traced_parent.dtype or not self._symbols.issuperset(symbols_in([shift])):
            raise Left("it is more than new strides")
        return View(parent.buffer, tidy(parent.offset + shift), described.sizes, described.strides)

    def _lower(self, node: fx.Node) -> list[Task]:
        value = value_of(node)
        is_arithmetic = node.target in _SIZE_QUERIES or getattr(node.target, "__module__", "") == "_operator"
        is_known = isinstance(value, torch.SymInt) and self._symbols.issuperset(symbols_in([size_of(value)]))
        if is_arithmetic and is_known and node.target is not operator.getitem:
            return [Call(node, None, Formula(size_of(value)), {}, self._define(node, "pytorch"))]
        if node.target is aten._assert_tensor_metadata.default:  # tracing has checked it
            return []
        if is_operator(node):
            try:
                if node.target in (aten._grouped_mm.default, torch.ops.wavesmith.scaled_dot_product_attention.default):
                    function = self._stand_in(node)
                    return [replace(self._as_call(node), function=function)]
                return self._as_kernels(node)
            except Left as reason:
                self.left[node] = str(reason)
        return [self._as_call(node)]

    def _arguments(self, node: fx.Node) -> Any:
        return fx.map_arg((node.args, node.kwargs), self._places.__getitem__)

    def _note_change(self, buffer: Buffer) -> None:
        self.changes.setdefault(buffer.memory, []).append(len(self.tasks))

    def _as_call(self, node: fx.Node) -> Call:
        (args, kwargs), symbols = self._arguments(node), self._revealed_by(node)
        if node.op == "output":
            return Call(node, None, args[0], {}, Buffer("pytorch"))
        function = partial(operator.attrgetter(node.target), self._module) if node.op == "get_attr" else node.target
        result, changed = self._define(node, "pytorch"), tuple(_written_by(node, args, kwargs))
        first = args[0].buffer if args and isinstance(args[0], View) else args[0] if args else None
        if isinstance(first, Buffer) and (is_view(node) or first in changed):
            result.base = first.memory
        elif isinstance(first, Buffer) and node.target is operator.getitem:
            result.base = first.base
        if first in changed and isinstance(args[0], View) and value_of(node) is value_of(node.args[0]):
            self._places[node] = args[0]
        for each in changed:
            self._note_change(each)
        return Call(node, function, args, kwargs, result, changed, symbols)

    def _as_kernels(self, node: fx.Node) -> list[Task]:
        rule, value = rule_for(node), value_of(node)
        if not rule and node.target not in MOVEMENTS:
            raise Left("there is no rule for it" if is_pointwise_or_linear(node) else "it is of no family of ours")
        if not isinstance(value, torch.Tensor):
            raise Left("it does not give one tensor")
        for each in node.all_input_nodes:
            if isinstance(tensor := value_of(each), torch.Tensor):
                self._described(tensor, "")
                if tensor.device != value.device:
                    raise Left("its tensors are on different devices")
        if node.kwargs.get("pin_memory"):
            raise Left("it pins memory")
        step = step_for(node, rule) if rule else None
        if step and step.kind == "select":
            return self._select(step)
        (args, kwargs), is_in_place = self._arguments(node), node.target._schema.is_mutable
        result = args[0] if is_in_place else self._described(value, "kernel").whole
        if 0 in result.sizes:
            raise Left("it has no elements")
        kernels = [self._kernel(step, result)] if step else MOVEMENTS[node.target](node, result, *args, **kwargs)
        kernels = [each if each.kind == "product" else each.normalized() for each in kernels]
        for kernel in kernels:
            self._check(kernel)
        self._places[node] = result
        if is_in_place and kernels:
            self._note_change(result.buffer)
        if step and step.kind == "product":
            result.buffer.origin = "pytorch"
            return [Product(kernels[0], Call(node, node.target, args, kwargs, result.buffer))]
        return list(kernels)

    def _operand(self, source: Source, rank: int) -> Value:
        place = self._places[source.node]
        if isinstance(place, Buffer):
            if not isinstance(value_of(source.node), torch.SymInt | torch.SymFloat | int | float):
                raise Left(f"it takes a {type(value_of(source.node)).__name__}")
            return place
        if 0 in place.sizes:
            raise Left("it has no elements")
        if source.role == "flat":
            if not value_of(source.node).is_contiguous():
                raise Left("its weights are not contiguous")
            rows, columns = source.shape
            return View(place.buffer, place.offset, (rows, columns), (columns, 1))
        if not source.role:
            return place.over(rank)  # type: ignore[no-any-return]
        *batch, rows, columns = place.strides
        if source.role == "a":
            return Access(place.buffer, place.offset, (*batch, rows, 0), Extra(place.sizes[-1], columns, replaces=-1))
        return Access(place.buffer, place.offset, (*batch, 0, columns), Extra(place.sizes[-2], rows, replaces=-2))

    def _kernel(self, step: Step, result: View) -> Kernel:
        sizes = self._places[step.sources[0].node].sizes if step.kind == "reduction" else result.sizes
        operands = [self._operand(source, len(sizes)) for source in step.sources]
        value = applied(step, *operands)
        if step.kind != "reduction":
            return Kernel(sizes, (Store(result.over(len(sizes)), value, step.op),))
        strides = list(result.over(len(result.sizes)).strides)
        for axis in step.reduced if len(strides) < len(sizes) else ():
            strides.insert(axis, 0)
        kernel = Kernel(sizes, (Store(Access(result.buffer, 0, tuple(strides)), value, step.op),))
        inner = [axis for axis in kernel.axes if axis.source in step.reduced] or [Axis(1, None)]
        if len(inner) > 1 and not step.nodes[-1].op.startswith("arg"):  # a position depends on the order
            inner = by_stride(inner, kernel.loads[0])
        return replace(kernel.moved([*(a for a in kernel.axes if a not in inner), *inner]), reduced=len(inner))

    def _select(self, step: Step) -> list[Task]:
        node, sizes = step.op, self._places[step.sources[0].node].sizes
        value, device = (
            applied(step, *(self._operand(each, len(sizes)) for each in step.sources)),
            value_of(node).device,
        )
        room, count = (
            Buffer("kernel", step.dtype, device, (volume(sizes),), (1,)),
            Buffer("kernel", torch.int64, device),
        )
        kernel = Kernel(sizes, (Store(room.whole, value, node), Store(count.whole, value, node))).normalized()
        self._check(kernel)
        symbols = self._revealed_by(node)
        return [kernel, Call(node, _first, (room.whole, count.whole), {}, self._define(node, "pytorch"), (), symbols)]


def _first(items: Any, count: Any) -> Any:
    """A tensor's size is the host's to know, so a select waits, as PyTorch's own does."""
    return items[: count.item()]


def _written_by(node: fx.Node, args: Any, kwargs: Any) -> Iterator[Buffer]:
    for position, parameter in enumerate(node.target._schema.arguments if is_operator(node) else ()):
        if parameter.alias_info and parameter.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(parameter.name)
            for each in given if isinstance(given, list | tuple) else [given]:
                if isinstance(each, View | Buffer):
                    yield each.buffer if isinstance(each, View) else each
