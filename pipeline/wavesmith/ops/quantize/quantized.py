"""An array in quantized form."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any

from wavesmith.dtypes import dtype_from
from wavesmith.errors import ArgumentError
from wavesmith.files import user_path
from wavesmith.ops.quantize.spec import Spec
from wavesmith.ops.quantize.storage.folders import open_model
from wavesmith.ops.quantize.storage.published import find_all
from wavesmith.ops.quantize.storage.stored import save_quantized
from wavesmith.ops.weights.schemes import Scheme, scheme_of_parts

_PARTS = ("data", "absmax", "nested_absmax", "nested_offset", "zeros", "global_scale", "order", "table")
_KEYS = ("format", "block_size", "block_rows", "quantizes_x")


@lru_cache(1024)
def _fields_of(scheme: Scheme) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of the arrays, and the other fields."""
    return (*scheme.parts(), "table"), {name: getattr(scheme, name) for name in _KEYS} | {"layout": scheme}


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Codes and scales. The arrays are NumPy's or PyTorch's, as the values were. See docs/quantize.md."""

    format: str
    block_size: int
    shape: tuple[int, ...]
    dtype: str  # of the values, such as "bf16"
    data: Any  # u8 codes; 4-bit ones go two to a byte
    absmax: Any  # a scale for each block
    nested_absmax: Any = None  # f32, for each 256 of `absmax`
    nested_offset: Any = None  # f32, one element
    table: Any = None  # the caller's 256 levels
    zeros: Any = None  # u8: a zero point for each block, two to a byte
    global_scale: Any = None  # f32: what each row's scales are divided by
    order: Any = None  # i32: the column that each stored one stands for
    block_rows: int = 0  # rows that share a scale
    quantizes_x: bool = False  # whether a product may quantize its activations to this format too

    def __post_init__(self) -> None:
        if (self.nested_absmax is None) != (self.nested_offset is None):
            raise ArgumentError("nested scales need both nested_absmax and nested_offset")
        is_shape = isinstance(self.shape, tuple | list) and all(isinstance(n, int | Integral) for n in self.shape)
        if not is_shape or min(self.shape, default=0) < 0:
            raise ArgumentError(f"shape must be a tuple of sizes, not {self.shape!r:.40}")
        layout, dtype = self.layout, dtype_from(self.dtype)
        Spec.of("dequantize", "nf4" if layout.is_matrix else layout.format, dtype, None, False, self.table is not None)
        if layout.is_matrix and len(self.shape) not in (2, 3):
            raise ArgumentError(f"{layout.format} is for a matrix or a stack of them, not for shape {self.shape}")
        if (self.global_scale is None) == (layout.format == "nvfp4"):
            raise ArgumentError("nvfp4, and no other format, has a global_scale")
        plain = layout.format, layout.block_size, layout.block_rows, tuple(map(int, self.shape)), dtype.name
        for name, value in zip(("format", "block_size", "block_rows", "shape", "dtype"), plain, strict=True):
            object.__setattr__(self, name, value)

    @staticmethod
    def unchecked(scheme: Scheme, shape: tuple[int, ...], dtype: str, parts: Sequence[Any]) -> "Quantized":
        """Quickly, from a kernel's results or for a kernel that will check them. A table may follow the parts."""
        made, fields = object.__new__(Quantized), _fields_of(scheme)
        made.__dict__.update(zip(fields[0], parts, strict=False), **fields[1], shape=shape, dtype=dtype)
        return made

    def __repr__(self) -> str:
        blocks = f"{'nested ' * self.nested}{self.format}/{self.block_size or 'row'}"
        return f"<Quantized {self.dtype}{list(self.shape)}: {blocks}>"

    @cached_property
    def spec(self) -> Spec:
        """Of the kernel that dequantizes it, unless its format is one of a matrix."""
        has_table = self.table is not None
        return Spec.of("dequantize", self.format, dtype_from(self.dtype), self.block_size, self.nested, has_table)

    @property
    def nested(self) -> bool:
        return self.nested_absmax is not None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def arrays(self) -> dict[str, Any]:
        """Those that it has, by name, in the order that kernels take them."""
        return {name: each for name in _PARTS if (each := getattr(self, name)) is not None or name in _PARTS[:2]}

    @cached_property
    def layout(self) -> Scheme:
        return scheme_of_parts(self.arrays, **{name: getattr(self, name) for name in _KEYS})

    @cached_property
    def factor(self) -> tuple[Scheme, tuple[Any, ...]]:
        """As a product takes it."""
        if self.table is not None:
            raise ArgumentError("a product does not take weights with a table of their own; dequantize them first")
        return self.layout, tuple(self.arrays.values())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> dict[str, "Quantized"]:
        """The quantized tensors of a safetensors file or a model folder, under the names that they had when plain."""
        return {name: Quantized(**each.read()) for name, each in find_all(open_model(user_path(path))).items()}

    @staticmethod
    def save(path: str | os.PathLike[str], tensors: Mapping[str, "Quantized"]) -> None:
        """Write a safetensors file, with bitsandbytes' keys."""
        is_named = isinstance(tensors, Mapping) and all(isinstance(name, str) for name in tensors)
        if not is_named or not all(isinstance(q, Quantized) for q in tensors.values()):
            raise ArgumentError("save takes a dict from names to Quantized")
        save_quantized(user_path(path), tensors)
