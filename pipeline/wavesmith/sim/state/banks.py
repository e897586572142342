"""The passes that an LDS instruction makes through the banks. docs/simulator.md gives the sources."""

import functools
from dataclasses import dataclass

import numpy as np

from wavesmith.sim.arrays import Array
from wavesmith.sim.state.access import Access

_NARROW = 32  # banks, for a write or a pair of addresses
_INACTIVE = -64
# The phases of a wide read, as the runs of four lanes that each takes from a half-wave.
_WIDE_READ_QUADS = {32: ((0, 5), (1, 4), (2, 7), (3, 6)), 64: ((0, 3, 5, 6), (1, 2, 4, 7))}


@functools.cache
def _phases(lanes: int, banks: int, dwords: int, scattered: bool) -> Array:
    """A row for each set of lanes that share a pass if their banks differ."""
    if scattered:
        return np.arange(lanes).reshape(-1, 8, 4)[:, _WIDE_READ_QUADS[banks]].reshape(-1, banks // 4)
    return np.arange(lanes).reshape(-1, banks >> (dwords - 1).bit_length())


def _patterns(access: Access) -> tuple[Array, Array]:
    """Each distinct row of a wave's dword addresses, and how many waves have it."""
    table = np.full((int(access.waves.max()) + 1, access.lanes), _INACTIVE, np.int32)
    table.ravel()[access.threads] = access.addresses >> 2
    rows, counts = np.unique(table.view(np.dtype((np.void, 4 * access.lanes))), return_counts=True)
    return rows.view(np.int32).reshape(-1, access.lanes), counts


@dataclass(frozen=True)
class Banks:
    count: int
    scatters_wide_reads: bool

    def passes(self, access: Access, reading: bool) -> tuple[int, int]:
        """All passes, and those that conflicts cause. A bank gives one dword a pass, to any number of lanes."""
        dwords = -(-access.size // 4)
        banks = self.count if reading and dwords != 3 and not access.paired else _NARROW
        phases = _phases(access.lanes, banks, dwords, reading and dwords > 2 and self.scatters_wide_reads)
        patterns, waves = _patterns(access)
        asked = (patterns[:, phases, None] + np.arange(dwords, dtype=np.int32)).reshape(-1, phases.shape[1] * dwords)
        asked.sort(axis=1)
        distinct = (np.diff(asked, axis=1, prepend=-1) != 0) & (asked >= 0)
        places = np.arange(len(asked))[:, None] * banks + asked % banks
        by_bank = np.bincount(places[distinct], minlength=len(asked) * banks).reshape(len(patterns), -1, banks)
        passes = by_bank.max(axis=2)
        totals = passes.sum(axis=1)
        if dwords == 4 and (misaligned := (patterns & 3).any(axis=1)).any():  # then lanes go one at a time
            totals = np.where(misaligned, (patterns >= 0).sum(axis=1), totals)
        total = int(totals @ waves)
        return total, total - int(np.count_nonzero(passes, axis=1) @ waves)
