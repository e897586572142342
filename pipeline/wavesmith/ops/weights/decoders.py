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

Table = Callable[[Value], Value]  # from a number to its entry
_BOTH = 0x10001  # times a 16-bit number, it stands in both halves of a word
# A 4-bit code that is put at this bit of this float makes it that much larger.
_OFFSETS = {BF16: (16.0, 3), F16: (64.0, 4)}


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

    def unscaled(self, word: Value) -> tuple[list[Value], float]:
        """In f32, and what they must be multiplied by to be the levels."""
        bits, swap = self.scheme.bits, self.scheme.starts_in_high_nibble
        codes = [word.apply("arith.shrui", bits * (place ^ swap)) & (2**bits - 1) for place in range(32 // bits)]
        return list(map(self.levels, codes)), 1

    def weights(self, word: Value, scales: Sequence[Scale]) -> list[Value]:
        """In f32. There is a scale for each."""
        levels, unit = self.unscaled(word)
        return [
            (level - zero if zero else level) * _plain_nan(factor * unit if unit != 1 else factor)
            for level, (factor, zero) in zip(levels, scales, strict=True)
        ]

    def rounded(self, word: Value, scales: Sequence[Scale], dtype: DType) -> list[Value]:
        """The weights in words of `dtype`."""
        values = self.weights(word, scales)
        if dtype is F32:
            return [value.reinterpret() for value in values]
        return [rounded_pair(self.code, values[i : i + 2], dtype) for i in range(0, len(values), 2)]

    def pairs(self, word: Value, scale: Scale, dtype: DType, table: Callable[[Value, int], Value]) -> list[Value]:
        """Weights without their factor, unless `offset` says otherwise. `table` looks up a word's byte at a bit."""
        found = [table(word, bit) for bit in range(0, 32, 8)]
        if self.scheme.bits == 4:
            return found
        return [self.code.pick_bytes(found[i], found[i + 1], (0, 1, 4, 5)) for i in (0, 2)]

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

    def rounded(self, word: Value, scales: Sequence[Scale], dtype: DType) -> list[Value]:
        code, factor = self.code, scales[0].factor
        if not (dtype is self.scheme.scale_type and has_pair_arithmetic(code, dtype)):
            return super().rounded(word, scales, dtype)
        return [scaled_pair(code, pair, factor, dtype) for pair in self._pairs(word, scales[0], dtype)]

    def pairs(self, word: Value, scale: Scale, dtype: DType, table: Callable[[Value, int], Value]) -> list[Value]:
        return self._pairs(word, scale, dtype)

    def _pairs(self, word: Value, scale: Scale, dtype: DType) -> list[Value]:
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
        return 0 if has_pair_arithmetic(self.code, dtype) else _OFFSETS[dtype][0]


class _E4m3(Decoder):
    """Moved by a bit, a code is an f16 that is 256 times too small."""

    looks_up_levels = False

    def unscaled(self, word: Value) -> tuple[list[Value], float]:
        values = []
        for byte in (0, 2):
            codes = self.code.pick_bytes(word, word, (byte, byte, byte + 1, byte + 1))
            magnitudes = codes.apply("arith.shrui", 1) & 0x3F80 * _BOTH
            nans = (magnitudes + 0x80 * _BOTH) & 0x4000 * _BOTH
            pair = self.code.cast(magnitudes | nans | (codes & 0x8000 * _BOTH), "vector<2xf16>")
            values += [each.to("extf", "f32") for each in self.code.elements(pair)]
        return values, 256


class _NativeE4m3(_E4m3):
    looks_up_pairs = False

    def unscaled(self, word: Value) -> tuple[list[Value], float]:
        kind = "vector<2xf32>"
        pairs = [
            self.code.emit(f"rocdl.cvt.pk.f32.fp8 {word.name}[{half}] : {kind}", kind) for half in ("false", "true")
        ]
        return [value for pair in pairs for value in self.code.elements(pair)], 1

    def pairs(self, word: Value, scale: Scale, dtype: DType, table: Callable[[Value, int], Value]) -> list[Value]:
        levels = self.unscaled(word)[0]
        return [exact_pair(self.code, levels[i], levels[i + 1], dtype) for i in (0, 2)]


def decoder_for(scheme: Scheme, target: Target) -> type[Decoder]:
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


def has_pair_arithmetic(code: Emitter, dtype: DType) -> bool:
    return dtype is F16 or (dtype is BF16 and code.target.driver == "cuda")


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
    if has_pair_arithmetic(code, dtype):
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
