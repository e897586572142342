"""The resident waves, and those among them that the current step acts on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from wavesmith.sim.arrays import Array, Lanes, first_true
from wavesmith.sim.counters import Counters
from wavesmith.sim.faults import Fault
from wavesmith.sim.state.access import Memory
from wavesmith.sim.state.banks import Banks
from wavesmith.sim.state.barriers import Barriers
from wavesmith.sim.state.lds import Lds
from wavesmith.sim.state.registers import EVERY_ROW, EXEC, RegisterFile, Rows, Value, scalar_name, vector_name
from wavesmith.sim.state.scratch import Scratch


@dataclass(frozen=True)
class Resources:
    """What one workgroup needs."""

    waves: int
    lanes: int
    lds_bytes: int
    lds_banks: Banks
    scratch_bytes: int  # for each thread
    follows_lds_waits: bool


def unpack_lanes(mask: Array) -> Array:
    """A column of 32 or 64-bit masks as a 0 or 1 for each lane."""
    return np.unpackbits(np.ascontiguousarray(mask).view(np.uint8), axis=1, bitorder="little")


def pack_lanes(flags: Array) -> Array:
    packed = np.packbits(flags, axis=None, bitorder="little")
    return packed.view(f"u{flags.shape[1] // 8}").reshape(-1, 1)


class Waves:
    def __init__(
        self, slots: int, needs: Resources, memory: Memory, counters: Counters, random: np.random.Generator
    ) -> None:
        self.count = slots * needs.waves
        self.per_group = needs.waves
        self.lanes = needs.lanes
        self.random = random
        self.scalar = RegisterFile(self.count, 1, scalar_name)
        self.vector = RegisterFile(self.count, self.lanes, vector_name)
        self.barriers = Barriers(slots, needs.waves)
        self.memory = memory
        self.lds = Lds(needs.lds_bytes, needs.lds_banks, self.barriers, counters, needs.follows_lds_waits)
        self.scratch = Scratch(needs.scratch_bytes, self.count, self.lanes, counters)
        self.pc = np.zeros(self.count, np.int64)  # positions in the kernel's instructions
        self.live = np.zeros(self.count, np.bool_)
        self._threads = np.arange(self.count * self.lanes).reshape(self.count, self.lanes)

        self.selected: Array = np.arange(self.count)
        self.rows: Rows = EVERY_ROW  # `selected` again, as a slice where it can be one
        self.active: Array | None = None  # the exec mask of the selected waves; None if it is full

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.selected), self.lanes

    @property
    def threads(self) -> Array:
        return self._threads[self.rows]

    def select(self, waves: Array) -> None:
        """`waves` is in rising order."""
        first, last = int(waves[0]), int(waves[-1])
        self.selected = waves
        if len(waves) == self.count:
            self.rows = EVERY_ROW
        else:
            self.rows = slice(first, last + 1) if last - first + 1 == len(waves) else waves
        self.reread_exec()

    def reread_exec(self) -> None:
        words = [self.scalar.read(EXEC + word, self.rows).bits for word in range(self.lanes // 32)]
        mask = np.concatenate(words, axis=1)
        self.active = None if mask.min() == 0xFFFFFFFF else unpack_lanes(mask).view(np.bool_)

    def spread(self, lanes: Lanes) -> Array:
        """With an element for every lane of every selected wave."""
        return lanes if lanes.shape == self.shape else np.broadcast_to(lanes, self.shape)

    def fill(self, slots: Array) -> None:
        """Select fresh waves for these workgroup slots, with nothing written."""
        waves = (slots[:, None] * self.per_group + np.arange(self.per_group)).ravel()
        self.select(waves)
        self.scalar.forget(self.rows)
        self.vector.forget(self.rows)
        self.scratch.forget(waves)
        self.lds.forget(slots)
        self.barriers.restart(waves)
        self.live[waves] = True

    def defined(self, value: Value, role: str, where: Array | None = None) -> Lanes:
        """The bits of a value that steers the kernel, and so must not be poison in the lanes `where`."""
        if value.poison is not None:
            poison = value.poison if where is None else np.where(where, value.poison, 0)
            if poison.any():
                row, lane = first_true(poison)
                detail = f"{role} depends on never-written {value.origin}"
                raise Fault("uninitialized", detail, int(self.selected[row]), lane if poison.shape[1] > 1 else None)
        return value.bits


Step = Callable[[Waves], None]
