"""Matrix instructions: their number formats, and which lane and register holds each element.

The layouts are those of AMD's matrix instruction calculator, and for f8f6f4 those of Composable Kernel's tests.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from wavesmith.sim.arrays import Array

SCALE_BLOCK = 32  # elements along K that share a scale
_MOST_ADJACENT_WORDS = 4


@dataclass(frozen=True)
class Format:
    width: int
    dtype: Any
    kept: int = 0xFFFFFFFF  # the bits of a 32-bit element that count

    def values(self, words: Array) -> Array:
        """The last axis, of 32-bit words, as floats in which a product of two is exact."""
        if self.width == 32:
            return (words & np.uint32(self.kept)).view(np.float32).astype(np.float64)
        if self.dtype is ml_dtypes.bfloat16:
            return np.left_shift(words.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        codes: Array = words.view(np.uint16 if self.width == 16 else np.uint8)
        values: Array = _value_table(self).take(codes, axis=0).reshape(*words.shape[:-1], -1)
        return values


@functools.cache
def _value_table(format: Format) -> Array:
    codes: Array = np.arange(1 << max(format.width, 8), dtype=np.uint16 if format.width == 16 else np.uint8)
    if format.width == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=1)
    table: Array = codes.view(format.dtype).astype(np.float32)
    return table


FORMATS = {
    "f32": Format(32, np.float32),
    "xf32": Format(32, np.float32, 0xFFFFE000),
    "f16": Format(16, np.float16),
    "bf16": Format(16, ml_dtypes.bfloat16),
    "i8": Format(8, np.int8),
    "u8": Format(8, np.uint8),
    "fp8.fnuz": Format(8, ml_dtypes.float8_e4m3fnuz),
    "bf8.fnuz": Format(8, ml_dtypes.float8_e5m2fnuz),
    "fp8.ocp": Format(8, ml_dtypes.float8_e4m3fn),
    "bf8.ocp": Format(8, ml_dtypes.float8_e5m2),
    "fp4.ocp": Format(4, ml_dtypes.float4_e2m1fn),
    "e8m0": Format(8, ml_dtypes.float8_e8m0fnu),
}


@dataclass(frozen=True)
class Layout:
    """Lane `group * size + i` holds part of row i of A, of column i of B, and of column i of the result."""

    size: int  # M and N
    depth: int  # K
    lanes: int
    row_run: int  # neighbouring rows of the result that one lane holds
    replicated: bool = False  # each group holds the whole of A and B, not a share of K

    @property
    def groups(self) -> int:
        return self.lanes // self.size

    @property
    def result_words(self) -> int:
        return self.size // self.groups

    def operand_words(self, format: Format) -> int:
        return self.depth * format.width // 32 // (1 if self.replicated else self.groups)

    def operand(self, registers: Sequence[Array]) -> Array:
        """Registers, each (waves, lanes), as (waves, row of A or column of B, words along K).

        gfx12 deals out K in another order, but in the same one for A and B, which gives the same sums.
        """
        groups = 1 if self.replicated else self.groups
        adjacent = min(len(registers), _MOST_ADJACENT_WORDS)
        waves = len(registers[0])
        words = np.empty((waves, self.size, len(registers) // adjacent, groups, adjacent), np.uint32)
        for index, register in enumerate(registers):
            by_group = register.reshape(waves, self.groups, self.size)[:, :groups]
            words[:, :, index // adjacent, :, index % adjacent] = by_group.transpose(0, 2, 1)
        return words.reshape(waves, self.size, -1)

    def result(self, matrix: Array) -> list[Array]:
        """(waves, M, N) as registers, each (waves, lanes)."""
        tiles = matrix.reshape(len(matrix), -1, self.groups, self.row_run, self.size)
        return list(tiles.transpose(1, 3, 0, 2, 4).reshape(self.result_words, len(matrix), self.lanes))
