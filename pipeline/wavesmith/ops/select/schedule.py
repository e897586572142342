"""The numbers of a select schedule, which of them are legal, and how they fit one variant."""

from dataclasses import asdict, dataclass, replace

from wavesmith.bundle.conventions.flat import Walk
from wavesmith.errors import SpecError, suggest
from wavesmith.ops.select.spec import Spec
from wavesmith.schedules import Overrides, numbers_for
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

TILE_ORDERS = ("ticket", "block_id")
_STRIDED_ITEMS, _STRIDED_LOADS = 16, 4  # each item has an address of its own to work out and keep


@dataclass(frozen=True)
class Schedule:
    threads: int
    items_per_thread: int
    tile_bytes: int
    vector_bytes: int
    loads_in_flight: int
    nontemporal_loads: bool
    nontemporal_stores: bool
    prefetch: bool
    back_off: int
    status_bytes: int
    tile_order: str
    # The numbers that the user gave. They are kept as given, where a default would be lowered to fit.
    chosen: tuple[str, ...] = ()

    def check(self, target: Target) -> None:
        is_cpu = target.driver == "cpu"
        if is_cpu and self.threads != 1:
            raise SpecError("threads must be 1 on cpu, where each core takes whole tiles")
        if self.threads % target.wave_size or not 0 < self.threads <= 1024:
            raise SpecError(
                f"threads = {self.threads} must be a multiple of {target.name}'s wave of {target.wave_size}, up to 1024"
            )
        limits = {
            "items_per_thread": (1, 2**24 if is_cpu else 512),
            "tile_bytes": (1, 2**30),
            "loads_in_flight": (1, 32),
            "back_off": (0, 8000),
        }
        for name, (low, high) in limits.items():
            if not low <= getattr(self, name) <= high:
                raise SpecError(f"{name} = {getattr(self, name)} must be from {low} to {high} on {target.name}")
        vectors = (1, 2, 4, 8, 16, *((32, 64, 128) if is_cpu else ()))
        for name, choices in {"vector_bytes": vectors, "status_bytes": (8, 16, 32, 64, 128)}.items():
            if getattr(self, name) not in choices:
                raise SpecError(f"{name} = {getattr(self, name)} must be one of {', '.join(map(str, choices))}")
        if self.tile_order not in TILE_ORDERS:
            raise SpecError(f"unknown tile_order {self.tile_order!r}; {suggest(self.tile_order, TILE_ORDERS)}")
        if target.driver != "hip" and (self.nontemporal_loads or self.nontemporal_stores):
            raise SpecError(f"nontemporal accesses are for AMD targets; {target.name} would ignore them")
        if target.driver != "cuda" and self.prefetch:
            raise SpecError(f"prefetch is for the cuda target; {target.name} would ignore it")

    def run_for(self, spec: Spec) -> int:
        """Items in a vector. The widest type gets whole vectors, so that no access strides across lanes."""
        run = max(1, self.vector_bytes // widest_item(spec))
        while "items_per_thread" in self.chosen and self.items_per_thread % run:
            run //= 2
        return run

    def fitted(self, spec: Spec, target: Target, views: Walk) -> "Schedule":
        """The numbers that one variant really gets."""
        if target.driver == "cpu":
            return self
        run = 1 if views.rank else self.run_for(spec)
        per_row = self.threads * run * staged_bytes(spec)
        rows = max(1, self.items_per_thread // run)
        if "items_per_thread" not in self.chosen:
            rows = max(1, min(rows, self.tile_bytes // per_row, _STRIDED_ITEMS if views.rank else rows))
        most = max(1, (_STRIDED_LOADS if views.rank else self.loads_in_flight) // len(spec.arrays))
        if "items_per_thread" not in self.chosen and rows > most:
            rows -= rows % -(-rows // most)  # equal batches
        in_flight = max(count for count in range(1, most + 1) if rows % count == 0)
        fitted = replace(
            self,
            items_per_thread=rows * run,
            tile_bytes=rows * per_row,
            vector_bytes=run * widest_item(spec),
            loads_in_flight=in_flight * len(spec.arrays),
            prefetch=self.prefetch and not views.rank,
            nontemporal_loads=self.nontemporal_loads and not views.rank,
            nontemporal_stores=self.nontemporal_stores and not views.rank,
        )
        if (needed := fitted.lds_bytes(spec, target)) > target.lds_bytes:
            raise SpecError(
                f"a tile needs {needed:,} bytes of LDS, and {target.name} has {target.lds_bytes:,};"
                " lower items_per_thread, tile_bytes or threads"
            )
        return fitted

    def lds_bytes(self, spec: Spec, target: Target) -> int:
        """The staged tile, each sum's shares, and the ticket."""
        return self.tile_bytes + 8 * sum_count(spec) * (self.threads // target.wave_size + 2) + 8

    def numbers(self) -> dict[str, int | bool | str]:
        return {name: value for name, value in asdict(self).items() if name != "chosen"}


def sum_count(spec: Spec) -> int:
    return max(1, len(spec.predicates))


def staged_sizes(spec: Spec) -> list[int]:
    """The bytes of an item in each column that waits in LDS: a partial sum, a position, or the item itself."""
    if spec.op == "cumsum":
        return [max(4, spec.summed_as.size)]
    return [2] if spec.op == "nonzero" else [each.dtype.size for each in spec.inputs[: spec.columns]]


def staged_bytes(spec: Spec) -> int:
    """A three-way partition needs a second stretch for its middle part."""
    return sum(staged_sizes(spec)) * sum_count(spec)


def widest_item(spec: Spec) -> int:
    return max([each.dtype.size for each in spec.arrays] + (staged_sizes(spec) if spec.op == "cumsum" else []))


def schedule_for(target: Target, overrides: Overrides, record_key: Values | None = None) -> Schedule:
    numbers, chosen = numbers_for("select", target, overrides, record_key)
    schedule = Schedule(**numbers, chosen=chosen)
    schedule.check(target)
    return schedule
