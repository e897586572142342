"""Each thread's private memory, where registers spill."""

import numpy as np

from wavesmith.sim.arrays import Array, gather, scatter
from wavesmith.sim.counters import Counters
from wavesmith.sim.state.access import Access
from wavesmith.sim.state.registers import Value


class Scratch:
    def __init__(self, size: int, waves: int, lanes: int, counters: Counters) -> None:
        self.changed = True
        self._size = size
        self._counters = counters
        self._data = np.zeros(waves * lanes * size, np.uint8)
        self._defined = np.zeros((waves, lanes * size), np.uint8)  # the complement of poison

    def forget(self, waves: Array) -> None:
        self._defined[waves] = 0

    def load(self, access: Access) -> Value:
        starts = self._starts(access)
        data = gather(self._data, starts, access.size)
        poison = ~gather(self._defined.ravel(), starts, access.size)
        return Value(data, poison, "scratch memory, or a register spilled there") if poison.any() else Value(data)

    def store(self, access: Access, data: Value) -> None:
        starts = self._starts(access)
        self.changed = self.changed or not np.array_equal(gather(self._data, starts, access.size), data.bits)
        scatter(self._data, starts, data.bits)
        scatter(self._defined.ravel(), starts, np.full_like(data.bits, 0xFF) if data.poison is None else ~data.poison)

    def _starts(self, access: Access) -> Array:
        access.check_within(self._size, "scratch")
        self._counters.scratch_bytes += len(access.addresses) * access.size
        starts: Array = access.threads * self._size + access.addresses
        return starts
