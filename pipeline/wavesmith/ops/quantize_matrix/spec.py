"""Which conversion: its direction, the scheme, and the type of the plain values."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from wavesmith.bundle.formula import formula
from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.dtypes import DType, find_dtype
from wavesmith.errors import SpecError
from wavesmith.ops.inputs import read_definition
from wavesmith.ops.quantize.spec import VALUE_TYPES
from wavesmith.ops.weights.schemes import MATRIX_FORMATS, Scheme, scheme_of

QUANTIZE, DEQUANTIZE = "quantize_matrix", "dequantize_matrix"
_MAX_VALUES, _MAX_MATRICES = 2**31 - 2**20, 2**16 - 1


class Definition(Scheme, frozen=True, omit_defaults=True, kw_only=True):
    """An entry of kernels.toml."""

    dtype: str
    stacked: bool = False


@dataclass(frozen=True)
class Spec:
    op: str
    scheme: Scheme
    dtype: DType
    is_stacked: bool  # its values are [matrices, N, K]

    def __post_init__(self) -> None:
        if not self.scheme.is_matrix:
            raise SpecError(f"{self.op} takes {', '.join(MATRIX_FORMATS)}; {self.scheme.format} is for {self.op[:-7]}")
        if self.dtype not in VALUE_TYPES:
            raise SpecError(f"{self.op} works on f32, f16 and bf16 values, not {self.dtype}")
        if self.op == QUANTIZE and (self.scheme.format == "nvfp4" or self.scheme.zeros or self.scheme.order):
            raise SpecError("wavesmith reads nvfp4, zero points and activation order, but does not write them")

    @staticmethod
    def from_entry(op: str, entry: Mapping[str, Any]) -> "Spec":
        given = read_definition(entry, Definition)
        if given.format in ("int4", "fp8_block") and not given.scale_dtype:
            given = msgspec.structs.replace(given, scale_dtype=given.dtype)
        return Spec(op, scheme_of(given), find_dtype(given.dtype), given.stacked)

    def __str__(self) -> str:
        return f"{self.op} ({self.dtype}, {self.scheme})"

    @property
    def size_names(self) -> tuple[str, ...]:
        return ("matrices", "n", "k")[not self.is_stacked :]

    @cached_property
    def sizes(self) -> dict[str, Any]:
        first = len(self.scheme.parts())
        found = [
            ["size", 0, i] if self.op == QUANTIZE else ["argument", first + i] for i in range(len(self.size_names))
        ]
        return {"matrices": 1} | dict(zip(self.size_names, found, strict=True))

    @cached_property
    def signature(self) -> Kernel:
        definition = Definition(**self.scheme.keys(), dtype=self.dtype.name, stacked=self.is_stacked)
        shape = tuple(self.sizes[name] for name in self.size_names)
        requires = [formula("size >= 0", size=each) for each in shape] + self.scheme.requires(shape[-1])
        requires.append(formula("n * max(k, 2048) <= most", **self.sizes, most=_MAX_VALUES * 8))
        requires += [formula("matrices <= most", **self.sizes, most=_MAX_MATRICES)] * self.is_stacked
        parts = self.scheme.parameters(shape)
        inputs: tuple[Parameter, ...]
        if self.op == QUANTIZE:
            inputs, outputs = (Parameter("x", self.dtype.name, shape=self.size_names),), parts
        else:
            inputs = (*parts, *(Parameter(name, "i64", is_scalar=True, is_size=True) for name in self.size_names))
            outputs = (Parameter("x", self.dtype.name, shape=shape),)
        entry = {"op": self.op, **msgspec.to_builtins(definition)}
        return Kernel("", QUANTIZE, entry, inputs, outputs, requires=tuple(requires))
