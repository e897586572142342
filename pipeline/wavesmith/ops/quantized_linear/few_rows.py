"""The kernel for few rows, whose time is that of reading the weights once.

A workgroup takes a few weight rows, and its waves take turns along K. Codes go from a 16-byte load through a table to
the matrix instruction, and a block's scale multiplies its partial sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.codegen.emitter import Emitter, Groups, divide, divide_up, smaller, widen, words
from wavesmith.codegen.tiles.instructions import Registers
from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix
from wavesmith.codegen.values import Value, fma, where
from wavesmith.dtypes import F32
from wavesmith.ops.quantized_linear.shapes import PAIRS, FewRows
from wavesmith.ops.quantized_linear.weights import RUN, SCALING_BYTES, WORD, Table, Weights


@dataclass
class FewRowsProgram:
    code: Emitter
    shape: FewRows
    weights: Weights
    pairs: Table  # for each byte, its two levels in x's type
    x: Matrix
    m: Value

    def __post_init__(self) -> None:
        code, shape = self.code, self.shape
        self._fragment = shape.fragment
        self._thread = code.index(f"gpu.thread_id x upper_bound {shape.threads}")
        self._wave, self._lane = divide(self._thread, code.target.wave_size)
        self._row, self._group = self._fragment.place_of(self._lane)
        # Passes over the same weights start together, so that all but one find them in the cache.
        column, turn = divide(code.index("stream.dispatch.workgroup.id[0] : index"), divide_up(self.m, shape.rows))
        self._first_row, self._first_column = turn * shape.rows, column * shape.columns
        self._lds = code.allocate_lds(shape.lds_bytes)
        self.weights = self.weights.from_row(self._first_column)

    def write(self, epilogue: Epilogue) -> None:
        code, shape = self.code, self.shape
        k, per_entry, chunks = self.weights.k, shape.table_copies // 4, shape.table_bytes // CHUNK
        filler = self._thread & (chunks - 1)  # threads beyond the table's end repeat the first
        turns = range(0, chunks, shape.threads)
        entries = [self.pairs(divide(filler, per_entry)[0] + chunk // per_entry) for chunk in turns]
        levels = self.weights.load_tables(self._thread, shape.threads)
        first = self._fetch(self._wave * shape.step, True)
        code.keep_order()
        for chunk, entry in zip(turns, entries, strict=True):
            code.store(
                code.vector([entry] * 4), code.advance(code.advance(self._lds, filler * CHUNK), chunk * CHUNK), CHUNK
            )
        room = code.advance(self._lds, shape.lds_bytes - SCALING_BYTES)
        self.weights = self.weights.in_lds(room, levels)
        code.barrier()

        def turn(count: Value, carried: Groups) -> Groups:
            start = (count * shape.waves + self._wave) * shape.step
            # Loads come back in order on AMD, so x goes before the weights of the next turn.
            x = [self._load_x(tile, start) for tile in range(shape.row_tiles)]
            ahead = start + shape.waves * shape.step
            coming = self._fetch(ahead, ahead < k)
            code.keep_order()
            loaded, sums = carried[: len(first)], carried[len(first) :]
            loads, tiles = self._fragment.loads, shape.row_tiles
            for i in range(shape.fragments):
                mine = slice(i * tiles, (i + 1) * tiles)
                sums[mine] = self._add_products(loaded[i * loads : (i + 1) * loads], x, sums[mine], start)
            return [*coming, *sums]

        count = divide_up(k, shape.waves * shape.step).apply("arith.maxsi", 1)
        self._finish(code.loop(count, turn, [*first, *self._zeros(shape.fragments)])[len(first) :], epilogue)

    def _zeros(self, fragments: int) -> Groups:
        return [[self.code.zeros("f32")] * self._fragment.sums] * (fragments * self.shape.row_tiles)

    def _fetch(self, start: Value, exists: Value | bool) -> Groups:
        """What each of a lane's weight rows needs for one step. After the last step, all lanes load one place."""
        weights, shape, fetched = self.weights, self.shape, []
        k = start + self._group * shape.run
        for row in range(0, shape.columns, self._fragment.abreast):
            row_start = weights.row_start(self._row + row)
            if shape.is_loose:
                fetched.append(
                    [v for more in range(0, shape.run, WORD) for v in weights.load_loose(row_start, k + more)]
                )
                continue
            place = row_start + smaller(k, weights.k - RUN)
            place = place if isinstance(exists, bool) else where(exists, place, weights.first_place)
            fetched.append([*weights.load_codes(place, RUN, shape.nontemporal), *weights.load_scale(place)])
        return fetched

    def _load_x(self, tile: int, start: Value) -> Registers:
        """The words of x that go with a lane's codes. Where its slot is for another segment, they are zeros."""
        code, shape, x, k = self.code, self.shape, self.x, self.weights.k
        segment, row = divide(self._row, shape.tile_rows)
        row += self._first_row + tile * shape.tile_rows
        is_wanted: Value | bool = True
        if self._fragment.is_matrix and shape.slot_segments > 1:
            is_wanted = segment.equals(divide(self._group, self._fragment.groups // shape.segments)[0]) & (row < self.m)
        else:
            row = smaller(row, self.m - 1)
        size = x.dtype.size
        if shape.is_loose:
            places = [start + self._group * shape.run + more for more in range(shape.run)]
            values = [
                where(at < k, code.load(x.at(code, row, smaller(at, k - 1)), f"i{8 * size}", size), 0) for at in places
            ]
            return code.elements(code.cast(code.vector(values), words(shape.run * size)))

        def load(first: Value, count: int) -> Registers:
            place = (row - self._first_row) * code.number(x.row_stride, "i64").to("trunci", "i32") + smaller(
                first, k - count
            )
            at = code.advance(x.at(code, self._first_row, 0), widen(place * size))
            alignment = CHUNK if code.target.needs_aligned_vectors else size
            chunks = range(0, count * size, CHUNK)
            return code.when(
                is_wanted,
                lambda: [
                    w for i in chunks for w in code.elements(code.load(code.advance(at, i), words(CHUNK), alignment))
                ],
                lambda: [code.number(0)] * (count * size // 4),
            )

        if not shape.trades:
            return load(start + self._group * RUN, RUN)
        length, share = shape.step // shape.segments, RUN // shape.segments
        part, owner = divide(self._group, self._fragment.groups // shape.segments)
        return [
            word for i in range(shape.segments) for word in load(start + owner * RUN + part * share + i * length, share)
        ]

    def _add_products(self, loaded: Groups, x: Groups, sums: Groups, start: Value) -> Groups:
        """One step of one fragment of weights, by each tile of x. Segments past the end of K are left out."""
        code, shape, weights, fragment = self.code, self.shape, self.weights, self._fragment
        if shape.is_loose:
            dtype, length = self.x.dtype if fragment.is_matrix else F32, len(loaded[0]) // fragment.words
            parts = [[weights.loose(each[i : i + length]) for i in range(0, len(each), length)] for each in loaded]
            values = [[word for part in each for word in weights.dequantize(*part, dtype)] for each in parts]
            return [fragment.multiply(code, values, *tile) for tile in zip(x, sums, strict=True)]
        codes, scales = [each[:4] for each in loaded], [[weights.scale(each[4:])] for each in loaded]
        if shape.trades:
            codes = [self._trade(each) for each in codes]
            owners = [code.number(group) for group in range(0, fragment.groups, fragment.groups // shape.segments)]
            scales = [[self._from_group(scale, owner) for owner in owners] for (scale,) in scales]
        share, per_word = 4 // len(scales[0]), len(x[0]) // 4
        for part in range(len(scales[0])):
            partial = self._zeros(1)
            for i in range(part * share, (part + 1) * share, fragment.words):
                levels = [[v for word in each[i : i + fragment.words] for v in self._decode(word)] for each in codes]
                mine = slice(i * per_word, (i + fragment.words) * per_word)
                partial = [
                    fragment.multiply(code, levels, tile[mine], total) for tile, total in zip(x, partial, strict=True)
                ]
            factors = [scales[load][part] for load, _ in fragment.sum_places(self._lane)]
            exists = start + (part * shape.step // shape.segments if shape.trades else self._group * RUN) < weights.k
            sums = [
                [where(exists, fma(new, factor, old), old) for new, old, factor in zip(*tile, factors, strict=True)]
                for tile in zip(partial, sums, strict=True)
            ]
        return sums

    def _decode(self, word: Value) -> Registers:
        """The table has a copy for each bank, so lanes never collide."""
        if not self._fragment.is_matrix:
            return [level.reinterpret() for level in self.weights.decode(word)]
        code, copies = self.code, self.shape.table_copies
        places = [(word.apply("arith.shrui", shift) & (PAIRS - 1)) * (4 * copies) for shift in range(0, 32, 8)]
        return [code.load(code.advance(self._lds, at | (self._lane & (copies - 1)) * 4), "i32", 4) for at in places]

    def _trade(self, codes: Sequence[Value]) -> Registers:
        """Groups swap words, until the same word of every lane comes from one segment."""
        codes = list(codes)
        for bit in (2, 1)[: self.shape.segments // 2]:
            is_low = (self._group & bit).equals(0)
            for low, high in [(i, i + bit) for i in range(4) if not i & bit]:
                got = self._from_group(where(is_low, codes[high], codes[low]), self._group ^ bit)
                codes[low], codes[high] = where(is_low, codes[low], got), where(is_low, got, codes[high])
        return codes

    def _from_group(self, value: Value, group: Value) -> Value:
        code = self.code
        lane, width = self._fragment.lane_in(self._lane, group), code.number(code.target.wave_size)
        name = f"%shuffled_{len(code.lines)}"
        code.effect(f"{name}:2 = gpu.shuffle idx {value.name}, {lane.name}, {width.name} : {value.type}")
        return Value(code, f"{name}#0", value.type)

    def _finish(self, sums: Groups, epilogue: Epilogue) -> None:
        """The waves' and segments' sums meet in LDS, where the table was."""
        code, shape, fragment = self.code, self.shape, self._fragment
        results = shape.rows * shape.columns
        code.barrier()
        for number, values in enumerate(sums):
            across, tile = divmod(number, shape.row_tiles)
            for value, (load, slot) in zip(values, fragment.sum_places(self._lane), strict=True):
                segment, row = divide(slot, shape.tile_rows)
                place = (self._wave * shape.slot_segments + segment) * results + row * shape.columns + self._row
                more = tile * shape.tile_rows * shape.columns + across * fragment.columns + load * fragment.abreast
                code.store(value, code.advance(code.advance(self._lds, place * 4), more * 4), 4)
        code.barrier()

        def store(turn: Value, _: Groups) -> None:
            place = turn * shape.threads + self._thread
            down, across = divide(place, shape.columns)
            row, column, first = self._first_row + down, self._first_column + across, code.advance(self._lds, place * 4)

            def add_up() -> None:
                count = shape.waves * shape.slot_segments
                total, *rest = (code.load(code.advance(first, i * results * 4), "f32", 4) for i in range(count))
                store_result(code, epilogue, sum(rest, total), row, column)

            code.when((place < results) & (row < self.m) & (column < self.weights.n), add_up)

        code.loop(-(-results // shape.threads), store)


def store_result(code: Emitter, epilogue: Epilogue, total: Value, row: Value, column: Value) -> None:
    operands = [code.load(each.at(code, row, column), each.storage, each.dtype.size) for each in epilogue.operands]
    code.store(epilogue.apply(total, operands), epilogue.out.at(code, row, column), epilogue.out.dtype.size)
