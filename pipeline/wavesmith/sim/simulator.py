"""The way in: a simulator, its calls and their launches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from wavesmith.errors import SpecError
from wavesmith.isa.assembly import GfxKernel
from wavesmith.sim.counters import Counters
from wavesmith.sim.dispatch import Dispatch
from wavesmith.sim.faults import Fault, SimulationError
from wavesmith.sim.options import Options
from wavesmith.sim.program import Program
from wavesmith.sim.regions import Region
from wavesmith.sim.scheduler import Scheduler, start_order
from wavesmith.sim.state.access import Access
from wavesmith.sim.state.global_memory import GlobalMemory, map_regions
from wavesmith.sim.timing.estimate import Estimate, estimate
from wavesmith.sim.timing.machine import Machine, constants_of
from wavesmith.sim.timing.trace import trace
from wavesmith.targets import Target

_KEPT_PROGRAMS = 64
_COPY_CHUNK = 2**16
_DEFAULTS = Options()


class Simulator:
    """Keeps the kernels that it has decoded. Calls share nothing else, so threads may make them at once."""

    def __init__(self, target: Target, options: Options = _DEFAULTS, compute_units: int = 0) -> None:
        if not target.generation:
            raise SpecError(f"the simulator runs gfx targets, not {target.name}")
        self.target = target
        self.options = options
        self.compute_units = compute_units or target.compute_units
        # A program holds its kernel, so the id stays that kernel's.
        self._programs: dict[int, Program] = {}

    def load(self, kernel: GfxKernel) -> Program:
        """Decode a kernel, which fails if any of its instructions is unknown. A launch does so by itself."""
        if kernel.target not in ("", self.target.name):
            raise SimulationError("launch", f"code for {kernel.target} cannot run on {self.target.name}", kernel.name)
        program = self._programs.get(id(kernel))
        if program is None:
            if len(self._programs) >= _KEPT_PROGRAMS:
                self._programs = {}
            program = self._programs[id(kernel)] = Program(kernel, self.target)
        return program

    @contextmanager
    def call(self, regions: Iterable[Region]) -> Iterator["Call"]:
        """Launches that may touch these regions only, and together must write those that say so."""
        call = Call(self, regions)
        yield call
        call.check_outputs()


class Call:
    def __init__(self, simulator: Simulator, regions: Iterable[Region]) -> None:
        self.counters = Counters()  # of all its launches
        self._simulator = simulator
        self._mappings = map_regions(regions)
        self._random = np.random.default_rng(simulator.options.seed)
        self._complete = True  # no workgroup was left out
        self._last_kernel: str | None = None

    def launch(
        self,
        kernel: GfxKernel,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[int | bytes],
        shared_bytes: int = 0,
    ) -> Counters:
        """`grid` counts workgroups and `block` their threads. `arguments` leaves out the hidden ones."""
        options = self._simulator.options
        dispatch = Dispatch(self._simulator.load(kernel), self._simulator.target, grid, block, arguments, shared_bytes)
        order = start_order(dispatch.workgroups, options, self._random)
        self._complete &= len(order) == dispatch.workgroups
        self._last_kernel = kernel.name
        counters = Counters()
        memory = GlobalMemory(self._mappings + map_regions(dispatch.regions), counters, self._complete)
        if len(order):
            # Overflow and NaN are ordinary results here, and inactive lanes compute on anything.
            with np.errstate(all="ignore"):
                Scheduler(dispatch, order, memory, counters, options, self._random).run()
        self.counters += counters
        return counters

    def estimate(
        self,
        kernel: GfxKernel,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[int | bytes],
        shared_bytes: int = 0,
    ) -> Estimate:
        """In place of a launch. It leaves every region as it was."""
        target = self._simulator.target
        dispatch = Dispatch(self._simulator.load(kernel), target, grid, block, arguments, shared_bytes)
        machine = Machine(target, self._simulator.compute_units, constants_of(target))
        self._complete = False
        memory = GlobalMemory(self._mappings + map_regions(dispatch.regions), Counters(), check_unwritten=False)
        with np.errstate(all="ignore"):
            return estimate(trace(dispatch, memory, machine), dispatch, machine)

    def copy(self, destination: int, source: int, length: int) -> None:
        """A copy between launches, checked as a kernel's accesses are."""
        memory = GlobalMemory(self._mappings, Counters(), self._complete)
        for start in range(0, length, _COPY_CHUNK):
            size, thread = min(_COPY_CHUNK, length - start), np.zeros(1, np.int64)
            read, write = (Access(np.array([address + start]), size, thread, 2) for address in (source, destination))
            try:
                memory.store(write, memory.load(read))
            except Fault as fault:
                raise SimulationError(fault.kind, fault.detail, "copy") from None

    def check_outputs(self) -> None:
        if self._last_kernel and not self.counters.workgroups:
            raise SpecError(f"no launch has any of the workgroups {self._simulator.options.workgroups}")
        for mapping in self._mappings if self._complete else ():
            if missing := mapping.unwritten():
                raise SimulationError("unwritten-output", missing, self._last_kernel)
