"""The numbers of a row-wise schedule, and how they share rows of some width among threads."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from msgspec import structs

from wavesmith.bundle.conventions.rows import PARTIAL_BYTES, Sharing
from wavesmith.errors import SpecError
from wavesmith.schedules import Overrides, numbers_for
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_HELD_ELEMENTS = 64  # by one thread; each is an f32 register while the row is being reduced
_LOADED_BYTES = 128  # by one thread, in a trip of its loop
_SHORT_COLUMN = 32  # across rows, one thread takes all of such a row
_ACROSS_RUN = {"cpu": 32}  # each lane has totals of its own, so a GPU's vectors stop at 8
CPU_TASK = 2**16  # elements


def power_above(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()


@dataclass(frozen=True)
class Schedule:
    threads: int
    threads_per_row: int
    vector_bytes: int
    vectors_per_thread: int
    loads_in_flight: int
    registers_up_to: int
    split_below: int
    split_into: int
    nontemporal_loads: bool
    nontemporal_stores: bool

    def check(self, target: Target) -> None:
        is_cpu = target.driver == "cpu"
        fewest, most = (1, 1) if is_cpu else (target.wave_size, 1024)
        ranges = {"threads": (fewest, most), "threads_per_row": (1, most), "vector_bytes": (1, 128 if is_cpu else 16)}
        for name, (low, high) in (ranges | dict.fromkeys(("vectors_per_thread", "loads_in_flight"), (1, 16))).items():
            if not low <= (number := getattr(self, name)) <= high or number & (number - 1):
                raise SpecError(f"{name} = {number} must be a power of two, from {low} to {high} on {target.name}")
        for name, high in {"registers_up_to": 0 if is_cpu else 2**16, "split_below": 64, "split_into": 64}.items():
            if not 0 <= getattr(self, name) <= high:
                raise SpecError(f"{name} = {getattr(self, name)} must be from 0 to {high} on {target.name}")
        if target.driver != "hip" and (self.nontemporal_loads or self.nontemporal_stores):
            raise SpecError(f"nontemporal accesses are for AMD targets; {target.name} would ignore them")

    def run_for(self, item_sizes: Sequence[int], width: int | None = None) -> int:
        """Elements in a vector. The widest type that streams gets whole vectors."""
        run = max(1, self.vector_bytes // max(item_sizes, default=4))
        return run if width is None else min(run, power_above(width + 1) // 2 or 1)

    def in_registers(self, target: Target, width: int, run: int, reductions: int) -> Sharing | None:
        """For rows of up to the next number of vectors that is a power of two, or three quarters of one."""
        needed, most = max(1, width // run), max(self.vectors_per_thread, self.loads_in_flight)
        # Combining costs a thread the same however little it holds, and more between waves than inside one.
        is_costly = reductions > 1 or (reductions and power_above(needed) == most * target.wave_size)
        team = min(power_above(needed) // (most if is_costly else self.vectors_per_thread), self.threads)
        team = min(max(team, power_above(needed) // most, 1), self.threads_per_row)
        vectors = -(-needed // team)
        if not 0 < width <= self.registers_up_to or vectors * run > _HELD_ELEMENTS:
            return None
        # Several barriers hold up every row of a workgroup, so then it has fewer.
        threads = (
            max(target.wave_size, self.threads // 2) if reductions > 1 and team >= target.wave_size else self.threads
        )
        return Sharing("registers", max(team, threads), team, run, vectors if vectors < 4 else power_above(vectors))

    def looping(self, run: int, loaded_bytes: int, team: int) -> Sharing:
        """`loaded_bytes` is for one column."""
        vectors, team = self.loads_in_flight, min(team, self.threads_per_row)
        while vectors > 1 and vectors * run * loaded_bytes > _LOADED_BYTES * (1 if self.threads > 1 else 4):
            vectors //= 2
        return Sharing("loop", max(team, self.threads), team, run, vectors)

    def across(self, target: Target, item_sizes: Sequence[int], rows: int, width: int, reductions: int) -> Sharing:
        """For rows that lie side by side, `rows` of them at a time."""
        run = min(_ACROSS_RUN.get(target.driver) or min(8, self.run_for(item_sizes)), power_above(rows + 1) // 2)
        while target.lds_bytes and reductions * run * self.threads * PARTIAL_BYTES > target.lds_bytes // 2 and run > 1:
            run //= 2
        teams = (
            self.threads
            if width <= _SHORT_COLUMN and rows >= self.threads
            else min(self.threads, 32, power_above(rows // run))
        )
        sharing = self.looping(run, sum(item_sizes), 1)
        return structs.replace(sharing, threads=self.threads, team=self.threads // teams, across=True)

    def numbers(self, sharing: Sharing, streams: bool) -> dict[str, int | bool | str]:
        """With what they come to for one dispatch."""
        fitted: dict[str, int | bool | str] = {
            "strategy": sharing.strategy,
            "team": sharing.team,
            "vectors": sharing.vectors,
        }
        return fitted | asdict(self) | {"nontemporal_loads": self.nontemporal_loads and streams}


def schedule_for(target: Target, overrides: Overrides, record_key: Values | None = None) -> Schedule:
    schedule = Schedule(**numbers_for("rowwise", target, overrides, record_key)[0])
    schedule.check(target)
    return schedule
