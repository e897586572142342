"""What each family's `checks.verify` is given, and seeded inputs for it.

It yields each case's name, and then runs that case on NumPy arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.codegen.expression.agreement import disagreements
from wavesmith.codegen.expression.nodes import Node
from wavesmith.codegen.expression.reference import evaluate
from wavesmith.dtypes import DType, Kind
from wavesmith.errors import WavesmithError
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.runtime.devices import Device
from wavesmith.runtime.weights import Parameters

SCALARS = {Kind.FLOAT: 1.7, Kind.INT: 3, Kind.BOOL: True}


class Mismatch(WavesmithError):
    """A kernel's result differs from its reference."""


class CannotVerify(WavesmithError):
    """There is nothing to compare this kernel with."""


class Given(NamedTuple):
    """What the user brings to a check, in place of what it would make up or compute."""

    parameters: Parameters | None = None
    inputs: Sequence[Any] | None = None
    expected: Sequence[Any] | None = None
    tolerance: float | None = None


class Trial(NamedTuple):
    bundle: Bundle
    kernel: Kernel
    call: Callable[..., Any]
    random: np.random.Generator
    device: Device
    given: Given = Given()


def random_array(random: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
    """Aligned, so that a view decides which variant it takes. Integers are half small, half of any size."""
    array: NDArray[Any] = empty_on_host(dtype, shape)
    if dtype.kind == Kind.FLOAT:
        array[...] = random.standard_normal(shape) * 2
    elif dtype.kind == Kind.BOOL:
        array[...] = random.random(shape) < 0.5
    else:
        small = random.integers(-4 * dtype.is_signed, 9, shape).astype(dtype.numpy)
        limits = np.iinfo(dtype.numpy)
        anything = random.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True)
        array[...] = np.where(random.random(shape) < 0.5, small, anything)
    return array


def require_agreement(name: str, node: Node, inputs: Mapping[str, Any], result: NDArray[Any]) -> None:
    if (wrong := disagreements(node, inputs, result)).any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        expected = np.broadcast_to(evaluate(node, inputs), result.shape)[first]
        raise Mismatch(
            f"{name} is wrong in {wrong.sum()} of {wrong.size} elements;"
            f" at {list(first)} it is {result[first]}, not {expected}"
        )
