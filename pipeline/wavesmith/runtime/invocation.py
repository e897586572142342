"""A call of one vmfb function, with the addresses and scalars left open so that it can be made again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from wavesmith.bundle.manifest import Bundle, Function, Module
from wavesmith.dtypes import DType
from wavesmith.runtime.views import View
from wavesmith.runtime.weights import Weights


@dataclass(frozen=True)
class Operand:
    """One of a call's arrays. A result must be written whole; scratch holds nothing to begin with."""

    name: str
    view: View
    role: Literal["input", "result", "updated", "scratch"]


@dataclass(frozen=True)
class Buffer:
    """Memory that starts `shift` bytes from the address in `slot`."""

    slot: int
    shift: int
    dtype: DType
    shape: tuple[int, ...]
    is_bare: bool = False  # the function wants a !hal.buffer, not a tensor


@dataclass(frozen=True)
class Scalar:
    value: Callable[[Sequence[Any]], Any]  # from the call's arguments
    dtype: DType


@dataclass(frozen=True)
class Invocation:
    bundle: Bundle
    module: Module
    name: str
    arguments: tuple[Buffer | Scalar | int, ...]
    slots: tuple[int, ...] = ()  # of the plan's allocations, and then of the module's weights
    weights: Weights | None = None

    @property
    def function(self) -> Function:
        return self.module.functions[self.name]


# By slot. The first slots are the positions of the kernel's parameters, and a scalar's has no operand.
Operands = Mapping[int, Operand]
# (addresses by slot, arguments by position, stream). IREE's runtime also returns the results that it allocated.
Run = Callable[[Sequence[int], Sequence[Any], int], Any]
