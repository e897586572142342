"""Write the kernel of an elementwise dispatch from its linalg. Ours and users' go this way.

Its rows are cut into vectors, numbered straight through, so that threads stay busy whatever a row's length. What is
left at the ends of the rows goes to workgroups of its own, an element to a thread.
"""

from dataclasses import dataclass
from typing import Literal

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.codegen.lanes import Block, Value
from wavesmith.codegen.templates import render
from wavesmith.compiler.dispatches.replay import Indices, Replay
from wavesmith.compiler.dispatches.source import Dispatch
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.ops.elementwise.tiles import Tile, TileWriter
from wavesmith.targets import Target


@dataclass(frozen=True)
class Cut:
    """How the result is shared out. Vectors of `run` elements lie along one axis.

    tiles: a workgroup takes a tile, and transposes inputs in LDS.
    flat: vectors run on from one short row into the next.
    """

    layout: Literal["rows", "tiles", "flat"]
    run: int
    along: int
    tile: Tile | None = None


@dataclass(frozen=True)
class _Range:
    """`count` steps of `step` elements along one axis."""

    first: Value
    count: Value
    step: int = 1


@dataclass(frozen=True)
class _Part:
    """Workgroups that run the same code. A thread has `%thread` and `%item`, and its workgroup has `%place`."""

    first_group: Value
    groups: Value
    items_per_group: Value
    first_item: Value
    end_item: Value | None  # None if every workgroup is full
    body: list[str]


class RowsKernel:
    """The text of the function that takes the dispatch's place, and the widths of its vector accesses."""

    def __init__(self, dispatch: Dispatch, cut: Cut, schedule: Schedule, target: Target, blank: Replay) -> None:
        self._dispatch, self._cut, self._schedule, self._blank = dispatch, cut, schedule, blank
        # Without the fence, LLVM moves the later loads down among the math to save registers.
        self._fence = "rocdl.sched.barrier none" if target.driver == "hip" else ""
        self.loads, self.stores, self.streams = set[int](), set[int](), False
        self.accesses = set[Access]()  # of the inputs
        self._top = top = blank.prologue.block
        self._sizes = list(blank.prologue.window(dispatch.stores[0]).sizes)
        self._groups, self._parts = top.number(0), list[_Part]()
        sizes, self._along = ([top.product(self._sizes)], 0) if cut.layout == "flat" else (self._sizes, cut.along)

        ranges, edges = [_Range(top.number(0), size) for size in sizes], []
        for axis, step in [(self._along, cut.run), *([(cut.tile.across, cut.tile.row_step)] if cut.tile else [])]:
            if step > 1:
                whole = _Range(top.number(0), top.integer("divui", sizes[axis], step), step)
                rest = _Range(top.multiply(whole.count, step), top.integer("remui", sizes[axis], step))
                edges.append([*ranges[:axis], rest, *ranges[axis + 1 :]])
                ranges[axis] = whole
        if cut.tile:
            self._cover_with_tiles(ranges, cut.tile)
        else:
            self._cover(ranges, schedule.elements_per_thread // cut.run)
        for edge in edges:
            self._cover(edge, 1)

    def text(self, arguments: Indices = ()) -> str:
        groups = self._top.cast(self._groups, "index")
        return render(
            "elementwise/rows.mlir",
            arguments=arguments,
            index=self._top.index_type,
            prologue=self._top.lines(),
            parts=self._parts,
            groups=groups,
            threads=self._schedule.threads,
        )

    def _cover(self, ranges: list[_Range], sweeps: int) -> None:
        top, block = self._top, sweeps * self._schedule.threads
        if any(each.count.constant == 0 for each in ranges):
            return
        items, done = top.product([each.count for each in ranges]), top.number(0)
        if sweeps > 1:
            done = top.multiply(top.integer("divui", items, block), block)
            self._add_items(ranges, top.number(0), done, sweeps)
        self._add_items(ranges, done, items, 1)

    def _add_items(self, ranges: list[_Range], first: Value, end: Value, sweeps: int) -> None:
        """Those from `first` to `end`. With several to a thread, they must fill their workgroups."""
        top, threads = self._top, self._schedule.threads
        if first == end:
            return
        body = top.inner(ranges[self._along].step)
        for sweep in range(sweeps):
            indices = _starts(body, body.add(Value("%item", top.index_type), sweep * threads), ranges)
            indices[self._along] = body.ramp(indices[self._along], True)
            replay = self._blank.anew(body)
            self._compute(replay, replay.split(indices[0], self._sizes) if self._cut.layout == "flat" else indices)
        groups = top.integer("ceildivui", top.integer("subi", end, first), sweeps * threads)
        lines = body.lines(self._fence if body.lanes > 1 else "")
        self._add_part(groups, sweeps * threads, first, None if sweeps > 1 else end, lines)

    def _cover_with_tiles(self, ranges: list[_Range], tile: Tile) -> None:
        top, threads, sides = self._top, self._schedule.threads, {tile.across: tile.rows, self._along: tile.columns}
        ends = [top.multiply(each.count, each.step) for each in ranges]
        steps = [sides.get(axis, 1) for axis in range(len(ends))]
        tiles = [
            _Range(top.number(0), top.integer("ceildivui", *each), each[1]) for each in zip(ends, steps, strict=True)
        ]
        head = top.inner(1)
        corner = _starts(head, Value("%place", top.index_type), tiles)
        writer = TileWriter(tile, self._along, threads, top.inner(self._cut.run), corner, ends)
        for replay, indices in writer.replays(self._blank):
            self._compute(replay, indices)
        self.loads |= writer.widths
        lines = [*head.lines(), *writer.lines(self._fence)]
        self._add_part(top.product([each.count for each in tiles]), threads, top.number(0), None, lines)

    def _add_part(self, groups: Value, items: int, first: Value, end: Value | None, lines: list[str]) -> None:
        self._parts.append(_Part(self._groups, groups, self._top.number(items), first, end, lines))
        self._groups = self._top.add(self._groups, groups)

    def _compute(self, replay: Replay, indices: Indices) -> None:
        replay.store_all(self._dispatch, indices)
        lanes = replay.block.lanes
        for widths, transfers in ((self.loads, replay.loads), (self.stores, replay.stores)):
            vectors = [each for each in transfers if each.access in ("stream", "cached") and lanes > 1]
            widths |= {min(16, each.window.dtype.size * lanes) for each in vectors}
        self.accesses |= {each.access for each in replay.loads}
        self.streams |= lanes > 1 and any(each.access == "stream" for each in replay.loads)


def _starts(block: Block, number: Value, ranges: list[_Range]) -> list[Value]:
    """The indices of a numbered step."""
    # IREE crashes on a division by what it has found to be zero, even where none would run.
    counts = [each.count if each.count.constant else block.integer("maxui", each.count, 1) for each in ranges]
    return [
        each.first if each.count.constant == 1 else block.add(block.multiply(step, each.step), each.first)
        for step, each in zip(block.split(number, counts), ranges, strict=True)
    ]
