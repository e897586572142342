"""A kernel: a loop over some sizes that stores expressions of strided arrays. Views are only offsets and strides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import fx

from wavesmith.pytorch.buffers import Access, Axis, Buffer, View
from wavesmith.pytorch.sizes import Size, tidy, typical, volume
from wavesmith.pytorch.steps import Step


@dataclass(frozen=True, eq=False)
class Apply:
    """Make one with `applied`, so that equal ones are the same object."""

    step: Step
    operands: tuple["Value", ...]  # one for each of the step's sources


# A Buffer is a Python number, and a View an array that the loop does not run over, such as packed weights.
Value = Apply | Access | View | Buffer
_applications: WeakValueDictionary[Any, Apply] = WeakValueDictionary()


def applied(step: Step, *operands: Value) -> Apply:
    return _applications.setdefault((step, operands), Apply(step, operands))


def rewritten(value: Value, change: Callable[[Access], Value], done: dict[Value, Value]) -> Value:
    if value not in done:
        if isinstance(value, Apply):
            done[value] = applied(value.step, *(rewritten(each, change, done) for each in value.operands))
        else:
            done[value] = change(value) if isinstance(value, Access) else value
    return done[value]


class Store(NamedTuple):
    place: Access | View
    value: Value
    op: fx.Node  # the stores of one op never overlap


@dataclass(frozen=True, eq=False)
class Kernel:
    sizes: tuple[Size, ...]
    stores: tuple[Store, ...]
    reduced: int = 0  # how many of the last axes its reductions run over

    @cached_property
    def values(self) -> list[Value]:
        """Each comes after its operands."""
        found: dict[Value, None] = {}

        def visit(value: Value) -> None:
            if value not in found:
                for each in value.operands if isinstance(value, Apply) else ():
                    visit(each)
                found[value] = None

        for store in self.stores:
            visit(store.value)
        return list(found)

    @cached_property
    def steps(self) -> list[Step]:
        return [each.step for each in self.values if isinstance(each, Apply)]

    @cached_property
    def kind(self) -> str:
        return next((step.kind for step in self.steps if step.kind != "pointwise"), "pointwise")

    @property
    def device(self) -> Any:
        return self.stores[0].place.buffer.device

    @cached_property
    def loads(self) -> list[Access]:
        return [each for each in self.values if isinstance(each, Access)]

    @cached_property
    def places(self) -> list[Access]:
        return [store.place for store in self.stores if isinstance(store.place, Access)]

    @cached_property
    def indices(self) -> list[Access]:
        return list(dict.fromkeys(each.ids for each in (*self.loads, *self.places) if each.ids))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        leaves = [each for each in (*self.values, *self.indices) if not isinstance(each, Apply)]
        return tuple(dict.fromkeys(each if isinstance(each, Buffer) else each.buffer for each in leaves))

    @cached_property
    def writes(self) -> tuple[tuple[Buffer, fx.Node], ...]:
        return tuple(dict.fromkeys((store.place.buffer, store.op) for store in self.stores))

    @cached_property
    def points(self) -> int:
        return typical(volume(self.sizes))

    def bytes_of(self, access: Access) -> int:
        elements = volume(size for size, step in zip(self.sizes, access.steps, strict=True) if step != 0)
        depth = access.extra.size if access.extra and not access.ids else 1
        return typical(elements) * typical(depth) * int(access.buffer.dtype.itemsize)

    @cached_property
    def traffic(self) -> int:
        """Bytes, at the traced sizes."""
        views = [each for each in (*self.values, *(store.place for store in self.stores)) if isinstance(each, View)]
        fixed = sum(typical(volume(view.sizes)) * int(view.buffer.dtype.itemsize) for view in views)
        return fixed + sum(map(self.bytes_of, (*self.loads, *self.places)))

    @property
    def runs_along_rows(self) -> bool:
        """Whether its last axis is the contiguous one of every array."""
        return all(each.strides[-1:] in ((), (0,), (1,)) for each in (*self.loads, *self.places))

    def replaced(self, values: Mapping[Access, Value]) -> "Kernel":
        done: dict[Value, Value] = {}
        stores = [each._replace(value=rewritten(each.value, lambda a: values.get(a, a), done)) for each in self.stores]
        return replace(self, stores=tuple(stores))

    def moved(self, axes: Sequence[Axis], starts: Sequence[Size] = ()) -> "Kernel":
        """The same work, or a part of it, in a new loop. It does not keep `reduced` right."""
        moved = self.replaced({load: load.moved(axes, starts) for load in self.loads})
        stores = [
            each._replace(place=each.place.moved(axes, starts)) if isinstance(each.place, Access) else each
            for each in moved.stores
        ]
        return Kernel(tuple(axis.size for axis in axes), tuple(stores), self.reduced)

    @property
    def axes(self) -> list[Axis]:
        return [Axis(size, number) for number, size in enumerate(self.sizes)]

    def is_reduced(self, axis: int | None) -> bool:
        return axis is not None and axis >= len(self.sizes) - self.reduced

    def normalized(self) -> "Kernel":
        """With the fewest axes. The reduced ones keep their order, and the rest take that of the first result."""
        outer, inner = ([a for a in self.axes if a.size != 1 and self.is_reduced(a.source) == r] for r in (False, True))
        if self.kind != "select":
            outer = by_stride(outer, self.places[0])
        outer, inner = self._merged(outer), self._merged(inner) or [Axis(1, None)] * bool(self.reduced)
        return replace(self.moved([*outer, *inner]), reduced=len(inner))

    def _merged(self, axes: Sequence[Axis]) -> list[Axis]:
        merged: list[Any] = []
        for axis in axes:
            continues = merged and all(
                each.strides[merged[-1].source] == tidy(each.strides[axis.source or 0] * axis.size)
                for each in (*self.loads, *self.places, *self.indices)
            )
            merged.append(Axis(tidy(merged.pop().size * axis.size), axis.source) if continues else axis)
        return merged


def by_stride(axes: Sequence[Axis], access: Access) -> list[Axis]:
    """The longest stride first."""
    steps = access.steps
    return sorted(axes, key=lambda axis: -typical(steps[axis.source or 0]))
