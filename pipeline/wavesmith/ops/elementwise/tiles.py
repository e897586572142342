"""Transpose through LDS.

A workgroup takes a tile of the result. It copies each transposed input's tile to LDS in vectors along that input's own
rows, and then gathers from LDS the vectors that lie along the result's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from wavesmith.bundle.conventions.broadcast import NARROW
from wavesmith.codegen.lanes import Block, Step, Value
from wavesmith.compiler.dispatches.replay import Indices, Replay
from wavesmith.compiler.dispatches.source import BY_MLIR_NAME, Window
from wavesmith.ops.elementwise.schedule import LOADED_BYTES_PER_THREAD, Schedule
from wavesmith.targets import Target

_LINE = 128  # bytes in a cache line, and in one pass through the banks
_BANK = 4
_LEAST_SIDE = 4  # lanes that share a pass take this many rows
_MOST_VECTORS, _MOST_ELEMENTS = 16, 64  # for each thread
_MOST_LDS, _MOST_THREADS = 32768, 256  # so that a CU holds several workgroups
_BARRIER = "gpu.barrier memfence [#gpu.address_space<workgroup>]"


@dataclass(frozen=True)
class Tile:
    across: int  # the axis that counts its rows, along which a transposed input is consecutive
    rows: int
    columns: int
    vector_bytes: int  # of a transposed input
    item_sizes: tuple[int, ...]  # of the transposed inputs

    @property
    def area(self) -> int:
        return self.rows * self.columns

    def run_of(self, item_size: int) -> int:
        return min(self.rows, max(1, self.vector_bytes // item_size))

    @property
    def row_step(self) -> int:
        """The rows that are whole vectors of every transposed input."""
        return self.run_of(min(self.item_sizes))

    def halved(self, run: int) -> "Tile | None":
        """None if both sides are down to a vector."""
        if self.rows > max(self.row_step, _LEAST_SIDE) and (self.rows >= self.columns or self.columns == run):
            return replace(self, rows=self.rows // 2)
        return replace(self, columns=self.columns // 2) if self.columns > run else None


def narrow_side(size: int | None) -> int:
    """The side of a tile that just holds a short axis, or 0 for any other."""
    return max(_LEAST_SIDE, 1 << (size - 1).bit_length()) if size and size <= NARROW else 0


def fit_tile(tile: Tile, run: int, loaded: int, schedule: Schedule, target: Target) -> tuple[Tile, Schedule]:
    """Fill in the sides that are 0, with whole cache lines. All inputs together have `loaded` bytes an element."""
    rows, columns, threads = tile.rows, tile.columns, schedule.threads
    line = _LINE // schedule.vector_bytes * run
    tile = replace(tile, rows=rows or _LINE // min(tile.item_sizes), columns=max(run, columns or line))
    while tile.area < threads * max(schedule.elements_per_thread, 2 * run) and not (rows and columns):
        is_wider = rows or (not columns and tile.columns <= tile.rows)
        tile = replace(tile, columns=2 * tile.columns) if is_wider else replace(tile, rows=2 * tile.rows)

    # Too much for each thread: vectors get more threads, and failing that a smaller tile.
    elements = min(_MOST_ELEMENTS, _MOST_VECTORS * run, LOADED_BYTES_PER_THREAD // loaded)
    elements = max(elements, schedule.elements_per_thread)
    while tile.area > threads * elements and threads < _MOST_THREADS and run > 1 and "threads" not in schedule.chosen:
        threads *= 2
    most = min(threads * elements, min(_MOST_LDS, target.lds_bytes) // sum(tile.item_sizes))
    while tile.area > most and (half := tile.halved(run)):
        tile = half
    elements = max(run, 1 << (-(-tile.area // threads) - 1).bit_length())
    return tile, replace(schedule, threads=threads, elements_per_thread=elements)


def is_transposed(window: Window, indices: Indices, place: Indices, along: int, across: int) -> bool:
    """Whether a load at `indices`, for the result's vector at `place`, is consecutive across the rows."""
    is_plain = all(index in place or index.constant is not None for index in indices)
    is_across = indices[-1] == place[across] and indices[-1] not in indices[:-1] and window.strides[-1].constant == 1
    return is_plain and is_across and place[along] in indices


class TileWriter:
    """One thread's share of the tile whose first element is at `corner`. The tiles reach as far as `ends`.

    Past an edge a thread loads the last vector again and stores nothing, so no load waits for a branch.
    """

    def __init__(self, tile: Tile, along: int, threads: int, body: Block, corner: Indices, ends: Indices) -> None:
        self._tile, self._along, self._threads, self._body = tile, along, threads, body
        self._corner, self._ends = corner, ends
        self._copies: list[Block] = []
        self._staged: dict[tuple[Window, tuple[int | Value, ...]], Value] = {}
        self.widths = set[int]()  # of the transposed inputs' loads, in bytes
        # Neighbouring lanes take this many vectors of a row, and then go on to the next row.
        self._abreast = min(tile.columns // body.lanes, _LINE // max(_BANK, tile.vector_bytes, *tile.item_sizes))

    def replays(self, blank: Replay) -> list[tuple[Replay, list[Value]]]:
        """One for each of the thread's vectors, with that vector's indices."""
        tile, body, found = self._tile, self._body, []
        shape = [tile.columns // body.lanes // self._abreast, tile.rows, self._abreast]
        for (group, row, vector), exists in self._shares(body, shape):
            column = body.multiply(body.add(body.multiply(group, self._abreast), vector), body.lanes)
            place, tests = self._clamped(body, row, column, self._along)
            is_inside = reduce(partial(body.integer, "andi"), filter(None, [*tests, exists]))
            stage = partial(self._gather, place, row, column)
            found.append((blank.anew(body, stage=stage, is_inside=is_inside), place))
        return found

    def lines(self, fence: str) -> list[str]:
        """All loads from global memory are issued before the first wait."""
        copies, steps = [step for block in self._copies for step in block.steps()], self._body.steps()
        loads, early = ([step for step in each if step.name and not step.depth] for each in (copies, steps))
        writes, late = ([step for step in each if step.depth or not step.name] for each in (copies, steps))
        fences, uses = ([fence], list(self._uses(early))) if fence else ([], [])
        return list(map(str, [*loads, *early, *fences, *writes, _BARRIER, *uses, *late]))

    def _uses(self, loads: Sequence[Step]) -> Iterator[str]:
        """For AMD, LLVM would move a load past the barrier, into the branch that stores. So it gets a use outside."""
        for load in (each for each in loads if each.is_load and "vector" in each.text):
            if count := self._body.lanes * BY_MLIR_NAME[load.type].size // _BANK:
                words = f"vector<{count}xi32>"
                yield f"{load.name}_words = vector.bitcast {load.name} : {self._body.vector_type(load.type)} to {words}"
                yield f"{load.name}_word = vector.extract {load.name}_words[0] : i32 from {words}"
                yield f'llvm.inline_asm has_side_effects "", "v" {load.name}_word : (i32) -> ()'

    def _shares(self, block: Block, shape: Sequence[int]) -> list[tuple[list[Value], Value | None]]:
        """The thread's indices into `shape`. Where threads are left over, a test says whether it is not one of them."""
        sizes, thread = list(map(block.number, shape)), Value("%thread", block.index_type)
        count, shares = block.product(sizes), []
        for first in range(0, count.constant or 0, self._threads):
            number, is_ragged = block.add(thread, first), first + self._threads > (count.constant or 0)
            indices = block.split(block.integer("remui", number, count), sizes)
            shares.append((indices, block.is_below(number, count) if is_ragged else None))
        return shares

    def _clamped(self, block: Block, row: Value, column: Value, axis: int) -> tuple[list[Value], list[Value]]:
        """The result's indices for a vector along `axis`, and whether each lay inside before it was moved there."""
        place, tests = list(self._corner), []
        for each, step in ((self._tile.across, row), (self._along, column)):
            index, length = block.add(place[each], step), block.lanes if each == axis else 1
            tests.append(block.is_below(index, self._ends[each]))
            place[each] = block.integer("minui", index, block.integer("subi", self._ends[each], length))
            place[each] = block.multiply(block.integer("divui", place[each], length), length)  # for LLVM to see
        place[axis] = block.ramp(place[axis], True)
        return place, tests

    def _gather(
        self, place: Indices, row: Value, column: Value, replay: Replay, window: Window, indices: Indices, once: bool
    ) -> Value | None:
        body, tile, size = self._body, self._tile, window.dtype.size
        moving = {place[self._along]: self._along, place[tile.across]: tile.across}
        if size not in tile.item_sizes or not is_transposed(window, indices, place, self._along, tile.across):
            return None
        key = window, tuple(moving.get(index, index) for index in indices)
        if key not in self._staged:
            self._staged[key] = self._copy(replay, *key, once)
        first, elements = self._swizzled(body, row, column, size), []
        for lane in range(body.lanes):
            lines, rest = divmod(lane * tile.rows, _LINE // size)
            at = body.add(body.integer("xori", first, rest) if rest else first, lines * _LINE // size)
            elements.append(body.load(self._staged[key], at, window.dtype.mlir))
        return body.gather(elements) if body.lanes > 1 else elements[0]

    def _copy(self, replay: Replay, window: Window, indices: Sequence[int | Value], once: bool) -> Value:
        """Returns the LDS that then holds the input's tile. An integer among `indices` is an axis of the result."""
        tile, size, top = self._tile, window.dtype.size, self._body.top
        block = top.inner(tile.run_of(size))
        type = f"memref<{tile.area}x{window.dtype.mlir}, #gpu.address_space<workgroup>>"
        # The attribute keeps two of one size apart.
        lds = top.write(f"memref.alloc() alignment = 16 {{input = {len(self._copies)}}} : {type}", type)
        for (column, vector), exists in self._shares(block, [tile.columns, tile.rows // block.lanes]):
            row = block.multiply(vector, block.lanes)
            place, _ = self._clamped(block, row, column, tile.across)
            there = [place[index] if isinstance(index, int) else index for index in indices]
            value = replay.anew(block, stage=None).load(window, there, once)
            block.store(value, lds, self._swizzled(block, row, column, size), exists, alignment=size * block.lanes)
        self._copies.append(block)
        self.widths.add(size * block.lanes)
        return replace(lds, depth=1)  # which puts its reads after the barrier

    def _swizzled(self, block: Block, row: Value, column: Value, size: int) -> Value:
        """An element's place in LDS, column by column.

        Lanes that read abreast are whole vectors of columns apart, which would be the same bank. So each vector's
        columns have the pieces of their cache lines in another order.
        """
        plain = block.add(block.multiply(column, self._tile.rows), row)
        apart, line = self._tile.rows * self._body.lanes, _LINE // size
        piece = line // self._abreast
        if apart <= piece or self._abreast == 1:
            return plain
        order = block.integer("remui", block.integer("divui", plain, max(apart, line)), min(apart, line) // piece)
        return block.integer("xori", plain, block.multiply(order, piece))
