"""The quantize family. Its one variant takes dense arrays, so a bundle also holds copies for other views."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from wavesmith.bundle.conventions import Array, arrays_of
from wavesmith.bundle.conventions.broadcast import Views
from wavesmith.bundle.conventions.flat import Stretch, call_in_parts, call_on, reduction_in_rounds
from wavesmith.bundle.formula import formula
from wavesmith.bundle.manifest import FunctionCall, Kernel, Variant
from wavesmith.compiler.build import Assignment, Unit
from wavesmith.dtypes import F32, U8
from wavesmith.jit.family import Family, Job
from wavesmith.ops.elementwise import family as elementwise
from wavesmith.ops.elementwise.schedule import schedule_for as elementwise_schedule
from wavesmith.ops.elementwise.spec import spec_from
from wavesmith.ops.quantize.payload import write_dispatch
from wavesmith.ops.quantize.schedule import VECTOR_BYTES, Schedule, schedule_for, tile_means, tile_values
from wavesmith.ops.quantize.spec import FORMATS, MEAN_FAN_IN, NESTED_BLOCK, Definition, Spec
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import NO_OVERRIDES, Overrides, shipped_script
from wavesmith.targets import Target


class Design(NamedTuple):
    schedule: Schedule
    has_copies: bool


def _stored(spec: Spec, target: Target) -> Variant:
    """Nesting quantizes the plain scales from scratch, less their mean."""
    kernel, is_nesting = spec.signature, spec.nested and spec.op == "quantize"
    whole, requires = dict[str, Stretch](), []
    for array in arrays_of(kernel.parameters):
        whole[array.name] = Stretch(array, array.formula("count(x)"), shares=spec.shares.get(array.name, 0))
        is_in_vectors = target.needs_aligned_vectors and (
            array.name in ("x", "data") or (is_nesting and array.name == "absmax")
        )
        alignment = VECTOR_BYTES if is_in_vectors else 1
        requires.append(
            array.formula("count(x) == 0 or (dense(x) and misalignment(x) % alignment == 0)", alignment=alignment)
        )
    count, calls, scratch = whole["x"].length, list[FunctionCall](), 0
    if is_nesting:
        codes, outer, mean = whole["absmax"], whole.pop("nested_absmax"), whole.pop("nested_offset")
        scales = whole["absmax"] = codes._replace(array=Array("absmax", len(kernel.parameters), F32))
        calls, scratch = reduction_in_rounds("mean", scales, mean, MEAN_FAN_IN)  # type: ignore[assignment]
        nested = [scales.named("x"), mean, codes.named("data"), outer.named("absmax")]
        calls.append(call_on("nest", nested, formula("count > 0", count=count), count=scales.length))
    first, guard = call_in_parts(spec.op, list(whole.values()), count), {"type": "facts", "facts": {"dense": True}}
    return Variant(spec.op, (first, *calls), tuple(requires), scratch=scratch, guard=guard)


class Quantize(Family[Spec, Design]):
    name, ops, keys, has_copies = "quantize", ("quantize", "dequantize"), Definition.__struct_fields__, True

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        return Spec.from_entry(op, entry)

    def signature(self, spec: Spec) -> Kernel:
        return spec.signature

    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> list[Design]:
        return [Design(schedule_for(target, overrides, spec.definition()), has_copies=True)]

    def variants_for(self, spec: Spec, piece: Piece, target: Target, overrides: Overrides) -> tuple[Spec, list[Design]]:
        """Most calls are on dense arrays, and need not wait for the copies to compile."""
        return spec, [each._replace(has_copies=False) for each in self.variants(spec, target, overrides)]

    def write(self, spec: Spec, variants: Sequence[Design], job: Job) -> list[Unit]:
        ((schedule, has_copies),) = variants
        target = replace(job.target, wave_size=schedule.wave_size)  # the dispatches of one module must agree on it
        variant, scales = _stored(spec, target), Spec("quantize", FORMATS["int8"], F32, NESTED_BLOCK)
        tilings = {
            spec.op: tile_values(replace(spec, nested=spec.nested and spec.op != "quantize"), target, schedule),
            "mean": tile_means(scales, target, schedule),
            "nest": tile_values(scales, target, schedule),
        }
        calls = {call.function: call for call in variant.calls}
        payloads = [write_dispatch(call, tilings[name], target) for name, call in calls.items()]
        assignments, copies = [Assignment(name, job.script, tilings[name]) for name in calls], list[Variant]()
        for dtype, rank in dict.fromkeys([(spec.dtype, 2), (spec.dtype, 6), (U8, 6), (F32, 6)] * has_copies):
            design = elementwise.Design(
                Views(rank, 1, ("strided", "strided"), False), elementwise_schedule(target, NO_OVERRIDES)
            )
            copy, script = spec_from({"expr": "x", "dtype": dtype.name}), shipped_script("elementwise")
            payload, assignment, stored = elementwise.written(f"copy_{dtype}_{rank}d", copy, design, target, script)
            payloads, assignments, copies = [*payloads, payload], [*assignments, assignment], [*copies, stored]
        kernel = structs.replace(job.kernel, variants=(variant,), copies=tuple(copies))
        return [Unit.of(kernel, payloads, assignments, target=target)]


FAMILY = Quantize()
