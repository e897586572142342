"""Play workgroups' traces on one CU. Each resource is the time at which it is next free, and waves take it in turn."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from wavesmith.sim.timing.costs import Cost
from wavesmith.sim.timing.machine import SIMDS, Machine
from wavesmith.sim.timing.trace import Traffic, Visit

_LDS_QUEUE = 8  # requests from a pair of SIMDs
_L1_BYTES_PER_CYCLE = 64
_STEADY_TURNS = 4
_NO_TRAFFIC = Traffic()
_WAITS = {"load": "wait for memory", "store": "wait for memory", "lds": "wait for LDS", "scalar": "wait for memory"}
Ready = tuple[float, str]  # when, and what holds it until then


class Action(NamedTuple):
    position: int
    cost: Cost
    traffic: Traffic
    weight: float
    issue: int


def actions_of(visits: list[Visit], costs: Mapping[int, Cost], taken_branch: int) -> Iterator[Action]:
    for (block, traffic, weight), following in pairwise([*visits, None]):  # type: ignore[misc]
        jump = taken_branch * bool(following and following.block.start != block.stop)
        for position in block:
            cost = costs[position]
            yield Action(
                position, cost, traffic.get(position, _NO_TRAFFIC), weight, cost.issue + jump * (position == block[-1])
            )


@dataclass(eq=False)
class Workgroup:
    slot: int
    start: float
    waves: list["Wave"] = field(default_factory=list)
    held: list["Wave"] = field(default_factory=list)  # at a barrier

    @property
    def cycles(self) -> float:
        """With the turns that were not played."""
        return max(wave.free - self.start + wave.unplayed for wave in self.waves)


@dataclass(eq=False)
class Wave:
    workgroup: Workgroup
    actions: list[Action]
    simd: int
    free: float  # when its next instruction could issue, if nothing held it
    reason: str = ""
    unplayed: float = 0
    awaited: int = 0
    signals: list[float] = field(default_factory=list)
    finishes: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by counter
    issued: list[tuple[float, float, str]] = field(default_factory=list)  # when, after how long a stall, and why

    @property
    def has_ended(self) -> bool:
        return len(self.issued) == len(self.actions)


class Unit:
    def __init__(self, machine: Machine, memory_bytes_per_cycle: float, in_one_cu: bool) -> None:
        """`memory_bytes_per_cycle` is a CU's share. On RDNA, `in_one_cu` keeps a workgroup to one of the pair."""
        self._machine, self._constants = machine, machine.constants
        self._memory_rate, self._in_one_cu = memory_bytes_per_cycle, in_one_cu
        self._free: defaultdict[tuple[str, int], float] = defaultdict(float)
        self._lds_queues = [deque([0.0], _LDS_QUEUE) for _ in range(SIMDS // 2)]
        self._in_flight = [deque([(0.0, 0.0)]) for _ in range(machine.unit_size)]  # each with the bytes up to its end
        self._memory_latency = machine.constants.memory_nanoseconds * machine.target.gigahertz
        self._waiting: list[tuple[float, int, Wave]] = []
        self._tickets = 0
        self.workgroups: list[Workgroup] = []
        self.busy: Counter[tuple[str, int]] = Counter()  # cycles, with the turns that were not played

    def play(self, actions: list[list[Action]], residents: int, total: int) -> None:
        # A CU serves its oldest waves first, which spreads workgroups over a turn. Here they start spread.
        turn = sum(max(each.issue, each.cost.busy) for each in actions[0] if each.weight > 1) / _STEADY_TURNS
        for slot in range(residents):
            self._start(actions, slot, slot * turn)
        while self._waiting:
            now, _, wave = heapq.heappop(self._waiting)
            self._advance(wave, now)
            group = wave.workgroup
            if len(self.workgroups) < total and wave.has_ended and all(each.has_ended for each in group.waves):
                self._start(actions, group.slot, wave.free)

    def _start(self, actions: list[list[Action]], slot: int, now: float) -> None:
        self.workgroups.append(group := Workgroup(slot, now))
        for number, own in enumerate(actions):
            simd = (
                slot % 2 * 2 + (slot // 2 + number) % 2 if self._in_one_cu else (slot * len(actions) + number) % SIMDS
            )
            group.waves.append(Wave(group, own, simd, now))
            self._wake(group.waves[-1], now)

    def _wake(self, wave: Wave, now: float) -> None:
        self._tickets += 1
        heapq.heappush(self._waiting, (now, self._tickets, wave))

    def _advance(self, wave: Wave, now: float) -> None:
        """Until another wave is due first."""
        while not wave.has_ended:
            action = wave.actions[len(wave.issued)]
            ready, reason = getattr(self, f"_when_{action.cost.kind}")(wave, action, now)
            if ready == float("inf"):
                wave.reason = reason
                return wave.workgroup.held.append(wave)
            if ready > now:
                now, wave.reason = ready, reason
            if self._waiting and now > self._waiting[0][0]:
                return self._wake(wave, now)
            getattr(self, f"_issue_{action.cost.kind}")(wave, action, now)
            wave.issued.append((now, now - wave.free, wave.reason))
            now += action.issue
            wave.unplayed += (now - wave.free) * (action.weight - 1)
            wave.free = now
        return self._release(wave.workgroup, now)

    def _take(self, resource: str, number: int, now: float, cycles: float, weight: float) -> float:
        """Queue for it, and give the time at which it is done."""
        key = resource, number
        self.busy[key] += cycles * weight  # type: ignore[assignment]
        self._free[key] = end = max(now, self._free[key]) + cycles
        return end

    def _finish(self, wave: Wave, counter: str, time: float) -> None:
        finishes = wave.finishes[counter]
        finishes.append(max(time, finishes[-1]) if finishes else time)

    def _when_idle(self, wave: Wave, action: Action, now: float) -> Ready:
        return now, ""

    def _issue_idle(self, wave: Wave, action: Action, now: float) -> None:
        """It takes nothing but its wave's time."""

    def _when_scalar(self, wave: Wave, action: Action, now: float) -> Ready:
        return self._free["scalar unit", wave.simd], "scalar unit"

    def _issue_scalar(self, wave: Wave, action: Action, now: float) -> None:
        self._take("scalar unit", wave.simd, now, action.cost.issue, action.weight)

    _when_scalar_memory = _when_scalar

    def _issue_scalar_memory(self, wave: Wave, action: Action, now: float) -> None:
        self._finish(wave, action.cost.counter, now + self._constants.l2_latency)

    def _when_vector(self, wave: Wave, action: Action, now: float) -> Ready:
        cost, ready = action.cost, (self._free["vector unit", wave.simd], "vector unit")
        if cost.needs_matrix_idle:
            ready = max(ready, (self._free["matrix unit", wave.simd], "matrix unit"))
        if 0 < cost.producer <= len(wave.issued):
            ready = max(ready, (wave.issued[-cost.producer][0] + self._constants.vector_latency, "an earlier result"))
        return ready

    def _issue_vector(self, wave: Wave, action: Action, now: float) -> None:
        self._take("vector unit", wave.simd, now, action.cost.busy, action.weight)

    def _when_matrix(self, wave: Wave, action: Action, now: float) -> Ready:
        matrix, vector = self._free["matrix unit", wave.simd], self._free["vector unit", wave.simd]
        return (matrix, "matrix unit") if matrix >= vector else (vector, "vector unit")

    def _issue_matrix(self, wave: Wave, action: Action, now: float) -> None:
        self._take("matrix unit", wave.simd, now, action.cost.busy, action.weight)
        self._take("vector unit", wave.simd, now, action.cost.port, 0)

    def _when_lds(self, wave: Wave, action: Action, now: float) -> Ready:
        queue = self._lds_queues[wave.simd // 2]
        return max(
            (self._free["memory port", wave.simd], "memory port"), (queue[0] * (len(queue) == _LDS_QUEUE), "LDS")
        )

    def _banks_of(self, wave: Wave) -> int:
        return wave.workgroup.slot % self._machine.unit_size

    def _issue_lds(self, wave: Wave, action: Action, now: float) -> None:
        self._take("memory port", wave.simd, now, action.cost.issue, action.weight)
        done = max(
            self._take("LDS", self._banks_of(wave), now, action.traffic.lds_passes, action.weight),
            self._take("LDS bus", wave.simd // 2, now, action.cost.busy, action.weight),
        )
        self._lds_queues[wave.simd // 2].append(done)
        self._finish(wave, action.cost.counter, done + self._constants.lds_latency)

    def _cu_of(self, wave: Wave) -> int:
        return wave.simd * self._machine.unit_size // SIMDS

    def _when_memory(self, wave: Wave, action: Action, now: float) -> Ready:
        """Requests leave in order, and a new one needs room among the bytes in flight."""
        flights = self._in_flight[self._cu_of(wave)]
        gone = flights[-1][1] + action.traffic.past_l1 - self._constants.bytes_in_flight
        while len(flights) > 1 and flights[0][1] < gone:
            flights.popleft()
        return max((self._free["memory port", wave.simd], "memory port"), (flights[0][0], "full memory queue"))

    def _issue_memory(self, wave: Wave, action: Action, now: float) -> None:
        constants, traffic, cu, weight = self._constants, action.traffic, self._cu_of(wave), action.weight
        self._take("memory port", wave.simd, now, action.cost.issue, weight)
        sent = self._take("L1 cache", cu, now, max(traffic.requested / _L1_BYTES_PER_CYCLE, traffic.lines), weight)
        done = sent + constants.l1_latency
        if traffic.past_l1:
            cycles = traffic.past_l1 / constants.l2_bytes_per_cycle
            done = max(done, self._take("L2 cache", cu, now, cycles, weight) + constants.l2_latency)
        if traffic.past_l2:
            cycles = traffic.past_l2 / self._memory_rate
            done = max(done, self._take("memory", cu, now, cycles, weight) + self._memory_latency)
        flights = self._in_flight[cu]
        flights.append((max(done, flights[-1][0]), flights[-1][1] + traffic.past_l1))
        self._finish(wave, action.cost.counter, flights[-1][0])

    def _when_wait(self, wave: Wave, action: Action, now: float) -> Ready:
        pending = ((wave.finishes[counter], limit, counter) for counter, limit in action.cost.limits)
        ends = [(times[-1 - limit], _WAITS[counter]) for times, limit, counter in pending if len(times) > limit]
        return max(ends, default=(now, ""))

    _issue_wait = _issue_idle

    def _when_barrier(self, wave: Wave, action: Action, now: float) -> Ready:
        if action.cost.signals and len(wave.signals) == wave.awaited:
            wave.signals.append(now)
            self._release(wave.workgroup, now)
        if not action.cost.awaits:
            return now, ""
        signals = [each.signals for each in wave.workgroup.waves if not each.has_ended]
        return max(each[wave.awaited] if len(each) > wave.awaited else float("inf") for each in signals), "barrier"

    def _issue_barrier(self, wave: Wave, action: Action, now: float) -> None:
        wave.awaited += action.cost.awaits

    def _release(self, workgroup: Workgroup, now: float) -> None:
        while workgroup.held:
            self._wake(workgroup.held.pop(0), now)
