"""A workgroup takes a few weight rows, and its waves take turns along K. Codes go from memory straight to registers."""

from collections.abc import Callable
from dataclasses import dataclass

from wavesmith.codegen.emitter import Groups, divide, divide_up, smaller
from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix
from wavesmith.codegen.values import Value
from wavesmith.ops.quantized_linear.few_rows.activations import OwnX, SharedX
from wavesmith.ops.quantized_linear.few_rows.finish import Finish
from wavesmith.ops.quantized_linear.few_rows.lanes import Lanes
from wavesmith.ops.quantized_linear.few_rows.step import Step
from wavesmith.ops.weights.decoders import Table
from wavesmith.ops.weights.reader import OCTET, Weights, table_bytes


@dataclass
class FewRowsProgram:
    """LDS holds the table of pairs and any shared x, which the sums later replace, and then the small tables."""

    lanes: Lanes
    weights: Weights
    pairs: Table  # the decoder's table for x's type
    x: Matrix

    def write(self, epilogue: Epilogue) -> None:
        lanes, code, shape, k = self.lanes, self.lanes.code, self.lanes.shape, self.lanes.site.k
        lds = code.allocate_lds(shape.lds_bytes)
        x = SharedX(lanes, self.x, code.advance(lds, shape.table_bytes)) if shape.abreast else OwnX(lanes, self.x)
        finish, store_tables, first = Finish(lanes, epilogue, lds), self._load_tables(lds), self._fetch(0)
        x.prepare()
        finish.prepare()
        code.keep_order()
        store_tables()
        x.end()

        def turn(number: Value, carried: Groups) -> Groups:
            # Loads come back in order on AMD, so x goes before the weights of the next turn.
            step = Step(lanes, self.weights, lds, x.begin(number))
            coming = self._fetch(number + 1) if shape.loads_ahead else []
            code.hold_loads() if shape.abreast else code.keep_order()
            sums = step.added(carried[: len(first)], carried[len(first) :], lanes.start_of(number))
            coming = coming or self._fetch(number + 1)
            x.end()
            return [*coming, *sums]

        zeros = [[code.zeros("f32")] * shape.fragment.sums] * (shape.fragments * shape.row_tiles)
        turns = divide_up(k, shape.depth).apply("arith.maxsi", 1)
        finish.write(code.loop(turns, turn, [*first, *zeros])[len(first) :])

    def _load_tables(self, lds: Value) -> Callable[[], None]:
        """And give what moves them on to LDS."""
        code, shape, thread = self.lanes.code, self.lanes.shape, self.lanes.thread
        per_entry, chunks = shape.table_copies // 4, shape.table_bytes // CHUNK
        filler = thread & (chunks - 1)  # threads beyond the table's end repeat the first
        turns = range(0, chunks, shape.threads)
        entries = [self.pairs((divide(filler, per_entry)[0] + chunk // per_entry) * 4) for chunk in turns]
        levels = self.weights.load_tables(thread, shape.threads, shape.takes_pairs)

        def store() -> None:
            for chunk, entry in zip(turns, entries, strict=True):
                place = code.advance(code.advance(lds, filler * CHUNK), chunk * CHUNK)
                code.store(code.vector([entry] * 4), place, CHUNK)
            self.weights = self.weights.in_lds(code.advance(lds, shape.lds_bytes - table_bytes(shape.scheme)), levels)
            if entries or levels:
                code.barrier()

        return store

    def _fetch(self, turn: Value | int) -> Groups:
        """What each of a lane's weight rows needs for one step. After the last step, all lanes load one place."""
        lanes, shape, weights, fetched = self.lanes, self.lanes.shape, self.weights, []
        start = lanes.start_of(turn)
        k, exists = start + lanes.group * shape.run, isinstance(turn, int) or start < weights.k
        for row in range(0, shape.columns // shape.waves_n, shape.fragment.abreast):
            line = weights.line(lanes.column + row)
            if shape.is_loose:
                fetched.append([v for more in range(0, shape.run, OCTET) for v in weights.load_loose(line, k + more)])
            else:
                place = weights.place(line, smaller(k, weights.k - shape.run), exists)
                fetched.append(weights.load(place, shape.run, shape.nontemporal))
        return fetched
