"""Element types, and their names in NumPy, PyTorch and MLIR."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the names of bf16 and fp8)
import numpy as np

from wavesmith.errors import SpecError, suggest


class Kind(IntEnum):
    """In the order that promotion climbs."""

    BOOL = 0
    INT = 1
    FLOAT = 2


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    long_name: str  # NumPy's and PyTorch's
    kind: Kind
    size: int
    mlir: str

    def __repr__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.long_name)

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def is_signed(self) -> bool:
        return self.name[0] != "u" and self.kind != Kind.BOOL

    @property
    def limits(self) -> tuple[int, int]:
        """Of an integer type."""
        return (-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1) if self.is_signed else (0, 2**self.bits - 1)

    @property
    def carrier(self) -> str:
        """As a function's tensors hold it. Bool and fp8 travel as bytes, and MLIR's integers have no sign."""
        return "i8" if self.size == 1 else self.mlir

    @property
    def is_fp8(self) -> bool:
        return self.kind == Kind.FLOAT and self.size == 1

    @property
    def compute(self) -> "DType":
        """The type that arithmetic on this one runs in."""
        return F32 if self.kind == Kind.FLOAT and self.size < 4 else self


_ALL = (
    DType("f64", "float64", Kind.FLOAT, 8, "f64"),
    DType("f32", "float32", Kind.FLOAT, 4, "f32"),
    DType("f16", "float16", Kind.FLOAT, 2, "f16"),
    DType("bf16", "bfloat16", Kind.FLOAT, 2, "bf16"),
    *(
        DType(f"f8{form}", f"float8_{form}", Kind.FLOAT, 1, f"f8{form.upper()}")
        for form in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
    ),
    *(DType(f"i{bits}", f"int{bits}", Kind.INT, bits // 8, f"i{bits}") for bits in (8, 16, 32, 64)),
    *(DType(f"u{bits}", f"uint{bits}", Kind.INT, bits // 8, f"i{bits}") for bits in (8, 16, 32, 64)),
    DType("bool", "bool", Kind.BOOL, 1, "i1"),
)
DTYPES = {dtype.name: dtype for dtype in _ALL}
BY_LONG_NAME = {dtype.long_name: dtype for dtype in _ALL}
F64, F32, F16, BF16 = (DTYPES[name] for name in ("f64", "f32", "f16", "bf16"))
I32, I64, U8, U64, BOOL = (DTYPES[name] for name in ("i32", "i64", "u8", "u64", "bool"))


def find_dtype(name: str) -> DType:
    """Takes `bf16`, `bfloat16` and `torch.bfloat16`."""
    plain = name.strip().lower().removeprefix("torch.")
    if dtype := DTYPES.get(plain) or BY_LONG_NAME.get(plain):
        return dtype
    raise SpecError(f"unknown type {name!r}; {suggest(plain, [*DTYPES, *BY_LONG_NAME])}")


def dtype_from(dtype: Any) -> DType:
    """Takes a name, or a type of NumPy or PyTorch."""
    name = getattr(dtype, "__name__", None) or str(dtype)
    return BY_LONG_NAME.get(name) or find_dtype(name)
