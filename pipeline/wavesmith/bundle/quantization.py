"""The quantized formats, and the arrays that each is stored as. The compiler and the runtime both go by this."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import msgspec

from wavesmith.bundle.manifest import Parameter
from wavesmith.dtypes import BF16, DTYPES, F16, F32, DType, find_dtype
from wavesmith.errors import SpecError, suggest

U8 = DTYPES["u8"]
VALUE_TYPES = (F32, F16, BF16)
BLOCK_SIZES = tuple(2**power for power in range(5, 13))
NESTED_BLOCK = 256
MEAN_FAN_IN = 64  # a mean is taken in rounds, each of which leaves one value for this many
TABLE_LENGTH = 256


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    default_block: int
    fp8: str = ""  # the type of a code, if it is one of these
    is_microscaled: bool = False  # the scale is a power of two, stored as its exponent


FORMATS = {
    each.name: each
    for each in (
        Format("nf4", 4, 64),
        Format("fp4", 4, 64),
        Format("int8", 8, 4096),
        Format("mxfp4", 4, 32, is_microscaled=True),
        Format("mxfp8", 8, 32, "f8e4m3fn", is_microscaled=True),
        Format("mxfp8_e5m2", 8, 32, "f8e5m2", is_microscaled=True),
        Format("fp8", 8, 128, "f8e4m3fn"),
        Format("fp8_fnuz", 8, 128, "f8e4m3fnuz"),
        Format("fp8_e5m2", 8, 128, "f8e5m2"),
        Format("fp8_e5m2_fnuz", 8, 128, "f8e5m2fnuz"),
    )
}

Op = Literal["quantize", "dequantize"]


class Definition(msgspec.Struct, frozen=True):
    """A quantize or dequantize entry of kernels.toml."""

    format: str
    dtype: str
    block_size: int | None = None
    nested: bool = False
    table: bool = False


@dataclass(frozen=True)
class Spec:
    op: Op
    format: Format
    dtype: DType  # of the plain values
    block_size: int
    nested: bool = False
    has_table: bool = False  # the caller brings the 8-bit table

    @staticmethod
    def of(op: Op, format: Any, dtype: DType, block_size: Any, nested: bool, has_table: bool) -> "Spec":
        if not isinstance(format, str) or format.lower() not in FORMATS:
            raise SpecError(f"unknown format {format!r:.40}; {suggest(str(format), FORMATS)}")
        form = FORMATS[format.lower()]
        block_size = form.default_block if block_size is None else block_size
        if not isinstance(block_size, Integral) or int(block_size) not in BLOCK_SIZES:
            raise SpecError(f"block_size must be a power of two from 32 to 4096, not {block_size!r:.40}")
        if form.is_microscaled and (block_size != form.default_block or nested):
            raise SpecError(f"{form.name} always has blocks of {form.default_block}, and its scales cannot be nested")
        if has_table and form.name != "int8":
            raise SpecError(f"only int8 takes a table; {form.name} has its own")
        if dtype not in VALUE_TYPES:
            raise SpecError(f"{op} works on f32, f16 and bf16 values, not {dtype}")
        return Spec(op, form, dtype, int(block_size), bool(nested), has_table)

    @staticmethod
    def from_entry(op: str, entry: Mapping[str, Any]) -> "Spec":
        try:
            given = msgspec.convert(entry, Definition)
        except msgspec.ValidationError as error:
            raise SpecError(str(error).replace("`$.", "`")) from None
        direction: Op = "quantize" if op == "quantize" else "dequantize"
        return Spec.of(direction, given.format, find_dtype(given.dtype), given.block_size, given.nested, given.table)

    def definition(self) -> dict[str, Any]:
        entry = Definition(self.format.name, self.dtype.name, self.block_size, self.nested, self.has_table)
        return {"op": self.op, **msgspec.structs.asdict(entry)}

    def __str__(self) -> str:
        return f"{self.op} ({self.dtype}, {'nested ' * self.nested}{self.format.name} in blocks of {self.block_size})"

    def parts(self, count: int) -> dict[str, tuple[DType, tuple[int, ...]]]:
        """The type and shape of each array that holds `count` quantized values."""
        blocks = -(-count // self.block_size)
        length = -(-count * self.format.bits // 8)
        parts: dict[str, tuple[DType, tuple[int, ...]]] = {
            "data": (U8, (length, 1) if self.format.name in ("nf4", "fp4") else (length,)),
            "absmax": (U8 if self.nested or self.format.is_microscaled else F32, (blocks,)),
        }
        if self.nested:
            parts |= {"nested_absmax": (F32, (-(-blocks // NESTED_BLOCK),)), "nested_offset": (F32, ())}
        return parts

    def signature(self) -> tuple[tuple[Parameter, ...], tuple[Parameter, ...]]:
        values = (Parameter("x", self.dtype.name),)
        parts = tuple(Parameter(name, dtype.name) for name, (dtype, _) in self.parts(0).items())
        table = (Parameter("table", F32.name, shape=(TABLE_LENGTH,)),) * self.has_table
        if self.op == "quantize":
            return values + table, parts
        return (*parts, *table, Parameter("count", "i64", is_scalar=True)), values
