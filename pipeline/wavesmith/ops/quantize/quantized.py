"""An array in quantized form."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

from wavesmith.dtypes import dtype_from
from wavesmith.errors import ArgumentError
from wavesmith.files import user_path
from wavesmith.ops.quantize.spec import Spec
from wavesmith.ops.quantize.storage.folders import open_model
from wavesmith.ops.quantize.storage.stored import find_quantized, save_quantized

_PARTS = ("data", "absmax", "nested_absmax", "nested_offset")


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Blocks run over the values in row-major order. The arrays are NumPy's or PyTorch's, as the values were."""

    format: str
    block_size: int
    shape: tuple[int, ...]
    dtype: str  # of the values, such as "bf16"
    data: Any  # u8 codes; 4-bit ones go two to a byte
    absmax: Any  # a scale for each block: f32, or u8 if it is nested or an MX exponent
    nested_absmax: Any = None  # f32, for each 256 of `absmax`
    nested_offset: Any = None  # f32, one element
    table: Any = None  # the caller's 256 levels

    def __post_init__(self) -> None:
        if (self.nested_absmax is None) != (self.nested_offset is None):
            raise ArgumentError("nested scales need both nested_absmax and nested_offset")
        is_shape = isinstance(self.shape, tuple | list) and all(isinstance(n, int | Integral) for n in self.shape)
        if not is_shape or min(self.shape, default=0) < 0:
            raise ArgumentError(f"shape must be a tuple of sizes, not {self.shape!r:.40}")
        spec = self.spec
        plain = spec.format.name, spec.block_size, tuple(map(int, self.shape)), spec.dtype.name
        for name, value in zip(("format", "block_size", "shape", "dtype"), plain, strict=True):
            object.__setattr__(self, name, value)

    @staticmethod
    def made_by(spec: Spec, shape: tuple[int, ...], parts: Sequence[Any], table: Any) -> "Quantized":
        """From a kernel's results, which need no checks."""
        made = object.__new__(Quantized)
        made.__dict__.update(
            zip(_PARTS, parts, strict=False),
            format=spec.format.name, block_size=spec.block_size, shape=shape, dtype=spec.dtype.name, table=table,
        )  # fmt: skip
        return made

    def __repr__(self) -> str:
        return f"<Quantized {self.dtype}{list(self.shape)}: {'nested ' * self.nested}{self.format}/{self.block_size}>"

    @cached_property
    def spec(self) -> Spec:
        """Of the kernel that dequantizes it."""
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
        names = _PARTS[: 2 + 2 * self.nested]
        return {name: getattr(self, name) for name in names} | ({} if self.table is None else {"table": self.table})

    @staticmethod
    def load(path: str | os.PathLike[str]) -> dict[str, "Quantized"]:
        """The quantized tensors of a safetensors file or a model folder, from wavesmith or from bitsandbytes."""
        return {
            name: Quantized(**each.read()) for name, each in find_quantized(open_model(user_path(path)).tensors).items()
        }

    @staticmethod
    def save(path: str | os.PathLike[str], tensors: Mapping[str, "Quantized"]) -> None:
        """Write a safetensors file, with bitsandbytes' keys."""
        is_named = isinstance(tensors, Mapping) and all(isinstance(name, str) for name in tensors)
        if not is_named or not all(isinstance(q, Quantized) for q in tensors.values()):
            raise ArgumentError("save takes a dict from names to Quantized")
        save_quantized(user_path(path), tensors)
