"""An analytical model of a GEMM schedule's time: that of the busiest CU, or of memory. docs/tuning.md explains it."""

from dataclasses import dataclass
from typing import NamedTuple

from wavesmith.bundle.conventions.matrix import Facts, Size
from wavesmith.codegen.tiles.order import UNPINNED
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.ops.gemm.candidates import residents
from wavesmith.ops.spaces.chips import Chip, chip_of


@dataclass(frozen=True)
class Constants:
    """Fitted to an H100's times by tools/fit_gemm_model.py. They are in cycles of one CU, so other chips reuse them."""

    matrix_share: float = 0.927  # of the peak, that a loop of nothing else reaches
    lds_share: float = 0.984  # of the banks' width
    cache_bytes: float = 64  # that a CU draws from the shared cache in a cycle
    latency: float = 302  # of a load
    barrier: float = 30  # lost in each slab, where no other workgroup fills in
    start: float = 2530  # from a workgroup's launch to its first product
    store_bytes: float = 17.5  # of results in a cycle
    launch: float = 2740
    memory_share: float = 0.801  # of the peak bandwidth
    overlap: float = 2.91  # how sharply the slowest resource hides the others


FITTED = Constants()
_VALU_SHARE = 1 / 8  # of the 16-bit matrix rate: f32 anywhere


class Estimate(NamedTuple):
    seconds: float
    workgroups: int
    rounds: int  # the workgroups that the busiest CU runs
    limit: str  # what the main loop waits for most


def _slowest(overlap: float, *times: float) -> float:
    return float(sum(time**overlap for time in times) ** (1 / overlap))


def _flops_a_cycle(tiling: Tiling, chip: Chip) -> float:
    dtype, generation = tiling.product.a.dtype, tiling.target.generation
    has_fast_bytes = not generation or generation in ("CDNA 3", "CDNA 4", "RDNA 2", "RDNA 4")
    scale = _VALU_SHARE if dtype.size == 4 else 2 if dtype.size == 1 and has_fast_bytes else 1
    return chip.flops * scale * tiling.product.values_per_element / chip.units / chip.clock


def _slab_cycles(tiling: Tiling, chip: Chip, constants: Constants) -> dict[str, float]:
    """What one workgroup asks of each of a CU's resources, for one tile's depth of K."""
    schedule = tiling.schedule
    read = (schedule.tile_m * schedule.waves_n + schedule.tile_n * schedule.waves_m) * tiling.depth_bytes
    # A factor that passes through registers takes an instruction to store, and more if it is transposed on the way.
    written = sum(
        image.size * (1 if tiling.is_direct(factor) else 3 if tiling.transposes_in_registers(factor) else 2)
        for factor, image in zip(tiling.factors, tiling.images, strict=False)
    )
    flops = 2 * schedule.tile_m * schedule.tile_n * schedule.tile_k
    return {
        "matrix units": flops / _flops_a_cycle(tiling, chip) / constants.matrix_share,
        "LDS": (read + written) / tiling.target.lds_bank_bytes / constants.lds_share,
        "cache": tiling.stage_bytes / constants.cache_bytes,
    }


def estimate(tiling: Tiling, size: Size, out_bytes: int, constants: Constants = FITTED) -> Estimate:
    """`size` counts K in stored elements."""
    schedule, chip = tiling.schedule, chip_of(tiling.target)
    facts = Facts("", tile_m=schedule.tile_m, tile_n=schedule.tile_n, tile_k=tiling.depth, split_k=schedule.split_k)
    work = facts.work(size, max(1, tiling.target.compute_units))
    workgroups, parts, slabs = work["workgroups"], work["parts"], work["steps"]
    is_split = schedule.split_k != 1

    asked = _slab_cycles(tiling, chip, constants)
    waiting = constants.latency / max(1, schedule.stages - schedule.direct_to_lds)
    barrier = constants.barrier * (2 if schedule.stages == 1 else 1) * (1.5 if schedule.order == UNPINNED else 1)
    stored = min(schedule.tile_m, size.m) * min(schedule.tile_n, size.n) * (4 if is_split else out_bytes)

    def together(count: int) -> float:
        """Cycles for this many workgroups that share a CU."""
        slab = _slowest(constants.overlap, *(count * cycles for cycles in asked.values()), waiting) + barrier
        return constants.start + slabs * slab + count * stored / constants.store_bytes if count else 0

    rounds, at_once = -(-workgroups // chip.units), residents(tiling)
    busiest = (rounds // at_once * together(at_once) + together(rounds % at_once)) / chip.clock

    bandwidth, results = chip.bandwidth * constants.memory_share, size.batches * size.m * size.n
    memory = (size.batches * (size.m + size.n) * size.k * tiling.product.a.dtype.size + results * out_bytes) / bandwidth
    seconds = constants.launch / chip.clock + _slowest(2 * constants.overlap, busiest, memory)
    if is_split:
        seconds += constants.launch / chip.clock + 4 * parts * results / bandwidth
    limits = {name: cycles * min(at_once, rounds) for name, cycles in asked.items()} | {"latency": waiting}
    return Estimate(seconds, workgroups, rounds, "memory" if memory > busiest else max(limits, key=limits.__getitem__))


def estimate_on_cpu(schedule: Schedule, size: Size, chip: Chip) -> float:
    """Whole tiles dealt to the cores. Each element of the factors is fetched once for each tile that uses it."""
    tiles: int = size.batches * -(-size.m // schedule.tile_m) * -(-size.n // schedule.tile_n)
    work = 2 * schedule.tile_m * schedule.tile_n + 16 * (schedule.tile_m + schedule.tile_n)
    return float(-(-tiles // chip.units) * work * size.k * chip.units / chip.flops)
