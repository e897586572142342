"""One step of K: a wave's codes go through the decoder to the matrix instruction."""

from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.codegen.emitter import Groups
from wavesmith.codegen.tiles.instructions import Registers
from wavesmith.codegen.values import Value, fma, where
from wavesmith.dtypes import F32
from wavesmith.ops.quantized_linear.few_rows.activations import Read
from wavesmith.ops.quantized_linear.few_rows.lanes import Lanes
from wavesmith.ops.quantized_linear.shapes import PAIRS
from wavesmith.ops.weights.decoders import Scale, constant_pair
from wavesmith.ops.weights.reader import OCTET, Weights


@dataclass
class Step:
    """Sums are listed by fragment of weights, and within that by tile of rows."""

    lanes: Lanes
    weights: Weights
    pair_table: Value  # in LDS
    x: Read

    def __post_init__(self) -> None:
        self._code, self._shape, self._fragment = self.lanes.code, self.lanes.shape, self.lanes.shape.fragment

    def added(self, loaded: Groups, sums: Groups, start: Value) -> Groups:
        """`loaded` has what the lane loaded for each of its weight rows."""
        shape = self._shape
        if shape.is_loose or shape.rounds_weights:
            return self._scaling_weights(loaded, sums)
        return self._scaling_sums(loaded, sums, start)

    def _scaling_weights(self, loaded: Groups, sums: Groups) -> Groups:
        """One multiply's worth at a time, so that decoding and multiplying mix."""
        shape, fragment, weights, sums = self._shape, self._fragment, self.weights, list(sums)
        dtype, length = fragment.dtype if fragment.takes_pairs else F32, OCTET * fragment.octets
        rows, together = list(map(self._words_of, loaded)), length * shape.scheme.bits // 32
        for number, first in enumerate(range(0, shape.run, length)):
            own = (row[number * together :][:together] for row in rows)
            values = [[each for word in row for each in weights.decoder.rounded(*word, dtype)] for row in own]
            for tile in range(shape.row_tiles):
                x = self.x(tile, first, length)
                for i, place in enumerate(range(tile, len(sums), shape.row_tiles)):
                    operands = values[i * fragment.loads :][: fragment.loads]
                    sums[place] = fragment.multiply(self._code, operands, x, sums[place])
        return sums

    def _words_of(self, loaded: Sequence[Value]) -> list[tuple[Value, list[Scale]]]:
        """Of codes, each with the scales of those."""
        shape, weights, length = self._shape, self.weights, len(loaded) // self._fragment.octets
        if shape.is_loose:
            return [word for i in range(0, len(loaded), length) for word in weights.loose(loaded[i : i + length])]
        pairs = zip(*weights.read(loaded, shape.run), strict=True)
        return [(word, [scale] * (32 // shape.scheme.bits)) for word, scale in pairs]

    def _scaling_sums(self, loaded: Groups, sums: Groups, start: Value) -> Groups:
        """A block's scale multiplies its partial sum. Segments past the end of K are left out."""
        lanes, shape, decoder, sums = self.lanes, self._shape, self.weights.decoder, list(sums)
        loads, share, length = self._fragment.loads, 4 // shape.parts, shape.run // shape.parts
        codes, scales = map(list, zip(*(self.weights.read(each, shape.run) for each in loaded), strict=True))
        if shape.trades:
            codes = list(map(self._trade, codes))
            owners = [word // share * self._fragment.groups // shape.segments for word in range(4)]
            scales = [self._from_groups(each[0], owners) for each in scales]
        offset, unit = (decoder.offset(self._fragment.dtype), decoder.pair_unit) if shape.takes_pairs else (0, 1)
        for part in range(shape.parts):
            mine = slice(part * share, (part + 1) * share)
            levels = [list(map(self._decode, a[mine], b[mine])) for a, b in zip(codes, scales, strict=True)]
            place = lanes.group * shape.run if shape.slot_segments > 1 else part * shape.step // shape.parts
            exists = start + place < lanes.site.k
            for tile in range(shape.row_tiles):
                x = self.x(tile, part * length, length)
                plain = self._sums_of(x, share) if offset else []
                for i, number in enumerate(range(tile, len(sums), shape.row_tiles)):
                    new = self._multiply(levels[i * loads :][:loads], x)
                    own = [scales[i * loads + load][part * share] for load, _ in self._fragment.sum_places(lanes.lane)]
                    if offset:
                        new = [fma(a, -offset - scale.zero, b) for a, b, scale in zip(plain, new, own, strict=True)]
                    sums[number] = [
                        where(exists, fma(term, unit if shape.scales_first else scale.factor, old), old)
                        for term, old, scale in zip(new, sums[number], own, strict=True)
                    ]
        return sums

    def _multiply(self, levels: Sequence[Groups], x: Registers) -> Registers:
        """The sums of one part. For each load, `levels` has the registers of each of that part's words."""
        fragment, per_word = self._fragment, len(x) // len(levels[0])
        sums, together = [self._code.zeros("f32")] * fragment.sums, fragment.octets * self._shape.scheme.bits // 4
        for i in range(0, len(levels[0]), together):
            operands = [[register for word in each[i : i + together] for register in word] for each in levels]
            sums = fragment.multiply(self._code, operands, x[i * per_word : (i + together) * per_word], sums)
        return sums

    def _sums_of(self, x: Registers, word_count: int) -> Registers:
        """Those of x alone, with which a zero point comes off a whole sum at once."""
        ones = [self._code.number(constant_pair(1, self._fragment.dtype))] * 4
        return self._multiply([[ones] * word_count] * self._fragment.loads, x)

    def _decode(self, word: Value, scale: Scale) -> Registers:
        decoder, dtype, is_scaled = self.weights.decoder, self._fragment.dtype, self._shape.scales_first
        if not self._shape.takes_pairs:
            scale = scale if is_scaled else scale._replace(factor=scale.factor.like(1.0))
            return decoder.rounded(word, [scale] * (32 // self._shape.scheme.bits), F32)
        return (decoder.scaled_pairs if is_scaled else decoder.pairs)(word, scale, dtype, self._look_up)

    def _look_up(self, word: Value, bit: int) -> Value:
        """The table has a copy for each bank, so lanes never collide."""
        code, copies = self._code, self._shape.table_copies
        place = (word.apply("arith.shrui", bit) & (PAIRS - 1)) * (4 * copies)
        return code.load(code.advance(self.pair_table, place | (self.lanes.lane & (copies - 1)) * 4), "i32", 4)

    def _trade(self, codes: Sequence[Value]) -> Registers:
        """Groups swap words, until the same word of every lane comes from one segment."""
        codes, group = list(codes), self.lanes.group
        for bit in (2, 1)[: self._shape.segments // 2]:
            is_low = (group & bit).equals(0)
            for low, high in [(i, i + bit) for i in range(4) if not i & bit]:
                got = self._from_group(where(is_low, codes[high], codes[low]), group ^ bit)
                codes[low], codes[high] = where(is_low, codes[low], got), where(is_low, got, codes[high])
        return codes

    def _from_group(self, value: Value, group: Value) -> Value:
        return self._code.from_lane(value, "idx", self._fragment.lane_in(self.lanes.lane, group))

    def _from_groups(self, scale: Scale, groups: Sequence[int]) -> list[Scale]:
        def of(group: Value) -> Scale:
            zero = self._from_group(scale.zero, group) if scale.zero and self._shape.scheme.zeros else scale.zero
            return Scale(self._from_group(scale.factor, group), zero)

        found = {group: of(self._code.number(group)) for group in dict.fromkeys(groups)}
        return [found[group] for group in groups]
