"""Run the workgroups that share one L2 cache, and note what each wave of the first does and what that moves.

Matrix instructions are left out. After a loop's first few turns only the instructions that steer it run.
"""

from collections import OrderedDict
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

import numpy as np

from wavesmith.isa.main_loop import matrix_instructions
from wavesmith.sim.arrays import Array
from wavesmith.sim.counters import CACHE_LINE_BYTES, Counters
from wavesmith.sim.dispatch import Dispatch
from wavesmith.sim.faults import Fault, SimulationError
from wavesmith.sim.options import Options
from wavesmith.sim.program import Block
from wavesmith.sim.scheduler import Scheduler
from wavesmith.sim.state.access import Access
from wavesmith.sim.state.global_memory import GlobalMemory
from wavesmith.sim.state.waves import Step
from wavesmith.sim.timing.loops import Loop, loops_of, steering
from wavesmith.sim.timing.machine import Machine
from wavesmith.sim.timing.memories import TracedGlobal, TracedLds

_MOST_THREADS = 16384
_SPREAD = 4  # workgroups from all over the grid, which show whether all do as much


class Traffic(NamedTuple):
    """Of one wave's instruction."""

    lds_passes: float = 0
    requested: float = 0  # bytes, as are the last two
    lines: float = 0
    past_l1: float = 0
    past_l2: float = 0


class Visit(NamedTuple):
    block: range
    traffic: dict[int, Traffic]  # by position
    weight: float  # how many such visits it stands for


@dataclass(frozen=True)
class Trace:
    waves: list[list[Visit]]
    mean_work: float  # of the launch's workgroups, as a share of this one's
    most_work: float
    footprint: int  # the bytes of the arrays that it touches


@dataclass
class _Run:
    """One wave's time in a loop."""

    loop: Loop
    turns: int = 0


@dataclass
class _Path:
    runs: dict[Loop, _Run] = field(default_factory=dict)
    visits: list[tuple[Block, dict[int, Traffic], list[tuple[_Run, int]]]] = field(default_factory=list)

    def weighted(self) -> list[Visit]:
        return [
            Visit(range(block.start, block.end), traffic, prod(run.loop.weight(n, run.turns) for run, n in within))
            for block, traffic, within in self.visits
        ]


def _distinct(numbers: Array) -> list[int]:
    """Less the repeats among neighbours, which are most."""
    return numbers[np.diff(numbers, prepend=-1) != 0].tolist()  # type: ignore[no-any-return]


class _Tracer(Scheduler):
    def __init__(
        self, dispatch: Dispatch, order: list[int], sharing: int, memory: TracedGlobal, machine: Machine
    ) -> None:
        """The first `sharing` workgroups share an L2 cache."""
        random = np.random.default_rng(0)
        super().__init__(dispatch, np.array(order), memory, Counters(), Options(), random, slots=len(order))
        waves = self._waves
        self._memory, self._lds = memory, TracedLds(dispatch.needs.lds_bytes, len(order), waves.per_group)
        waves.lds = self._lds  # type: ignore[assignment]
        waves.scalar.assume_written()
        waves.vector.assume_written()
        residents, self._sharing_waves = machine.residents(dispatch), sharing * waves.per_group
        self._l1_lines = machine.constants.l1_bytes * machine.unit_size // residents // CACHE_LINE_BYTES
        self._in_l1, self._in_l2 = OrderedDict[int, None](), set[int]()
        self._passes: dict[object, int] = {}
        self._loops = loops_of(self._program, residents > 1)
        self._turns = {loop: np.zeros(waves.count, np.int64) for loop in self._loops}
        self._steering: dict[Loop, set[int]] = {}
        self._steps: dict[tuple[int, bool], list[tuple[int, Step]]] = {}
        self.paths = [_Path() for _ in range(waves.per_group)]
        self.work = np.zeros(waves.count)

    def _steps_of(self, block: Block, outer: Loop | None) -> list[tuple[int, Step]]:
        """With an `outer` loop, only those that steer it."""
        if (key := (block.start, outer is None)) not in self._steps:
            if outer and outer not in self._steering:
                self._steering[outer] = steering(self._program, self._loops, outer)
            self._steps[key] = [
                (position, self._program.steps[position])
                for position in range(block.start, block.end)
                if (not outer or position in self._steering[outer])
                and not matrix_instructions([self._program.kernel.instructions[position]])
            ]
        return self._steps[key]

    def _count_turn(self, loop: Loop, chosen: Array, watched: list[int]) -> None:
        self._turns[loop][chosen] += 1
        for inner in (each for each in self._loops if each.positions < loop.positions):
            self._turns[inner][chosen] = 0
        for wave in watched:
            if self._turns[loop][wave] == 1:
                self.paths[wave].runs[loop] = _Run(loop)
            self.paths[wave].runs[loop].turns += 1

    def _run_steps(self, block: Block, chosen: Array) -> int:
        around = [loop for loop in self._loops if block.start in loop.positions]
        watched = chosen[chosen < self._waves.per_group].tolist()
        is_played = np.ones(len(chosen), np.bool_)
        for loop in around:
            if loop.head == block.start:
                self._count_turn(loop, chosen, watched)
            is_played &= self._turns[loop][chosen] <= loop.kept
        watched, traffic = [wave for wave, played in zip(watched, is_played, strict=False) if played], {}
        steps = self._steps_of(block, None if is_played.any() else around[0])
        for position, step in steps:
            try:
                step(self._waves)
            except Fault as fault:
                raise self._error(fault, self._program.kernel.instructions[position]) from None
            if self._memory.log or self._lds.log:
                traffic[position] = self._traffic(len(watched), int((chosen < self._sharing_waves).sum()))
        for wave in watched:
            runs = [self.paths[wave].runs[loop] for loop in around if loop in self.paths[wave].runs]
            self.paths[wave].visits.append((block, traffic, [(run, run.turns - 1) for run in runs]))
        self.work[chosen] += block.end - block.start
        return len(steps)

    def _watched_part(self, access: Access) -> Access:
        end = np.searchsorted(access.threads, self._waves.per_group * access.lanes)
        return replace(access, addresses=access.addresses[:end], threads=access.threads[:end])

    def _traffic(self, watched: int, sharing: int) -> Traffic:
        """What the memories have noted, shared out among that many waves."""
        passes = requested = lines = past_l1 = past_l2 = 0.0
        for access, reading in self._lds.log if watched else ():
            if len((own := self._watched_part(access)).addresses):
                key = own.addresses.tobytes(), own.threads.tobytes(), own.size, own.paired, reading
                if key not in self._passes:
                    self._passes[key] = self._dispatch.needs.lds_banks.passes(own, reading)[0]
                passes += self._passes[key] / watched
        for access, reading in self._memory.log:
            own, numbers = self._watched_part(access), access.addresses // CACHE_LINE_BYTES
            known = len(self._in_l2)
            self._in_l2.update(
                _distinct(numbers[: np.searchsorted(access.threads, self._sharing_waves * access.lanes)])
            )
            past_l2 += (len(self._in_l2) - known) * CACHE_LINE_BYTES / max(sharing, 1)
            if watched and access.lanes > 1:
                pairs = set(zip(own.waves.tolist(), numbers[: len(own.addresses)].tolist(), strict=True))
                requested += len(own.addresses) * access.size / watched
                lines += len(pairs) / watched
                missed = self._l1_misses([number for _, number in pairs]) * CACHE_LINE_BYTES
                past_l1 += (missed if reading else len(own.addresses) * access.size) / watched
        self._lds.log.clear()
        self._memory.log.clear()
        return Traffic(passes, requested, lines, past_l1, past_l2)

    def _l1_misses(self, lines: list[int]) -> int:
        before = len(self._in_l1)
        for line in lines:
            self._in_l1[line] = None
            self._in_l1.move_to_end(line)
        misses = len(self._in_l1) - before
        while len(self._in_l1) > self._l1_lines:
            self._in_l1.popitem(last=False)
        return misses


def _trace(dispatch: Dispatch, memory: GlobalMemory, together: range, others: list[int], machine: Machine) -> Trace:
    traced = TracedGlobal(memory)
    tracer = _Tracer(dispatch, [*together, *others], len(together), traced, machine)
    try:
        tracer.run()
    finally:
        traced.restore()
    work = tracer.work.reshape(-1, dispatch.needs.waves).sum(axis=1)
    mean = (work[len(together) :] if others else work).mean() / work[0]
    paths = [path.weighted() for path in tracer.paths]
    return Trace(paths, float(mean), float(work.max() / work[0]), sum(traced.touched.values()))


def trace(dispatch: Dispatch, memory: GlobalMemory, machine: Machine) -> Trace:
    """Workgroups are dealt to the dies in turn. Those traced are one die's, from the middle round of the launch."""
    total, residents = dispatch.workgroups, machine.residents(dispatch)
    at_once, most = machine.units * residents, max(1, _MOST_THREADS // (dispatch.needs.waves * dispatch.needs.lanes))
    start = (total - 1) // at_once // 2 * at_once
    together = range(start, min(total, start + at_once), machine.dies)[:most]
    # An odd number of gaps also spreads them evenly along each axis of a grid whose sides are powers of two.
    spread = {part * total // (_SPREAD + 1) for part in range(1, _SPREAD + 1)}
    try:
        return _trace(dispatch, memory, together, sorted(spread - set(together)), machine)
    except SimulationError as error:
        if error.kind != "hang":
            raise
    # They waited for others. Such a kernel must let the first ones finish by themselves.
    return _trace(dispatch, memory, range(min(total, most)), [], machine)
