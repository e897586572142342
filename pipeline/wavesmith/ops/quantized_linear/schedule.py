"""The numbers of a quantized linear layer's schedule, and the kernels that they make for each count of rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from wavesmith.bundle.conventions.matrix import PackedFacts
from wavesmith.codegen.tiles.instructions import instructions_for
from wavesmith.codegen.tiles.product import CHUNK, Factor, Product
from wavesmith.codegen.tiles.schedule import Schedule as TileSchedule
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.dtypes import DTYPES, F32, U8, DType
from wavesmith.errors import SpecError
from wavesmith.ops.quantized_linear.few_rows.fragments import dots_for, fragment_for
from wavesmith.ops.quantized_linear.shapes import X_LINE, CpuTask, FewRows, Shape, Tiles
from wavesmith.ops.quantized_linear.spec import ANY_K, OP, Spec
from wavesmith.ops.weights.reader import OCTET
from wavesmith.ops.weights.schemes import MAX_K, Scheme
from wavesmith.schedules import Overrides, numbers_for
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_FMA_ROWS = 4  # more would not fit a lane's registers
_WIDEST_TILE = 256  # with MAX_K, a workgroup's weights can be counted in 32 bits
_NARROW_K = 128  # the multiple of K that a product of codes takes
_CPU_STACK = 31 * 1024  # IREE allows a dispatch 32 KiB
_TILE_KEYS = ("from", "tile_m", "tile_n", "tile_k", "waves_m", "waves_n", "stages")
_SHARED_KEYS = ("from", "tile_m", "tile_n", "waves_n", "waves_k")
Start = tuple[int, FewRows | Tiles]  # a kernel, and the M x N from which it takes over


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

    task_rows: int
    task_columns: int
    task_depth: int
    register_rows: int
    register_columns: int

    def variants(self, spec: Spec, k_multiple: int, target: Target) -> dict[PackedFacts, Shape]:
        one_row, task = self.tasks(spec.weights, k_multiple, target)
        return {PackedFacts(k_multiple, 1): one_row, PackedFacts(k_multiple): task}

    def tasks(self, scheme: Scheme | None, k_multiple: int, target: Target) -> tuple[CpuTask, CpuTask]:
        """For one row, and for more."""
        powers = {
            "task_columns": (self.register_columns, _WIDEST_TILE),
            "task_depth": (64, 4096),
            "register_columns": (1, 8),
        }
        _check_ranges(self, target, {"register_rows": (2, 8), "task_rows": (2, 4096)} | powers, tuple(powers))
        if self.task_rows % self.register_rows:
            raise SpecError(f"task_rows = {self.task_rows} must be a multiple of register_rows = {self.register_rows}")
        block = scheme.block_size if scheme else 0
        segment = OCTET if k_multiple <= OCTET else max(32, math.gcd(k_multiple, block, 64))
        task = CpuTask(
            self.task_rows, self.task_columns, self.task_depth, self.register_rows, self.register_columns, segment
        )
        if task.stack_bytes > _CPU_STACK:
            raise SpecError(f"a task needs {task.stack_bytes} bytes for its sums and weights, and has {_CPU_STACK}")
        one_row = replace(task, rows=1, register_rows=1)
        if one_row.is_direct:  # it reads each weight row straight through
            one_row = replace(one_row, depth=MAX_K, register_columns=1)
        return one_row, task


@dataclass(frozen=True)
class GpuSchedule:
    """docs/quantized-linear.md describes each."""

    fragments: int
    waves: int
    waves_per_cu: int
    table_copies: int
    nontemporal_loads: bool
    direct_to_lds: bool
    order: str
    tiles: list[dict[str, int]]
    few_rows: int = 16
    light_rows: int = 0
    narrow_tiles: list[dict[str, int]] = field(default_factory=list)
    shared_x: list[dict[str, int]] = field(default_factory=list)
    is_chosen: bool = False  # whether the user set the tiles

    def check(self, target: Target) -> None:
        powers = {
            "few_rows": (16, 32),
            "fragments": (1, 4),
            "waves": (1, 1024 // target.wave_size),
            "table_copies": (4, 64),
        }
        _check_ranges(self, target, powers | {"waves_per_cu": (1, 64), "light_rows": (0, 4)}, tuple(powers))
        _check_entries("tiles", [*(self.tiles or [{}]), *self.narrow_tiles], _TILE_KEYS)
        _check_entries("shared_x", self.shared_x, _SHARED_KEYS)

    def variants(self, spec: Spec, k_multiple: int, target: Target) -> dict[PackedFacts, Shape]:
        """In the order that a call tries them."""
        self.check(target)
        *fewer, most = self.few_row_shapes(spec.weights, spec.x, spec.n, k_multiple, target)
        narrow = self._narrow_product(spec, k_multiple, target)
        # The general variants make do with the first tile.
        tiles = self.narrow_tiles if narrow else self.tiles[:1] if k_multiple == ANY_K else self.tiles
        product, scheme = (narrow, None) if narrow else (product_of(spec.x, k_multiple), spec.weights)
        larger: list[Start] = [(tile["from"], self.tile_shape(tile, product, scheme, target)) for tile in tiles]
        while spec.x is F32 and len(larger) > 1 and larger[-1][1].name == larger[-2][1].name:
            larger.pop()  # its smaller forms of two tiles may be alike
        if shared := [] if narrow else self._shared(most, target):
            larger = [*shared, *(each for each in larger if each[1].rows > shared[-1][1].rows)]
        check_shapes([most, *(shape for _, shape in larger)], target)
        found: dict[PackedFacts, Shape] = {PackedFacts(k_multiple, each.rows): each for each in fewer}
        return found | {PackedFacts(k_multiple, limit): shape for limit, shape in self._limits(most, larger, spec.n)}

    def _limits(self, most: FewRows, larger: Sequence[Start], n: int) -> Iterator[tuple[int, Shape]]:
        """The most rows that each takes. Passes take time in proportion to them, and a tile until it fills the chip."""
        start, first = larger[0]
        covered = max(most.rows, start * most.rows // self.few_rows // n, first.rows // 2 * isinstance(first, FewRows))
        yield covered, most
        for (_, shape), (start, following) in pairwise(larger):
            if isinstance(shape, Tiles):
                limit = max(covered + 1, start // n, shape.rows)
            else:  # it is left out if the next is as good for all the rows that it would take
                limit = max(start // n // shape.rows, following.rows > shape.rows) * shape.rows
            if limit > covered:
                yield (covered := limit), shape
        yield 0, larger[-1][1]

    def _shared(self, most: FewRows, target: Target) -> list[Start]:
        """With codes of 8 bits, reading them takes longer than all that sharing x saves."""
        if most.is_loose or most.scheme.bits != 4 or not most.fragment.is_matrix:
            return []
        shared: list[Start] = [(entry["from"], self._shared_shape(entry, most)) for entry in self.shared_x]
        # The user's table_copies may leave no room for the target's.
        return [each for each in shared if self.is_chosen or each[1].lds_bytes <= target.lds_bytes]

    def _shared_shape(self, entry: Mapping[str, int], few: FewRows) -> FewRows:
        rows, columns, waves_n, waves_k = (entry[key] for key in _SHARED_KEYS[1:])
        waves, fragments = waves_n * waves_k, columns // max(1, waves_n * few.fragment.columns)
        shape = replace(few, rows=rows, fragments=fragments, waves=waves, resident=1, abreast=waves_n)
        are_powers = all(each > 0 and each.bit_count() == 1 for each in (rows, columns, waves_n, waves_k))
        is_in_range = 16 <= rows <= 128 and 1 <= fragments <= 4 and columns <= _WIDEST_TILE and shape.threads <= 1024
        if not (are_powers and is_in_range):
            raise SpecError(
                f"an entry of shared_x needs powers of two, with 16 to 128 rows, at most {_WIDEST_TILE} columns of"
                f" which a wave has 16 to 64, and at most 1024 threads; it is {dict(entry)}"
            )
        row_bytes = shape.depth * few.fragment.dtype.size
        if row_bytes < X_LINE or rows * row_bytes < CHUNK * shape.threads:
            raise SpecError(f"{shape.name} has too little of x for {shape.threads} threads; raise waves_k or tile_m")
        return replace(shape, direct_to_lds=self.direct_to_lds)

    def _narrow_product(self, spec: Spec, k_multiple: int, target: Target) -> Product | None:
        """If the checkpoint quantizes x too, and the chip can multiply the codes of both."""
        scheme, mx = spec.weights, spec.weights.format * spec.weights.form.is_microscaled
        if not (scheme.quantizes_x and self.narrow_tiles and k_multiple == _NARROW_K and spec.x is not F32):
            return None
        has_one_scale = all(
            scheme.block_size == tile["tile_k"] and scheme.block_rows % tile["tile_n"] == 0
            for tile in self.narrow_tiles
        )
        if not (target.has_mx if mx else target.fp8 and (has_one_scale or not scheme.block_size)):
            return None
        factor = Factor(U8 if mx == "mxfp4" else DTYPES["f8e4m3fn" + "uz" * (target.fp8 == "fnuz")], along_k=True)
        return Product(factor, factor, _NARROW_K * scheme.bits // 8, mx=mx)

    def few_row_shapes(self, scheme: Scheme, x: DType, n: int, k_multiple: int, target: Target) -> list[FewRows]:
        """`n` is about how many columns there are to share out."""
        fragment, is_loose = fragment_for(target, x), k_multiple == ANY_K
        # Fewer columns for each workgroup where that fills the CUs, and then as many waves as run at once.
        fragments = 1 if is_loose else self.fragments
        while fragments > 1 and 8 * n < 7 * target.compute_units * fragments * fragment.columns:
            fragments //= 2
        room = target.compute_units * self.waves_per_cu * fragments * fragment.columns // n
        most = self.waves if fragment.is_matrix else min(self.waves, 8)
        waves = min(most, 1 << max(4, room).bit_length() - 1)
        nontemporal = self.nontemporal_loads and not is_loose
        resident = max(1, self.waves_per_cu // waves) if fragment.is_matrix else 1
        shape = FewRows(fragment, 1, fragments, waves, k_multiple, scheme, self.table_copies, nontemporal, resident)
        if not fragment.is_matrix:
            return [replace(shape, rows=rows) for rows in (1, _FMA_ROWS)[is_loose:]]
        counts = [shape.tile_rows] if is_loose else sorted({shape.tile_rows, fragment.slots, self.few_rows})
        dots = None if is_loose else dots_for(target, x)
        first = (
            [replace(shape, fragment=dots, fragments=2 * fragments, waves=min(waves, 8), resident=1)] if dots else []
        )
        if self.light_rows and not (dots or is_loose or shape.table_bytes):
            light = replace(self, fragments=-(-self.fragments // 2), waves_per_cu=2 * self.waves_per_cu, light_rows=0)
            first = [replace(light.few_row_shapes(scheme, x, n, k_multiple, target)[0], rows=self.light_rows)]
            counts = [rows for rows in counts if rows > self.light_rows]
        return first + [replace(shape, rows=rows) for rows in counts]

    def tile_shape(self, tile: Mapping[str, int], product: Product, scheme: Scheme | None, target: Target) -> Tiles:
        instruction = next(iter(instructions_for(product, target)))
        m, n, k, waves_m, waves_n, stages = (tile[key] for key in _TILE_KEYS[1:])
        if (
            product.a.dtype is F32
        ):  # its operands take more LDS and registers, and more again with no matrix instruction
            m, n, k = min(m, 128), min(n, 64 if instruction == "fma" else 128), max(k // 2, min(k, 32))
        schedule = TileSchedule(
            instruction,
            m,
            n,
            k * product.values_per_element,
            waves_m,
            waves_n,
            stages,
            self.direct_to_lds,
            swizzle=True,
            group_m=8,
            xcds=1,
            order=self.order,
            split_k=1,
        )
        tiles = Tiles(Tiling(schedule, product, target), scheme)
        if scheme and n > _WIDEST_TILE:
            raise SpecError(f"with quantized weights tile_n can be at most {_WIDEST_TILE}, not {n}")
        if scheme and n * k % (OCTET * tiles.threads):
            raise SpecError(f"a tile's {n}x{k} weights do not divide among {tiles.threads} threads in eights")
        return tiles


def product_of(x: DType, k_multiple: int) -> Product:
    factor = Factor(x, along_k=True)
    return Product(factor, factor, k_multiple, is_regular=k_multiple != ANY_K)


def check_shapes(shapes: Sequence[FewRows | Tiles], target: Target) -> None:
    for shape in shapes:
        if [each.name for each in shapes].count(shape.name) > 1:
            raise SpecError(f"two entries of tiles or shared_x come to {shape.name}")
        if shape.lds_bytes > target.lds_bytes:
            raise SpecError(
                f"{shape.name} needs {shape.lds_bytes} bytes of LDS, and {target.name} has {target.lds_bytes}"
            )


def _check_entries(name: str, entries: Any, keys: tuple[str, ...]) -> None:
    for entry in entries:
        if not isinstance(entry, dict) or {*entry} != {*keys} or any(type(each) is not int for each in entry.values()):
            raise SpecError(f"{name} needs at least one entry, each with whole numbers for {', '.join(keys)}")


Schedule = CpuSchedule | GpuSchedule


def schedule_for(target: Target, overrides: Overrides, record_key: Values | None = None, family: str = OP) -> Schedule:
    numbers, chosen = numbers_for(family, target, overrides, record_key)
    if target.driver == "cpu":
        return CpuSchedule(**numbers)
    if "tiles" in chosen and "shared_x" not in chosen:  # or the target's would stand in for some of the user's tiles
        numbers["shared_x"] = []
    return GpuSchedule(**numbers, is_chosen=bool({"tiles", "shared_x"} & {*chosen}))
