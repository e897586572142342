"""What a tile program is compiled for, and the values that it is given when it runs."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from wavesmith.codegen.emitter import Emitter, widen
from wavesmith.codegen.expression.conversions import convert, from_storage, storage_type
from wavesmith.codegen.values import Value, where
from wavesmith.dtypes import DTYPES, F32, DType, Kind

CHUNK = 16  # bytes in the widest load
MX_BLOCK = 32  # values that share a scale


def values_per_element(mx: str) -> int:
    """MXFP4 packs two values of K in a byte."""
    return 2 if mx == "mxfp4" else 1


def decode_fp4(code: Value) -> Value:
    magnitude = code & 7
    normal = ((magnitude << 22) + (126 << 23)).reinterpret()
    value = where(magnitude < 2, magnitude.to("sitofp", "f32") * 0.5, normal)
    return (value.reinterpret() | ((code & 8) << 28)).reinterpret()


def decode_scale(stored: Value) -> Value:
    """E8M0: a bare exponent, in which 255 is NaN."""
    code = stored.to("extui", "i32")
    return where(code.equals(0), 1 << 22, where(code.equals(255), -1, code << 23)).reinterpret()


@dataclass(frozen=True)
class Factor:
    """One of the two multiplied matrices. Its outer dimension is M or N."""

    dtype: DType
    along_k: bool  # whether K is the dimension whose elements are consecutive
    outer_multiple: int = 1  # the outer size is known to be a multiple of this
    is_unaligned: bool = False  # its lines may start anywhere, even on a chip that wants wide loads aligned

    @property
    def per_chunk(self) -> int:
        return CHUNK // self.dtype.size


@dataclass(frozen=True)
class Product:
    a: Factor
    b: Factor
    k_multiple: int = 1
    # Whether the factors' views allow 16-byte loads, as a variant's guard says. If not, they may have any strides.
    is_regular: bool = True
    mx: str = ""  # "mxfp8" or "mxfp4". The second packs two values in a u8, and then K counts bytes.
    has_dense_scales: bool = False  # each row of them is whole, aligned words, and K is whole tiles

    @property
    def sums(self) -> DType:
        return F32 if self.mx or self.a.dtype.kind == Kind.FLOAT else DTYPES["i32"]

    @property
    def values_per_element(self) -> int:
        return values_per_element(self.mx)

    def decoded(self, stored: Sequence[Value]) -> list[list[Value]]:
        """The values that an element of each factor holds, in the type of the sums, and then those of any scales."""
        if self.mx == "mxfp4":
            values = [
                [decode_fp4(byte), decode_fp4(byte >> 4)] for byte in (each.to("extui", "i32") for each in stored[:2])
            ]
        else:
            pairs = zip(stored, (self.a.dtype, self.b.dtype), strict=False)
            values = [[convert(from_storage(each, dtype), dtype, self.sums)] for each, dtype in pairs]
        return values + [[decode_scale(each)] for each in stored[2:]]

    def multiply_add(self, stored: Sequence[Value], total: Value) -> Value:
        """What a tile program does with one element of each array."""
        a, b, *scales = self.decoded(stored)
        term: Value = reduce(operator.add, map(operator.mul, a, b))
        return total + (term * (scales[0][0] * scales[1][0]) if scales else term)


@dataclass(frozen=True)
class Matrix:
    """Strides are in elements: i64 values, or Python's ints where they are known. A stride of 0 broadcasts."""

    pointer: Value  # to the first element of this workgroup's batch
    dtype: DType
    row_stride: Value | int
    column_stride: Value | int
    rows: Callable[[Value], Value] | None = None  # from a row to where it is stored. It must take rows past the end.

    @property
    def storage(self) -> str:
        return storage_type(self.dtype)

    def at(self, code: Emitter, row: Value | int, column: Value | int) -> Value:
        pointer, row = self.pointer, self.rows(code.number(row)) if self.rows else row
        for place, stride in ((row, self.row_stride), (column, self.column_stride)):
            pointer = code.advance(pointer, widen(code.number(place)) * (code.number(stride, "i64") * self.dtype.size))
        return pointer


@dataclass(frozen=True)
class Epilogue:
    """`apply` takes one sum and each operand's element, as stored, and gives the element to store."""

    operands: Sequence[Matrix]
    out: Matrix
    apply: Callable[[Value, Sequence[Value]], Value]
    # Whether these arrays are known to allow vector loads and stores. If not, the program looks when it runs.
    is_regular: bool = False
    needs_place: bool = False  # whether the elements are to be followed by the sum's row and column
    # First, `span` neighbouring sums become one value. It is also given their row and first column, which may be past
    # the edge. The operands and the result have that many times fewer columns.
    merge: Callable[[Sequence[Value], Value, Value], Value] | None = None
    span: int = 1
