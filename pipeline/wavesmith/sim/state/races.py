"""Which waves touched each part of LDS since the last barrier, and which loads are still on their way there."""

import math
from collections.abc import Iterator

import numpy as np

from wavesmith.sim.arrays import Array, first_true
from wavesmith.sim.faults import Kind
from wavesmith.sim.state.access import Access
from wavesmith.sim.state.barriers import Barriers

WIDEST_GRAIN = 16
_WAVE_BITS = 0xFFFFFFFF
_UNAWAITED_WRITE = "had not waited for its write of"
_CONFLICTS = {
    "read": ("wrote", "updated", _UNAWAITED_WRITE),
    "updated": ("wrote", "read"),
    "wrote": ("wrote", "updated", "read"),
    "loaded": ("wrote", "updated", "read"),
}
_IN_FLIGHT = "in flight"


class Races:
    """Keeps a record for each grain, which is as many bytes as every access so far has kept together."""

    def __init__(self, size: int, barriers: Barriers) -> None:
        self.ignored: tuple[str, ...] = ()
        self._size = size  # of one workgroup's LDS
        self._barriers = barriers
        self._grain = WIDEST_GRAIN
        # For each kind of use: barriers signalled before it << 32 | a bit for each wave that made it.
        # For a load in flight: its number in its wave's order << 32 | that wave's bit.
        # None needs clearing between workgroups, as a slot's barrier count never goes back.
        self._records: dict[str, Array] = {}

    def by_wave(self, access: Access) -> Iterator[Array]:
        """The requests of one wave from each workgroup at a time, so that each meets the others' records."""
        ranks = access.waves % self._barriers.waves_per_group
        for rank in np.flatnonzero(np.bincount(ranks)):
            yield np.flatnonzero(ranks == rank)

    def read(self, access: Access) -> None:
        grains = self._grains(access)
        self._check("read", access, grains, None)
        self._record_each("read", access, grains)

    def still_writing(self, access: Access) -> None:
        """Its waves have signalled a barrier without waiting for this write."""
        self._record_each(_UNAWAITED_WRITE, access, self._grains(access))

    def write(self, use: str, access: Access, changed_bytes: Array) -> None:
        """By one wave of each workgroup. Writing what LDS already holds harms nobody."""
        grains = self._grains(access)
        changes = changed_bytes.view(f"u{min(self._grain, 8)}") != 0
        if self._grain > 8:
            changes = changes[:, ::2] | changes[:, 1::2]
        self._check(use, access, grains, changes)
        if use == "updated":
            self._record(use, access.waves, grains)
        else:
            self._record("wrote", access.waves, grains, changes)

    def take_off(self, access: Access, numbers: Array) -> None:
        grains = self._grains(access)
        self._table(_IN_FLIGHT)[grains] = numbers[:, None] << 32 | self._own_bits(access.waves)

    def land(self, access: Access, numbers: Array) -> None:
        """Other waves need a barrier from here on, not from where the load was issued."""
        grains = self._grains(access)
        flights = self._table(_IN_FLIGHT)
        flights[grains[flights[grains] == numbers[:, None] << 32 | self._own_bits(access.waves)]] = 0
        for part in self.by_wave(access):
            self._record("wrote", access.waves[part], grains[part])

    def _table(self, use: str) -> Array:
        if use not in self._records:
            self._records[use] = np.zeros(self._barriers.workgroups * self._size // self._grain, np.int64)
        return self._records[use]

    def _grains(self, access: Access) -> Array:
        """A row for each request."""
        grain = math.gcd(self._grain, access.size, int(np.bitwise_or.reduce(access.addresses)))
        if grain < self._grain:
            self._records = {use: table.repeat(self._grain // grain) for use, table in self._records.items()}
            self._grain = grain
        starts = access.waves // self._barriers.waves_per_group * self._size + access.addresses
        grains: Array = (starts // grain)[:, None] + np.arange(access.size // grain)
        return grains

    def _own_bits(self, waves: Array) -> Array:
        bits: Array = (1 << np.arange(len(self._barriers.awaited)) % self._barriers.waves_per_group)[waves, None]
        return bits

    def _check(self, use: str, access: Access, grains: Array, changes: Array | None) -> None:
        if _IN_FLIGHT in self._records and (flights := self._records[_IN_FLIGHT][grains]).any():
            # A wave's own loads land in order.
            rivals = flights & _WAVE_BITS & (~self._own_bits(access.waves) if use == "loaded" else -1)
            rivals = rivals if changes is None else rivals * changes
            self._report("missing-wait", access, rivals, "has not waited for its load to LDS byte {}")
        unordered_from = (self._barriers.awaited << 32)[access.waves, None]
        for other in _CONFLICTS[use]:
            if other not in self._records:
                continue
            records = self._records[other][grains]
            racing = records >= unordered_from
            if not racing.any():
                continue
            own = self._own_bits(access.waves)
            if changes is not None:
                racing &= changes
            elif other == "wrote":
                racing &= records & own == 0  # or else this wave wrote the same value itself
            rivals = racing * (records & (_WAVE_BITS ^ own))
            if other == _UNAWAITED_WRITE:
                self._report("missing-wait", access, rivals, f"{other} LDS byte {{}} at the last barrier")
            else:
                self._report("lds-race", access, rivals, f"{other} LDS byte {{}}, with no barrier since")

    def _report(self, kind: Kind, access: Access, rivals: Array, deed: str) -> None:
        if kind not in self.ignored and rivals.any():
            request, grain = first_true(rivals)
            rival = int(rivals[request, grain]).bit_length() - 1
            byte = access.addresses[request] + grain * self._grain
            raise access.fault(request, kind, f"wave {rival} {deed.format(byte)}")

    def _record_each(self, use: str, access: Access, grains: Array) -> None:
        for part in self.by_wave(access):
            self._record(use, access.waves[part], grains[part])

    def _record(self, use: str, waves: Array, grains: Array, renewed: Array | None = None) -> None:
        table = self._table(use)
        records = table[grains]
        fresh = np.maximum(records, (self._barriers.signalled << 32)[waves, None])
        if renewed is not None:
            fresh = np.where(renewed, fresh, records)
        table[grains] = fresh | 1 << int(waves[0] % self._barriers.waves_per_group)
