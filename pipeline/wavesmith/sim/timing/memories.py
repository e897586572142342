"""Memories for a trace. They note each access, check nothing, and leave the caller's arrays as they were."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from wavesmith.sim.arrays import Array, gather, scatter
from wavesmith.sim.counters import CACHE_LINE_BYTES
from wavesmith.sim.faults import Fault
from wavesmith.sim.state.access import Access
from wavesmith.sim.state.global_memory import GlobalMemory, host_bytes
from wavesmith.sim.state.registers import Value

Log = list[tuple[Access, bool]]  # and whether it reads


class TracedGlobal:
    def __init__(self, memory: GlobalMemory) -> None:
        self.changed, self.log = True, Log()
        self.touched: dict[int, int] = {}  # the sizes of the arrays that it has reached, by their addresses
        self._checked = memory
        self._overwritten: list[tuple[Array, Array, Array]] = []
        self._cleared: dict[int, Array] = {}  # what each array held, by its address

    def _note(self, access: Access, reading: bool) -> tuple[Array, Array] | None:
        """Gives memory and offsets into it, if one array holds the whole access.

        A GPU's allocator would start that array on a cache line, so the log has it there.
        """
        low, high = int(access.addresses.min()), int(access.addresses.max()) + access.size
        near = self._checked.near(low, high)
        for each in near if reading else ():
            if not each.region.initialized and each.footprint.start not in self.touched:
                # The launch that would have filled it was not run. Counters and flags start from zero.
                memory = host_bytes(each.footprint.start, each.footprint.end)
                self._cleared[each.footprint.start], memory[:] = memory.copy(), 0
        self.touched |= {each.footprint.start: each.footprint.size for each in near}
        shift = near[0].footprint.start % CACHE_LINE_BYTES if near else 0
        self.log.append((replace(access, addresses=access.addresses - shift), reading))
        for each in near:
            if each.footprint.start <= low and high <= each.footprint.end and (reading or each.region.writable):
                return host_bytes(low, high), access.addresses - low
        return None

    def load(self, access: Access) -> Value:
        if found := self._note(access, reading=True):
            return Value(gather(*found, access.size))
        with suppress(Fault):
            return Value(self._checked.load(access).bits)
        return Value(np.zeros((len(access.addresses), access.size), np.uint8))

    def store(self, access: Access, data: Value) -> None:
        if found := self._note(access, reading=False):
            self._overwritten.append((*found, old := gather(*found, access.size)))
            self.changed = self.changed or not np.array_equal(old, data.bits)
            scatter(*found, data.bits)

    def restore(self) -> None:
        while self._overwritten:
            scatter(*self._overwritten.pop())
        for start, held in self._cleared.items():
            host_bytes(start, start + len(held))[:] = held


class TracedLds:
    def __init__(self, size: int, workgroups: int, waves_per_group: int) -> None:
        self.changed, self.log = True, Log()
        self._size, self._waves_per_group = max(size, 16), waves_per_group
        self._data = np.zeros(workgroups * self._size, np.uint8)

    def forget(self, slots: Array) -> None:
        """No slot is used twice."""

    def _starts(self, access: Access) -> Array:
        within = np.minimum(access.addresses, self._size - access.size)
        return access.waves // self._waves_per_group * self._size + within  # type: ignore[no-any-return]

    def load(self, access: Access) -> Value:
        self.log.append((access, True))
        return Value(gather(self._data, self._starts(access), access.size))

    def store(self, access: Access, data: Value) -> None:
        self.log.append((access, False))
        self.start_load(access, data)

    def start_load(self, access: Access, data: Value) -> None:
        starts = self._starts(access)
        self.changed = self.changed or not np.array_equal(gather(self._data, starts, access.size), data.bits)
        scatter(self._data, starts, data.bits)
