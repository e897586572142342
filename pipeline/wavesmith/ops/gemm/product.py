"""What a tile program is compiled for, and the values that it is given when it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wavesmith.bundle.gemm import values_per_element
from wavesmith.dtypes import DTYPES, F32, DType, Kind
from wavesmith.ops.expression.conversions import storage_type
from wavesmith.ops.expression.values import Value
from wavesmith.ops.gemm.emitter import Emitter, widen

CHUNK = 16  # bytes in the widest load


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

    @property
    def sums(self) -> DType:
        return F32 if self.mx or self.a.dtype.kind == Kind.FLOAT else DTYPES["i32"]

    @property
    def values_per_element(self) -> int:
        return values_per_element(self.mx)


@dataclass(frozen=True)
class Matrix:
    """Strides are in elements: i64 values, or Python's ints where they are known. A stride of 0 broadcasts."""

    pointer: Value  # to the first element of this workgroup's batch
    dtype: DType
    row_stride: Value | int
    column_stride: Value | int

    @property
    def storage(self) -> str:
        return storage_type(self.dtype)

    def at(self, code: Emitter, row: Value | int, column: Value | int) -> Value:
        pointer = self.pointer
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
