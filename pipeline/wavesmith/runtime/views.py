"""Where an array's elements are, whichever library owns it."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.bundle.formula import ALIGNMENT, Placed
from wavesmith.dtypes import DTYPES, DType

HOST = "cpu"


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def host_bytes(address: int, length: int) -> NDArray[Any]:
    return View(address, DTYPES["u8"], (length,), (1,)).as_numpy()


@dataclass(frozen=True)
class View:
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: str = HOST
    writable: bool = True

    def at(self, address: int) -> "View":
        return replace(self, address=address)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that hold it, counted from `address`."""
        low, high = Placed(self.shape, self.strides).reach
        return (low * self.dtype.size, (high + 1) * self.dtype.size) if self.size else (0, 0)

    @property
    def reach(self) -> int:
        """Elements from `address` to the end of its last."""
        return self.span[1] // self.dtype.size

    @property
    def steps(self) -> list[tuple[int, int]]:
        """(size, stride) of the dimensions that have more than one element."""
        return [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]

    @property
    def is_contiguous(self) -> bool:
        return Placed(self.shape, self.strides).is_dense

    @property
    def has_gaps(self) -> bool:
        low, high = self.span
        return high - low > self.dtype.size * math.prod(size for size, stride in self.steps if stride)

    @property
    def may_repeat_elements(self) -> bool:
        reach = 0
        for size, stride in sorted(self.steps, key=lambda step: abs(step[1])):
            if abs(stride) <= reach:
                return self.size > 0
            reach += (size - 1) * abs(stride)
        return False

    def as_numpy(self) -> NDArray[Any]:
        """Owns nothing. Over a GPU's memory it serves only to compare addresses."""
        interface = {
            "version": 3,
            "data": (self.address or ALIGNMENT, False),
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.size for stride in self.strides),
            "typestr": f"=u{self.dtype.size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.dtype.numpy)

    def may_overlap(self, other: "View") -> bool:
        return bool(np.may_share_memory(self.as_numpy(), other.as_numpy(), max_work=10_000))  # type: ignore[arg-type]
