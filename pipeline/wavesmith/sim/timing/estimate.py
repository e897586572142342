"""From one CU's cycles to a launch's time, and to what bounds it."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean, harmonic_mean
from typing import Any, NamedTuple

from wavesmith.isa.assembly import GfxKernel, Instruction
from wavesmith.sim.dispatch import Dispatch
from wavesmith.sim.timing.costs import costs_of
from wavesmith.sim.timing.machine import SIMDS, Machine
from wavesmith.sim.timing.trace import Trace
from wavesmith.sim.timing.unit import Action, Unit, Wave, Workgroup, actions_of

_GENERATIONS = 3  # of short workgroups, so that the middle one runs among others that start and end
_MOST_ACTIONS = 100_000
_SATURATED = 0.75
_LISTED_STALLS = 5


class Stall(NamedTuple):
    instruction: Instruction
    reason: str
    share: float  # of the waves' time


@dataclass(frozen=True)
class Estimate:
    """No figure in it was measured. docs/timing.md describes the fields."""

    kernel: str
    seconds: float
    cycles: float
    bound: str
    workgroups: int
    residents: int
    rounds: int
    utilization: dict[str, float]
    loop_efficiency: float | None
    stalls: list[Stall]
    median_error: float | None
    error_90: float | None
    gigahertz: float = field(repr=False)
    waves: list[Wave] = field(repr=False, compare=False)
    code: GfxKernel = field(repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        stalls = [
            {"place": line.place, "instruction": str(line), "reason": reason, "share": share}
            for line, reason, share in self.stalls
        ]
        plain = {name: value for name, value in vars(self).items() if name not in ("waves", "code")}
        return plain | {"stalls": stalls}

    def __str__(self) -> str:
        error = "unchecked on this chip"
        if self.median_error:
            error = f"the model's median error on this chip is {self.median_error:.0%}, and {self.error_90:.0%} at the"
            error += " 90th percentile"
        busy = [f"{name} {share:.0%}" for name, share in self.utilization.items() if share >= 0.005]
        lines = [
            f"{self.kernel}: {self.seconds * 1e6:,.1f} µs, estimated ({error})",
            f"  bound by {self.bound}; busy: {', '.join(busy)}",
            f"  {self.workgroups:,} workgroups in {self.rounds:,} rounds, {self.residents} at once on a unit;"
            f" {self.cycles:,.0f} cycles at {self.gigahertz:.2f} GHz",
        ]
        if self.loop_efficiency:
            lines.append(f"  the matrix units are busy for {self.loop_efficiency:.0%} of the main loop")
        lines += [f"  {share:4.0%} {reason}, at {line.place}: {line}" for line, reason, share in self.stalls]
        return "\n".join(lines)


def _memory_rate(trace: Trace, dispatch: Dispatch, machine: Machine) -> float:
    """A CU's bytes a cycle from beyond L2. Each byte comes once from memory, and again from the last-level cache."""
    traffic = (visit.weight * each.past_l2 for wave in trace.waves for visit in wave for each in visit.traffic.values())
    fresh = min(1, trace.footprint / max(1, sum(traffic) * dispatch.workgroups))
    from_memory = machine.target.gigabytes_per_second * machine.constants.memory_share
    from_cache = max(from_memory, machine.constants.last_level_gigabytes_per_second)
    active = min(machine.units, dispatch.workgroups) * machine.unit_size
    return 1e9 / (fresh / from_memory + (1 - fresh) / from_cache) / active / machine.hertz


def _stalls(groups: list[Workgroup], instructions: list[Instruction]) -> list[Stall]:
    """A matrix instruction that waits for the one before it loses nothing."""
    lost = Counter[tuple[int, str]]()
    for wave in (wave for group in groups for wave in group.waves):
        for action, (_, stall, reason) in zip(wave.actions, wave.issued, strict=True):
            if stall and (action.cost.kind, reason) != ("matrix", "matrix unit"):
                lost[action.position, reason] += stall * action.weight  # type: ignore[assignment]
    total = sum(group.cycles * len(group.waves) for group in groups)
    return [Stall(instructions[at], why, cycles / total) for (at, why), cycles in lost.most_common(_LISTED_STALLS)]


def _loop_efficiency(groups: list[Workgroup]) -> float | None:
    """In the steady turns, which stand for those that were not played."""
    waves = [wave for group in groups for wave in group.waves]
    busy = sum(
        each.cost.busy * (each.weight - 1) for wave in waves for each in wave.actions if each.cost.kind == "matrix"
    )
    # Workgroups that take turns each seem to have had the matrix units to themselves.
    return min(1, busy / SIMDS / fmean(wave.unplayed for wave in waves)) if busy else None


class _Round(NamedTuple):
    unit: Unit
    first: float  # cycles
    later: float
    steady: list[Workgroup]


def _round(
    trace: Trace, dispatch: Dispatch, machine: Machine, actions: list[list[Action]], count: int, rounds: int
) -> _Round:
    is_short = all(visit.weight == 1 for wave in trace.waves for visit in wave)
    is_small = sum(map(len, actions)) * count * _GENERATIONS <= _MOST_ACTIONS
    generations = _GENERATIONS if is_short and is_small and rounds >= _GENERATIONS else 1
    unit = Unit(machine, _memory_rate(trace, dispatch, machine), machine.keeps_to_one_cu(dispatch))
    unit.play(actions, count, count * generations)
    steady = unit.workgroups[count : 2 * count] or unit.workgroups
    # When a workgroup ends, another takes its place or its neighbours speed up, so it is their rates that add.
    later = max(harmonic_mean(group.cycles for group in steady), max(unit.busy.values()) / generations)
    first = max(group.cycles for group in unit.workgroups[:count]) if is_short else later
    return _Round(unit, first, later, steady)


def _chip_wide(resource: str, unit: Unit, workgroups: float, machine: Machine) -> float:
    """The cycles for which it is busy, as a mean over all those that the whole chip has."""
    busy = [cycles for (name, _), cycles in unit.busy.items() if name == resource]
    in_a_unit = SIMDS if resource == "matrix unit" else machine.unit_size
    return sum(busy) / in_a_unit / len(unit.workgroups) * workgroups * machine.unit_size / machine.target.compute_units


def estimate(trace: Trace, dispatch: Dispatch, machine: Machine) -> Estimate:
    constants, total, instructions = machine.constants, dispatch.workgroups, dispatch.kernel.instructions
    positions = {position for wave in trace.waves for visit in wave for position in visit.block}
    costs = costs_of(dispatch.program, sorted(positions), machine)
    actions = [list(actions_of(wave, costs, constants.taken_branch)) for wave in trace.waves]

    residents = machine.residents(dispatch)
    rounds, rest = divmod(machine.busiest(dispatch), residents)
    unit, first, later, steady = _round(trace, dispatch, machine, actions, residents, rounds)
    cycles = first + (rounds - 1) * later + (rest and _round(trace, dispatch, machine, actions, rest, 1).first)
    cycles = max(cycles * trace.mean_work, first * trace.most_work)

    # A chip at its power limit lowers its clock. Energy is counted in the time that this limit takes to supply it.
    matrix, traffic = (_chip_wide(name, unit, total * trace.mean_work, machine) for name in ("matrix unit", "L2 cache"))
    energy = constants.cycle_energy * cycles * machine.compute_units / machine.target.compute_units
    energy += constants.matrix_energy * matrix + constants.l2_energy * traffic
    unthrottled = cycles / machine.hertz
    seconds = max(unthrottled, energy * 1e-9)

    utilization: dict[str, float] = {}
    for (name, _), busy in unit.busy.most_common():
        utilization.setdefault(name, min(1, busy * residents / len(unit.workgroups) / later))
    (bound, share), launch = next(iter(utilization.items())), constants.launch_microseconds * 1e-6
    if launch > seconds:
        bound = "the launch"
    elif share < _SATURATED:
        bound = "latency"
    return Estimate(
        dispatch.kernel.name,
        launch + seconds,
        cycles,
        f"power, and then by {bound}" if seconds > unthrottled else bound,
        total,
        residents,
        rounds + bool(rest),
        utilization,
        _loop_efficiency(steady),
        _stalls(steady, instructions),
        constants.median_error or None,
        constants.error_90 or None,
        cycles / seconds / 1e9,
        [wave for group in steady for wave in group.waves],
        dispatch.kernel,
    )
