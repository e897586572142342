"""The experts family. Its products are those of linear layers, and the variants for all row counts compile together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from wavesmith.bundle.formula import holds
from wavesmith.bundle.manifest import Kernel
from wavesmith.compiler.build import Unit
from wavesmith.jit.family import Family, Job
from wavesmith.ops.experts.spec import FAMILY_NAME, GROUPED, MOE, Definition, Spec, Stack
from wavesmith.ops.experts.variant import LONE, Variant, regular_views
from wavesmith.ops.quantized_linear.schedule import (
    CpuSchedule,
    GpuSchedule,
    Schedule,
    check_shapes,
    product_of,
    schedule_for,
)
from wavesmith.ops.quantized_linear.shapes import FewRows, Shape, Tiles
from wavesmith.ops.quantized_linear.spec import ANY_K
from wavesmith.ops.thread_programs import unit_of
from wavesmith.ops.weights.reader import OCTET
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import Overrides
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_CROWDED = 128
_COLUMNS = 2**14  # about as many as the experts in use have together


class Design(NamedTuple):
    k_multiples: tuple[int, ...]  # all ANY_K for the general variants
    schedule: Schedule

    @property
    def is_regular(self) -> bool:
        return ANY_K not in self.k_multiples


def record_key(spec: Spec) -> Values:
    scheme = spec.stacks[0].scheme
    return {"op": spec.op, "weights": str(scheme or "plain"), "dtype": spec.x.name}


def _can_be_regular(spec: Spec, target: Target) -> bool:
    """Loads along N cannot take turns between two halves, and the CPU's kernel has none."""
    is_transposed = spec.is_transposed and not all(each.scheme for each in spec.stacks)
    is_awkward = target.driver == "cpu" or (spec.gate and not spec.gate.interleaved and not spec.stacks[0].scheme)
    return not (is_transposed and is_awkward) and all(each.k_multiple != ANY_K for each in spec.stacks)


def _with_room_to_decode(tile: dict[str, int], target: Target) -> dict[str, int]:
    """More waves share a tile, if its sums would take half of a lane's registers."""
    sums = tile["tile_m"] * tile["tile_n"] // max(1, tile["waves_m"] * tile["waves_n"] * target.wave_size)
    return tile | {"waves_m": 2 * tile["waves_m"]} if sums >= _CROWDED else tile


def _gpu_shapes(spec: Spec, stack: Stack, k_multiple: int, schedule: GpuSchedule, target: Target) -> list[Shape]:
    """One for each tile. If both stacks are quantized, kernels for few rows stand in for a first tile from 0."""
    product = product_of(spec.x, k_multiple)
    if spec.is_transposed and product.is_regular and not stack.scheme:
        product = replace(product, b=replace(product.b, along_k=False, outer_multiple=OCTET))
    tiles = [_with_room_to_decode(tile, target) if stack.scheme else tile for tile in schedule.tiles]
    first, *others = tiles[: None if product.is_regular else 2]
    shapes: list[FewRows | Tiles] = [schedule.tile_shape(tile, product, stack.scheme, target) for tile in others]
    if stack.scheme and others and not first["from"] and all(each.scheme for each in spec.stacks):
        few = schedule.few_row_shapes(stack.scheme, spec.x, _COLUMNS, k_multiple, target)
        shapes[:0] = [
            *(each for each in few if each.rows == 1 and product.is_regular and not each.fragment.is_matrix),
            replace(few[-1], rows=few[-1].fragment.slots),
        ]
    else:
        shapes.insert(0, schedule.tile_shape(first, product, stack.scheme, target))
    check_shapes(shapes, target)
    return list(shapes)


def variants_of(spec: Spec, design: Design, target: Target) -> list[Variant]:
    schedule, stacks = design.schedule, list(zip(spec.stacks, design.k_multiples, strict=True))
    shapes: list[Sequence[Shape]]
    if isinstance(schedule, CpuSchedule):
        shapes, limits = [schedule.tasks(stack.scheme, multiple, target) for stack, multiple in stacks], [2]
    else:
        schedule.check(target)
        shapes = [_gpu_shapes(spec, stack, multiple, schedule, target) for stack, multiple in stacks]
        limits = [LONE] * (shapes[0][0].rows == 1) + [max(2, tile["from"]) for tile in schedule.tiles[1:]]
        limits = limits[: len(shapes[0]) - 1]
    pairs = zip(zip(*shapes, strict=True), [*limits, 0], strict=True)
    return [Variant(spec, own, design.is_regular, limit, target) for own, limit in pairs]


class Experts(Family[Spec, Design]):
    name, ops, keys = FAMILY_NAME, (GROUPED, MOE), Definition.__struct_fields__

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        return Spec.from_entry(op, entry)

    def signature(self, spec: Spec) -> Kernel:
        return spec.signature

    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> list[Design]:
        schedule = schedule_for(target, overrides, record_key(spec), self.name)
        regular = Design(tuple(each.k_multiple for each in spec.stacks), schedule)
        return [*[regular] * _can_be_regular(spec, target), Design((ANY_K,) * len(spec.stacks), schedule)]

    def variants_for(self, spec: Spec, piece: Piece, target: Target, overrides: Overrides) -> tuple[Spec, list[Design]]:
        is_regular = all(holds(each, piece) for each in regular_views(spec, target))
        return spec, [self.variants(spec, target, overrides)[0 if is_regular else -1]]

    def write(self, spec: Spec, variants: Sequence[Design], job: Job) -> list[Unit]:
        """Each has a module of its own, so that they compile side by side."""
        written = [each for design in variants for each in variants_of(spec, design, job.target)]
        return [unit_of(job, [each.stored], each.programs(), f".{each.name}") for each in written]

    def identity(self, spec: Spec) -> object:
        return replace(spec, stacks=tuple(each._replace(k_multiple=ANY_K) for each in spec.stacks)).definition()


FAMILY = Experts()
