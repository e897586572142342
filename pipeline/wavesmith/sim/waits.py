"""Find a use of a register that a load may not have filled yet.

What a wave has unfinished follows from its path alone. So each pair of a state and a block is worked out once, and
from then on costs a lookup.
"""

import threading
from functools import reduce
from operator import or_
from typing import NamedTuple

from wavesmith.isa.assembly import GfxKernel
from wavesmith.sim.effects import effects_of, first_name
from wavesmith.sim.wait_counters import Counted, capacity, counted_by, limits_of, spelled


class _Unfinished(NamedTuple):
    position: int
    counted: Counted
    fills: int  # halves of registers


_State = tuple[_Unfinished, ...]  # the oldest first


class MissingWait(Exception):
    def __init__(self, position: int, detail: str) -> None:
        self.position, self.detail = position, detail


def _left_by(state: _State, counter: str, limit: int, is_wait: bool = True) -> _State:
    """Those in order have finished, bar the latest `limit`. The others may hold any of those places."""
    kept, later = [], 0
    for each in reversed(state):
        is_own = each.counted.counter == counter
        later += is_own and each.counted.in_order
        if not is_own or (later <= limit if each.counted.in_order else limit or not is_wait):
            kept.append(each)
    return tuple(reversed(kept))


def _essential(state: _State) -> _State:
    """An instruction that fills nothing matters only behind one that does. Without the rest, loops repeat a state."""
    kept, filling = [], set()
    for each in state:
        if each.fills:
            filling.add(each.counted)
        if each.fills or (each.counted in filling and each.counted.in_order):
            kept.append(each)
    return tuple(kept)


class Waits:
    """States are numbered, and a wave starts in state 0."""

    def __init__(self, kernel: GfxKernel, major: int) -> None:
        self._instructions, self._major = kernel.instructions, major
        self._flat_reaches_lds = any("src_shared_base" in each.operands for each in kernel.instructions)
        self._states: list[_State] = [()]
        self._numbers: dict[_State, int] = {(): 0}
        self._known: dict[tuple[int, int], int] = {}
        self._lock = threading.Lock()

    def after(self, number: int, start: int, end: int) -> int:
        """Raises MissingWait."""
        if (number, start) not in self._known:
            state = self._follow(self._states[number], start, end)
            with self._lock:
                if self._numbers.setdefault(state, len(self._states)) == len(self._states):
                    self._states.append(state)
            self._known[number, start] = self._numbers[state]
        return self._known[number, start]

    def _follow(self, state: _State, start: int, end: int) -> _State:
        unfilled = reduce(or_, (each.fills for each in state), 0)
        for position in range(start, end):
            instruction = self._instructions[position]
            counters = counted_by(instruction, self._major, self._flat_reaches_lds)
            if limits := limits_of(instruction, self._major):
                for counter, limit in limits.items():
                    state = _left_by(state, counter, limit)
                unfilled = reduce(or_, (each.fills for each in state), 0)
            elif unfilled or counters:
                reads, writes = effects_of(instruction)
                if (reads | writes) & unfilled:
                    self._check(state, position, reads, writes, counters)
                state += tuple(_Unfinished(position, counted, writes) for counted in counters)
                unfilled |= writes * bool(counters)
        for counter in {each.counted.counter for each in state}:
            state = _left_by(state, counter, capacity(counter, self._major), is_wait=False)
        return _essential(state)

    def _check(self, state: _State, position: int, reads: int, writes: int, counters: tuple[Counted, ...]) -> None:
        for index, (earlier, (counter, in_order), fills) in enumerate(state):
            # On gfx12 loads count in order, but may write their registers in any.
            follows = in_order and (counter, True) in counters and (self._major < 12 or counter != "load")
            if clash := fills & (reads if follows else reads | writes):
                later = sum(each.counted == (counter, True) for each in state[index + 1 :]) * in_order
                if later < capacity(counter, self._major):
                    load, verb = self._instructions[earlier], "read" if clash & reads else "written"
                    raise MissingWait(
                        position,
                        f"{first_name(clash)} is {verb} while the {load.mnemonic} at {load.place} may not have filled"
                        f" it; wait until {spelled(counter, self._major)} is {later}",
                    )
