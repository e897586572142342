"""Workgroup barriers, as two counts for each wave. `s_barrier` adds to both; gfx12 has an instruction for each."""

import numpy as np

from wavesmith.sim.arrays import Array


class Barriers:
    def __init__(self, workgroups: int, waves_per_group: int) -> None:
        self.workgroups = workgroups
        self.waves_per_group = waves_per_group
        self.signalled = np.zeros(workgroups * waves_per_group, np.int64)
        self.awaited = np.zeros(workgroups * waves_per_group, np.int64)

    def restart(self, waves: Array) -> None:
        """Count on from above every earlier value, so that all that came before is ordered before."""
        self.signalled[waves] = self.awaited[waves] = self.signalled.max() + 1

    def free(self, live: Array) -> Array:
        """The live waves that no barrier holds. A wave that has ended is not waited for."""
        signalled = np.where(live, self.signalled, np.iinfo(np.int64).max)
        slowest = signalled.reshape(self.workgroups, self.waves_per_group).min(axis=1)
        free: Array = live & (self.awaited <= slowest.repeat(self.waves_per_group))
        return free
