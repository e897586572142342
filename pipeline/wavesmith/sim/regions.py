"""The arrays that a kernel may touch, and which bytes belong to each."""

from dataclasses import dataclass, field

import numpy as np

from wavesmith.errors import ArgumentError
from wavesmith.sim.arrays import Array


@dataclass(frozen=True)
class Region:
    """An array in this process's memory."""

    name: str
    address: int  # of element 0
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    writable: bool = False
    must_write: bool = False  # every byte, by the end of the call
    initialized: bool = True  # if not, a byte must be written before it is read
    owner: object = field(default=None, compare=False, repr=False)  # keeps the memory alive

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.strides) or self.itemsize < 1 or any(size < 0 for size in self.shape):
            layout = f"shape {self.shape}, strides {self.strides} and {self.itemsize}-byte items"
            raise ArgumentError(f"region {self.name!r} cannot have {layout}")
        if self.must_write and not self.writable:
            raise ArgumentError(f"region {self.name!r} must be written, but is not writable")

    @classmethod
    def of(
        cls, name: str, array: Array, *, writable: bool = False, must_write: bool = False, initialized: bool = True
    ) -> "Region":
        if writable and not array.flags.writeable:
            raise ArgumentError(f"region {name!r} cannot be writable, as its array is read-only")
        layout = (array.ctypes.data, array.itemsize, array.shape, array.strides)
        return cls(name, *layout, writable, must_write, initialized, owner=array)

    @classmethod
    def allocation(cls, name: str, address: int, size: int) -> "Region":
        """A block from an allocator: a kernel may do anything with it, and need do nothing."""
        return cls(name, address, 1, (size,), (1,), writable=True)


class Footprint:
    """The bytes of a region that is not empty, as equal runs. They are numbered from 0 in address order."""

    def __init__(self, region: Region) -> None:
        axes = list(zip(region.strides, region.shape, strict=True))
        self.start = region.address + sum(stride * (count - 1) for stride, count in axes if stride < 0)
        self.run = extent = region.itemsize
        self._axes: list[tuple[int, int]] = []  # (stride, count) of the runs, innermost first
        nested = True
        for stride, count in sorted((abs(stride), count) for stride, count in axes if count > 1):
            if stride <= self.run and not self._axes:
                self.run += stride * (count - 1)
            else:
                nested &= stride >= extent
                self._axes.append((stride, count))
            extent += stride * (count - 1)
        self.end = self.start + extent
        self.dense = not self._axes
        self.size = self.run * int(np.prod([count for _, count in self._axes], dtype=np.int64))
        # Axes that interleave have no closed form. Only as_strided and its kin make them.
        self._listed = None if nested else self._list_bytes()
        if self._listed is not None:
            self.size = len(self._listed)

    def _list_bytes(self) -> Array:
        offsets: Array = np.arange(self.run)
        for stride, count in self._axes:
            offsets = np.unique(offsets[:, None] + stride * np.arange(count))
        return offsets

    def locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        """Whether one run holds all `size` bytes at each address, and if so the number of the first."""
        offsets = addresses - self.start
        inside = (offsets >= 0) & (offsets <= self.end - self.start - size)
        if self._listed is not None:
            numbers = np.searchsorted(self._listed, offsets)
            inside &= self._listed.take(numbers, mode="clip") == offsets
            inside &= np.searchsorted(self._listed, offsets + size) == numbers + size
            return inside, numbers
        runs: Array | int = 0
        for stride, count in reversed(self._axes):
            index = offsets // stride
            offsets = offsets - index * stride
            inside &= index < count
            runs = runs * count + index
        return inside & (offsets <= self.run - size), runs * self.run + offsets

    def address_of(self, number: int) -> int:
        if self._listed is not None:
            return self.start + int(self._listed[number])
        runs, offset = divmod(number, self.run)
        for stride, count in self._axes:
            runs, index = divmod(runs, count)
            offset += index * stride
        return self.start + offset
