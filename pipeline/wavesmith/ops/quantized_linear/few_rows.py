"""The kernel for few rows, whose time is that of reading the weights once.

A workgroup takes a few weight rows, and its waves take turns along K. Codes go from a 16-byte load through the decoder
to the matrix instruction, and a block's scale multiplies its partial sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.codegen.emitter import Emitter, Groups, both, divide, divide_up, smaller, widen, words
from wavesmith.codegen.tiles.instructions import Registers
from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix
from wavesmith.codegen.values import Value, fma, where
from wavesmith.dtypes import F32
from wavesmith.ops.quantized_linear.shapes import PAIRS, FewRows, Site
from wavesmith.ops.weights.decoders import Scale, Table, constant_pair, scaled_pair
from wavesmith.ops.weights.reader import OCTET, Weights, table_bytes


@dataclass
class FewRowsProgram:
    code: Emitter
    shape: FewRows
    site: Site
    weights: Weights
    pairs: Table  # the decoder's table for x's type
    x: Matrix

    def __post_init__(self) -> None:
        code, shape = self.code, self.shape
        self._fragment = shape.fragment
        self._thread = code.thread(shape.threads)
        self._wave, self._lane = divide(self._thread, code.target.wave_size)
        self._row, self._group = self._fragment.place_of(self._lane)
        self._lds = code.allocate_lds(shape.lds_bytes)

    def write(self, epilogue: Epilogue) -> None:
        code, shape = self.code, self.shape
        k, per_entry, chunks = self.site.k, shape.table_copies // 4, shape.table_bytes // CHUNK
        filler = self._thread & (chunks - 1)  # threads beyond the table's end repeat the first
        turns = range(0, chunks, shape.threads)
        entries = [self.pairs(divide(filler, per_entry)[0] + chunk // per_entry) for chunk in turns]
        levels = self.weights.load_tables(self._thread, shape.threads, shape.takes_pairs)
        first = self._fetch(self._wave * shape.step, True)
        for tile in range(shape.row_tiles if self.x.rows else 0):
            self.x.at(code, self._row_of(tile)[0], 0)  # looked up once
        code.keep_order()
        for chunk, entry in zip(turns, entries, strict=True):
            code.store(
                code.vector([entry] * 4), code.advance(code.advance(self._lds, filler * CHUNK), chunk * CHUNK), CHUNK
            )
        self.weights = self.weights.in_lds(code.advance(self._lds, shape.lds_bytes - table_bytes(shape.scheme)), levels)
        if entries or levels:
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
            plain_sums = self._sums_of(x)
            for i in range(shape.fragments):
                mine, own = slice(i * tiles, (i + 1) * tiles), loaded[i * loads : (i + 1) * loads]
                if shape.is_loose:
                    sums[mine] = self._add_loose(own, x, sums[mine])
                else:
                    sums[mine] = self._add_products(own, x, plain_sums, sums[mine], start)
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
            line = weights.line(self._row + row)
            if shape.is_loose:
                fetched.append([v for more in range(0, shape.run, OCTET) for v in weights.load_loose(line, k + more)])
            else:
                place = weights.place(line, smaller(k, weights.k - shape.run), exists)
                fetched.append(weights.load(place, shape.run, shape.nontemporal))
        return fetched

    def _row_of(self, tile: int) -> tuple[Value, Value | bool]:
        """The row of x in a lane's slot, and whether that slot is for the lane's segment."""
        shape, site = self.shape, self.site
        segment, row = divide(self._row, shape.tile_rows)
        row += site.first_row + tile * shape.tile_rows
        if self._fragment.is_matrix and shape.slot_segments > 1:
            own = divide(self._group, self._fragment.groups // shape.segments)[0]
            return row, segment.equals(own) & (row < site.end_row)
        return smaller(row, site.end_row - 1), True

    def _load_x(self, tile: int, start: Value) -> Registers:
        """The words of x that go with a lane's codes. Where its slot is for another segment, they are zeros."""
        code, shape, x, site, size = self.code, self.shape, self.x, self.site, self.x.dtype.size
        k, (row, is_wanted) = site.k, self._row_of(tile)
        if shape.is_loose:
            places = [start + self._group * shape.run + more for more in range(shape.run)]
            values = [
                where(at < k, code.load(x.at(code, row, smaller(at, k - 1)), f"i{8 * size}", size), 0) for at in places
            ]
            return code.elements(code.cast(code.vector(values), words(shape.run * size)))

        def load(first: Value, count: int) -> Registers:
            base, place = row, smaller(first, k - count)
            if not x.rows:  # so that lanes share a 64-bit base
                base = site.first_row
                place = (row - base) * code.number(x.row_stride, "i64").to("trunci", "i32") + place
            at = code.advance(x.at(code, base, 0), widen(place * size))
            alignment = CHUNK if code.target.needs_aligned_vectors else size
            chunks = range(0, count * size, CHUNK)
            return code.when(
                both(is_wanted, not shape.has_ragged_steps or first < k),
                lambda: [
                    w for i in chunks for w in code.elements(code.load(code.advance(at, i), words(CHUNK), alignment))
                ],
                lambda: [code.number(0)] * (count * size // 4),
            )

        if not shape.trades:
            return load(start + self._group * shape.run, shape.run)
        length, share = shape.step // shape.segments, shape.run // shape.segments
        part, owner = divide(self._group, self._fragment.groups // shape.segments)
        first = start + owner * shape.run + part * share
        return [word for i in range(shape.segments) for word in load(first + i * length, share)]

    def _add_loose(self, loaded: Groups, x: Groups, sums: Groups) -> Groups:
        weights, fragment = self.weights, self._fragment
        dtype, length = self.x.dtype if fragment.takes_pairs else F32, len(loaded[0]) // fragment.octets
        parts = [
            [word for i in range(0, len(each), length) for word in weights.loose(each[i : i + length])]
            for each in loaded
        ]
        values = [[word for part in each for word in weights.decoder.rounded(*part, dtype)] for each in parts]
        return [fragment.multiply(self.code, values, *tile) for tile in zip(x, sums, strict=True)]

    def _multiply(self, levels: Sequence[Groups], x: Groups, part: int) -> Groups:
        """The sums of one part of a step. For each load, `levels` has the registers of each of that part's words."""
        share, per_word, partial = 4 // self.shape.parts, len(x[0]) // 4, self._zeros(1)
        together = self._fragment.octets * self.shape.scheme.bits // 4
        for i in range(0, share, together):
            operands = [[register for word in each[i : i + together] for register in word] for each in levels]
            mine = slice((part * share + i) * per_word, (part * share + i + together) * per_word)
            pairs = zip(x, partial, strict=True)
            partial = [self._fragment.multiply(self.code, operands, tile[mine], total) for tile, total in pairs]
        return partial

    def _sums_of(self, x: Groups) -> list[Groups]:
        """For each part, those of x alone, with which a zero point comes off a whole sum at once."""
        shape = self.shape
        if not (shape.takes_pairs and self.weights.decoder.offset(self.x.dtype)):
            return []
        ones = [[[self.code.number(constant_pair(1, self.x.dtype))] * 4] * 4] * self._fragment.loads
        return [self._multiply(ones, x, part) for part in range(shape.parts)]

    def _add_products(self, loaded: Groups, x: Groups, plain_sums: list[Groups], sums: Groups, start: Value) -> Groups:
        """One step of one fragment of weights, by each tile of x. Segments past the end of K are left out."""
        shape, share = self.shape, 4 // self.shape.parts
        codes, scales = map(list, zip(*(self.weights.read(each, shape.run) for each in loaded), strict=True))
        if shape.trades:
            codes = list(map(self._trade, codes))
            owners = [word // share * self._fragment.groups // shape.segments for word in range(4)]
            scales = [self._from_groups(each[0], owners) for each in scales]
        for part in range(shape.parts):
            mine = slice(part * share, (part + 1) * share)
            levels = [
                list(map(self._decode, *own))
                for own in ((a[mine], b[mine]) for a, b in zip(codes, scales, strict=True))
            ]
            partial = self._multiply(levels, x, part)
            own = [scales[load][part * share] for load, _ in self._fragment.sum_places(self._lane)]
            if plain_sums:
                offset = self.weights.decoder.offset(self.x.dtype)
                partial = [
                    [fma(plain, -offset - scale.zero, new) for new, plain, scale in zip(*tile, own, strict=True)]
                    for tile in zip(partial, plain_sums[part], strict=True)
                ]
            place = self._group * shape.run if shape.slot_segments > 1 else part * shape.step // shape.parts
            exists, factors = start + place < self.site.k, [1.0 if shape.scales_first else each.factor for each in own]
            sums = [
                [where(exists, fma(new, factor, old), old) for new, old, factor in zip(*tile, factors, strict=True)]
                for tile in zip(partial, sums, strict=True)
            ]
        return sums

    def _decode(self, word: Value, scale: Scale) -> Registers:
        code, decoder, dtype, is_scaled = self.code, self.weights.decoder, self.x.dtype, self.shape.scales_first
        if not self.shape.takes_pairs:
            scale = scale if is_scaled else scale._replace(factor=scale.factor.like(1.0))
            return decoder.rounded(word, [scale] * (32 // self.shape.scheme.bits), F32)
        pairs = decoder.pairs(word, scale, dtype, self._look_up)
        return [scaled_pair(code, pair, scale.factor, dtype) for pair in pairs] if is_scaled else pairs

    def _look_up(self, word: Value, bit: int) -> Value:
        """The table has a copy for each bank, so lanes never collide."""
        code, copies = self.code, self.shape.table_copies
        place = (word.apply("arith.shrui", bit) & (PAIRS - 1)) * (4 * copies)
        return code.load(code.advance(self._lds, place | (self._lane & (copies - 1)) * 4), "i32", 4)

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
        return self.code.from_lane(value, "idx", self._fragment.lane_in(self._lane, group))

    def _from_groups(self, scale: Scale, groups: Sequence[int]) -> list[Scale]:
        def of(group: Value) -> Scale:
            zero = self._from_group(scale.zero, group) if scale.zero and self.shape.scheme.zeros else scale.zero
            return Scale(self._from_group(scale.factor, group), zero)

        found = {group: of(self.code.number(group)) for group in dict.fromkeys(groups)}
        return [found[group] for group in groups]

    def _finish(self, sums: Groups, epilogue: Epilogue) -> None:
        """The waves' and segments' sums meet in LDS, where the table was."""
        code, shape, fragment, site = self.code, self.shape, self._fragment, self.site
        results, count = shape.rows * shape.columns, shape.waves * shape.slot_segments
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
            place = (turn * shape.threads + self._thread) * epilogue.span
            down, across = divide(place, shape.columns)
            row, column, first = site.first_row + down, site.first_column + across, code.advance(self._lds, place * 4)

            def added_up(more: int) -> Value:
                total, *rest = (
                    code.load(code.advance(first, (i * results + more) * 4), "f32", 4) for i in range(count)
                )
                return sum(rest, total)

            code.when(
                (place < results) & (row < site.end_row) & (column < site.n),
                lambda: store_result(code, epilogue, list(map(added_up, range(epilogue.span))), row, column),
            )

        code.loop(-(-results // epilogue.span // shape.threads), store)


def store_result(code: Emitter, epilogue: Epilogue, sums: Sequence[Value], row: Value, column: Value) -> None:
    total = epilogue.merge(sums, row, column) if epilogue.merge else sums[0]
    column = divide(column, epilogue.span)[0]
    operands = [code.load(each.at(code, row, column), each.storage, each.dtype.size) for each in epilogue.operands]
    code.store(epilogue.apply(total, operands), epilogue.out.at(code, row, column), epilogue.out.dtype.size)
