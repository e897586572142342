"""The GEMM schedules that are worth trying."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product as combinations

from wavesmith.codegen.tiles.instructions import instructions_for
from wavesmith.codegen.tiles.order import UNPINNED
from wavesmith.codegen.tiles.product import Product
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.errors import SpecError
from wavesmith.ops.spaces.chips import chip_of, resident_groups
from wavesmith.targets import Target

# Rows and columns of a tile, then of its waves. Sides of 96 and 192 fill the CUs where powers of two leave some idle.
_TILES = (
    (256, 128, 4, 2), (128, 256, 2, 4), (192, 192, 2, 4), (192, 128, 4, 2), (128, 192, 2, 4), (128, 128, 2, 2),
    (128, 96, 2, 2), (96, 128, 2, 2), (128, 64, 2, 2), (64, 128, 2, 2), (64, 64, 2, 2), (32, 128, 1, 4),
    (64, 32, 2, 2), (32, 64, 2, 2), (16, 128, 1, 4), (16, 64, 1, 4),
)  # fmt: skip
# Most of these spill on an H100. They need an Instinct's registers, or suit a Radeon's narrow waves.
_AMD_TILES = (
    (256, 256, 2, 2), (256, 256, 2, 4), (256, 192, 2, 2), (256, 192, 4, 2), (192, 256, 2, 2), (192, 256, 2, 4),
    (192, 192, 2, 2), (256, 128, 2, 2), (128, 256, 2, 2), (192, 128, 2, 2), (128, 192, 2, 2), (128, 128, 2, 4),
    (128, 64, 4, 2), (64, 128, 2, 4), (32, 32, 2, 2),
)  # fmt: skip
_CPU_TILES = (6, 24, 54, 96), (64, 128), (16, 32, 64)
_SMALL_TILE = 128 * 64  # these get deeper slabs, or they would wait at a barrier too often
_SPLIT_TILE = 128 * 128  # a product with too few of these to fill the chip does not want larger ones
_MOST_STAGES = 4
_LARGE_ORDERS = UNPINNED, "M2 R M2 R M L"


def _legal(schedule: Schedule, product: Product, target: Target) -> list[Tiling]:
    with suppress(SpecError):
        return [Tiling(schedule, product, target)]
    return []


def residents(tiling: Tiling) -> int:
    """Workgroups on one CU at once. The compiler takes about a quarter more registers than the least."""
    registers = min(tiling.register_limit, tiling.least_registers * 5 // 4 + 8)
    return resident_groups(chip_of(tiling.target), tiling.threads, registers, tiling.lds_bytes)


def _pipelines(schedule: Schedule, product: Product, target: Target) -> Iterator[Schedule]:
    if target.loads_direct_to_lds:
        direct = [replace(schedule, direct_to_lds=True, stages=stages) for stages in range(2, _MOST_STAGES + 1)]
        tilings = [tiling for each in direct for tiling in _legal(each, product, target)]
        # Three stages hide a load's latency. After that, a second workgroup on the CU is worth more than a fourth.
        tilings.sort(key=lambda t: (min(t.schedule.stages, 3), min(residents(t), 2), t.schedule.stages))
        yield from (tiling.schedule for tiling in tilings[-1:])
    if target.driver == "hip":
        through_registers = (replace(schedule, direct_to_lds=False, stages=stages) for stages in (1, 2))
        yield from (tiling.schedule for each in through_registers for tiling in _legal(each, product, target))


def schedules(usual: Schedule, product: Product, target: Target) -> Iterator[Schedule]:
    """`usual` gives the numbers that are not varied. AMD chips, where nothing has been timed, get a wider list."""
    if target.driver == "cpu":
        yield from (replace(usual, tile_m=m, tile_n=n, tile_k=k) for m, n, k in combinations(*_CPU_TILES))
        return
    is_amd = target.driver == "hip"
    for instruction, (m, n, down, across) in combinations(
        instructions_for(product, target), _TILES + _AMD_TILES * is_amd
    ):
        depths = (128, 256) if m * n <= _SMALL_TILE else (64, 128)
        for depth in depths:
            k = depth * product.values_per_element // product.a.dtype.size
            tile = replace(usual, instruction=instruction, tile_m=m, tile_n=n, tile_k=k, waves_m=down, waves_n=across)
            for schedule in _pipelines(replace(tile, split_k=1), product, target):
                yield schedule
                if m * n <= _SPLIT_TILE and depth == 128:
                    yield replace(schedule, split_k=0)
                if is_amd and m * n > _SPLIT_TILE:
                    yield from (replace(schedule, order=order) for order in _LARGE_ORDERS if order != usual.order)
