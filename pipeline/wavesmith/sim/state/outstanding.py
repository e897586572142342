"""Memory instructions that are under way. A wave's finish in order, and s_waitcnt says how many may be left."""

import numpy as np

from wavesmith.sim.arrays import Array
from wavesmith.sim.state.access import Access


class Outstanding:
    """One of the counters that s_waitcnt names, with the accesses whose end matters."""

    def __init__(self, issued: Array) -> None:
        self.issued = issued  # by each wave so far
        self._entries: list[tuple[Access, Array]] = []  # with each request's number in its wave's order

    def add(self, access: Access) -> Array:
        """Part of the instruction that its waves issued last."""
        numbers: Array = self.issued[access.waves]
        self._entries.append((access, numbers))
        return numbers

    def wait(self, waves: Array, left: int) -> list[tuple[Access, Array]]:
        """Take out what is certain to have finished."""
        if not self._entries:
            return []
        limits = np.full_like(self.issued, -1)
        limits[waves] = self.issued[waves] - left
        entries, self._entries, finished = self._entries, [], []
        for access, numbers in entries:
            done = numbers <= limits[access.waves]
            if done.all():
                finished.append((access, numbers))
            elif done.any():
                finished.append((access.subset(done), numbers[done]))
                self._entries.append((access.subset(~done), numbers[~done]))
            else:
                self._entries.append((access, numbers))
        return finished

    def of(self, waves: Array) -> list[Access]:
        chosen = np.zeros(len(self.issued), np.bool_)
        chosen[waves] = True
        parts = (access.subset(chosen[access.waves]) for access, _ in self._entries)
        return [part for part in parts if len(part.addresses)]
