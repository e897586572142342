"""Decide which workgroups are resident and which waves run next."""

from collections import Counter

import numpy as np

from wavesmith.isa.assembly import Instruction
from wavesmith.sim.arrays import Array
from wavesmith.sim.counters import Counters
from wavesmith.sim.dispatch import Dispatch
from wavesmith.sim.faults import Fault, SimulationError
from wavesmith.sim.hangs import Watch
from wavesmith.sim.options import Options
from wavesmith.sim.program import Block
from wavesmith.sim.state.access import Memory
from wavesmith.sim.state.lds import BYTES_PER_LDS_BYTE
from wavesmith.sim.state.waves import Resources, Waves
from wavesmith.sim.waits import MissingWait

_FAST_THREADS = 1 << 16  # enough to hide NumPy's cost for each call, few enough to stay in cache
_MEMORY_BUDGET = 200 << 20  # for LDS and scratch
_LOOPS_PER_ROUND = 8
_MOST_BLOCKS_PER_ROUND = 12
_FIRST_WATCH = 2  # rounds after a workgroup last started or ended
_IDLE = np.iinfo(np.int64).max


def _fast_residency(needs: Resources) -> int:
    threads = needs.waves * needs.lanes
    memory = needs.lds_bytes * BYTES_PER_LDS_BYTE + 2 * needs.scratch_bytes * threads
    return max(1, min(_FAST_THREADS // threads, _MEMORY_BUDGET // max(memory, 1)))


def start_order(total: int, options: Options, random: np.random.Generator) -> range | Array:
    order: range | Array = range(total)
    if options.workgroups is not None:
        order = np.array(sorted({index % total for index in options.workgroups if -total <= index < total}), np.int64)
    if options.order == "shuffled":
        return random.permutation(total if isinstance(order, range) else order)
    return order[::-1] if options.order == "reversed" else order


class Scheduler:
    """Runs a launch in rounds. Each round gives every wave a turn, so none can starve another by spinning."""

    def __init__(
        self,
        dispatch: Dispatch,
        order: range | Array,
        memory: Memory,
        counters: Counters,
        options: Options,
        random: np.random.Generator,
        slots: int = 0,
    ) -> None:
        self._dispatch = dispatch
        self._program = dispatch.program
        self._pending = order
        self._counters = counters
        self._options = options
        slots = min(slots or options.resident or _fast_residency(dispatch.needs), len(order))
        self._waves = Waves(slots, dispatch.needs, memory, counters, random)
        self._waves.lds.races.ignored = options.ignore
        self._workgroups = np.zeros(slots, np.int64)  # in each slot
        self._executed = np.zeros(self._waves.count, np.int64)  # instructions
        self._wait_states = np.zeros(self._waves.count, np.int64)
        self._free = self._waves.live.copy()
        self._visits: Counter[int] = Counter()  # waves through each block
        self._watch: Watch | None = None

    def run(self) -> None:
        quiet_rounds = 0
        while True:
            if self._admit():
                quiet_rounds = 0
                self._watch = None
            if not self._waves.live.any():
                break
            self._run_round()
            quiet_rounds += 1
            self._check_progress()
            # Watches last twice as long each time, so one will outlast a cycle of any length.
            if quiet_rounds >= _FIRST_WATCH and quiet_rounds.bit_count() == 1:
                self._watch = Watch(self._waves)
        for start, visits in self._visits.items():
            self._counters.instructions.update({k: n * visits for k, n in self._program.blocks[start].classes.items()})

    def _empty_slots(self) -> Array:
        return np.flatnonzero(~self._waves.live.reshape(-1, self._waves.per_group).any(axis=1))

    def _admit(self) -> bool:
        slots = self._empty_slots()[: len(self._pending)]
        if not len(slots):
            return False
        self._workgroups[slots] = self._pending[: len(slots)]
        self._pending = self._pending[len(slots) :]
        self._dispatch.start(self._waves, slots, self._workgroups[slots])
        self._executed[self._waves.rows] = self._wait_states[self._waves.rows] = 0
        self._free = self._waves.barriers.free(self._waves.live)
        self._counters.workgroups += len(slots)
        self._counters.waves += len(self._waves.selected)
        return True

    def _run_round(self) -> None:
        waves, rank = self._waves, self._program.rank
        hostile = self._options.resident is not None
        if hostile:
            credit = waves.random.integers(1, _MOST_BLOCKS_PER_ROUND, waves.count, endpoint=True)
        else:
            credit = np.full(waves.count, _LOOPS_PER_ROUND)
        while True:
            ranks = np.where(self._free & (credit > 0), rank[waves.pc], _IDLE)
            first = int(ranks.argmin())
            if ranks[first] == _IDLE:
                return
            chosen = np.flatnonzero(waves.pc == waves.pc[first])
            chosen = chosen[ranks[chosen] != _IDLE]
            block = self._program.blocks.get(int(waves.pc[first]))
            if block is None:
                raise self._error(Fault("out-of-bounds", "the wave ran past the kernel's end", first), None)
            self._run_block(block, chosen)
            credit[chosen] -= 1 if hostile else rank[waves.pc[chosen]] <= ranks[first]

    def _run_steps(self, block: Block, chosen: Array) -> int:
        """Gives the number of instructions."""
        waves, counters = self._waves, self._counters
        passes, conflicts = counters.lds_passes, counters.lds_bank_conflicts
        if "missing-wait" not in self._options.ignore:
            self._check_waits(block, chosen)
        for instruction, step in block.steps:
            try:
                step(waves)
            except Fault as fault:
                raise self._error(fault, instruction) from None
        if block.start in self._program.main_loop:
            counters.main_loop_lds_passes += counters.lds_passes - passes
            counters.main_loop_lds_bank_conflicts += counters.lds_bank_conflicts - conflicts
            counters.main_loop_instructions += (block.end - block.start) * len(chosen)
        self._visits[block.start] += len(chosen)
        return block.end - block.start

    def _run_block(self, block: Block, chosen: Array) -> None:
        waves = self._waves
        waves.select(chosen)
        waves.pc[waves.rows] = block.end
        self._executed[chosen] += self._run_steps(block, chosen)
        if block.synchronizes:
            self._free = waves.barriers.free(waves.live)
        if self._watch and self._watch.spoiled:
            self._watch = None
        if self._watch:
            self._watch.observe(chosen)

    def _check_waits(self, block: Block, chosen: Array) -> None:
        states = self._wait_states[chosen]
        for state in set(states.tolist()):
            own = chosen[states == state]
            try:
                self._wait_states[own] = self._program.waits.after(state, block.start, block.end)
            except MissingWait as missing:
                fault = Fault("missing-wait", missing.detail, int(own[0]))
                raise self._error(fault, self._program.kernel.instructions[missing.position]) from None

    def _check_progress(self) -> None:
        live = self._waves.live
        if not live.any():
            return
        running = np.where(live, self._executed, 0)
        if running.max() > self._options.hang_limit:
            detail = f"a wave ran more than {self._options.hang_limit} instructions, the hang limit"
            raise self._hang(detail, int(running.argmax()))
        if len(self._pending) and len(self._empty_slots()):
            return
        if not self._free.any():
            raise self._hang("every wave waits at a barrier that no wave will signal", int(live.argmax()))
        if self._watch and self._watch.proves_hang(self._free):
            detail = "every resident wave spins or waits at a barrier, and memory no longer changes"
            if len(self._pending):
                detail += f"; {len(self._pending)} workgroups have no place to start"
            raise self._hang(detail, int(self._free.argmax()))

    def _hang(self, detail: str, wave: int) -> SimulationError:
        self._waves.select(np.array([wave]))
        lane = 0 if self._waves.active is None else int(self._waves.active.argmax())
        instructions = self._program.kernel.instructions
        position = min(int(self._waves.pc[wave]) - (not self._free[wave]), len(instructions) - 1)
        return self._error(Fault("hang", detail, wave, lane), instructions[position])

    def _error(self, fault: Fault, instruction: Instruction | None) -> SimulationError:
        slot, wave = divmod(fault.wave, self._waves.per_group)
        workgroup = self._dispatch.coordinates(int(self._workgroups[slot]))
        name = self._program.kernel.name
        return SimulationError(fault.kind, fault.detail, name, workgroup, wave, fault.lane, instruction)
