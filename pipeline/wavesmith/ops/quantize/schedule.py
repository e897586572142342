"""The numbers of a quantize schedule, how they fit one dispatch, and what its machine code must then show."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Literal

from wavesmith.compiler.build import Spills
from wavesmith.errors import SpecError
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.quantize.spec import Spec
from wavesmith.schedules import Overrides, numbers_for
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

VECTOR_BYTES = 16
# Every chip can shuffle among this many lanes. RDNA 2 and 3 cannot reach across a wave of 64.
SHUFFLE_LANES = 32
_CPU_TASK = 65536  # values; enough to hide the cost of handing a task to a core
_CPU_MEANS = 256


@dataclass(frozen=True)
class Schedule:
    wave_size: int
    threads: int
    bytes_per_thread: int  # of consecutive plain values, when quantizing
    dequantize_vectors: int  # 16-byte stores for each thread
    nontemporal_loads: bool
    nontemporal_stores: bool

    def check(self, target: Target) -> None:
        has_both = target.driver == "hip" and target.wave_size == 32
        if self.wave_size not in ((32, 64) if has_both else (target.wave_size,)):
            sizes = "32 or 64" if has_both else target.wave_size
            raise SpecError(f"wave_size must be {sizes} on {target.name}, not {self.wave_size}")
        ranges = {
            "threads": (self.wave_size, 1 if target.driver == "cpu" else 1024),
            "bytes_per_thread": (16, 128),
            "dequantize_vectors": (1, 16),
        }
        for name, (low, high) in ranges.items():
            number = getattr(self, name)
            if not low <= number <= high or number & (number - 1):
                raise SpecError(f"{name} = {number} must be a power of two from {low} to {high} on {target.name}")
        if target.driver != "hip" and (self.nontemporal_loads or self.nontemporal_stores):
            raise SpecError(f"nontemporal accesses are for AMD targets; {target.name} would ignore them")


@dataclass(frozen=True)
class Tiling:
    """One dispatch's share-out. A run is the consecutive values that a thread holds at once."""

    kind: Literal["quantize", "dequantize", "mean"]
    spec: Spec
    schedule: Schedule
    run: int
    runs: int  # that a thread takes in one round
    tile: int  # values for each workgroup; more than one round only on the CPU

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @property
    def round(self) -> int:
        return self.threads * self.run * self.runs

    @property
    def lanes(self) -> int:
        """The threads that share a block when quantizing."""
        return self.spec.block_size // (self.run * self.runs)

    def numbers(self) -> dict[str, int | bool | str]:
        is_dequantize = self.kind == "dequantize"
        unused = "bytes_per_thread" if is_dequantize and self.schedule.wave_size > 1 else "dequantize_vectors"
        return {name: value for name, value in asdict(self.schedule).items() if name != unused}

    def lighter(self) -> "Tiling":
        remedy = "dequantize_vectors" if self.kind == "dequantize" else "bytes_per_thread"
        raise Spills(str(self.spec), f"{remedy} or threads")

    def script_parameters(self, target: Target) -> dict[str, str]:
        numbers = {
            "THREADS": self.threads,
            "RUN": self.run,
            "NONTEMPORAL_LOADS": self.schedule.nontemporal_loads,
            "NONTEMPORAL_STORES": self.schedule.nontemporal_stores,
        }
        return {name: str(value).lower() for name, value in numbers.items()}

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        """The payload relies on its workgroup size, so that is checked whatever the script."""
        for what, found, wanted in (
            ("threads in a workgroup", code.threads, self.threads),
            ("lanes in a wave", code.wave_size, self.schedule.wave_size),
        ):
            if found not in (None, wanted):
                yield f"it has {found} {what}, not {wanted}"
        if self.kind == "mean":
            return
        if target.driver == "cpu":
            if self.run * self.spec.dtype.size >= 32 and not code.loads + code.stores:
                yield "it has no SIMD load or store"
            return
        widths = [self.run * self.spec.dtype.size, self.run * self.spec.format.bits // 8]
        loaded, stored = widths if self.kind == "quantize" else reversed(widths)
        for kind, accesses, width, nontemporal in (
            ("load", code.loads, min(loaded, VECTOR_BYTES), self.schedule.nontemporal_loads),
            ("store", code.stores, min(stored, VECTOR_BYTES), self.schedule.nontemporal_stores),
        ):
            if not any(access.width == width for access in accesses):
                yield f"it has no {width}-byte {kind}"
            if f"NONTEMPORAL_{kind.upper()}S" in parameters and nontemporal != any(a.nontemporal for a in accesses):
                yield f"its {kind}s are {'not ' * nontemporal}nontemporal"


def tile_values(spec: Spec, target: Target, schedule: Schedule) -> Tiling:
    block, size = spec.block_size, spec.dtype.size
    run = min(max(schedule.bytes_per_thread // size, 8), block)  # 8 codes fill a word
    if target.driver == "cpu":
        return Tiling(spec.op, spec, schedule, run, block // run if spec.op == "quantize" else 1, _CPU_TASK)
    if spec.op == "dequantize":
        run, runs = VECTOR_BYTES // size, schedule.dequantize_vectors
        return Tiling(spec.op, spec, schedule, run, runs, schedule.threads * run * runs)
    # A workgroup grows until it holds a whole block.
    threads = max(schedule.threads, block // run)
    return Tiling(spec.op, spec, replace(schedule, threads=threads, bytes_per_thread=run * size), run, 1, threads * run)


def tile_means(spec: Spec, target: Target, schedule: Schedule) -> Tiling:
    return Tiling("mean", spec, schedule, 1, 1, _CPU_MEANS if target.driver == "cpu" else schedule.threads)


def schedule_for(target: Target, overrides: Overrides, record_key: Values | None = None) -> Schedule:
    numbers, _ = numbers_for("quantize", target, overrides, record_key)
    schedule = Schedule(**numbers)
    schedule.check(target)
    return schedule
