"""The numbers of an elementwise schedule, which of them are legal, and how they fit one kernel."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.errors import SpecError
from wavesmith.schedules import Overrides, numbers_for
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

LOADED_BYTES_PER_THREAD = 256  # 64 registers; past that, more loads in flight cost whole waves
_SCALAR_SWEEPS = 4  # each has addresses of its own to keep


@dataclass(frozen=True)
class Schedule:
    threads: int
    elements_per_thread: int
    vector_bytes: int
    nontemporal_loads: bool
    nontemporal_stores: bool
    # The numbers that the user gave. They are kept as given, where a default would be lowered to fit.
    chosen: tuple[str, ...] = ()

    def check(self, target: Target) -> None:
        is_cpu = target.driver == "cpu"
        if is_cpu and self.threads != 1:
            raise SpecError("threads must be 1 on cpu, where each core takes whole workgroups")
        if self.threads % target.wave_size or not 0 < self.threads <= 1024:
            raise SpecError(
                f"threads = {self.threads} must be a multiple of {target.name}'s wave of {target.wave_size}, up to 1024"
            )
        limits = {"vector_bytes": 128 if is_cpu else 16, "elements_per_thread": 2**20 if is_cpu else 128}
        for name, limit in limits.items():
            number = getattr(self, name)
            if not 0 < number <= limit or number & (number - 1):
                raise SpecError(f"{name} = {number} must be a power of two, up to {limit} on {target.name}")
        if target.driver != "hip" and (self.nontemporal_loads or self.nontemporal_stores):
            raise SpecError(f"nontemporal accesses are for AMD targets; {target.name} would ignore them")

    def run_for(self, item_sizes: Sequence[int]) -> int:
        """Elements in a vector. The widest type gets whole vectors, so that no access strides across lanes."""
        run = max(1, self.vector_bytes // max(item_sizes))
        return min(run, self.elements_per_thread) if "elements_per_thread" in self.chosen else run

    def fitted(
        self, target: Target, run: int, inputs: Sequence[tuple[int, Access]], outputs: Sequence[tuple[int, Access]]
    ) -> "Schedule":
        """The numbers that one dispatch really gets. Operands are (bytes an element, access)."""
        sizes = [size for size, _ in (*inputs, *outputs)]
        elements = max(run, self.elements_per_thread)
        if target.driver != "cpu" and 1 == run < self.run_for(sizes):
            elements = min(elements, _SCALAR_SWEEPS)
        if target.driver != "cpu" and "elements_per_thread" not in self.chosen:
            while elements > run and elements * sum(size for size, _ in inputs) > LOADED_BYTES_PER_THREAD:
                elements //= 2
        return replace(
            self,
            elements_per_thread=elements,
            vector_bytes=run * max(sizes),
            nontemporal_loads=self.nontemporal_loads and any(access == "stream" for _, access in inputs),
            nontemporal_stores=self.nontemporal_stores and all(access == "stream" for _, access in outputs),
        )

    def numbers(self) -> dict[str, int | bool]:
        return {name: value for name, value in asdict(self).items() if name != "chosen"}

    def script_parameters(self, run: int, vector: int, streamed: Sequence[int]) -> dict[str, str]:
        """A vector is `run` elements, and `vector` iterations of the loop that the script tiles."""
        sweep = self.threads * vector
        numbers = {
            "THREADS": self.threads,
            "RUN": run,
            "VECTOR": vector,
            "SWEEP": sweep,
            "BLOCK": sweep * self.elements_per_thread // run,
            "NONTEMPORAL_LOADS": self.nontemporal_loads,
            "NONTEMPORAL_STORES": self.nontemporal_stores,
            "STREAMED_OPERANDS": ", ".join(map(str, streamed)),
        }
        return {name: str(value).lower() for name, value in numbers.items()}


def schedule_for(target: Target, overrides: Overrides, record_key: Values | None = None) -> Schedule:
    numbers, chosen = numbers_for("elementwise", target, overrides, record_key)
    schedule = Schedule(**numbers, chosen=chosen)
    schedule.check(target)
    return schedule
