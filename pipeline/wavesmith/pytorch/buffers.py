"""A compiled graph's variables, and the places in them that its work reads and writes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from wavesmith.pytorch.sizes import Size, size_of, tidy


@dataclass(eq=False)
class Buffer:
    """A variable. It has `sizes` if it is a tensor that kernels can address, and is opaque otherwise."""

    origin: Literal["input", "pytorch", "kernel", "table"]
    dtype: Any = None
    device: Any = None
    sizes: tuple[Size, ...] = ()
    strides: tuple[Size, ...] = ()
    base: "Buffer | None" = None  # the one whose memory it shares
    table: Any = None  # its tensor, if it is a constant

    @staticmethod
    def like(tensor: Any, origin: Any) -> "Buffer":
        sizes, strides = tuple(map(size_of, tensor.shape)), tuple(map(size_of, tensor.stride()))
        return Buffer(origin, tensor.dtype, tensor.device, sizes, strides)

    @property
    def memory(self) -> "Buffer":
        return self.base or self

    @property
    def whole(self) -> "View":
        return View(self, 0, self.sizes, self.strides)


def counting(length: int, device: Any) -> Buffer:
    """At least `length` of 0, 1, 2 and so on. Reading it makes an index like any other array."""
    return _counting(1 << (length - 1).bit_length(), device)


@cache
def _counting(length: int, device: Any) -> Buffer:
    with unset_fake_temporarily(), torch.inference_mode(False):
        table = torch.arange(length, device="cpu").to(device)  # a copy from the host waits, so any stream may read it
    return Buffer("table", table.dtype, device, (length,), (1,), table=table)


@dataclass(frozen=True)
class View:
    """A tensor. Its offset counts elements from the start of the buffer's own tensor."""

    buffer: Buffer
    offset: Size
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]

    def over(self, rank: int) -> "Access":
        """Broadcast to that many axes."""
        strides = [0 if size == 1 else stride for size, stride in zip(self.sizes, self.strides, strict=True)]
        return Access(self.buffer, self.offset, (*[0] * (rank - len(strides)), *strides))


class Axis(NamedTuple):
    """An axis of a new loop. Each step along it takes `step` steps along the old loop's axis `source`, if any."""

    size: Size
    source: int | None
    step: Size = 1


class Extra(NamedTuple):
    """An array's axis that is not among its kernel's: the one that `ids` index, or else a product's K."""

    size: Size
    stride: Size
    ids: "Access | None" = None
    replaces: int = 0  # K takes the place of the first factor's N, which is axis -1, and of the second's M


@dataclass(frozen=True)
class Access:
    """An element of a buffer for each point of a kernel's loop."""

    buffer: Buffer
    offset: Size
    strides: tuple[Size, ...]
    extra: Extra | None = None

    @property
    def ids(self) -> "Access | None":
        return self.extra.ids if self.extra else None

    @property
    def steps(self) -> tuple[Size, ...]:
        """Its strides, as if its indices counted up."""
        if not (self.extra and self.ids):
            return self.strides
        return tuple(
            own or (moves and self.extra.stride) for own, moves in zip(self.strides, self.ids.strides, strict=True)
        )

    def moved(self, axes: Sequence[Axis], starts: Sequence[Size] = ()) -> "Access":
        """In a new loop, whose first point is the old loop's `starts`."""
        offset = tidy(self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=False)))
        strides = tuple(0 if a.source is None or a.size == 1 else tidy(self.strides[a.source] * a.step) for a in axes)
        extra = self.extra._replace(ids=self.ids.moved(axes, starts)) if self.extra and self.ids else self.extra
        return replace(self, offset=offset, strides=strides, extra=extra)
