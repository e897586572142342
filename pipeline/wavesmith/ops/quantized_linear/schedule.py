"""The numbers of a 4-bit linear layer's schedule, and the kernels that they make for each count of rows."""

from dataclasses import asdict, dataclass, replace

from wavesmith.bundle.quantized_linear import ANY_K, Facts
from wavesmith.errors import SpecError
from wavesmith.ops.gemm import table
from wavesmith.ops.gemm.instructions import instructions_for
from wavesmith.ops.gemm.product import Factor, Product
from wavesmith.ops.gemm.tiling import Tiling
from wavesmith.ops.quantized_linear.fragments import Fragment, fragment_for
from wavesmith.ops.quantized_linear.spec import Spec
from wavesmith.ops.quantized_linear.weights import RUN, SCALING_BYTES, WORD
from wavesmith.targets import Target

PAIRS = 256  # entries in the table of two levels for each byte
_FMA_ROWS = 4  # more would not fit a lane's registers
Numbers = dict[str, int | bool | str]


@dataclass(frozen=True)
class FewRows:
    """A segment is a stretch of K that has one scale.

    A multiply adds up all of a wave's groups, so it must not span segments. Either each segment has slots of its own,
    which is free while there are slots to spare, or the groups first trade codes.
    """

    fragment: Fragment
    rows: int
    fragments: int  # of weights, side by side in a wave
    waves: int
    k_multiple: int
    block_size: int
    table_copies: int
    nontemporal: bool
    resident: int  # workgroups that should fit on a CU

    @property
    def is_loose(self) -> bool:
        """Whether a lane's codes may start anywhere in a byte or a block."""
        return self.k_multiple == ANY_K

    @property
    def threads(self) -> int:
        return self.waves * self.fragment.target.wave_size

    @property
    def columns(self) -> int:
        return self.fragments * self.fragment.columns

    @property
    def run(self) -> int:
        return WORD * self.fragment.words if self.is_loose else RUN

    @property
    def step(self) -> int:
        return self.run * self.fragment.groups

    @property
    def segments(self) -> int:
        """In a step. Loose weights are scaled one by one."""
        if not self.fragment.is_matrix:
            return self.fragment.groups
        return 1 if self.is_loose else max(1, self.step // min(self.k_multiple, self.block_size))

    @property
    def trades(self) -> bool:
        fragment = self.fragment
        return (
            fragment.is_matrix
            and fragment.groups == 4
            and self.segments > 1
            and self.rows * self.segments > fragment.slots
        )

    @property
    def slot_segments(self) -> int:
        return 1 if self.trades else self.segments

    @property
    def tile_rows(self) -> int:
        """Rows of x in one multiply."""
        return self.fragment.slots // self.slot_segments

    @property
    def row_tiles(self) -> int:
        return self.rows // self.tile_rows

    @property
    def table_bytes(self) -> int:
        return 4 * PAIRS * self.table_copies * (self.fragment.is_matrix and not self.is_loose)

    @property
    def lds_bytes(self) -> int:
        return max(self.table_bytes, 4 * self.waves * self.slot_segments * self.rows * self.columns) + SCALING_BYTES

    def numbers(self) -> Numbers:
        copies: Numbers = {"table_copies": self.table_copies} if self.table_bytes else {}
        return {
            "rows": self.rows,
            "fragments": self.fragments,
            "waves": self.waves,
            "nontemporal_loads": self.nontemporal,
            **copies,
        }


@dataclass(frozen=True)
class Tiles:
    tiling: Tiling
    resident = 1

    @property
    def rows(self) -> int:
        return self.tiling.schedule.tile_m

    @property
    def columns(self) -> int:
        return self.tiling.schedule.tile_n

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def lds_bytes(self) -> int:
        return self.tiling.lds_bytes + SCALING_BYTES

    def numbers(self) -> Numbers:
        return self.tiling.schedule.numbers()


@dataclass(frozen=True)
class CpuTask:
    rows: int
    columns: int
    register_rows: int
    register_columns: int
    segment: int  # of K, with one scale
    is_loose: bool
    has_avx2: bool
    threads = resident = 1

    def numbers(self) -> Numbers:
        return {
            "tile_m": self.rows,
            "tile_n": self.columns,
            "few_rows": self.register_rows,
            "fragments": self.register_columns,
        }


Shape = FewRows | Tiles | CpuTask


def _check_ranges(
    schedule: object, target: Target, ranges: dict[str, tuple[int, int]], powers: tuple[str, ...] = ()
) -> None:
    for name, (low, high) in ranges.items():
        number = getattr(schedule, name)
        if not low <= number <= high or (name in powers and number.bit_count() != 1):
            kind = "a power of two " * (name in powers)
            raise SpecError(f"{name} = {number} must be {kind}from {low} to {high} on {target.name}")


@dataclass(frozen=True)
class CpuSchedule:
    """docs/quantized-linear.md describes each."""

    few_rows: int
    fragments: int
    sums: int
    tile_m: int
    tile_n: int

    def variants(self, spec: Spec, k_multiple: int, target: Target) -> dict[Facts, Shape]:
        ranges = {
            "few_rows": (2, 16),
            "fragments": (1, 8),
            "sums": (self.few_rows, 32),
            "tile_m": (1, 4096),
            "tile_n": (1, 256),
        }
        _check_ranges(self, target, ranges)
        is_loose, has_avx2 = k_multiple == ANY_K, target.cpu_level.startswith("x86")
        segment = WORD if is_loose else min(k_multiple, spec.weights.block_size)

        def task(rows: int) -> CpuTask:
            columns = min(1 if is_loose else self.fragments, self.sums // rows)
            return CpuTask(self.tile_m, self.tile_n, rows, columns, segment, is_loose, has_avx2)

        return {Facts(k_multiple, max(1, self.few_rows // 3)): task(1), Facts(k_multiple): task(self.few_rows)}


@dataclass(frozen=True)
class GpuSchedule:
    """docs/quantized-linear.md describes each."""

    few_rows: int
    fragments: int
    waves: int
    waves_per_cu: int
    table_copies: int
    nontemporal_loads: bool
    tiles_from: int
    tile_m: int
    tile_n: int
    tile_k: int
    waves_m: int
    waves_n: int
    stages: int
    direct_to_lds: bool
    order: str

    def variants(self, spec: Spec, k_multiple: int, target: Target) -> dict[Facts, Shape]:
        """In the order that a call tries them."""
        powers = {
            "few_rows": (16, 32),
            "fragments": (1, 4),
            "waves": (1, 1024 // target.wave_size),
            "table_copies": (4, 64),
        }
        others = {"waves_per_cu": (1, 64), "tiles_from": (0, 2**31 - 1), "tile_n": (16, 256)}
        _check_ranges(self, target, powers | others, tuple(powers))
        *fewer, most = self._few_rows(spec, k_multiple, target)
        # Passes take time in proportion to the results, and tiles the same time until they fill the chip.
        limit = max(most.rows, self.tiles_from * most.rows // self.few_rows // spec.n)
        variants: dict[Facts, Shape] = {Facts(k_multiple, each.rows): each for each in fewer}
        tiles = self._tiles(spec, k_multiple, target)
        for shape in (most, tiles):
            if shape.lds_bytes > target.lds_bytes:
                raise SpecError(
                    f"{shape.rows} rows need {shape.lds_bytes} bytes of LDS, and {target.name} has {target.lds_bytes}"
                )
        return variants | {Facts(k_multiple, limit): most, Facts(k_multiple): tiles}

    def _few_rows(self, spec: Spec, k_multiple: int, target: Target) -> list[FewRows]:
        fragment, is_loose = fragment_for(target, spec.x), k_multiple == ANY_K
        # Fewer columns for each workgroup where that fills the CUs, and then as many waves as run at once.
        fragments = 1 if is_loose else self.fragments
        while fragments > 1 and 8 * spec.n < 7 * target.compute_units * fragments * fragment.columns:
            fragments //= 2
        room = target.compute_units * self.waves_per_cu * fragments * fragment.columns // spec.n
        most = self.waves if fragment.is_matrix else min(self.waves, 8)
        waves = min(most, 1 << max(4, room).bit_length() - 1)
        nontemporal = self.nontemporal_loads and not is_loose
        resident = max(1, self.waves_per_cu // waves) if fragment.is_matrix else 1
        shape = FewRows(
            fragment, 1, fragments, waves, k_multiple, spec.weights.block_size, self.table_copies, nontemporal, resident
        )
        if not fragment.is_matrix:
            return [replace(shape, rows=rows) for rows in (1, _FMA_ROWS)[is_loose:]]
        counts = [shape.tile_rows] if is_loose else sorted({shape.tile_rows, fragment.slots, self.few_rows})
        return [replace(shape, rows=rows) for rows in counts]

    def _tiles(self, spec: Spec, k_multiple: int, target: Target) -> Tiles:
        factor = Factor(spec.x, along_k=True)
        product = Product(factor, factor, k_multiple, is_regular=k_multiple != ANY_K)
        numbers = {name: value for name, value in asdict(self).items() if name in table.Schedule.__dataclass_fields__}
        numbers["tile_k"] = self.tile_k * 2 // spec.x.size  # as many bytes
        instruction = next(iter(instructions_for(product, target)))
        numbers["tile_n"] //= 2 if instruction == "fma" else 1  # its operands take more registers
        tiles = Tiles(
            Tiling(table.Schedule(instruction, **numbers, swizzle=True, group_m=8, xcds=1, split_k=1), product, target)
        )
        if numbers["tile_n"] * numbers["tile_k"] % (WORD * tiles.threads):
            raise SpecError(f"a tile's weights do not divide among {tiles.threads} threads in words of {WORD}")
        return tiles


Schedule = CpuSchedule | GpuSchedule
