"""Which 4-bit linear layer: its weights' format, the type of x, its epilogue, and the shape that it is tiled for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from wavesmith.bundle.formula import formula
from wavesmith.bundle.manifest import Kernel, Parameter, Spread
from wavesmith.codegen.expression.nodes import Node
from wavesmith.codegen.expression.scalars import Scalars
from wavesmith.dtypes import F32, DType, find_dtype
from wavesmith.errors import SpecError
from wavesmith.ops.gemm.spec import EpilogueSpec, epilogue_from
from wavesmith.ops.inputs import MAX_WORDS, ScalarKind, read_definition
from wavesmith.ops.quantize import spec as quantization
from wavesmith.schedules.records import Values

OP = "quantized_linear"
MAX_K = 2**22  # so that a workgroup's weights can be counted in 32 bits
ANY_K = 1
_FEWEST_COLUMNS, _MOST_COLUMNS = 2**10, 2**15  # beyond these, N makes no difference to a tiling


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """A quantized_linear entry of kernels.toml."""

    format: str
    dtype: str  # of x, and of every other array that `types` leaves out
    block_size: int | None = None
    nested: bool = False
    n: int = 4096
    k: int = 64
    types: dict[str, str] = {}
    out_dtype: str = ""
    bias: bool = False
    activation: str = ""
    epilogue: str = ""
    scalars: dict[str, ScalarKind] = {}
    broadcast: dict[str, Spread] = {}


def check_format(weights: quantization.Spec, operands: Iterable[str]) -> None:
    if weights.format.name not in ("nf4", "fp4"):
        raise SpecError(f"a linear layer takes nf4 or fp4 weights, not {weights.format.name}; dequantize them first")
    for name in {*operands} & {"x", "n", "out", *weights.parts(0)}:
        raise SpecError(f"the product has {name!r} already, so an epilogue's operand needs another name")


@dataclass(frozen=True)
class Spec:
    """N and K are dynamic. `n` is the power of two that N is near, and `k_multiple` divides K."""

    weights: quantization.Spec  # as it would be dequantized to x's type
    epilogue: EpilogueSpec
    out: DType
    n: int
    k_multiple: int

    @staticmethod
    def of(weights: quantization.Spec, x: DType, epilogue: EpilogueSpec, out: DType | None, n: int, k: int) -> "Spec":
        check_format(weights, [each.name for each in epilogue.operands])
        if x not in quantization.VALUE_TYPES:
            raise SpecError(f"with 4-bit weights, x must be f32, f16 or bf16, not {x}")
        result = epilogue.tree(F32, x, out)
        if (count := 4 + 2 * (12 + 4 * len(epilogue.arrays) + len(epilogue.passed(result)))) > MAX_WORDS:
            raise SpecError(f"the epilogue has too many operands: the kernel needs {count} constants, of {MAX_WORDS}")
        near = min(max(1 << (n - 1).bit_length(), _FEWEST_COLUMNS), _MOST_COLUMNS)
        as_x = quantization.Spec("dequantize", weights.format, x, weights.block_size, weights.nested)
        return Spec(
            as_x, epilogue, result.dtype, near, next(each for each in (128, 64, 32, ANY_K) if (k or 1) % each == 0)
        )

    @staticmethod
    def from_entry(entry: Mapping[str, Any]) -> "Spec":
        given = read_definition(entry, Definition)
        if min(given.n, given.k) < 1:
            raise SpecError(f"n and k must be at least 1, not {given.n} and {given.k}")
        x, out = find_dtype(given.types.get("x", given.dtype)), find_dtype(given.out_dtype) if given.out_dtype else None
        weights = quantization.Spec.of("dequantize", given.format, F32, given.block_size, given.nested, False)
        return Spec.of(weights, x, epilogue_from(given, ("x",), given.dtype), out, given.n, given.k)

    def __str__(self) -> str:
        return str(self.weights).replace("dequantize", "linear")

    @property
    def x(self) -> DType:
        return self.weights.dtype

    @property
    def record_key(self) -> Values:
        layer: Values = {
            "format": self.weights.format.name,
            "block_size": self.weights.block_size,
            "nested": self.weights.nested,
        }
        return layer | {"dtype": self.x.name, "n": self.n, "k_multiple": self.k_multiple}

    @cached_property
    def result(self) -> Node:
        return self.epilogue.tree(F32, self.x, self.out)

    @cached_property
    def passed(self) -> Scalars:
        return self.epilogue.passed(self.result)

    @cached_property
    def signature(self) -> Kernel:
        """Flat codes do not say how many rows they have, so it is given `n`."""
        place = 1 + len(self.weights.parts(0))
        n, k = formula("argument(place)", place=place), formula("size(0, -1)")
        parts = self.weights.parameters(formula("n * k", n=n, k=k))
        first = Parameter("x", self.x.name, role="a"), *parts, Parameter("n", "i64", is_scalar=True, is_size=True)
        requires = [formula("n >= 0", n=n), formula("k <= most", k=k, most=MAX_K)]
        requires += [formula("dense(part)", part=part) for part in range(1, place)]
        return self.epilogue.kernel(OP, self.definition(), first, self.out, requires)

    def definition(self) -> dict[str, Any]:
        weights, epilogue = self.weights, self.epilogue
        definition = Definition(
            weights.format.name,
            self.x.name,
            weights.block_size,
            weights.nested,
            self.n,
            self.k_multiple,
            types={each.name: each.dtype.name for each in epilogue.arrays},
            out_dtype=self.out.name,
            **epilogue.keys(),
        )
        return {"op": OP, **msgspec.to_builtins(definition)}
