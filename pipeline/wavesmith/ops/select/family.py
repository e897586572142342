"""The select family: which variants a kernel has, and how each is written."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from wavesmith.bundle.conventions import numbered
from wavesmith.bundle.conventions.flat import Walk
from wavesmith.bundle.manifest import Kernel, Variant
from wavesmith.compiler.build import Assignment, Unit
from wavesmith.errors import CompileError
from wavesmith.jit.family import Family, Job
from wavesmith.ops.select.payload import dispatch_names, write_payload
from wavesmith.ops.select.promises import Scheduled
from wavesmith.ops.select.schedule import Schedule, schedule_for, widest_item
from wavesmith.ops.select.spec import OPS, Definition, Spec, spec_from
from wavesmith.runtime.choice import choose
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import Overrides
from wavesmith.targets import Target


class Design(NamedTuple):
    walk: Walk
    schedule: Schedule


def _stored(spec: Spec, walk: Walk) -> Variant:
    kernel = spec.signature
    return walk.variant(kernel, numbered(kernel.inputs, kernel.outputs), spec.passed.arguments(kernel))


class Select(Family[Spec, Design]):
    name, ops, keys = "select", OPS, Definition.__struct_fields__

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        return spec_from(op, entry)

    def signature(self, spec: Spec) -> Kernel:
        return spec.signature

    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> list[Design]:
        schedule = schedule_for(target, overrides, spec.record_key)
        contiguous = Walk(0, schedule.run_for(spec) if target.needs_aligned_vectors else 1)
        return [Design(walk, schedule) for walk in dict.fromkeys([contiguous, Walk(1), Walk(spec.max_rank)])]

    def variants_for(self, spec: Spec, piece: Piece, target: Target, overrides: Overrides) -> tuple[Spec, list[Design]]:
        (contiguous, *_), rank = self.variants(spec, target, overrides), len(piece[0].sizes)
        if choose([_stored(spec, contiguous.walk)], piece):
            return spec, [contiguous]
        return spec, [Design(Walk(rank), contiguous.schedule)] * (rank <= spec.max_rank)

    def write(self, spec: Spec, variants: Sequence[Design], job: Job) -> list[Unit]:
        target = job.target
        fitted = {walk: schedule.fitted(spec, target, walk) for walk, schedule in variants}
        stored = {walk: _stored(spec, walk) for walk in fitted}
        # A sum in a narrower type may need only part of each item.
        widest = max(each.dtype.size for each in spec.inputs[: spec.columns])
        widest *= not (spec.op == "cumsum" and spec.summed_as.size < widest)
        dispatches = [
            Scheduled(name, numbers, name == walk.name, numbers.vector_bytes // widest_item(spec) * widest)
            for walk, numbers in fitted.items()
            for name in dispatch_names(walk.name, target)
        ]

        def check(assembly: str) -> None:
            for each in dispatches:
                for problem in each.broken_look_back(assembly, target):
                    raise CompileError(f"the schedule did not take on {each.name} for {target.name}: {problem}")

        payload = write_payload(spec, target, [(walk, fitted[walk], stored[walk].calls[0]) for walk in fitted])
        kernel = structs.replace(job.kernel, variants=tuple(stored.values()))
        return [
            Unit.of(kernel, [payload], [Assignment(each.name, job.script, each) for each in dispatches], check=check)
        ]

    def identity(self, spec: Spec) -> object:
        inputs = [(each.name, each.dtype, int(each.weight)) for each in spec.inputs]
        return spec.op, spec.signature.outputs, spec.tests, inputs


FAMILY = Select()
