"""A kernel as a provider graph, with its sizes, its alignments and its symbolic numbers left open."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from msgspec import structs

from wavesmith.provider import Graph, Node, Provider, Support, Tensor
from wavesmith.provider.expressions import Origin
from wavesmith.provider.graph import Number
from wavesmith.pytorch.buffers import Access, Buffer, View, counting
from wavesmith.pytorch.kernels import Apply, Kernel, Value
from wavesmith.pytorch.sizes import Size, symbols_in, typical
from wavesmith.pytorch.steps import Range, type_name, value_of

# These give one of their operands, so a 16-bit result needs no rounding.
_EXACT = {"cast", "copy", "neg", "abs", "where", "minimum", "maximum", "relu", "amax", "amin"}
_MOST_SINGLE_LOOKUPS = 2**17  # an index is for a row, and rows of one element are slow


class Layout(NamedTuple):
    name: str
    argument: int
    dtype: str
    offset: Size
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]


@dataclass(frozen=True)
class Template:
    """Values are named by position, so the same work in two layers gives equal templates."""

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    nodes: tuple[Node, ...]
    spelled: str  # the nodes again, for 0.0 equals -0.0 and 1 equals 1.0
    numbers: tuple[tuple[int, Number], ...]  # the position and an example of each argument that is a number
    ranges: tuple[tuple[int, Range], ...]  # by the argument's position

    @property
    def symbols(self) -> list[Any]:
        layouts = (*self.inputs, *self.outputs)
        return symbols_in(size for each in layouts for size in (each.offset, *each.sizes, *each.strides))

    @property
    def open_numbers(self) -> dict[Origin, int]:
        """The argument that gives each."""
        names: dict[object, int] = {f"n{position}": position for position, _ in self.numbers}
        return {(node.output, n): names[x] for node in self.nodes for n, x in enumerate(node.inputs) if x in names}

    def graph(self, value: Callable[[Size], int], numbers: Mapping[int, Number], shifts: Mapping[int, int]) -> Graph:
        """`shifts` are the elements by which arguments start after their buffers."""

        def tensors(layouts: Sequence[Layout]) -> dict[str, Tensor]:
            return {
                name: Tensor(dtype, tuple(map(value, sizes)), tuple(map(value, strides)), value(at) + shifts.get(n, 0))
                for name, n, dtype, at, sizes, strides in layouts
            }

        given: dict[object, Number] = {f"n{position}": number for position, number in numbers.items()}
        nodes = [structs.replace(node, inputs=tuple(given.get(x, x) for x in node.inputs)) for node in self.nodes]
        return Graph(tensors(self.inputs), tuple(nodes), tensors(self.outputs))


def template_of(kernel: Kernel, arguments: list[Buffer], rounds: bool = True) -> Template:
    """It adds the buffers that it needs to `arguments`, by whose positions it names them."""
    return _Writer(kernel, arguments, rounds).template


def support(kernel: Kernel, provider: Provider, rounds: bool = True) -> Support:
    if kernel.reduced > 1:
        return Support(reason="the axes that it reduces are not adjacent in memory")
    if _looks_up_elements(kernel) and (kernel.reduced or kernel.points > _MOST_SINGLE_LOOKUPS):
        return Support(reason="it looks up single elements, not rows")
    return _ask(provider, template_of(kernel, [], rounds))


@lru_cache(4096)  # a model's layers ask the same questions
def _ask(provider: Provider, template: Template) -> Support:
    try:
        return provider.supports(template.graph(typical, dict(template.numbers), {}))
    except ValueError as refusal:
        return Support(reason=str(refusal))


def _looks_up_elements(kernel: Kernel) -> bool:
    return any(ids.strides[-1:] not in ((), (0,)) for ids in kernel.indices)


class _Writer:
    def __init__(self, kernel: Kernel, arguments: list[Buffer], rounds: bool) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._padding = (1,) * (not kernel.sizes or _looks_up_elements(kernel))
        self._inputs: dict[tuple[Any, ...], Layout] = {}
        self._nodes: list[Node] = []
        self._numbers: dict[int, Number] = {}
        self._ranges: list[tuple[int, Range]] = []
        self._names: dict[Value, str] = {}
        results = {each.value for each in kernel.stores if not getattr(each.place, "extra", None)}
        for value in kernel.values:
            if isinstance(value, Apply):
                # Eager rounds each op's result, and a later comparison can turn that last bit into any difference.
                self._names[value] = self._apply(value, rounds and value not in results)
            else:
                self._names[value] = f"n{self._position(value)}" if isinstance(value, Buffer) else self._read(value)
        outputs: list[Layout] = []
        for store in kernel.stores:
            outputs.append(self._store(store.place, self._names[store.value], [each.name for each in outputs]))
        inputs, nodes = tuple(self._inputs.values()), tuple(self._nodes)
        self.template = Template(
            inputs, tuple(outputs), nodes, repr(nodes), tuple(self._numbers.items()), tuple(self._ranges)
        )

    def _position(self, buffer: Buffer) -> int:
        if buffer not in self._arguments:
            self._arguments.append(buffer)
        return self._arguments.index(buffer)

    def _node(self, op: str, *inputs: str) -> str:
        self._nodes.append(Node(op, inputs, f"v{len(self._nodes)}"))
        return self._nodes[-1].output

    def _layout(self, name: str, place: Access | View, sizes: Sequence[Size], strides: Sequence[Size]) -> Layout:
        dtype = type_name(place.buffer.dtype)
        return Layout(name, self._position(place.buffer), dtype, place.offset, tuple(sizes), tuple(strides))

    def _input(self, place: Access | View, sizes: Sequence[Size], strides: Sequence[Size]) -> str:
        layout = self._layout(f"x{len(self._inputs)}", place, sizes, strides)
        return self._inputs.setdefault(layout[1:], layout).name

    def _over_loop(self, access: Access) -> tuple[list[Size], list[Size]]:
        return [*self._kernel.sizes, *self._padding], [*access.strides, *[0] * len(self._padding)]

    def _indices(self, ids: Access) -> str:
        sizes, strides = self._over_loop(ids)
        return self._input(ids, [*sizes[:-1], 1], strides)

    def _read(self, place: Access | View) -> str:
        if isinstance(place, View):
            return self._input(place, place.sizes, place.strides)
        sizes, strides = self._over_loop(place)
        if self._kernel.kind == "product":
            return self._input(place, *self._in_product(place))
        if place.extra and place.ids:
            table = self._input(place, [place.extra.size, *sizes], [place.extra.stride, *strides])
            return self._node("take", table, self._indices(place.ids))
        is_position = self._kernel.reduced and (place.offset, *strides[::-1]) == (0, 1, *[0] * len(sizes[1:]))
        whole_rows = [each for each in self._kernel.loads if self._kernel.reduced and each.strides[-1] != 0]
        others = [each for each in whole_rows if each.buffer.table is None and not each.extra]
        if is_position and place.buffer.table is not None and others:
            return self._node("position", self._read(others[0]))
        if whole_rows and strides[-1] == 0:
            sizes[-1] = 1
        return self._input(place, sizes, strides)

    def _in_product(self, place: Access) -> tuple[list[Size], list[Size]]:
        """A product has other kernels for other ranks, so an array that has no rows must not seem to."""
        sizes, strides = self._over_loop(place)
        if place.extra:
            sizes[place.extra.replaces], strides[place.extra.replaces] = place.extra[:2]
        if not place.extra or place.extra.replaces == -2:
            spread = len(sizes) - 2 * bool(place.extra)
            sizes[:spread] = [size if stride != 0 else 1 for size, stride in zip(sizes[:spread], strides, strict=False)]
            rank = 2 if place.extra else max(1, min(2, len(place.buffer.sizes)))
            while len(sizes) > rank and sizes[0] == 1:
                del sizes[0], strides[0]
        return sizes, strides

    def _apply(self, value: Apply, rounds: bool) -> str:
        step = value.step
        names: dict[object, str] = {f"in{n}": self._names[each] for n, each in enumerate(value.operands)}
        for source, operand in zip(step.sources, value.operands, strict=False):
            if isinstance(operand, Buffer):
                is_float = isinstance(value_of(source.node), torch.SymFloat | float)
                self._numbers[self._position(operand)] = 1.25 if is_float else 5
        self._ranges += [(self._position(value.operands[n]), allowed) for n, allowed in step.ranges]  # type: ignore[arg-type]
        for node in step.nodes:
            inputs = tuple(names.get(each, each) for each in node.inputs)
            names[node.output] = f"v{len(self._nodes)}"
            self._nodes.append(structs.replace(node, inputs=inputs, output=names[node.output]))
        last = self._nodes[-1]
        is_narrow = step.dtype.is_floating_point and step.dtype.itemsize < 4
        return self._node("stored", last.output) if rounds and is_narrow and last.op not in _EXACT else last.output

    def _store(self, place: Access | View, name: str, taken: Sequence[str]) -> Layout:
        if isinstance(place, View):  # a select's items, and then their count
            return self._layout("count" if taken else name, place, place.sizes, place.strides)
        sizes, strides = self._over_loop(place)
        if not self._kernel.loads:  # a kernel takes its shape from an array
            anything = Access(counting(1, self._kernel.device), 0, (0,) * len(place.strides))
            name = self._node("where", self._read(anything), name, name)
        if place.extra and place.ids:
            name = self._node("put", name, self._indices(place.ids))
            sizes = [size if stride != 0 else 1 for size, stride in zip(sizes, strides, strict=True)]
            return self._layout(name, place, [place.extra.size, *sizes], [place.extra.stride, *strides])
        if self._kernel.reduced and strides[-1] == 0:
            sizes[-1] = 1
        return self._layout(self._node("copy", name) if name in taken else name, place, sizes, strides)
