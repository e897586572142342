"""Where a factor's tile lies in LDS."""

from dataclasses import dataclass
from functools import reduce
from operator import or_, xor

from wavesmith.codegen.emitter import Emitter, divide
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.codegen.values import Value

# (row bit, how many bits, chunk bit): those bits of a row's number are XORed into the numbers of its chunks.
# In a narrow panel the count of chunks runs on into the next rows, whose bits must then not be among the sources.
Swizzle = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class Image:
    """Rows of 16-byte chunks. A row runs along K, unless `along_k` is false; long rows are cut into panels."""

    start: int  # bytes into a stage
    rows: int
    row_bytes: int
    width: int  # of a panel, in bytes
    swizzle: Swizzle = ()
    along_k: bool = True

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    def _mask(self, row: Value) -> Value:
        mask = row.like(0)
        for source, count, destination in self.swizzle:
            mask ^= ((row >> source) & (2**count - 1)) << destination
        return mask * CHUNK

    def at(
        self, code: Emitter, stage: Value, row: Value, byte: Value, more_rows: int = 0, more_bytes: int = 0
    ) -> Value:
        """Whole periods of the swizzle become a constant, so that many places share one address register."""
        period = max([2 ** (source + count) for source, count, _ in self.swizzle], default=1)
        periods, rows = divmod(more_rows, period)
        panels, bytes_ = divmod(more_bytes, self.width)
        # Fewer than 8 rows are only ever added to a row whose own low bits are clear, so nothing carries.
        sources = (2**count - 1 << source for source, count, _ in self.swizzle)
        moved = ((2**count - 1 << destination) * CHUNK // self.width for _, count, destination in self.swizzle)
        unswizzled = rows & 7 & ~reduce(or_, [*sources, *moved], 0)
        fixed = self.start + (panels * self.rows + periods * period + unswizzled) * self.width
        if not self.swizzle and self.width == self.row_bytes:
            fixed, bytes_ = fixed + bytes_, 0
        row = row + (rows - unswizzled)
        panel, byte = divide(byte + bytes_, self.width)
        place = ((panel * self.rows + row) * self.width + byte) ^ self._mask(row)
        return code.advance(code.advance(stage, place), fixed)

    def place_of(self, chunk: Value) -> tuple[Value, Value]:
        """The row and the byte in it that lie at a given chunk of LDS."""
        line, slot = divide(chunk, self.width // CHUNK)
        panel, row = divide(line, self.rows)
        other_row, byte = divide(self._mask(row), self.width)
        return row ^ other_row, panel * self.width + ((slot * CHUNK) ^ byte)


@dataclass(frozen=True)
class ScaleRing:
    """A factor's MX scales, apart from the stages. A run of them serves `parts` slabs, and there is room for `runs`.

    A slab's scales are a few bytes of each row, so loading them slab by slab would fetch each cache line many times.
    """

    start: int
    rows: int
    blocks: int  # in one slab
    parts: int
    runs: int

    @property
    def row_bytes(self) -> int:
        return self.blocks * self.parts

    @property
    def part_bytes(self) -> int:
        return self.rows * self.blocks

    @property
    def end(self) -> int:
        return self.start + self.runs * self.rows * self.row_bytes

    def slab_offset(self, slab: Value) -> Value:
        """From the ring's start."""
        run, within = divide(slab, self.parts)
        return divide(run, self.runs)[1] * (self.rows * self.row_bytes) + within * self.blocks


def spread_rows(width: int, bank_bytes: int) -> Swizzle:
    """For reads of one chunk from each of many rows: rows that would share banks get different chunks."""
    rows_in_line, chunks = max(1, bank_bytes // width), min(width, bank_bytes) // CHUNK
    return ((rows_in_line.bit_length() - 1, chunks.bit_length() - 1, 0),)


def _chunk_bits(swizzle: Swizzle, row_bit: int) -> int:
    """Those that one bit of a row's number flips."""
    return reduce(
        xor, (1 << to + row_bit - source for source, count, to in swizzle if 0 <= row_bit - source < count), 0
    )


def _with_bits(swizzle: Swizzle, row_bit: int, chunk_bits: int) -> Swizzle:
    return swizzle + tuple((row_bit, 1, to) for to in range(chunk_bits.bit_length()) if chunk_bits >> to & 1)


def spread_far_rows(swizzle: Swizzle) -> Swizzle:
    """For reads in which lanes that share a pass take rows far apart: 8 rows then move a chunk as 4 do."""
    return _with_bits(swizzle, 3, _chunk_bits(swizzle, 2))


def spread_turned_rows(swizzle: Swizzle, width: int, apart: int) -> Swizzle:
    """For writes of two chunks to each of four rows, `apart` rows from one another: they get eight different chunks."""
    if width < 4 * CHUNK:
        return swizzle
    low = apart.bit_length() - 1
    first, second = (_chunk_bits(swizzle, bit) & 0b110 for bit in (low, low + 1))
    wanted = first or 0b010
    return _with_bits(_with_bits(swizzle, low, first ^ wanted), low + 1, second ^ wanted ^ 0b110)
