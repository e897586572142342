"""What follows from a schedule's numbers for one product, and which numbers are legal."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from wavesmith.codegen.tiles.instructions import Instruction, instructions_for
from wavesmith.codegen.tiles.lds import Image, ScaleRing, spread_far_rows, spread_rows, spread_turned_rows
from wavesmith.codegen.tiles.order import letters_of
from wavesmith.codegen.tiles.product import CHUNK, MX_BLOCK, Factor, Product
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.errors import SpecError, suggest
from wavesmith.targets import Target

_RANGES = {
    "tile_m": (8, 512), "tile_n": (16, 512), "tile_k": (4, 1024), "waves_m": (1, 16), "waves_n": (1, 16),
    "stages": (1, 8), "group_m": (1, 64), "xcds": (1, 64), "split_k": (0, 256),
}  # fmt: skip
_PANEL_BYTES = 128
_ACCUMULATORS = 256
_LONGEST_SCALE_RUN = 32  # bytes
_SPARE_REGISTERS = 12  # the fewest that addresses and counters ever take


def image_for(
    instruction: Instruction, start: int, size: int, depth: int, lies_across: bool = False, widest: int = 0
) -> Image:
    """For `size` of M or N by `depth` of K. A factor that lies across has consecutive elements along M or N.

    Rows along K are cut into panels of at most `widest` bytes, a power of two, or left whole if that is 0.
    """
    item = instruction.product.a.dtype.size
    if lies_across and instruction.transposed_swizzle(_PANEL_BYTES) is not None:
        width = math.gcd(size * item, _PANEL_BYTES)
        return Image(start, depth, size * item, width, instruction.transposed_swizzle(width) or (), along_k=False)
    width = math.gcd(depth * item, widest)
    swizzle = spread_rows(width, instruction.target.lds_bank_bytes)
    if instruction.reads_far_rows:
        swizzle = spread_far_rows(swizzle)
    if lies_across:
        swizzle = spread_turned_rows(swizzle, width, CHUNK // item)
    return Image(start, size, depth * item, width, swizzle)


def register_limit(target: Target, threads: int) -> int:
    """For each thread. The waves of a workgroup share four SIMDs."""
    waves_on_one = -(-threads // target.wave_size // 4)
    if target.driver == "cuda":
        return min(255, 512 // waves_on_one)
    return min(512 if target.matrix == "MFMA" else 256, max(512, target.vector_registers) // waves_on_one)


@dataclass(frozen=True)
class Tiling:
    """A schedule applied to a product on a GPU. Making one raises SpecError if the schedule is illegal there."""

    schedule: Schedule
    product: Product
    target: Target

    def __post_init__(self) -> None:
        if problem := self._problem():
            tile = "x".join(map(str, (*self.tile, self.schedule.tile_k)))
            raise SpecError(
                f"the {tile} schedule is illegal for {self.product.a.dtype} on {self.target.name}: {problem}"
            )

    @cached_property
    def instruction(self) -> Instruction:
        return instructions_for(self.product, self.target)[self.schedule.instruction]

    @property
    def factors(self) -> tuple[Factor, Factor]:
        return self.product.a, self.product.b

    @property
    def tile(self) -> tuple[int, int]:
        return self.schedule.tile_m, self.schedule.tile_n

    @property
    def threads(self) -> int:
        return self.schedule.waves_m * self.schedule.waves_n * self.target.wave_size

    @property
    def depth(self) -> int:
        """Stored elements of K in a tile."""
        return self.schedule.tile_k // self.product.values_per_element

    @property
    def depth_bytes(self) -> int:
        return self.depth * self.product.a.dtype.size

    @property
    def steps(self) -> int:
        return self.depth_bytes // self.instruction.step_bytes

    @property
    def fragments(self) -> tuple[int, int]:
        """Down and across a wave's share of the tile."""
        schedule, instruction = self.schedule, self.instruction
        return (
            schedule.tile_m // schedule.waves_m // instruction.m,
            schedule.tile_n // schedule.waves_n // instruction.n,
        )

    def loaded_together(self, factor: Factor) -> int:
        """How many consecutive indices of M or N one load brings."""
        return factor.per_chunk if self.product.is_regular and not factor.along_k else 1

    def transposes_in_registers(self, factor: Factor) -> bool:
        return self.loaded_together(factor) > 1 and self.instruction.transposed_swizzle(_PANEL_BYTES) is None

    def is_direct(self, factor: Factor) -> bool:
        return self.schedule.direct_to_lds and self.product.is_regular and not self.transposes_in_registers(factor)

    @cached_property
    def images(self) -> list[Image]:
        """A's and B's, then those of any MX scales that are not in rings."""
        images: list[Image] = []
        for factor, size in zip(self.factors, self.tile, strict=True):
            images.append(self._image(sum(image.size for image in images), factor, size))
        blocks = self.schedule.tile_k // MX_BLOCK
        for size in self.tile if self.product.mx and not self.product.has_dense_scales else ():
            images.append(Image(sum(image.size for image in images), size, blocks, blocks))
        return images

    @cached_property
    def rings(self) -> list[ScaleRing]:
        """With the longest runs that LDS has room for."""
        stages, blocks = self.schedule.stages, self.schedule.tile_k // MX_BLOCK
        start, parts = stages * self.stage_bytes, max(1, _LONGEST_SCALE_RUN // max(1, blocks))
        while parts > 1 and start + stages * sum(self.tile) * blocks * parts > self.target.lds_bytes:
            parts //= 2
        rings: list[ScaleRing] = []
        for size in self.tile if self.product.has_dense_scales else ():
            rings.append(ScaleRing(rings[-1].end if rings else start, size, blocks, parts, stages))
        return rings

    def _image(self, start: int, factor: Factor, size: int) -> Image:
        image = image_for(self.instruction, start, size, self.depth, self.loaded_together(factor) > 1)
        return image if self.schedule.swizzle else replace(image, swizzle=())

    @property
    def stage_bytes(self) -> int:
        return sum(image.size for image in self.images)

    @property
    def room_bytes(self) -> int:
        """LDS for one row of a thread's sums. It is an odd number of words, so that threads use different banks."""
        return 4 * (self.fragments[1] * self.instruction.sums_per_lane // len(self.instruction.lane_rows) + 1)

    @property
    def lds_bytes(self) -> int:
        stages = self.schedule.stages if self.product.is_regular else 1
        return max(stages * self.stage_bytes, *(ring.end for ring in self.rings), self.threads * self.room_bytes)

    @property
    def sum_registers(self) -> int:
        return math.prod(self.fragments) * self.instruction.sums_per_lane

    @property
    def least_registers(self) -> int:
        """For each thread: the sums, one step's fragments, and the slab that waits on its way to LDS."""
        waiting = sum(
            image.size for image, factor in zip(self.images, self.factors, strict=False) if not self.is_direct(factor)
        )
        operands = sum(map(math.prod, zip(self.fragments, self.instruction.fragment_registers, strict=True)))
        return self.sum_registers + operands + waiting // 4 // self.threads + _SPARE_REGISTERS

    @property
    def register_limit(self) -> int:
        return register_limit(self.target, self.threads)

    @property
    def llvm_attributes(self) -> str:
        """Sums that fill the accumulator registers are given them. LLVM would otherwise move some in every turn."""
        fills_them = self.target.matrix == "MFMA" and self.sum_registers > _ACCUMULATORS // 2
        return f'"amdgpu-agpr-alloc" = "{self.sum_registers}"' * (fills_them and self.target.generation != "CDNA 1")

    def _problem(self) -> str:
        schedule, target = self.schedule, self.target
        for name, (low, high) in _RANGES.items():
            if not low <= getattr(schedule, name) <= high:
                return f"{name} must be from {low} to {high}, not {getattr(schedule, name)}"
        letters_of(schedule.order)
        if schedule.instruction not in (known := instructions_for(self.product, target)):
            return f"it has no instruction {schedule.instruction!r}; {suggest(schedule.instruction, known)}"
        if self.threads > 1024:
            return f"{schedule.waves_m}x{schedule.waves_n} waves are {self.threads} threads, and the limit is 1024"
        sides = zip(
            "mn", self.tile, (schedule.waves_m, schedule.waves_n), (self.instruction.m, self.instruction.n), strict=True
        )
        for axis, size, waves, fragment in sides:
            if size % (waves * fragment):
                return (
                    f"tile_{axis} must be a multiple of {waves * fragment}: {waves} waves with fragments of {fragment}"
                )
        least = self.instruction.step_bytes * self.product.values_per_element // self.product.a.dtype.size
        if schedule.tile_k < least or schedule.tile_k.bit_count() != 1:
            return (
                f"tile_k must be a power of two, and at least the {least} that {schedule.instruction} takes in a step"
            )
        if schedule.direct_to_lds and not target.loads_direct_to_lds:
            return "the chip has no 16-byte load direct to LDS"
        if schedule.has_nontemporal and target.driver != "hip":
            return "nontemporal accesses are for AMD targets"
        if schedule.direct_to_lds and schedule.stages < 2:
            return "loads direct to LDS need at least 2 stages"
        for name, image, unit in zip(
            ("A", "B", "A's scales", "B's scales"), self.images, (CHUNK, CHUNK, 1, 1), strict=False
        ):
            if image.size % (self.threads * unit):
                return f"{self.threads} threads cannot share {image.size} bytes of {name} in loads of {unit}"
        if self.rings and not (
            schedule.direct_to_lds and all(each.part_bytes % (4 * self.threads) == 0 for each in self.rings)
        ):
            return "its threads cannot share the scales in words that go straight to LDS"
        for factor, size in zip(self.factors, self.tile, strict=True):
            if size % self.loaded_together(factor):
                return f"a side of {size} does not divide into loads of {self.loaded_together(factor)} elements"
        if self.lds_bytes > target.lds_bytes:
            return f"it needs {self.lds_bytes} bytes of LDS, and a workgroup has {target.lds_bytes}"
        if self.least_registers > self.register_limit:
            return f"a thread needs at least {self.least_registers} registers, and has {self.register_limit}"
        return ""
