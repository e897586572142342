"""Choose the numbers for a dispatch in which each element of the result is computed on its own."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.codegen.lanes import Value
from wavesmith.compiler.build import Spills
from wavesmith.compiler.dispatches.replay import Replay
from wavesmith.compiler.dispatches.source import Dispatch, LeftToIree, Prologue
from wavesmith.dtypes import DType
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.ops.program.rows import Cut, RowsKernel
from wavesmith.targets import Target

_LARGEST_TILE = 8
_MOST_VECTORS = 4  # that a thread takes of the widest array, so that a narrower one can have whole vectors too
_SHORT_ROW = 4  # vectors; a shorter row that is not whole vectors would leave too much to single elements

Operands = tuple[tuple[DType, Access], ...]


@dataclass(frozen=True)
class Work:
    """What an elementwise dispatch does, whatever its schedule."""

    shape: tuple[int | None, ...]
    inputs: Operands
    outputs: Operands
    across: int | None  # the axis along which a transposed input is consecutive
    is_dense: bool  # every result is one piece of memory

    @property
    def length(self) -> int | None:
        return None if None in self.shape else math.prod(size or 0 for size in self.shape)

    @property
    def along(self) -> int:
        """The axis of the vectors."""
        return _last_axis(self.shape)


def _last_axis(shape: Sequence[int | None]) -> int:
    return max((axis for axis, size in enumerate(shape) if size != 1), default=len(shape) - 1)


def describe(dispatch: Dispatch) -> Work:
    """Raises LeftToIree for any other kind of dispatch."""
    prologue = Prologue()
    shape = tuple(size.constant for size in prologue.window(dispatch.stores[0]).sizes)
    if all(size == 1 for size in shape):
        Replay(prologue, prologue.block.inner(1)).store_all(dispatch, [prologue.block.number(0)] * len(shape))
        raise LeftToIree("it has one element")
    replay = Replay(prologue, prologue.block.inner(2))
    indices = [prologue.block.number(0) if size == 1 else Value(f"%i{axis}") for axis, size in enumerate(shape)]
    indices[_last_axis(shape)] = replay.block.ramp(indices[_last_axis(shape)], True)
    replay.store_all(dispatch, indices)
    if len({store.access for store in replay.stores}) > 1:
        raise LeftToIree("its results are laid out along different axes")
    crossing = [
        indices.index(load.indices[-1])
        for load in replay.loads
        if load.access == "strided" and load.window.strides[-1].constant == 1
        if load.indices[-1] in indices and load.indices[-1].spread == "same" and load.indices[-1].constant is None
    ]
    inputs, outputs = (tuple((t.window.dtype, t.access) for t in each) for each in (replay.loads, replay.stores))
    is_dense = all(store.window.is_dense and list(store.indices) == indices for store in replay.stores)
    return Work(shape, inputs, outputs, crossing[0] if crossing else None, is_dense)


def for_length(schedule: Schedule, target: Target, run: int, length: int | None) -> Schedule:
    """A small array is shared among more workgroups, until every compute unit has one."""
    elements = schedule.elements_per_thread
    if length is not None and target.driver != "cpu" and "elements_per_thread" not in schedule.chosen:
        while elements > run and length < target.compute_units * schedule.threads * elements:
            elements //= 2
    return replace(schedule, elements_per_thread=elements)


def _cut_for(work: Work, schedule: Schedule) -> Cut:
    # Inputs and results each get whole vectors of their widest type. Streams count before what is read again.
    widest = [
        max(sizes)
        for side in (work.inputs, work.outputs)
        if (sizes := [t.size for t, access in side if access == "stream"] or [t.size for t, a in side if a != "splat"])
    ]
    run = min(schedule.run_for([min(widest)]), _MOST_VECTORS * schedule.run_for(widest))
    row, column = work.shape[work.along], None if work.across is None else work.shape[work.across]
    tile = min(run, _LARGEST_TILE, *(_power_below(size) for size in (row, column) if size))
    if work.across is not None and tile >= min(run, _LARGEST_TILE // 2) > 1:
        return Cut("tiles", tile, work.along, work.across)
    if row and row % run and row < _SHORT_ROW * run and work.is_dense:
        return Cut("flat", min(run, _power_below(work.length or run)), work.along)
    return Cut("rows", min(run, _power_below(row or run)), work.along)


def _power_below(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def schedule_rows(dispatch: Dispatch, work: Work, target: Target, schedule: Schedule) -> "Rows":
    cut = _cut_for(work, schedule)
    inputs, outputs = ([(dtype.size, access) for dtype, access in side] for side in (work.inputs, work.outputs))
    fitted = for_length(schedule.fitted(target, cut.run, inputs, outputs), target, cut.run, work.length)
    streams = any(access == "stream" for _, access in work.inputs) or cut.layout == "tiles"
    fitted = replace(
        fitted,
        elements_per_thread=cut.run**2 if cut.layout == "tiles" else fitted.elements_per_thread,
        vector_bytes=min(fitted.vector_bytes, schedule.vector_bytes),
        nontemporal_loads=schedule.nontemporal_loads and streams and cut.run > 1,
    )
    return Rows(dispatch, cut, fitted, target)


@dataclass(frozen=True)
class Rows:
    """An elementwise dispatch, and the numbers chosen for it."""

    dispatch: Dispatch
    cut: Cut
    schedule: Schedule
    target: Target

    def numbers(self) -> dict[str, int | bool | str]:
        return {**self.schedule.numbers(), "layout": self.cut.layout}

    def lighter(self) -> "Rows":
        schedule, is_tiled = self.schedule, self.cut.layout == "tiles"
        elements, run = schedule.elements_per_thread, self.cut.run // 2
        if elements == 1 or "elements_per_thread" in schedule.chosen:
            raise Spills(self.dispatch.name, "elements_per_thread or threads")
        if not is_tiled and elements > self.cut.run:
            return replace(self, schedule=replace(schedule, elements_per_thread=elements // 2))
        narrower = replace(
            schedule, elements_per_thread=run**2 if is_tiled else run, vector_bytes=max(1, schedule.vector_bytes // 2)
        )
        return replace(self, cut=replace(self.cut, run=run), schedule=narrower)

    def script_parameters(self, target: Target) -> dict[str, str]:
        return self.dispatch.script_parameters(self.schedule.threads, self._kernel.text)

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        kernel = self._kernel
        if code.threads != self.schedule.threads:
            yield f"workgroups have {code.threads} threads, not {self.schedule.threads}"
        if target.needs_aligned_vectors:  # there, a vector's width also depends on where each row starts
            return
        for kind, found, promised in (("load", code.loads, kernel.loads), ("store", code.stores, kernel.stores)):
            widest = max((16 if access.width == 12 else access.width for access in found), default=0)
            if found and widest < min(promised, default=0):
                yield f"it has no {min(promised)}-byte {kind}; the widest is {widest} bytes"
        if kernel.streams and self.schedule.nontemporal_loads and not any(each.nontemporal for each in code.loads):
            yield "its loads are not nontemporal"

    @cached_property
    def _kernel(self) -> RowsKernel:
        return RowsKernel(self.dispatch, self.cut, self.schedule, self.target)
