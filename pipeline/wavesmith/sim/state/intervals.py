"""A set of integers whose memory grows with its number of gaps, not with its range."""

import numpy as np

from wavesmith.sim.arrays import Array

_MERGE_AFTER = 1 << 18


def _joined(starts: Array, ends: Array, apart: Array) -> tuple[Array, Array]:
    breaks = np.flatnonzero(apart)
    return np.concatenate([starts[:1], starts[breaks + 1]]), np.concatenate([ends[breaks], ends[-1:]])


class IntervalSet:
    def __init__(self) -> None:
        # An empty interval at 0 gives every query something at or before it.
        self._starts: list[Array] = [np.zeros(1, np.int64)]
        self._ends: list[Array] = [np.zeros(1, np.int64)]
        self._unmerged = 0

    def add(self, starts: Array, size: int) -> None:
        if not len(starts):
            return
        ends = starts + size
        starts, ends = _joined(starts, ends, starts[1:] != ends[:-1])
        self._starts.append(starts)
        self._ends.append(ends)
        self._unmerged += len(starts) + 16  # an array's own overhead
        if self._unmerged > max(_MERGE_AFTER, len(self._starts[0])):
            self._merged()

    def _merged(self) -> tuple[Array, Array]:
        if self._unmerged:
            # A union does not depend on which end belongs to which start.
            starts = np.sort(np.concatenate(self._starts))
            ends = np.sort(np.concatenate(self._ends))
            starts, ends = _joined(starts, ends, starts[1:] > ends[:-1])
            self._starts, self._ends, self._unmerged = [starts], [ends], 0
        return self._starts[0], self._ends[0]

    def covers(self, starts: Array, size: int) -> Array:
        known_starts, known_ends = self._merged()
        covered: Array = starts + size <= known_ends[np.searchsorted(known_starts, starts, side="right") - 1]
        return covered

    def first_missing(self) -> int:
        return int(self._merged()[1][0])

    def __len__(self) -> int:
        starts, ends = self._merged()
        return int((ends - starts).sum())
