"""From a word of codes to the numbers that they stand for. This is all that a kernel knows of a format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from wavesmith.codegen.emitter import Emitter, vector_of
from wavesmith.codegen.expression.conversions import from_storage
from wavesmith.codegen.values import Value, is_nan, where
from wavesmith.dtypes import BF16, F16, F32, DType
from wavesmith.ops.quantize import tables
from wavesmith.ops.weights.schemes import Scheme, scheme_of
from wavesmith.targets import Target

Table = Callable[[Value], Value]  # from an offset in bytes to the 4-byte entry there
LookUp = Callable[[Value, int], Value]  # from a word and a bit in it to the entry for the byte that starts there
_BOTH = 0x10001  # times a 16-bit number, it stands in both halves of a word
# A 4-bit code that is put at this bit of this float makes it that much larger.
_OFFSETS = {BF16: (16.0, 3), F16: (64.0, 4)}
_E2M1_SHORTFALL = {BF16: 2.0**126, F16: 2.0**14}
_TOP_BIT = 8  # as a place in PTX's byte shuffle: that of the first byte, eight times over


class Scale(NamedTuple):
    """A weight is (level - zero) * factor."""

    factor: Value
    zero: Value | None = None


@dataclass(frozen=True)
class Decoder:
    """It looks levels up. Pairs are two 16-bit values in a word, in order."""

    code: Emitter
    scheme: Scheme
    levels: Table

    looks_up_levels: ClassVar[bool] = True
    looks_up_pairs: ClassVar[bool] = True
    pair_unit: ClassVar[float] = 1

    def unscaled(self, word: Value) -> tuple[list[Value], float]:
        """In f32, and what they must be multiplied by to be the levels."""
        if self.scheme.bits == 8:
            return [self.levels((word.apply("arith.shrui", bit) & 0xFF) * 4) for bit in range(0, 32, 8)], 1
        halves = [word << 2 & 0x3C3C3C3C, word.apply("arith.shrui", 2) & 0x3C3C3C3C]  # a byte is an offset
        halves = halves[::-1] if self.scheme.starts_in_high_nibble else halves
        places = [self.code.pick_bytes(half, word.like(0), (byte, 4, 4, 4)) for byte in range(4) for half in halves]
        return list(map(self.levels, places)), 1

    def weights(self, word: Value, scales: Sequence[Scale]) -> list[Value]:
        """In f32. There is a scale for each."""
        levels, unit = self.unscaled(word)
        return [
            (level - zero if zero else level) * _plain_nan(factor * unit if unit != 1 else factor)
            for level, (factor, zero) in zip(levels, scales, strict=True)
        ]

    @classmethod
    def scales_pairs(cls, scheme: Scheme, target: Target, dtype: DType) -> bool:
        """Whether one multiply on a pair gives two rounded weights."""
        return False

    def rounded(self, word: Value, scales: Sequence[Scale], dtype: DType) -> list[Value]:
        """The weights in words of `dtype`."""
        if self.scales_pairs(self.scheme, self.code.target, dtype) and all(each is scales[0] for each in scales):
            return [
                scaled_pair(self.code, pair, scales[0].factor, dtype) for pair in self.pairs(word, scales[0], dtype)
            ]
        values = self.weights(word, scales)
        if dtype is F32:
            return [value.reinterpret() for value in values]
        return [rounded_pair(self.code, values[i : i + 2], dtype) for i in range(0, len(values), 2)]

    def pairs(self, word: Value, scale: Scale, dtype: DType, table: LookUp | None = None) -> list[Value]:
        """Weights without their factor, unless `offset` says otherwise."""
        assert table
        found = [table(word, bit) for bit in range(0, 32, 8)]
        if self.scheme.bits == 4:
            return found
        return [self.code.pick_bytes(found[i], found[i + 1], (0, 1, 4, 5)) for i in (0, 2)]

    def scaled_pairs(self, word: Value, scale: Scale, dtype: DType, table: LookUp) -> list[Value]:
        """NVFP4's weights over `pair_unit`. Both 16-bit types hold them exactly."""
        return [scaled_pair(self.code, pair, scale.factor, dtype) for pair in self.pairs(word, scale, dtype, table)]

    def offset(self, dtype: DType) -> float:
        """If it is not 0, pairs are that much more than the levels, and their zero point is still to come off."""
        return 0

    def pair_table(self, dtype: DType) -> tables.Table:
        """For each byte, the levels that it holds."""
        levels = self.scheme.levels.astype(dtype.numpy)
        if self.scheme.bits == 8:
            return levels.repeat(2)
        nibbles = [levels.repeat(16), np.tile(levels, 16)]
        return np.stack(nibbles if self.scheme.starts_in_high_nibble else nibbles[::-1], axis=1)


class _Integers(Decoder):
    """A code goes into the mantissa of a constant, so nothing is looked up or converted."""

    looks_up_levels = looks_up_pairs = False

    def unscaled(self, word: Value) -> tuple[list[Value], float]:
        halves = [word & 0x0F0F0F0F, word.apply("arith.shrui", 4) & 0x0F0F0F0F]
        if self.code.target.driver == "hip":  # one instruction converts any byte, as long as LLVM sees bytes
            halves = [self.code.opaque(half, "v") for half in halves]
        codes = [half.apply("arith.shrui", bit) & 0xFF for bit in range(0, 32, 8) for half in halves]
        if self.code.target.driver == "cuda":  # where conversions are slow
            return [(each | 0x4B000000).reinterpret() - 2.0**23 for each in codes], 1
        return [each.to("uitofp", "f32") for each in codes], 1

    @classmethod
    def scales_pairs(cls, scheme: Scheme, target: Target, dtype: DType) -> bool:
        return dtype is scheme.scale_type and has_pair_arithmetic(target, dtype)

    def pairs(self, word: Value, scale: Scale, dtype: DType, table: LookUp | None = None) -> list[Value]:
        assert scale.zero
        code, (offset, bit) = self.code, _OFFSETS[dtype]
        low, high = word << bit, word.apply("arith.shrui", 4 - bit)
        spread = [code.pick_bytes(low, high, (byte, byte, 4 + byte, 4 + byte)) for byte in range(4)]
        pairs = [code.masked(each, (15 << bit) * _BOTH, constant_pair(offset, dtype)) for each in spread]
        if self.offset(dtype):
            return pairs
        middle = exact_pair(code, scale.zero + offset, scale.zero + offset, dtype)
        return [on_pairs(code, "fsub", pair, middle, dtype) for pair in pairs]

    def offset(self, dtype: DType) -> float:
        return 0 if has_pair_arithmetic(self.code.target, dtype) else _OFFSETS[dtype][0]


class _E4m3(Decoder):
    """Moved by a bit, a code is an f16 that is 256 times too small."""

    looks_up_levels = False

    def unscaled(self, word: Value) -> tuple[list[Value], float]:
        code, magnitudes = self.code, word & 0x7F7F7F7F
        magnitudes |= (magnitudes + 0x01010101) & 0x80808080  # NaN's exponent gets its fifth bit
        halves = [
            code.elements(code.cast(size & 0x7F80 * _BOTH | sign & 0x8000 * _BOTH, "vector<2xf16>"))
            for size, sign in ((magnitudes << 7, word << 8), (magnitudes.apply("arith.shrui", 1), word))
        ]
        return [each.to("extf", "f32") for pair in zip(*halves, strict=True) for each in pair], 256


class _NativeE4m3(_E4m3):
    looks_up_pairs = False

    def unscaled(self, word: Value) -> tuple[list[Value], float]:
        kind = "vector<2xf32>"
        pairs = [
            self.code.emit(f"rocdl.cvt.pk.f32.fp8 {word.name}[{half}] : {kind}", kind) for half in ("false", "true")
        ]
        return [value for pair in pairs for value in self.code.elements(pair)], 1

    def pairs(self, word: Value, scale: Scale, dtype: DType, table: LookUp | None = None) -> list[Value]:
        levels = self.unscaled(word)[0]
        return [exact_pair(self.code, levels[i], levels[i + 1], dtype) for i in (0, 2)]


class _E2m1(Decoder):
    """A code's bits go to the sign and the lowest exponent bits of a 16-bit float, which is then far too small.

    It needs arithmetic on pairs of both types, and a byte shuffle that can give zeros, so only CUDA has it.
    """

    looks_up_pairs, pair_unit = False, 128

    @classmethod
    def scales_pairs(cls, scheme: Scheme, target: Target, dtype: DType) -> bool:
        return dtype is BF16 or (dtype is F16 and scheme.format == "nvfp4")  # those that hold every scale

    def _times(self, word: Value, factor: Value, dtype: DType) -> list[Value]:
        low, high = word & 0x0F0F0F0F, word.apply("arith.shrui", 4) & 0x0F0F0F0F
        codes = [self.code.pick_bytes(low, high, (byte, _TOP_BIT, 4 + byte, _TOP_BIT)) for byte in range(4)]
        if dtype is BF16:  # one product makes both copies of the code, which do not overlap
            tiny = [each * (2**12 + 2**6) & 0x81C0 * _BOTH for each in codes]
        else:
            tiny = [each << 12 & 0x8000 * _BOTH | each << 9 & 0x0E00 * _BOTH for each in codes]
        return [scaled_pair(self.code, each, factor, dtype) for each in tiny]

    def pairs(self, word: Value, scale: Scale, dtype: DType, table: LookUp | None = None) -> list[Value]:
        return self._times(word, scale.factor.like(_E2M1_SHORTFALL[dtype]), dtype)

    def scaled_pairs(self, word: Value, scale: Scale, dtype: DType, table: LookUp) -> list[Value]:
        return self._times(word, scale.factor * (_E2M1_SHORTFALL[dtype] / self.pair_unit), dtype)


def decoder_for(scheme: Scheme, target: Target) -> type[Decoder]:
    if scheme.format in ("mxfp4", "nvfp4") and target.driver == "cuda":
        return _E2m1
    if scheme.format in ("fp8_block", "mxfp8"):
        return _NativeE4m3 if target.fp8 == "ocp" else _E4m3
    return _Integers if scheme.format == "int4" else Decoder


def e4m3_values(code: Emitter, word: Value) -> list[Value]:
    """The four in a word, as f32."""
    scheme = scheme_of(Scheme(format="fp8_block"))
    values, factor = decoder_for(scheme, code.target)(code, scheme, levels=lambda unused: unused).unscaled(word)
    return values if factor == 1 else [value * factor for value in values]


def constant_pair(number: float, dtype: DType) -> int:
    return int(np.array(number, dtype.numpy).view(np.uint16)) * _BOTH


def has_pair_arithmetic(target: Target, dtype: DType) -> bool:
    return dtype is F16 or (dtype is BF16 and target.driver == "cuda")


def on_pairs(code: Emitter, op: str, first: Value, second: Value, dtype: DType) -> Value:
    kind = vector_of(2, dtype.mlir)
    return code.cast(code.cast(first, kind).apply(f"llvm.{op}", code.cast(second, kind)), "i32")


def exact_pair(code: Emitter, low: Value, high: Value, dtype: DType) -> Value:
    """Of two f32 values that need no rounding."""
    if dtype is BF16:
        return code.pick_bytes(low.reinterpret(), high.reinterpret(), (2, 3, 6, 7))
    return rounded_pair(code, [low, high], dtype)


def scaled_pair(code: Emitter, pair: Value, factor: Value, dtype: DType) -> Value:
    """`dtype` must hold the factor. Without arithmetic on pairs, it must hold the products too."""
    if has_pair_arithmetic(code.target, dtype):
        return on_pairs(code, "fmul", pair, exact_pair(code, factor, factor, dtype), dtype)
    low, high = (from_storage(each, dtype) * factor for each in code.elements(code.cast(pair, "vector<2xi16>")))
    return exact_pair(code, low, high, dtype)


def _plain_nan(scale: Value) -> Value:
    """A NaN whose bits are all set would carry out of the rounding below."""
    return where(is_nan(scale), 0x7FC00000, scale.reinterpret()).reinterpret()


def rounded_pair(code: Emitter, values: Sequence[Value], dtype: DType) -> Value:
    if dtype is F16 or code.target.driver == "cuda" or code.target.has_mx:
        pair, narrow = code.vector(values), vector_of(2, dtype.mlir)
        return code.cast(code.emit(f"llvm.fptrunc {pair.name} : {pair.type} to {narrow}", narrow), "i32")
    # Before CDNA 4 no instruction rounds to bf16. Taking ties away from zero needs one addition, not four steps.
    low, high = (value.reinterpret() + 0x8000 for value in values)
    return code.pick_bytes(low, high, (2, 3, 6, 7))
