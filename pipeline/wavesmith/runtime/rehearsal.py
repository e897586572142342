"""Go through a call without launching it, to learn its launches and how much scratch they need.

What is noted can then be replayed on any buffers of the same alignment, with scratch from the caller's workspace.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from wavesmith.dtypes import DTYPES
from wavesmith.errors import DeviceError
from wavesmith.runtime.arrays import Borrowed, empty_on_host
from wavesmith.runtime.devices import Device
from wavesmith.runtime.executor import BoundPlan
from wavesmith.runtime.invocation import Invocation, Operand, Run
from wavesmith.runtime.views import ALIGNMENT, HOST, View

SCRATCH_ALIGNMENT = 256
_FAR_APART = 2**56  # between made-up addresses


@dataclass(frozen=True)
class Replay:
    """Each step is a run, its addresses as (buffer, bytes into it), and its scalars."""

    steps: tuple[tuple[Run, tuple[tuple[int, int], ...], Sequence[Any]], ...]
    scratch_bytes: int

    def run(self, addresses: Sequence[int], stream: int) -> None:
        """`addresses` are those of the arrays' first elements, and then the scratch's."""
        for run, places, scalars in self.steps:
            run([addresses[buffer] + shift for buffer, shift in places], scalars, stream)


class _StandIn(Device):
    def __init__(self, device: Device, arrays: Sequence[View]) -> None:
        self.name, self.target, self.launchers = device.name, device.target, device.launchers
        self._device = device
        self._scratch_address = (len(arrays) + 1) * _FAR_APART
        self._extents = [(view.address, max(view.span[1], 1)) for view in arrays]
        self._extents.append((self._scratch_address, _FAR_APART))
        self.steps: list[Any] = []
        self.scratch_bytes = 0

    def by_plan(self, plans: Sequence[BoundPlan], operands: Sequence[Operand]) -> Run:
        return self._noting(self._device.by_plan(plans, operands))

    def by_iree(self, invocations: Sequence[Invocation], operands: Sequence[Operand]) -> Run:
        return self._noting(self._device.by_iree(invocations, operands))

    def _noting(self, run: Run) -> Run:
        def note(addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
            self.steps.append((run, tuple(map(self._place, addresses)), tuple(scalars)))

        return note

    def _place(self, address: int) -> tuple[int, int]:
        for buffer, (start, length) in enumerate(self._extents):
            if start <= address < start + length:
                return buffer, address - start
        raise DeviceError("these views need a copy that cannot be made in a workspace; make them contiguous")

    @contextmanager
    def scratch(self, length: int, like: Any, stream: int) -> Iterator[int]:
        address = self._scratch_address + self.scratch_bytes
        self.scratch_bytes += length + -length % SCRATCH_ALIGNMENT
        yield address


def rehearse(call: Callable[[list[Borrowed], Device], object], views: Sequence[View], device: Device) -> Replay:
    """Obtains and loads the code of `call(arrays, device)`. Of each view's address only the alignment counts."""
    arrays = []
    for number, view in enumerate(views, 1):
        start, room = number * _FAR_APART, None
        if view.device == HOST:  # a family may look at a host array; pages that it leaves alone cost nothing
            room = empty_on_host(DTYPES["u8"], (view.span[1] + ALIGNMENT,))
            start = room.ctypes.data
        arrays.append(Borrowed(view.at(start + view.address % ALIGNMENT), room))
    stand_in = _StandIn(device, [array.view for array in arrays])
    call(arrays, stand_in)
    return Replay(tuple(stand_in.steps), stand_in.scratch_bytes)
