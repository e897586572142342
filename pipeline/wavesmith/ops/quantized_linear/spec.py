"""Which quantized linear layer: its weights' scheme, x's type, its epilogue, and the shape that it is tiled for."""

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
from wavesmith.ops.quantize.spec import VALUE_TYPES
from wavesmith.ops.weights.schemes import Scheme, scheme_of
from wavesmith.schedules.records import Values

OP = "quantized_linear"
ANY_K = 1
_FEWEST_COLUMNS, _MOST_COLUMNS = 2**10, 2**15  # beyond these, N makes no difference to a tiling


class Definition(Scheme, frozen=True, omit_defaults=True, kw_only=True):
    """A quantized_linear entry of kernels.toml."""

    dtype: str  # of x, and of every other array that `types` leaves out
    n: int = 4096
    k: int = 64
    types: dict[str, str] = {}
    out_dtype: str = ""
    bias: bool = False
    activation: str = ""
    epilogue: str = ""
    scalars: dict[str, ScalarKind] = {}
    broadcast: dict[str, Spread] = {}


def check_names(weights: Scheme, operands: Iterable[str]) -> None:
    for name in {*operands} & {"x", "n", "out", *weights.parts()}:
        raise SpecError(f"the product has {name!r} already, so an epilogue's operand needs another name")


def k_multiple_of(k: int) -> int:
    return next(each for each in (128, 64, 32, ANY_K) if (k or 1) % each == 0)


@dataclass(frozen=True)
class Spec:
    """N and K are dynamic. `n` is the power of two that N is near, and `k_multiple` divides K."""

    weights: Scheme
    x: DType
    epilogue: EpilogueSpec
    out: DType
    n: int
    k_multiple: int

    @staticmethod
    def of(weights: Scheme, x: DType, epilogue: EpilogueSpec, out: DType | None, n: int, k: int) -> "Spec":
        check_names(weights, [each.name for each in epilogue.operands])
        if x not in VALUE_TYPES:
            raise SpecError(f"with quantized weights, x must be f32, f16 or bf16, not {x}")
        result = epilogue.tree(F32, x, out)
        if (count := 4 + 2 * (12 + 4 * len(epilogue.arrays) + len(epilogue.passed(result)))) > MAX_WORDS:
            raise SpecError(f"the epilogue has too many operands: the kernel needs {count} constants, of {MAX_WORDS}")
        near = min(max(1 << (n - 1).bit_length(), _FEWEST_COLUMNS), _MOST_COLUMNS)
        return Spec(weights, x, epilogue, result.dtype, near, k_multiple_of(k))

    @staticmethod
    def from_entry(entry: Mapping[str, Any]) -> "Spec":
        given = read_definition(entry, Definition)
        if min(given.n, given.k) < 1:
            raise SpecError(f"n and k must be at least 1, not {given.n} and {given.k}")
        x, out = find_dtype(given.types.get("x", given.dtype)), find_dtype(given.out_dtype) if given.out_dtype else None
        return Spec.of(scheme_of(given), x, epilogue_from(given, ("x",), given.dtype), out, given.n, given.k)

    def __str__(self) -> str:
        return f"linear ({self.x}, {self.weights})"

    @property
    def record_key(self) -> Values:
        layer: Values = {**msgspec.to_builtins(self.weights), "nested": self.weights.nested}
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
        place = 1 + len(self.weights.parts())
        n, k = formula("argument(place)", place=place), formula("size(0, -1)")
        parts = self.weights.parameters((n, k))
        first = Parameter("x", self.x.name, role="a"), *parts, Parameter("n", "i64", is_scalar=True, is_size=True)
        requires = [formula("n >= 0", n=n), *self.weights.requires(k)]
        requires += [formula("dense(part)", part=part) for part in range(1, place)]
        return self.epilogue.kernel(OP, self.definition(), first, self.out, requires)

    def definition(self) -> dict[str, Any]:
        epilogue = self.epilogue
        definition = Definition(
            **self.weights.keys(),
            dtype=self.x.name,
            n=self.n,
            k=self.k_multiple,
            types={each.name: each.dtype.name for each in epilogue.arrays},
            out_dtype=self.out.name,
            **epilogue.keys(),
        )
        return {"op": OP, **msgspec.to_builtins(definition)}
