"""Which variants a product gets: exact shapes, then fixed N and K, any size, any alignment, and any view."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from msgspec import structs

from wavesmith.bundle.conventions.matrix import ANY_LAYOUT, Facts, Size, best_fit
from wavesmith.codegen.tiles.cpu_program import check_cpu_schedule
from wavesmith.codegen.tiles.instructions import instructions_for
from wavesmith.codegen.tiles.product import CHUNK, values_per_element
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.errors import SpecError
from wavesmith.ops.gemm.spec import Spec
from wavesmith.ops.gemm.table import GemmTable
from wavesmith.targets import Target


@dataclass(frozen=True)
class Variant:
    facts: Facts
    schedule: Schedule
    is_chosen: bool = False  # by the user or an entry, so that nothing lighter may stand in for it

    @property
    def name(self) -> str:
        facts, schedule = self.facts, self.schedule
        tile = f"_{schedule.tile_m}x{schedule.tile_n}x{schedule.tile_k}" + "_split" * (facts.split_k != 1)
        return facts.group.removesuffix("_unaligned") + tile + "_unaligned" * facts.is_unaligned


def _multiply_speed(target: Target) -> int:
    """In steps of 512 multiply-adds a cycle on a CU. CUDA's costs were chosen by timing, so they stay."""
    if target.driver != "hip":
        return 1
    return max(1, round(target.teraflops * 500 / target.compute_units / target.gigahertz / 512))


def variant_of(
    spec: Spec,
    target: Target,
    schedule: Schedule,
    layout: str,
    sizes: tuple[int, int, int] = (0, 0, 0),
    is_chosen: bool = True,
) -> Variant:
    """Raises SpecError if the schedule is illegal. `sizes` are M, N and K where they are fixed."""
    m, n, k = sizes
    facts = Facts(layout, m, n, k // values_per_element(spec.mx))
    if target.driver == "cpu":
        check_cpu_schedule(schedule)
        return Variant(facts, schedule)
    tiling = Tiling(schedule, spec.product(facts), target)
    # AMD's documents promise loads direct to LDS only from whole words.
    alignment = CHUNK if target.needs_aligned_vectors else 4 if schedule.direct_to_lds else 1
    facts = structs.replace(
        facts,
        alignment=1 if layout == ANY_LAYOUT else alignment,
        plain_results=n > 0 and n % CHUNK == 0,
        tile_m=schedule.tile_m,
        tile_n=schedule.tile_n,
        tile_k=tiling.depth,
        split_k=schedule.split_k,
        multiply_speed=_multiply_speed(target),
    )
    return Variant(facts, schedule, is_chosen)


def exact_variants(spec: Spec, target: Target, table: GemmTable, layout: str) -> list[Variant]:
    """The table's shapes that the spec leaves possible. A record's tile may give way to a heavy epilogue."""
    recorded = replace(table, shapes=()).exact(spec.type_name, layout)
    return [
        variant_of(spec, target, schedule, layout, sizes, is_chosen=sizes not in recorded)
        for sizes, schedule in table.exact(spec.type_name, layout).items()
        if all(not fixed or size in (0, fixed) for fixed, size in zip((spec.m, spec.n, spec.k), sizes, strict=True))
    ]


def general_variants(spec: Spec, target: Target, table: GemmTable, layout: str) -> list[Variant]:
    """The general tiles, for the spec's sizes. One that may split K comes both ways, unless an entry is its twin."""
    if target.driver != "cpu":
        instructions_for(spec.product(Facts(layout)), target)  # a type that the chip lacks has no tiles either
    schedules: list[Schedule] = []
    for schedule in table.general(spec.type_name, layout):
        whole = replace(schedule, split_k=1)
        is_listed = any(replace(each, stages=whole.stages) == whole for each in schedules)
        schedules += [whole] * (schedule.split_k == 0 and not is_listed) + [schedule]
    sizes, is_chosen = (spec.m, spec.n, spec.k), table.is_shaped_by_user
    variants = [variant_of(spec, target, schedule, layout, sizes, is_chosen) for schedule in dict.fromkeys(schedules)]
    if not spec.n:
        return variants
    # Leave out those that no M would get.
    facts, rows = [each.facts for each in variants], [spec.m] if spec.m else [2**power for power in range(17)]
    wanted = {best_fit(facts, Size(m, spec.n, spec.stored_k), target.compute_units) for m in rows}
    return [variant for i, variant in enumerate(variants) if i in wanted]


def by_scales(spec: Spec, target: Target, variants: list[Variant]) -> list[list[Variant]]:
    """With MX scales, first their forms for scales as those are usually stored."""
    dense = []
    for variant in variants if spec.mx and target.driver != "cpu" else ():
        facts = structs.replace(variant.facts, dense_scales=True)
        with suppress(SpecError):
            Tiling(variant.schedule, spec.product(facts), target)
            dense += [replace(variant, facts=facts)] * (facts.k % facts.tile_k == 0)
    return [dense, variants]


def _middle(tiles: list[Schedule]) -> Schedule:
    """The one to have if there is room for only one."""
    sizes = list({(each.tile_m, each.tile_n): each for each in tiles}.values())
    return replace(sizes[(len(sizes) - 1) // 2], split_k=1)


def unaligned_variants(spec: Spec, target: Target, table: GemmTable, layout: str) -> list[Variant]:
    """Where the general tiles need aligned lines: one that goes through registers, and needs none."""
    tiles = replace(table, chosen={}).all_tiles(spec.type_name, layout)
    if not (target.needs_aligned_vectors or any(each.direct_to_lds for each in table.general(spec.type_name, layout))):
        return []
    schedule = replace(_middle(tiles), direct_to_lds=False, stages=2)
    schedule = replace(schedule, order=table.usual["order"])  # the tile's own is for loads straight to LDS
    facts = variant_of(spec, target, schedule, layout).facts
    return [Variant(structs.replace(facts, alignment=1, is_unaligned=True), schedule)]


def any_view_variant(spec: Spec, target: Target, table: GemmTable) -> Variant:
    """It loads element by element, so a small tile serves it best."""
    schedule = replace(table, chosen={}).all_tiles(spec.type_name, ANY_LAYOUT)[-1]
    return variant_of(spec, target, replace(schedule, split_k=1), ANY_LAYOUT, is_chosen=False)


def bundled_variants(spec: Spec, target: Target, table: GemmTable) -> list[Variant]:
    variants: list[Variant] = []
    for layout in spec.layouts:
        exact = exact_variants(spec, target, table, layout)
        is_covered = any(each.facts.m in (0, spec.m) for each in exact) and spec.n
        for group in (exact, [] if is_covered else general_variants(spec, target, table, layout)):
            variants += chain(*by_scales(spec, target, group))
        if spec.n:  # other sizes get one tile
            schedule = _middle(table.general(spec.type_name, layout))
            variants.append(variant_of(spec, target, schedule, layout, is_chosen=False))
        variants += unaligned_variants(spec, target, table, layout)
    return [*variants, any_view_variant(spec, target, table)]
