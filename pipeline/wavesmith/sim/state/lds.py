"""The LDS of every resident workgroup."""

import numpy as np

from wavesmith.sim.arrays import Array, gather, scatter
from wavesmith.sim.counters import Counters
from wavesmith.sim.state.access import Access
from wavesmith.sim.state.banks import Banks
from wavesmith.sim.state.barriers import Barriers
from wavesmith.sim.state.outstanding import Outstanding
from wavesmith.sim.state.races import WIDEST_GRAIN, Races
from wavesmith.sim.state.registers import Value

BYTES_PER_LDS_BYTE = 26  # data, poison and three records, if a kernel uses single bytes


class Lds:
    def __init__(self, size: int, banks: Banks, barriers: Barriers, counters: Counters, follows_waits: bool) -> None:
        self.changed = True
        self._size = size
        self._stride = size + -size % WIDEST_GRAIN
        self._banks = banks
        self._barriers = barriers
        self._counters = counters
        self._data = np.zeros(barriers.workgroups * self._stride, np.uint8)
        self._defined = np.zeros(barriers.workgroups * self._stride, np.uint8)  # the complement of poison
        self.races = Races(self._stride, barriers)
        self._follows_waits = follows_waits
        self.loads_issued, self.lds_issued = np.zeros((2, len(barriers.awaited)), np.int64)
        self._loads, self._writes = Outstanding(self.loads_issued), Outstanding(self.lds_issued)

    def forget(self, slots: Array) -> None:
        self._defined.reshape(self._barriers.workgroups, self._stride)[slots] = 0

    def load(self, access: Access) -> Value:
        starts = self._starts(access)
        if not access.atomic:
            self._count(access, reading=True)
            self.races.read(access)
        data = gather(self._data, starts, access.size)
        poison = ~gather(self._defined, starts, access.size)
        return Value(data, poison, "LDS") if poison.any() else Value(data)

    def store(self, access: Access, data: Value) -> None:
        self._write("updated" if access.atomic else "wrote", access, data)
        self._count(access, reading=False)
        if self._follows_waits:
            self._writes.add(access)

    def start_load(self, access: Access, data: Value) -> None:
        """The data is put in place now, but to touch it before a wait covers the load is a fault."""
        self._write("loaded", access, data)
        self.races.take_off(access, self._loads.add(access))
        self._counters.lds_bytes += len(access.addresses) * access.size

    def finish_loads(self, waves: Array, left: int) -> None:
        for access, numbers in self._loads.wait(waves, left):
            self.races.land(access, numbers)

    def finish_writes(self, waves: Array, left: int) -> None:
        self._writes.wait(waves, left)

    def pass_barrier(self, waves: Array) -> None:
        for access in self._writes.of(waves):
            self.races.still_writing(access)

    def _write(self, use: str, access: Access, data: Value) -> None:
        starts = self._starts(access)
        defined = np.full_like(data.bits, 0xFF) if data.poison is None else ~data.poison
        for part in self.races.by_wave(access):
            new_bits, new_defined = data.bits.take(part, axis=0), defined.take(part, axis=0)
            changes = gather(self._data, starts[part], access.size) != new_bits
            changes |= gather(self._defined, starts[part], access.size) != new_defined
            self.changed = self.changed or bool(changes.any())
            self.races.write(use, access.subset(part), changes)
            scatter(self._data, starts[part], new_bits)
            scatter(self._defined, starts[part], new_defined)

    def _starts(self, access: Access) -> Array:
        access.check_within(self._size, "LDS")
        starts: Array = access.waves // self._barriers.waves_per_group * self._stride + access.addresses
        return starts

    def _count(self, access: Access, reading: bool) -> None:
        passes, conflicts = self._banks.passes(access, reading)
        self._counters.lds_bytes += len(access.addresses) * access.size
        self._counters.lds_passes += passes
        self._counters.lds_bank_conflicts += conflicts
