"""LDS, with a record for each byte of the waves that touched it since the last barrier."""

from collections.abc import Iterator

import numpy as np

from wavesmith.sim.arrays import Array, first_true, gather, scatter
from wavesmith.sim.counters import Counters
from wavesmith.sim.state.access import Access
from wavesmith.sim.state.barriers import Barriers
from wavesmith.sim.state.registers import Value

BYTES_PER_LDS_BYTE = 26  # data, poison and three records
_WAVE_BITS = 0xFFFFFFFF
_CONFLICTS = {"read": ("wrote", "updated"), "updated": ("wrote", "read"), "wrote": ("wrote", "updated", "read")}


class Lds:
    def __init__(self, size: int, banks: int, barriers: Barriers, counters: Counters) -> None:
        self.changed = True
        self._size = size
        self._banks = banks
        self._barriers = barriers
        self._counters = counters
        self._data = np.zeros(barriers.workgroups * size, np.uint8)
        self._defined = np.zeros(barriers.workgroups * size, np.uint8)  # the complement of poison
        # For each kind of use: barriers signalled before it << 32 | a bit for each wave that made it.
        self._records: dict[str, Array] = {}

    def forget(self, slots: Array) -> None:
        # Records need no clearing, as a slot's barrier count never goes back.
        self._defined.reshape(self._barriers.workgroups, self._size)[slots] = 0

    def load(self, access: Access) -> Value:
        starts = self._starts(access)
        if not access.atomic:
            self._count(access)
            for part in self._by_wave(access):
                self._use("read", access.subset(part), starts[part], None)
        data = gather(self._data, starts, access.size)
        poison = ~gather(self._defined, starts, access.size)
        return Value(data, poison, "LDS") if poison.any() else Value(data)

    def store(self, access: Access, data: Value) -> None:
        starts = self._starts(access)
        self._count(access)
        defined = np.full_like(data.bits, 0xFF) if data.poison is None else ~data.poison
        for part in self._by_wave(access):
            changes = gather(self._data, starts[part], access.size) != data.bits[part]
            changes |= gather(self._defined, starts[part], access.size) != defined[part]
            self.changed = self.changed or bool(changes.any())
            self._use("updated" if access.atomic else "wrote", access.subset(part), starts[part], changes)
            scatter(self._data, starts[part], data.bits[part])
            scatter(self._defined, starts[part], defined[part])

    def _starts(self, access: Access) -> Array:
        access.check_within(self._size, "LDS")
        starts: Array = access.waves // self._barriers.waves_per_group * self._size + access.addresses
        return starts

    def _by_wave(self, access: Access) -> Iterator[Array]:
        """The requests of one wave from each workgroup at a time, so that each meets the others' records."""
        ranks = access.waves % self._barriers.waves_per_group
        for rank in np.flatnonzero(np.bincount(ranks)):
            yield np.flatnonzero(ranks == rank)

    def _use(self, use: str, access: Access, starts: Array, changes: Array | None) -> None:
        """Check a use against earlier ones, and record it. Writing what a byte already holds harms nobody."""
        waves = access.waves
        own = 1 << int(waves[0] % self._barriers.waves_per_group)
        unordered_from = self._barriers.awaited[waves, None] << 32
        for other in _CONFLICTS[use]:
            if other not in self._records:
                continue
            records = gather(self._records[other], starts, access.size)
            racing = (records >= unordered_from) & (records & (_WAVE_BITS ^ own) != 0)
            if changes is not None:
                racing &= changes
            elif other == "wrote":
                racing &= records & own == 0  # or else this wave wrote the same value itself
            if racing.any():
                request, byte = first_true(racing)
                rival = (int(records[request, byte]) & (_WAVE_BITS ^ own)).bit_length() - 1
                detail = f"wave {rival} {other} LDS byte {access.addresses[request] + byte}, with no barrier since"
                raise access.fault(request, "lds-race", detail)
        if use not in self._records:
            self._records[use] = np.zeros(len(self._data), np.int64)
        records = gather(self._records[use], starts, access.size)
        fresh = np.maximum(records, self._barriers.signalled[waves, None] << 32)
        if use == "wrote" and changes is not None:
            fresh = np.where(changes, fresh, records)
        scatter(self._records[use], starts, fresh | own)

    def _count(self, access: Access) -> None:
        """Neighbouring lanes share a pass, as many as fill the banks. A bank gives one dword a pass."""
        dwords = -(-access.size // 4)
        together = min(access.lanes, self._banks >> (dwords - 1).bit_length())
        requested = (access.threads // together << 20 | access.addresses >> 2)[:, None] + np.arange(dwords)
        ordered = np.sort(requested, axis=None)
        distinct = ordered[np.diff(ordered, prepend=-1) != 0]
        group = np.cumsum(np.diff(distinct >> 20, prepend=distinct[0] >> 20) != 0)
        groups = int(group[-1]) + 1
        per_bank = np.bincount(group * self._banks + distinct % self._banks, minlength=groups * self._banks)
        passes = int(per_bank.reshape(groups, self._banks).max(axis=1).sum())
        self._counters.lds_bytes += len(access.addresses) * access.size
        self._counters.lds_passes += passes
        self._counters.lds_bank_conflicts += passes - groups
