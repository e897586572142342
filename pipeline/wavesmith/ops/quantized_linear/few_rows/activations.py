"""The words of x that go with a lane's codes. Each wave loads its own, or waves side by side share them in LDS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from wavesmith.codegen.emitter import Groups, both, divide, smaller, widen, words
from wavesmith.codegen.tiles.feeds import DenseFeed, Share, Slab, end_direct_group, wait_for_direct_groups
from wavesmith.codegen.tiles.instructions import Registers
from wavesmith.codegen.tiles.lds import Image
from wavesmith.codegen.tiles.product import CHUNK, Factor, Matrix
from wavesmith.codegen.values import Value, where
from wavesmith.ops.quantized_linear.few_rows.lanes import Lanes
from wavesmith.ops.quantized_linear.shapes import X_LINE

# (a tile of rows, the first of a lane's values in this step, how many) -> their words
Read = Callable[[int, int, int], Registers]
# Lanes that read together differ in their row and in two bits of their chunk, which the weights' format decides.
_SWIZZLE = ((0, 1, 0), (0, 1, 1), (0, 1, 2), (1, 2, 1))


@dataclass
class OwnX:
    lanes: Lanes
    x: Matrix

    def prepare(self) -> None:
        for tile in range(self.lanes.shape.row_tiles if self.x.rows else 0):
            self.x.at(self.lanes.code, self._row_of(tile)[0], 0)  # looked up once

    def begin(self, turn: Value) -> Read:
        shape = self.lanes.shape
        load = self._load_loose if shape.is_loose else self._load
        loaded, size = [load(tile, self.lanes.start_of(turn)) for tile in range(shape.row_tiles)], self.x.dtype.size
        return lambda tile, first, count: loaded[tile][first * size // 4 :][: count * size // 4]

    def end(self) -> None:
        pass

    def _row_of(self, tile: int) -> tuple[Value, Value | bool]:
        """The row of x in a lane's slot, and whether that slot is for the lane's segment."""
        shape, site = self.lanes.shape, self.lanes.site
        segment, row = divide(self.lanes.slot, shape.tile_rows)
        row += site.first_row + tile * shape.tile_rows
        if shape.fragment.is_matrix and shape.slot_segments > 1:
            own = divide(self.lanes.group, shape.fragment.groups // shape.segments)[0]
            return row, segment.equals(own) & (row < site.end_row)
        return smaller(row, site.end_row - 1), True

    def _load_loose(self, tile: int, start: Value) -> Registers:
        code, run, k, size = self.lanes.code, self.lanes.shape.run, self.lanes.site.k, self.x.dtype.size
        row, places = self._row_of(tile)[0], [start + self.lanes.group * run + more for more in range(run)]
        loaded = [code.load(self.x.at(code, row, smaller(at, k - 1)), f"i{8 * size}", size) for at in places]
        values = [where(at < k, value, 0) for at, value in zip(places, loaded, strict=True)]
        return code.elements(code.cast(code.vector(values), words(run * size)))

    def _load(self, tile: int, start: Value) -> Registers:
        """Where a lane's slot is for another segment, they are zeros."""
        code, shape, site, x, size = self.lanes.code, self.lanes.shape, self.lanes.site, self.x, self.x.dtype.size
        (row, is_wanted), count = self._row_of(tile), shape.run // shape.parts

        def load(first: Value) -> Registers:
            base, place = row, smaller(first, site.k - count)
            if not x.rows:  # so that lanes share a 64-bit base
                base = site.first_row
                place = (row - base) * code.number(x.row_stride, "i64").to("trunci", "i32") + place
            at = code.advance(x.at(code, base, 0), widen(place * size))
            alignment = CHUNK if code.target.needs_aligned_vectors else size
            chunks = range(0, count * size, CHUNK)
            return code.when(
                both(is_wanted, not shape.has_ragged_steps or first < site.k),
                lambda: [
                    w for i in chunks for w in code.elements(code.load(code.advance(at, i), words(CHUNK), alignment))
                ],
                lambda: [code.number(0)] * (count * size // 4),
            )

        return [word for part in range(shape.parts) for word in load(start + self.lanes.first_of(part))]


def _swapped(byte: Value) -> Value:
    """A lane's run is half a line, so every other line also swaps neighbouring chunks."""
    return byte ^ (divide(byte, X_LINE)[0] & 1) * CHUNK


class _Lines(Image):
    def place_of(self, chunk: Value) -> tuple[Value, Value]:
        row, byte = super().place_of(chunk)
        return row, _swapped(byte)


@dataclass
class SharedX:
    """LDS holds two turns' worth: one is read while the next arrives."""

    lanes: Lanes
    x: Matrix
    lds: Value

    def __post_init__(self) -> None:
        lanes, shape, site = self.lanes, self.lanes.shape, self.lanes.site
        share = Share(lanes.code, self.x, site.first_row, shape.rows, site.end_row, lanes.thread, shape.threads)
        self._image = _Lines(0, shape.rows, shape.depth * self.x.dtype.size, X_LINE, _SWIZZLE)
        self._feed = DenseFeed(share, Factor(self.x.dtype, along_k=True), self._image, shape.direct_to_lds)

    def _stage(self, turn: Value) -> Value:
        return self.lanes.code.advance(self.lds, (turn & 1) * self._image.size)

    def _fetch(self, turn: Value) -> None:
        slab, self._filling = Slab(turn * self.lanes.shape.depth, True, self.lanes.site.k), self._stage(turn)
        self._fetched: Groups = [self._feed.fetch(i, slab, self._filling) for i in range(self._feed.transfers)]

    def prepare(self) -> None:
        """`end` must follow, as it does `begin`."""
        self._fetch(self.lanes.code.number(0))

    def begin(self, turn: Value) -> Read:
        self._fetch(turn + 1)
        return partial(self._read, self._stage(turn))

    def end(self) -> None:
        code = self.lanes.code
        if self._feed.is_direct:
            end_direct_group(code)
            wait_for_direct_groups(code, 0)
        for transfer, registers in enumerate(() if self._feed.is_direct else self._fetched):
            self._feed.place(transfer, registers, self._filling)
        code.barrier()

    def _read(self, stage: Value, tile: int, first: int, count: int) -> Registers:
        lanes, code, shape, size = self.lanes, self.lanes.code, self.lanes.shape, self.x.dtype.size
        part, within = divmod(first, shape.run // shape.parts)
        start = (lanes.start_of(0) + lanes.first_of(part) + within) * size
        chunks = (_swapped(start + more) for more in range(0, count * size, CHUNK))
        places = (self._image.at(code, stage, lanes.slot, byte, tile * shape.tile_rows) for byte in chunks)
        return [word for place in places for word in code.elements(code.load(place, words(CHUNK), CHUNK))]
