"""The quantized formats, and the arrays that each is stored as."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

import msgspec

from wavesmith.bundle.conventions.flat import MAX_ELEMENTS
from wavesmith.bundle.formula import applied, formula
from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.dtypes import BF16, F16, F32, U8, DType, find_dtype
from wavesmith.errors import SpecError, suggest
from wavesmith.ops.inputs import read_definition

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
        given = read_definition(entry, Definition)
        direction: Op = "quantize" if op == "quantize" else "dequantize"
        return Spec.of(direction, given.format, find_dtype(given.dtype), given.block_size, given.nested, given.table)

    def definition(self) -> dict[str, Any]:
        entry = Definition(self.format.name, self.dtype.name, self.block_size, self.nested, self.has_table)
        return {"op": self.op, **msgspec.structs.asdict(entry)}

    def __str__(self) -> str:
        return f"{self.op} ({self.dtype}, {'nested ' * self.nested}{self.format.name} in blocks of {self.block_size})"

    @property
    def shares(self) -> dict[str, int]:
        """How many values one element of each array stands for."""
        block = self.block_size
        return {"x": 1, "data": 8 // self.format.bits, "absmax": block, "nested_absmax": block * NESTED_BLOCK}

    def parts(self, count: Any) -> dict[str, tuple[DType, tuple[Any, ...]]]:
        """The type and shape of each array that holds `count` quantized values. That may be a formula."""
        length = {
            name: applied("ceildivs", count, each) if isinstance(count, list) else (count + each - 1) // each
            for name, each in self.shares.items()
        }
        parts: dict[str, tuple[DType, tuple[Any, ...]]] = {
            "data": (U8, (length["data"], 1) if self.format.name in ("nf4", "fp4") else (length["data"],)),
            "absmax": (U8 if self.nested or self.format.is_microscaled else F32, (length["absmax"],)),
        }
        nested = {"nested_absmax": (F32, (length["nested_absmax"],)), "nested_offset": (F32, ())}
        return parts | nested if self.nested else parts

    def parameters(self, count: Any) -> tuple[Parameter, ...]:
        return tuple(
            Parameter(name, each.name, shape=shape, role="flat") for name, (each, shape) in self.parts(count).items()
        )

    @cached_property
    def signature(self) -> Kernel:
        uses: Any = ("levels",) * (self.op == "quantize")
        table = (Parameter("table", F32.name, shape=(TABLE_LENGTH,), uses=uses),) * self.has_table
        if self.op == "quantize":
            count = formula("count(0)")
            requires = (formula("count <= most", count=count, most=MAX_ELEMENTS * self.block_size),) * self.nested
            inputs, outputs = (Parameter("x", self.dtype.name), *table), self.parameters(count)
        else:
            count = formula("argument(position)", position=len(self.parts(0)) + len(table))
            requires = (formula("count >= 0", count=count),)
            inputs = (*self.parameters(count), *table, Parameter("count", "i64", is_scalar=True, is_size=True))
            outputs = (Parameter("x", self.dtype.name, shape=(count,), role="flat"),)
        return Kernel("", "quantize", self.definition(), inputs, outputs, requires=requires)
