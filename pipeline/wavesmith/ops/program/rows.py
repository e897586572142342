"""Write the kernel of an elementwise dispatch.

Its rows are cut into vectors, numbered straight through, so that threads stay busy whatever a row's length. What is
left at the ends of the rows goes to workgroups of its own, an element to a thread.
"""

from dataclasses import dataclass, replace
from typing import Literal

from wavesmith.codegen.lanes import Block, Value
from wavesmith.codegen.templates import render
from wavesmith.compiler.dispatches.replay import Replay
from wavesmith.compiler.dispatches.source import Dispatch, Prologue
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.targets import Target

_PATCH = 8  # tiles on each side of a patch: neighbouring threads then cover whole cache lines along both axes


@dataclass(frozen=True)
class Cut:
    """How the result is shared out. Vectors of `run` elements lie along one axis.

    tiles: a thread takes `run` vectors, one below the other, so that a transposed input has whole vectors `across`.
    flat: vectors run on from one short row into the next.
    """

    layout: Literal["rows", "tiles", "flat"]
    run: int
    along: int
    across: int | None = None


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
    end_item: Value | None  # None if every workgroup is full
    head: list[str]
    inside: Value | None
    body: list[str]


class RowsKernel:
    """The text of the function that takes the dispatch's place, and the widths of its vector accesses."""

    def __init__(self, dispatch: Dispatch, cut: Cut, schedule: Schedule, target: Target) -> None:
        self._dispatch, self._cut, self._schedule, self._target = dispatch, cut, schedule, target
        self._prologue, self._parts = Prologue(), list[_Part]()
        self.loads, self.stores, self.streams = set[int](), set[int](), False
        top = self._prologue.block
        self._sizes = list(self._prologue.window(dispatch.stores[0]).sizes)
        self._groups = top.number(0)
        sizes, self._along = ([top.product(self._sizes)], 0) if cut.layout == "flat" else (self._sizes, cut.along)

        ranges, edges = [_Range(top.number(0), size) for size in sizes], []
        for axis in (axis for axis in (self._along, cut.across) if axis is not None and cut.run > 1):
            whole = _Range(top.number(0), top.integer("divui", sizes[axis], cut.run), cut.run)
            rest = _Range(top.multiply(whole.count, cut.run), top.integer("remui", sizes[axis], cut.run))
            edges.append([*ranges[:axis], rest, *ranges[axis + 1 :]])
            ranges[axis] = whole
        for each in (ranges, *edges):
            self._cover(each)
        self.text = render(
            "program/rows.mlir", prologue=top.lines(), parts=self._parts, groups=self._groups, threads=schedule.threads
        )

    def _is_tiled(self, ranges: list[_Range]) -> bool:
        return self._cut.across is not None and ranges[self._cut.across].step > 1

    def _cover(self, ranges: list[_Range]) -> None:
        top, cut, schedule, is_tiled = self._prologue.block, self._cut, self._schedule, self._is_tiled(ranges)
        if any(each.count.constant == 0 for each in ranges):
            return
        counts = [top.integer("ceildivui", each.count, _PATCH if is_tiled and each.step > 1 else 1) for each in ranges]
        items = top.multiply(top.product(counts), _PATCH**2 if is_tiled else 1)
        sweeps, done = schedule.elements_per_thread // cut.run, top.number(0)
        if cut.layout != "tiles" and ranges[self._along].step == cut.run and sweeps > 1:
            done = top.multiply(top.integer("divui", items, sweeps * schedule.threads), sweeps * schedule.threads)
            self._add_part(ranges, counts, top.number(0), done, sweeps)
        self._add_part(ranges, counts, done, items, 1)

    def _add_part(self, ranges: list[_Range], counts: list[Value], first: Value, end: Value, sweeps: int) -> None:
        """For the items from `first` to `end`. With several to a thread, they must fill their workgroups."""
        top, threads = self._prologue.block, self._schedule.threads
        if first == end:
            return
        head, body, inside = top.inner(1), top.inner(ranges[self._along].step), None
        # IREE crashes on a division by what it has found to be zero, even where none would run.
        counts = [each if each.constant else head.integer("maxui", each, 1) for each in counts]
        for sweep in range(sweeps):
            item = head.add(Value("%item"), sweep * threads)
            steps, inside = (
                self._in_patches(head, item, ranges, counts)
                if self._is_tiled(ranges)
                else (head.split(item, counts), None)
            )
            starts = [
                each.first if each.count.constant == 1 else head.add(head.multiply(step, each.step), each.first)
                for step, each in zip(steps, ranges, strict=True)
            ]
            self._compute(body, starts, self._cut.across if self._is_tiled(ranges) else None)
        size = top.number(sweeps * threads)
        groups = top.integer("ceildivui", top.integer("subi", end, first), size)
        # Without the fence, LLVM moves the later loads down among the math to save registers.
        lines = body.lines("rocdl.sched.barrier none" if self._target.driver == "hip" and body.lanes > 1 else "")
        self._parts.append(
            _Part(self._groups, groups, size, first, None if sweeps > 1 else end, head.lines(), inside, lines)
        )
        self._groups = top.add(self._groups, groups)

    def _in_patches(
        self, block: Block, item: Value, ranges: list[_Range], patches: list[Value]
    ) -> tuple[list[Value], Value | None]:
        """The steps along each axis of a numbered tile, and whether it lies inside the array."""
        side, tests = block.number(_PATCH), []
        *steps, down, right = block.split(item, [*patches, side, side])
        for axis in (axis for axis, each in enumerate(ranges) if each.step > 1):
            steps[axis] = block.add(block.multiply(steps[axis], side), right if axis == self._along else down)
            tests.append(block.is_below(steps[axis], ranges[axis].count))
        return steps, block.write(f"arith.andi {tests[0]}, {tests[1]} : i1", "i1")

    def _compute(self, body: Block, starts: list[Value], across: int | None) -> None:
        for down in range(1 if across is None else self._cut.run):
            replay = Replay(self._prologue, body, self._schedule.nontemporal_loads, self._schedule.nontemporal_stores)
            indices = starts.copy()
            indices[self._along] = body.ramp(starts[self._along], True)
            if across is not None:
                indices[across] = replace(body.add(starts[across], down), in_tile=(starts[across], down))
            is_flat = self._cut.layout == "flat"
            replay.store_all(self._dispatch, replay.split(indices[0], self._sizes) if is_flat else indices)
            for widths, transfers in ((self.loads, replay.loads), (self.stores, replay.stores)):
                vectors = [each for each in transfers if each.access in ("stream", "cached") and body.lanes > 1]
                widths |= {min(16, each.window.dtype.size * body.lanes) for each in vectors}
            self.streams |= body.lanes > 1 and any(each.access == "stream" for each in replay.loads)
