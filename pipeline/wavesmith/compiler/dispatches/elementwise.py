"""Schedule a dispatch in which each element of the result is computed on its own.

Its rows are cut into vectors, numbered straight through, so that threads stay busy whatever a row's length. What is
left at the ends of the rows goes to workgroups of its own, an element to a thread.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from wavesmith.bundle.manifest import Access
from wavesmith.compiler.dispatches.lanes import Block, Value
from wavesmith.compiler.dispatches.replay import Replay
from wavesmith.compiler.dispatches.source import Dispatch, LeftToIree, Prologue
from wavesmith.dtypes import DType
from wavesmith.errors import CompileError
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.ops.templates import render
from wavesmith.targets import Target

_PATCH = 8  # tiles on each side of a patch: neighbouring threads then cover whole cache lines along both axes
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


def schedule_rows(dispatch: Dispatch, work: Work, target: Target, schedule: Schedule) -> "Rows":
    widest = [
        max(sizes)
        for side in (work.inputs, work.outputs)
        if (
            sizes := [dtype.size for dtype, access in side if access == "stream"]
            or [t.size for t, a in side if a != "splat"]
        )
    ]
    run = min(schedule.run_for([min(widest)]), _MOST_VECTORS * schedule.run_for(widest))
    row, column = work.shape[work.along], None if work.across is None else work.shape[work.across]
    tile = min(run, _LARGEST_TILE, *(_power_below(size) for size in (row, column) if size))
    layout = "rows"
    if work.across is not None and tile >= min(run, _LARGEST_TILE // 2) > 1:
        layout, run = "tiles", tile
    elif row and row % run and row < _SHORT_ROW * run and work.is_dense:
        layout, run = "flat", min(run, _power_below(work.length or run))
    elif row:
        run = min(run, _power_below(row))
    inputs, outputs = ([(dtype.size, access) for dtype, access in side] for side in (work.inputs, work.outputs))
    fitted = for_length(schedule.fitted(target, run, inputs, outputs), target, run, work.length)
    streams = any(access == "stream" for _, access in work.inputs) or layout == "tiles"
    fitted = replace(
        fitted,
        vector_bytes=min(fitted.vector_bytes, schedule.vector_bytes),
        nontemporal_loads=schedule.nontemporal_loads and streams and run > 1,
    )
    if layout == "tiles":
        fitted = replace(
            fitted, elements_per_thread=max(run * run, fitted.elements_per_thread * (target.driver == "cpu"))
        )
    return Rows(dispatch, work, target, fitted, run, layout)


def _power_below(size: int) -> int:
    return 1 << (size.bit_length() - 1)


@dataclass(frozen=True)
class _Range:
    """`count` steps of `step` elements along one axis."""

    first: Value
    count: Value
    step: int = 1


@dataclass(frozen=True)
class _Part:
    """Workgroups that run the same code. A thread has `%item`, and runs `body` for it if `inside` holds."""

    first_group: Value
    groups: Value
    items_per_group: Value
    first_item: Value
    end_item: Value
    is_checked: bool
    head: list[str]
    inside: Value | None
    body: list[str]


@dataclass(frozen=True)
class Rows:
    """An elementwise dispatch, and the numbers chosen for it."""

    dispatch: Dispatch
    work: Work
    target: Target
    schedule: Schedule
    run: int
    layout: str  # rows, tiles (for a transpose) or flat (vectors run on from one short row into the next)

    def numbers(self) -> dict[str, int | bool | str]:
        return {**self.schedule.numbers(), "layout": self.layout}

    def lighter(self) -> "Rows":
        elements = self.schedule.elements_per_thread
        if elements == 1 or "elements_per_thread" in self.schedule.chosen:
            raise CompileError(f"{self.dispatch.name} spills registers to memory; lower elements_per_thread or threads")
        if self.layout != "tiles" and elements > self.run:
            return replace(self, schedule=replace(self.schedule, elements_per_thread=elements // 2))
        run = self.run // 2
        numbers = replace(
            self.schedule,
            elements_per_thread=run * run if self.layout == "tiles" else run,
            vector_bytes=max(1, self.schedule.vector_bytes // 2),
        )
        return replace(self, run=run, schedule=numbers)

    def script_parameters(self, target: Target) -> dict[str, str]:
        return self.dispatch.script_parameters(target, self.schedule.threads, self._kernel.text)

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        if code.threads not in (None, self.schedule.threads):
            yield f"workgroups have {code.threads} threads, not {self.schedule.threads}"
        if target.driver != "hip":  # elsewhere, a vector's width also depends on where each row starts
            return
        for kind, found, promised in (
            ("load", code.loads, self._kernel.loads),
            ("store", code.stores, self._kernel.stores),
        ):
            widest = max((16 if access.width == 12 else access.width for access in found), default=0)
            if found and widest < min(promised, default=0):
                yield f"it has no {min(promised)}-byte {kind}; the widest is {widest} bytes"
        if self._kernel.streams and self.schedule.nontemporal_loads and not any(a.nontemporal for a in code.loads):
            yield "its loads are not nontemporal"

    @cached_property
    def _kernel(self) -> "_Kernel":
        return _Kernel(self)


class _Kernel:
    """The text of the function that takes the dispatch's place, and the widths of its vector accesses."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._prologue, self._parts = rows, Prologue(), list[_Part]()
        self.loads, self.stores, self.streams = set[int](), set[int](), False
        top, work, run = self._prologue.block, rows.work, rows.run
        self._sizes = list(self._prologue.window(rows.dispatch.stores[0]).sizes)
        self._groups = top.number(0)
        sizes, along = ([top.product(self._sizes)], 0) if rows.layout == "flat" else (self._sizes, work.along)
        cut = [along, work.across] if rows.layout == "tiles" else [along]

        ranges = [_Range(top.number(0), size) for size in sizes]
        edges = []
        for axis in (axis for axis in cut if axis is not None and run > 1):
            whole = _Range(top.number(0), top.integer("divui", sizes[axis], run), run)
            rest = _Range(top.multiply(whole.count, run), top.integer("remui", sizes[axis], run))
            edges.append([*ranges[:axis], rest, *ranges[axis + 1 :]])
            ranges[axis] = whole
        self._cover(ranges, along)
        for edge in edges:
            self._cover(edge, along)
        self.text = render(
            "program/rows.mlir",
            prologue=top.lines(),
            parts=self._parts,
            groups=self._groups,
            threads=rows.schedule.threads,
            is_cpu=rows.target.driver == "cpu",
        )

    def _cover(self, ranges: list[_Range], along: int) -> None:
        top, rows, schedule = self._prologue.block, self._rows, self._rows.schedule
        if any(each.count.constant == 0 for each in ranges):
            return
        is_tiled = sum(each.step > 1 for each in ranges) == 2
        counts = [
            top.integer("ceildivui", each.count, _PATCH) if is_tiled and each.step > 1 else each.count
            for each in ranges
        ]
        items = top.multiply(top.product(counts), _PATCH**2 if is_tiled else 1)
        sweeps = max(1, schedule.elements_per_thread // math.prod(each.step for each in ranges))
        done = top.number(0)
        if rows.target.driver == "cpu":
            self._add(ranges, counts, along, done, items, sweeps, unrolled=0)
            return
        if rows.layout != "tiles" and ranges[along].step == rows.run and sweeps > 1:
            done = top.multiply(top.integer("divui", items, sweeps * schedule.threads), sweeps * schedule.threads)
            self._add(ranges, counts, along, top.number(0), done, sweeps * schedule.threads, unrolled=sweeps)
        self._add(ranges, counts, along, done, items, schedule.threads, unrolled=0)

    def _add(
        self, ranges: list[_Range], counts: list[Value], along: int, first: Value, end: Value, size: int, unrolled: int
    ) -> None:
        """A part for the items from `first` to `end`, `size` of them to a workgroup."""
        top, rows, schedule = self._prologue.block, self._rows, self._rows.schedule
        if first == end:
            return
        head, body = top.inner(1), top.inner(ranges[along].step)
        inside = None
        # IREE crashes on a division by what it has found to be zero, even where none would run.
        counts = [each if each.constant else head.integer("maxui", each, 1) for each in counts]
        for sweep in range(unrolled or 1):
            item = head.add(Value("%item"), sweep * schedule.threads)
            if sum(each.step > 1 for each in ranges) == 2:
                steps, inside = _in_patches(head, item, ranges, counts, along)
            else:
                steps = head.split(item, counts)
            starts = [
                each.first if each.count.constant == 1 else head.add(head.multiply(step, each.step), each.first)
                for step, each in zip(steps, ranges, strict=True)
            ]
            self._compute(body, starts, ranges, along)
        groups = top.integer("ceildivui", top.integer("subi", end, first), size)
        fence = "rocdl.sched.barrier none" if rows.target.driver == "hip" and body.lanes > 1 else ""
        part = _Part(
            self._groups, groups, top.number(size), first, end, not unrolled, head.lines(), inside, body.lines(fence)
        )
        self._parts.append(part)
        self._groups = top.add(self._groups, groups)

    def _compute(self, body: Block, starts: list[Value], ranges: list[_Range], along: int) -> None:
        rows, schedule = self._rows, self._rows.schedule
        across = next((axis for axis, each in enumerate(ranges) if each.step > 1 and axis != along), None)
        for down in range(1 if across is None else rows.run):
            replay = Replay(self._prologue, body, schedule.nontemporal_loads, schedule.nontemporal_stores)
            indices = starts.copy()
            indices[along] = body.ramp(starts[along], True)
            if across is not None:
                indices[across] = replace(body.add(starts[across], down), in_tile=(starts[across], down))
            replay.store_all(rows.dispatch, replay.split(indices[0], self._sizes) if rows.layout == "flat" else indices)
            for widths, transfers in ((self.loads, replay.loads), (self.stores, replay.stores)):
                vectors = [each for each in transfers if each.access in ("stream", "cached") and body.lanes > 1]
                widths |= {min(16, each.window.dtype.size * body.lanes) for each in vectors}
            self.streams |= body.lanes > 1 and any(each.access == "stream" for each in replay.loads)


def _in_patches(
    block: Block, item: Value, ranges: list[_Range], patches: list[Value], along: int
) -> tuple[list[Value], Value]:
    """The steps along each axis of a numbered tile, and whether it lies inside the array."""
    side = block.number(_PATCH)
    *steps, down, right = block.split(item, [*patches, side, side])
    tests = []
    for axis in (axis for axis, each in enumerate(ranges) if each.step > 1):
        steps[axis] = block.add(block.multiply(steps[axis], side), right if axis == along else down)
        tests.append(block.is_below(steps[axis], ranges[axis].count))
    return steps, block.write(f"arith.andi {tests[0]}, {tests[1]} : i1", "i1")
