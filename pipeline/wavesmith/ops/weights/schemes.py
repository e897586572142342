"""How a matrix of weights is quantized, and the arrays that it is then held in. docs/checkpoints.md lists them."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial, reduce
from numbers import Integral
from typing import Any

import msgspec
import numpy as np

from wavesmith.bundle.formula import applied, formula
from wavesmith.bundle.manifest import Parameter
from wavesmith.dtypes import DTYPES, F32, I32, U8, DType, find_dtype
from wavesmith.errors import SpecError, suggest
from wavesmith.ops.quantize import spec as quantization
from wavesmith.ops.quantize import tables
from wavesmith.ops.quantize.spec import FORMATS, VALUE_TYPES, Format
from wavesmith.runtime.arrays import dtype_of

# Their blocks start anew in each row, where those of the other formats run on from one row into the next.
MATRIX_FORMATS = {
    each.name: each
    for each in (Format("int4", 4, 128), Format("nvfp4", 4, 16), Format("fp8_block", 8, 128, "f8e4m3fn"))
}
_WITH_FLOAT_SCALES = ("int4", "fp8_block")
MIDDLE_CODE = 8  # of int4: the zero point where none is stored
MAX_K = 2**22  # so that a workgroup's weights can be counted in 32 bits
Parts = dict[str, tuple[DType, tuple[Any, ...]]]


class Scheme(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, cache_hash=True):
    """Its fields are keys of a kernel list's entry too. `scheme_of` checks them and fills the defaults in."""

    format: str = ""
    block_size: Any = None  # values of a row that share a scale; 0 is all of them
    nested: bool = False
    block_rows: int = 0  # rows that share one
    scale_dtype: str = ""
    zeros: bool = False  # each block has a zero point
    order: bool = False  # the columns are stored in another order
    quantizes_x: bool = False  # the checkpoint was made for activations in its own format

    def __str__(self) -> str:
        rows = f"{self.block_rows}x" * (self.block_rows > 1)
        blocks = f"blocks of {rows}{self.block_size}" if self.block_size else "whole rows"
        return f"{'nested ' * self.nested}{self.format} in {blocks}"

    @property
    def is_matrix(self) -> bool:
        return self.format in MATRIX_FORMATS

    @property
    def form(self) -> Format:
        return MATRIX_FORMATS.get(self.format) or FORMATS[self.format]

    @property
    def bits(self) -> int:
        return self.form.bits

    @property
    def starts_in_high_nibble(self) -> bool:
        return self.format in ("nf4", "fp4")

    @property
    def scale_type(self) -> DType:
        if self.scale_dtype:
            return DTYPES[self.scale_dtype]
        return U8 if self.nested or self.form.is_microscaled or self.format == "nvfp4" else F32

    @property
    def levels(self) -> tables.Table:
        """By code."""
        if self.format == "int4":
            return np.arange(16, dtype=np.float32)
        return tables.levels(FORMATS[{"nvfp4": "mxfp4", "fp8_block": "mxfp8"}.get(self.format, self.format)])

    @property
    def scale_levels(self) -> tables.Table | None:
        """By a scale's code, if scales are looked up."""
        if self.nested or self.format == "nvfp4":
            return tables.levels(FORMATS["int8" if self.nested else "mxfp8"])
        return None

    def flat(self, dtype: DType = F32) -> quantization.Spec:
        """Of the kernel that dequantizes a format which is not a matrix's own."""
        return quantization.Spec("dequantize", self.form, dtype, self.block_size, self.nested)

    def keys(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Scheme.__struct_fields__}

    def parts(self, shape: Sequence[Any] = (0, 0)) -> Parts:
        """The type and shape of each array, for weights of [..., N, K]. Sizes may be formulas."""
        if not self.is_matrix:
            return self.flat().parts(_product(shape))
        *stack, n, k = shape
        blocks = _divided_up(k, self.block_size) if self.block_size else 1
        scales = (*stack, _divided_up(n, self.block_rows), blocks)
        parts: Parts = {
            "data": (U8, (*stack, n, _divided_up(k, 8 // self.bits))),
            "absmax": (self.scale_type, scales),
        }
        if self.zeros:
            parts["zeros"] = U8, (_divided_up(_product(scales), 2),)
        if self.format == "nvfp4":
            parts["global_scale"] = F32, (*stack, n)
        return parts | ({"order": (I32, (*stack, k))} if self.order else {})

    def bytes_of(self, shape: Sequence[int]) -> int:
        return sum(dtype.size * math.prod(sizes) for dtype, sizes in self.parts(shape).values())

    def parameters(self, shape: Sequence[Any], prefix: str = "") -> tuple[Parameter, ...]:
        return tuple(
            Parameter(prefix + name, each.name, shape=sizes, role="flat")
            for name, (each, sizes) in self.parts(shape).items()
        )

    def requires(self, k: Any) -> list[Any]:
        """Of a row's length."""
        whole_bytes = [formula("k % 2 == 0", k=k)] * (self.is_matrix and self.bits == 4)
        return [formula("k <= most", k=k, most=MAX_K), *whole_bytes]


def _product(sizes: Sequence[Any]) -> Any:
    return reduce(partial(applied, "mul"), sizes) if any(isinstance(each, list) for each in sizes) else math.prod(sizes)


def _divided_up(size: Any, by: int) -> Any:
    return applied("ceildivs", size, by) if isinstance(size, list) else (size + by - 1) // by


def scheme_of(given: Scheme) -> Scheme:
    """From an entry, which may have other keys."""
    keys = given.keys()
    name = given.format.lower() if isinstance(given.format, str) else ""
    if name not in FORMATS | MATRIX_FORMATS:
        raise SpecError(f"unknown format {given.format!r:.40}; {suggest(name, [*FORMATS, *MATRIX_FORMATS])}")
    only = {"zeros": ["int4"], "order": ["int4"], "scale_dtype": [*_WITH_FLOAT_SCALES], "nested": [*FORMATS]}
    only["quantizes_x"] = ["fp8_block", "mxfp4", "mxfp8"]
    for key in (key for key, formats in only.items() if keys[key] and name not in formats):
        raise SpecError(f"{name} has no {key}")
    if name in FORMATS:
        keys["block_size"] = quantization.Spec.of(
            "dequantize", name, F32, given.block_size, given.nested, False
        ).block_size
    else:
        keys["block_size"] = _block_size(MATRIX_FORMATS[name], given.block_size)
    usual_rows = keys["block_size"] or 1 if name == "fp8_block" else int(name in MATRIX_FORMATS)
    keys["block_rows"] = rows = given.block_rows or usual_rows
    if not isinstance(rows, int) or (not 1 <= rows <= 4096 if name == "fp8_block" else rows != usual_rows):
        raise SpecError(f"block_rows cannot be {rows!r:.40}: only fp8_block has it, from 1 to 4096")
    if name in _WITH_FLOAT_SCALES:
        if (scales := find_dtype(given.scale_dtype or "f32")) not in VALUE_TYPES:
            raise SpecError(f"the scales of {name} are f32, f16 or bf16, not {scales}")
        keys["scale_dtype"] = scales.name
    keys["format"] = name
    return Scheme(**keys)


def _block_size(form: Format, size: Any) -> int:
    size = form.default_block if size is None else size
    if form.name == "nvfp4" and size != form.default_block:
        raise SpecError(f"nvfp4 always has blocks of {form.default_block}")
    if not isinstance(size, Integral) or not 0 <= int(size) <= MAX_K or (int(size) % 32 and form.name != "nvfp4"):
        raise SpecError(f"block_size must be a multiple of 32, or 0 for a whole row, not {size!r:.40}")
    return int(size)


def scheme_of_parts(parts: Mapping[str, Any], **keys: Any) -> Scheme:
    """Which arrays there are, and the type of the scales, say the rest."""
    if str(keys["format"]).lower() in _WITH_FLOAT_SCALES:
        keys["scale_dtype"] = dtype_of(getattr(parts["absmax"], "dtype", type(parts["absmax"]).__name__)).name
    return scheme_of(Scheme(**keys, nested="nested_absmax" in parts, zeros="zeros" in parts, order="order" in parts))


@lru_cache(1024)
def flat_scheme(format: str, block_size: int | None, nested: bool) -> Scheme:
    return scheme_of(Scheme(format=format, block_size=block_size, nested=nested))
