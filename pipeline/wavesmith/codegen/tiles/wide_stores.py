"""Store a 16-bit result 16 bytes at a time, though a lane of an MFMA holds only four neighbouring sums."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from wavesmith.codegen.emitter import divide
from wavesmith.codegen.tiles.instructions import Mfma, Row
from wavesmith.codegen.tiles.results import Results
from wavesmith.codegen.tiles.tile_program import Rows, TileProgram
from wavesmith.codegen.values import Value, where

_NO_ROW = 2**31 - 1


class TradingTileProgram(TileProgram):
    """Two lanes with neighbouring columns trade pieces: one gets both halves of a piece, the other of the next."""

    def regroup(self, results: Results, rows: Rows) -> tuple[Results, Rows]:
        tiling, count = self.tiling, results.count
        has_room = tiling.lds_bytes >= tiling.threads * 4 * (2 * results.piece + 1)
        can_pair = count % 2 == 0 or (count == 1 and has_room)
        if not (isinstance(tiling.instruction, Mfma) and results.epilogue.out.dtype.size == 2 and can_pair):
            return results, rows
        is_second = (divide(self._lane, tiling.instruction.m)[0] & 1).equals(1)
        first_column = where(is_second, results.first_column + (results.pitch - results.piece), results.first_column)
        paired = replace(
            results, first_column=first_column, count=-(-count // 2), piece=2 * results.piece, pitch=2 * results.pitch
        )
        if count == 1:  # there is no next piece, so the second lane has nothing to store
            paired = replace(paired, rows=replace(results.rows, multiple=1))
            rows = [(where(is_second, place.like(_NO_ROW), place), sums) for place, sums in rows]
        return paired, [(place, partial(self._traded, sums, is_second)) for place, sums in rows]

    def _traded(self, sums: Callable[[], Row], is_second: Value) -> Row:
        pieces, traded = sums(), []
        for piece, following in zip(pieces[::2], pieces[1::2] or pieces, strict=True):
            got = [self._from_partner(where(is_second, *pair)) for pair in zip(piece, following, strict=True)]
            traded.append([where(is_second, *pair) for pair in zip((*got, *following), (*piece, *got), strict=True)])
        return traded

    def _from_partner(self, value: Value) -> Value:
        code, address = self.code, (self._lane ^ self.tiling.instruction.m) * 4
        bits = value.reinterpret() if value.is_float else value
        theirs = code.fresh(f"rocdl.ds_bpermute {address.name}, {bits.name} : (i32, i32) -> i32", "i32")
        return theirs.reinterpret() if value.is_float else theirs
