"""The waves' and segments' sums meet in LDS, and each thread stores a few neighbouring results."""

from dataclasses import dataclass
from functools import reduce
from operator import add

from wavesmith.codegen.emitter import Groups, divide, vector_of
from wavesmith.codegen.tiles.product import CHUNK, Epilogue
from wavesmith.codegen.tiles.results import Axis, Results
from wavesmith.codegen.tiles.tile_program import Rows
from wavesmith.codegen.values import Value
from wavesmith.ops.quantized_linear.few_rows.lanes import Lanes

_PIECE = 4


@dataclass
class Finish:
    lanes: Lanes
    epilogue: Epilogue
    lds: Value

    def __post_init__(self) -> None:
        shape = self.lanes.shape
        self._row, self._column = divide(self.lanes.thread * _PIECE, shape.columns)
        self._pitch = 4 * shape.sum_pitch
        self._layer = shape.row_tiles * shape.tile_rows * self._pitch  # the bytes of one wave's sums for one segment

    def prepare(self) -> None:
        """Load what the epilogue merges with the sums, such as NVFP4's global scales, which no cache holds."""
        for _, merged in self._results(self.lanes.site.first_row, [self.lanes.code.zeros("f32")] * _PIECE)[1]:
            merged()

    def _results(self, row: Value, totals: list[Value]) -> tuple[Results, Rows]:
        code, site = self.lanes.code, self.lanes.site
        axes, column = (Axis(site.end_row, 1, 2), Axis(site.n, 1, _PIECE)), site.first_column + self._column
        results, rows = Results(code, self.epilogue, *axes, column, 1, _PIECE, _PIECE), Rows([(row, lambda: [totals])])
        return results.merged(rows) if self.epilogue.merge else (results, rows)

    def write(self, sums: Groups) -> None:
        lanes, code, shape, fragment = self.lanes, self.lanes.code, self.lanes.shape, self.lanes.shape.fragment
        code.barrier()
        for number, values in enumerate(sums):
            across, tile = divmod(number, shape.row_tiles)
            for value, (load, slot) in zip(values, fragment.sum_places(lanes.lane), strict=True):
                segment, row = divide(slot, shape.tile_rows)
                place = (
                    (lanes.step * shape.slot_segments + segment) * self._layer + row * self._pitch + lanes.column * 4
                )
                more = tile * shape.tile_rows * self._pitch + (across * fragment.columns + load * fragment.abreast) * 4
                code.store(value, code.advance(code.advance(self.lds, place), more), 4)
        code.barrier()
        at_once = shape.threads * _PIECE // shape.columns

        def turn(number: Value, _: Groups) -> None:
            row = number * at_once + self._row
            code.when((row < shape.rows) & (lanes.site.first_row + row < lanes.site.end_row), lambda: self._store(row))

        code.loop(-(-shape.rows // at_once), turn)

    def _store(self, row: Value) -> None:
        lanes, code, shape = self.lanes, self.lanes.code, self.lanes.shape
        first = code.advance(self.lds, row * self._pitch + self._column * 4)
        places = [code.advance(first, layer) for layer in range(0, shape.sum_bytes, self._layer)]
        terms = [code.elements(code.load(each, vector_of(_PIECE, "f32"), CHUNK)) for each in places]
        totals = [reduce(add, each) for each in zip(*terms, strict=True)]
        results, rows = self._results(lanes.site.first_row + row, totals)
        room = code.advance(self.lds, lanes.thread * CHUNK + shape.sum_bytes)
        results.write(rows, results.first_column + results.piece, lambda: room)
