"""Bring queries, keys and values into LDS, with the feeds that products use."""

from collections.abc import Callable
from dataclasses import dataclass

from wavesmith.codegen.emitter import GLOBAL, Emitter, smaller, widen, words
from wavesmith.codegen.expression.conversions import from_storage
from wavesmith.codegen.tiles.feeds import DenseFeed, Share, Slab, TransposingFeed
from wavesmith.codegen.tiles.product import CHUNK, Factor, Matrix
from wavesmith.codegen.values import Value, where
from wavesmith.dtypes import DTYPES, DType
from wavesmith.ops.attention.schedule import Tile
from wavesmith.ops.attention.tasks import Task, element
from wavesmith.ops.weights.decoders import e4m3_values, exact_pair


@dataclass(frozen=True)
class _LookedUp(DenseFeed):
    """Its rows have no common stride. What is loaded becomes a chunk only when it is placed, so loads overlap."""

    locate: Callable[[Value, Value], Value]
    stored: DType
    to_chunk: Callable[[Value, Value], Value]  # from what was loaded, and its K

    def _pointer(self, outer: Value, k: Value, slab: Slab) -> tuple[Value, Value]:
        return self.locate(outer, k), self.share.code.number(1, "i1")

    def _load(self, outer: Value, k: Value, slab: Slab) -> Value:
        code, byte_count = self.share.code, self.factor.per_chunk * self.stored.size
        alignment = byte_count if code.target.needs_aligned_vectors else self.stored.size
        return code.load(self.locate(outer, k), words(byte_count), alignment)

    def place(self, transfer: int, fetched: list[Value], stage: Value) -> None:
        k = self._place_of(self.share.thread + transfer * self.share.threads)[1]
        super().place(transfer, [self.to_chunk(each, k) for each in fetched], stage)


class _LookedUpAndTurned(_LookedUp, TransposingFeed):
    pass


def _widened(code: Emitter, loaded: Value, stored: DType, dtype: DType) -> Value:
    """Both 16-bit types hold every fp8 value."""
    if stored is dtype:
        return loaded
    if stored is DTYPES["f8e4m3fn"]:
        values = [each for word in code.elements(loaded) for each in e4m3_values(code, word)]
    else:
        values = [from_storage(each, stored) for each in code.elements(code.cast(loaded, "vector<8xi8>"))]
    return code.vector([exact_pair(code, values[i], values[i + 1], dtype) for i in range(0, len(values), 2)])


@dataclass
class Feeds:
    task: Task
    tile: Tile
    lds: Value

    def __post_init__(self) -> None:
        self._code, self._spec = self.task.program.code, self.task.spec
        self._per_chunk = CHUNK // self._spec.dtype.size

    def _share(self, matrix: Matrix, first: Value | int, size: int, limit: Value | int) -> Share:
        code, program = self._code, self.task.program
        return Share(code, matrix, code.number(first), size, code.number(limit), program.thread, program.threads)

    def _chunk_at(self, line: Value, column: Value, size: int, dtype: DType) -> Value:
        """The padding repeats the last chunk. That of the queries is then made zero, and that of the values dropped."""
        return self._code.advance(line, widen(smaller(column, size - self._per_chunk) * dtype.size))

    def start(self, feed: DenseFeed, slab: Slab) -> Callable[[], None]:
        """Start a tile's loads, and give what completes them."""
        fetched = [feed.fetch(transfer, slab, self.lds) for transfer in range(feed.transfers)]

        def place() -> None:
            for transfer, registers in enumerate(() if feed.is_direct else fetched):
                feed.place(transfer, registers, self.lds)

        return place

    def queries(self, are_negated: Value) -> Callable[[], None]:
        code, task, dtype, size = self._code, self.task, self._spec.dtype, self._spec.size
        signs = where(are_negated, code.number(0x80008000 if dtype.size == 2 else 0x80000000), 0)

        def locate(row: Value, column: Value) -> Value:
            return self._chunk_at(element(task.program, "q", *task.row(row)[1:]), column, size, dtype)

        def to_chunk(loaded: Value, column: Value) -> Value:
            return code.vector([where(column < size, word ^ signs, 0) for word in code.elements(loaded)])

        share = self._share(Matrix(self.lds, dtype, 0, 1), 0, self.tile.tile_m, self.tile.tile_m)
        feed = _LookedUp(share, Factor(dtype, True), self.tile.images[0], False, locate, dtype, to_chunk)
        return self.start(feed, Slab(code.number(0), True))

    def _key_of_lane(self, first: Value) -> Value:
        """Each lane looks up where one of a tile's keys lies, and tells the others."""
        return smaller(first + (self.task.program.thread & self.tile.tile_n - 1), self.task.end - 1)

    def pages(self, first: Value) -> list[Value]:
        """With no pages there is nothing to carry."""
        return [self.task.page_of(self._key_of_lane(first))] if self._spec.given.page_size else []

    def keys_or_values(self, name: str, first: Value, pages: list[Value]) -> Callable[[], None]:
        """Nothing is read of keys from the task's end on: they are zeros, or repeat its last."""
        code, task, tile, spec, are_keys = self._code, self.task, self.tile, self._spec, name == "k"
        image, size, is_turned = tile.images[1 if are_keys else 2], spec.size if are_keys else spec.v_size, False
        stride, zero = widen(task.program.word(f"{name}_stride2")), code.number(0)
        first_column = task.pass_number * tile.columns
        start = self.lds if pages else task.line(name, zero)
        if are_keys:
            share = self._share(Matrix(start, spec.dtype, stride, 1), first, tile.tile_n, task.end)
            is_padded = image.row_bytes > size * spec.dtype.size
            factor, slab = Factor(spec.dtype, True), Slab(zero, True, code.number(size) if is_padded else None)
        else:
            share = self._share(Matrix(start, spec.dtype, 1, stride), first_column, tile.padded_v_size, size)
            factor, slab, is_turned = (
                Factor(spec.dtype, False, size if tile.padded_v_size * tile.passes == size else 1),
                Slab(first, True, task.end),
                tile.turns_values,
            )
        if not pages:
            kind = TransposingFeed if is_turned else DenseFeed
            return self.start(kind(share, factor, image, tile.is_direct and not is_turned), slab)

        own_line = task.line(name, self._key_of_lane(first), pages[0])
        halves = code.elements(code.cast(code.address(own_line, "i64"), words(8)))

        def locate(outer: Value, k: Value) -> Value:
            key, column = (outer, k) if are_keys else (k, first_column + outer)
            address = code.cast(code.vector([code.from_lane(half, "idx", key) for half in halves]), "i64")
            return self._chunk_at(code.pointer_at(address, GLOBAL), column, size, spec.cache)

        def to_chunk(loaded: Value, _: Value) -> Value:
            return _widened(code, loaded, spec.cache, spec.dtype)

        paged = _LookedUpAndTurned if is_turned else _LookedUp
        return self.start(
            paged(share, factor, image, tile.is_direct and not is_turned, locate, spec.cache, to_chunk), slab
        )
