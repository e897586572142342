"""Where a factor's tile lies in LDS."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

from wavesmith.ops.expression.values import Value
from wavesmith.ops.gemm.emitter import Emitter, divide
from wavesmith.ops.gemm.product import CHUNK

# (row bit, how many bits, chunk bit): those bits of a row's number are XORed into the numbers of its chunks.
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
        return (mask * CHUNK) & (self.width - 1)

    def at(
        self, code: Emitter, stage: Value, row: Value, byte: Value, more_rows: int = 0, more_bytes: int = 0
    ) -> Value:
        """Whole periods of the swizzle become a constant, so that many places share one address register."""
        period = max([2 ** (source + count) for source, count, _ in self.swizzle], default=1)
        periods, rows = divmod(more_rows, period)
        panels, bytes_ = divmod(more_bytes, self.width)
        # Fewer than 8 rows are only ever added to a row whose own low bits are clear, so nothing carries.
        unswizzled = rows & 7 & ~reduce(or_, [(2**count - 1) << source for source, count, _ in self.swizzle], 0)
        fixed = self.start + (panels * self.rows + periods * period + unswizzled) * self.width
        if not self.swizzle and self.width == self.row_bytes:
            fixed, bytes_ = fixed + bytes_, 0
        row = row + (rows - unswizzled)
        panel, byte = divide(byte + bytes_, self.width)
        return code.advance(
            code.advance(stage, (panel * self.rows + row) * self.width + (byte ^ self._mask(row))), fixed
        )

    def place_of(self, chunk: Value) -> tuple[Value, Value]:
        """The row and the byte in it that lie at a given chunk of LDS."""
        line, slot = divide(chunk, self.width // CHUNK)
        panel, row = divide(line, self.rows)
        return row, panel * self.width + ((slot * CHUNK) ^ self._mask(row))


def spread_rows(width: int, bank_bytes: int) -> Swizzle:
    """For reads of one chunk from each of many rows: rows that would share banks get different chunks."""
    rows_in_line, chunks = max(1, bank_bytes // width), min(width, bank_bytes) // CHUNK
    return ((rows_in_line.bit_length() - 1, chunks.bit_length() - 1, 0),)
