"""The kernels behind ws.quantize and ws.dequantize."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from msgspec import structs

from wavesmith.dtypes import DType
from wavesmith.errors import ArgumentError
from wavesmith.jit import Compiling
from wavesmith.ops.quantize.family import FAMILY
from wavesmith.ops.quantize.spec import Spec
from wavesmith.runtime import arrays
from wavesmith.runtime.binding import Given, Typed
from wavesmith.runtime.kernel import Runnable
from wavesmith.schedules import Overrides


class _OfShape(Compiling):
    """A bundle's kernel gives flat values. This one gives them their shape."""

    shape: tuple[int, ...]

    def typed(self, given: Sequence[Given], out: tuple[DType, ...]) -> Typed:
        typed = super().typed(given, out)
        values = structs.replace(typed.signature.outputs[0], shape=self.shape, role="flat" * (len(self.shape) == 1))
        return typed._replace(signature=structs.replace(typed.signature, outputs=(values,)))


def spec_of(spec: Any, *_: object) -> Any:
    """For a kernel whose spec does not depend on the call."""
    return spec


def described(name: str, array: Any) -> Any:
    """The array, or a stand-in that has its shape and dtype."""
    (adopted,) = arrays.adopt([name], [array], None)
    if type(adopted) not in arrays.ADAPTERS:
        raise ArgumentError(f"{name} must be an array, not a number")
    return adopted


@lru_cache(1024, typed=True)
def quantizer(
    format: str, block_size: Any, nested: bool, has_table: bool, dtype: Any, overrides: Overrides
) -> tuple[Spec, Runnable]:
    spec = Spec.of("quantize", format, arrays.dtype_of(dtype), block_size, nested, has_table)
    return spec, Runnable(
        Compiling(FAMILY, spec.op, ("x", "table")[: 1 + has_table], partial(spec_of, spec), overrides)
    )


@lru_cache(1024)
def dequantizer(spec: Spec, shape: tuple[int, ...], overrides: Overrides) -> Runnable:
    names = [each.name for each in spec.signature.inputs]
    source = _OfShape(FAMILY, spec.op, names, partial(spec_of, spec), overrides, sizes=("count",))
    source.shape = shape
    return Runnable(source)
