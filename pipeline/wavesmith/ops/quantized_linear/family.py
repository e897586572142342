"""The family of linear layers with quantized weights. The variants for every count of rows are compiled together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from wavesmith.bundle.conventions.matrix import PackedFacts
from wavesmith.bundle.manifest import Kernel
from wavesmith.compiler.build import Unit
from wavesmith.jit.family import Family, Job
from wavesmith.ops.quantized_linear.payload import Variant
from wavesmith.ops.quantized_linear.schedule import GpuSchedule, Schedule, schedule_for
from wavesmith.ops.quantized_linear.spec import ANY_K, OP, Definition, Spec
from wavesmith.ops.thread_programs import unit_of
from wavesmith.runtime.choice import choose
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import Overrides
from wavesmith.targets import Target


class Design(NamedTuple):
    """The variants for each K that is a multiple of one number."""

    k_multiple: int
    n: int
    schedule: Schedule


class QuantizedLinear(Family[Spec, Design]):
    name, ops, keys = OP, (OP,), Definition.__struct_fields__

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        return Spec.from_entry(entry)

    def signature(self, spec: Spec) -> Kernel:
        return spec.signature

    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> list[Design]:
        schedule = schedule_for(target, overrides, spec.record_key)
        return [Design(multiple, spec.n, schedule) for multiple in dict.fromkeys((spec.k_multiple, ANY_K))]

    def variants_for(self, spec: Spec, piece: Piece, target: Target, overrides: Overrides) -> tuple[Spec, list[Design]]:
        is_regular = choose([PackedFacts(spec.k_multiple).variant("", spec.signature, {}, target)], piece)
        return spec, [self.variants(spec, target, overrides)[0 if is_regular else -1]]

    def write(self, spec: Spec, variants: Sequence[Design], job: Job) -> list[Unit]:
        target, schedule = job.target, variants[0].schedule
        shapes = [pair for each in variants for pair in schedule.variants(spec, each.k_multiple, target).items()]
        written = [Variant(spec, facts, shape, target) for facts, shape in shapes]
        programs = [one for each in written for one in each.programs()]
        unit = unit_of(job, [each.stored for each in written], programs)
        if not isinstance(schedule, GpuSchedule) or schedule.is_chosen:
            return [unit]

        def lighter(dispatch: str) -> Unit:
            """A long epilogue can leave no room for the largest tile."""
            if dispatch.startswith("shared"):
                fewer = replace(schedule, shared_x=schedule.shared_x[:-1])
            elif len(schedule.tiles) > 1:
                fewer = replace(schedule, tiles=schedule.tiles[:-1])
            else:
                next(each for each in programs if each.name == dispatch).lighter()
            return self.write(spec, [each._replace(schedule=fewer) for each in variants], job)[0]

        return [replace(unit, lighter=lighter)]

    def identity(self, spec: Spec) -> object:
        return replace(spec, n=1, k_multiple=ANY_K).definition(), spec.result


FAMILY = QuantizedLinear()
