"""Prove that the resident waves can never finish."""

import numpy as np

from wavesmith.sim.arrays import Array
from wavesmith.sim.state.waves import Waves


class Watch:
    """Remembers every wave's state at one moment.

    While memory stays as it is, a wave that comes back to that state must do so for ever. If every wave has, or has
    stood at a barrier all the while, nothing is left that could change memory.
    """

    def __init__(self, waves: Waves) -> None:
        self._waves = waves
        self._pc = waves.pc.copy()
        self._files = [
            (file, {index: bits.copy() for index, bits in file.bits.items()}) for file in (waves.scalar, waves.vector)
        ]
        self._memories = (waves.memory, waves.lds, waves.scratch)
        for memory in self._memories:
            memory.changed = False
        self._moved = np.zeros(waves.count, np.bool_)
        self._cycled = np.zeros(waves.count, np.bool_)

    @property
    def spoiled(self) -> bool:
        return any(memory.changed for memory in self._memories)

    def observe(self, ran: Array) -> None:
        self._moved[ran] = True
        same = ran[(self._waves.pc[ran] == self._pc[ran]) & ~self._cycled[ran]]
        for file, before in self._files:
            for index, bits in file.bits.items():
                if not len(same):
                    return
                # A register that was not in use yet held zeros.
                same = same[(bits[same] == (before[index][same] if index in before else 0)).all(axis=1)]
        self._cycled[same] = True

    def proves_hang(self, free: Array) -> bool:
        stuck = self._cycled | (~self._moved & ~free)
        return not self.spoiled and bool(stuck[self._waves.live].all())
