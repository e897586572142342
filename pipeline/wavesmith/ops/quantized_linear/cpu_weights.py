"""Weights in a CPU's vectors. Byte shuffles decode 32 codes of 4 bits at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from wavesmith.codegen.emitter import Emitter, smaller, vector_of
from wavesmith.codegen.tiles.product import CHUNK, Matrix
from wavesmith.codegen.values import Value
from wavesmith.dtypes import BF16, F16
from wavesmith.ops.weights.decoders import Scale
from wavesmith.ops.weights.octets import Octets
from wavesmith.ops.weights.reader import OCTET, Weights

FLOATS = vector_of(OCTET, "f32")
_BYTES, _HALF, _SHORTS = vector_of(32, "i8"), vector_of(16, "i8"), vector_of(16, "i16")
Stretch = tuple[Value, list[Value]]  # a vector of scales, and the vectors of levels that it multiplies


class Lines(Protocol):
    def read(self, column: Value, k: Value, count: int) -> list[Stretch]:
        """`count` weights of a column, which counts from the task's first."""


def in_f32(octets: Octets, row: Value, column: Value) -> Value:
    code, dtype = octets.code, octets.matrix.dtype
    stored = code.vector(octets.load(row, column))
    if dtype is BF16:
        wide = stored.to("extui", vector_of(OCTET, "i32"))
        return code.cast(wide << _constant(code, [16] * OCTET, wide.type), FLOATS)
    return stored.to("extf", FLOATS) if dtype is F16 else stored


@dataclass(frozen=True)
class PlainLines:
    code: Emitter
    matrix: Matrix
    first_column: Value
    n: Value
    k: Value
    is_loose: bool

    def read(self, column: Value, k: Value, count: int) -> list[Stretch]:
        octets, row = (
            Octets(self.code, self.matrix, self.k, not self.is_loose),
            smaller(self.first_column + column, self.n - 1),
        )
        return [
            (_constant(self.code, [1.0] * OCTET, FLOATS), [in_f32(octets, row, k + i) for i in range(0, count, OCTET)])
        ]


@dataclass(frozen=True)
class QuantizedLines:
    weights: Weights
    is_loose: bool

    def read(self, column: Value, k: Value, count: int) -> list[Stretch]:
        weights, code, bits = self.weights, self.weights.code, self.weights.scheme.bits
        if self.is_loose:
            parts = weights.loose(weights.load_loose(weights.line(column), k))
            words, scales = [word for word, _ in parts], [scale for _, each in parts for scale in each]
            return [self._stretch(scales, self._decode(code.cast(code.vector(words * (16 // bits)), _HALF))[:1])]
        place = weights.place(weights.line(column), k)
        runs = [code.advance(weights.codes_at(place.value), start) for start in range(0, count * bits // 8, CHUNK)]
        levels = [each for run in runs for each in self._decode(code.load(run, _HALF, 1))]
        scales = weights.scales(weights.load_scales(place, count))
        share = len(levels) // len(scales)
        return [self._stretch([each] * OCTET, levels[i * share : (i + 1) * share]) for i, each in enumerate(scales)]

    def _stretch(self, scales: Sequence[Scale], levels: list[Value]) -> Stretch:
        code, zero = self.weights.code, scales[0].zero
        return code.vector([each.factor for each in scales]), [
            each - code.vector([zero] * OCTET) if zero else each for each in levels
        ]

    def _decode(self, codes: Value) -> list[Value]:
        code, scheme = self.weights.code, self.weights.scheme
        if scheme.bits == 4:
            return self._decode_nibbles(codes)
        if self.weights.decoder.looks_up_levels:
            levels = [self.weights.levels(each.to("extui", "i32") * 4) for each in code.elements(codes)]
            return [code.vector(levels[:OCTET]), code.vector(levels[OCTET:])]
        return self._decode_e4m3(codes)

    def _decode_e4m3(self, codes: Value) -> list[Value]:
        """By way of f16, as on a GPU."""
        code, wide = self.weights.code, codes.to("extsi", _SHORTS)

        def each(number: int) -> Value:
            return _constant(code, [number] * 16, _SHORTS)

        magnitudes = (wide << each(7)) & each(0x3F80)
        nans = magnitudes.apply("arith.addi", each(0x80)) & each(0x4000)
        halves = code.cast(magnitudes | nans | (wide & each(-0x8000)), vector_of(16, "f16"))
        parts = [code.shuffle(halves, halves, range(i, i + OCTET)).to("extf", FLOATS) for i in (0, OCTET)]
        return [part * _constant(code, [256.0] * OCTET, FLOATS) for part in parts]

    def _decode_nibbles(self, codes: Value) -> list[Value]:
        """Each of an f32's four bytes has a table of its own. Every shuffle stays within one half of a register."""
        code, scheme = self.weights.code, self.weights.scheme
        order = [4 * word + 2 * half + byte for half in (0, 1) for word in range(4) for byte in (0, 1)]
        twice, four = code.shuffle(codes, codes, [*range(16)] * 2), _constant(code, [4] * 16, _SHORTS)
        spread = self._look_up(twice, _constant(code, [each for byte in order for each in (byte, -128)], _BYTES))
        # A byte becomes two, with its first code in the first.
        shorts = code.cast(spread, _SHORTS)
        if scheme.starts_in_high_nibble:
            apart = shorts.apply("arith.muli", _constant(code, [0x1001] * 16, _SHORTS)).apply("arith.shrui", four)
        else:
            apart = (shorts | (shorts << four)) & _constant(code, [0x0F0F] * 16, _SHORTS)
        planes = scheme.levels.view(np.int8).reshape(-1, 4).T.tolist()
        found = [self._look_up(_constant(code, plane * 2, _BYTES), code.cast(apart, _BYTES)) for plane in planes]
        pairs = zip(self._interleave(found[0], found[1], 1), self._interleave(found[2], found[3], 1), strict=True)
        return [code.cast(each, FLOATS) for pair in pairs for each in self._interleave(*pair, 2)]

    def _look_up(self, table: Value, numbers: Value) -> Value:
        """In each half, the bytes of that half of the table. A negative number gives 0."""
        code = self.weights.code
        if code.target.cpu_level != "aarch64":
            return code.intrinsic("x86.avx2.pshuf.b", [table, numbers], _BYTES)
        halves = ([code.shuffle(each, each, range(i, i + 16)) for each in (table, numbers)] for i in (0, 16))
        low, high = (code.intrinsic("aarch64.neon.tbl1.v16i8", half, _HALF) for half in halves)
        return code.shuffle(low, high, range(32))

    def _interleave(self, first: Value, second: Value, width: int) -> list[Value]:
        """In pieces of `width` bytes: the lower pieces of each half, and the upper."""
        places = np.arange(64).reshape(2, 2, 2, 8 // width, width).transpose(2, 1, 3, 0, 4).reshape(2, 32)
        return [self.weights.code.shuffle(first, second, each) for each in places.tolist()]


def _constant(code: Emitter, numbers: Sequence[float], kind: str) -> Value:
    return code.emit(f"arith.constant dense<{list(numbers)}> : {kind}", kind)
