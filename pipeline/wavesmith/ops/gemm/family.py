"""The family of matrix products: which variants a call compiles, and how each is written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import structs

from wavesmith.bundle import manifest
from wavesmith.bundle.conventions import arrays_of
from wavesmith.bundle.conventions.matrix import Facts
from wavesmith.bundle.formula import holds
from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.codegen.tiles.product import values_per_element
from wavesmith.codegen.tiles.promises import lighter_tiling
from wavesmith.compiler.build import Assignment, Unit
from wavesmith.errors import CompileError, SpecError
from wavesmith.jit.family import Family, Job
from wavesmith.ops.gemm import variants as choices
from wavesmith.ops.gemm.payload import Payload
from wavesmith.ops.gemm.scheduled import ScheduledDispatch, scheduled_dispatches
from wavesmith.ops.gemm.spec import Definition, Spec, spec_from
from wavesmith.ops.gemm.table import GemmTable, table_for
from wavesmith.ops.gemm.variants import Variant
from wavesmith.runtime.choice import choose, known_of
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import Overrides
from wavesmith.targets import Target

# Where a size of 1 makes several fit, the first is taken. Loads along K need the least of the chip.
_LAYOUTS = ("nt", "nn", "tt", "tn")


@lru_cache(1024)
def _stored(spec: Spec, name: str, facts: Facts, target: Target) -> manifest.Variant:
    return facts.variant(name, spec.signature, spec.passed.arguments(spec.signature), target)


def _groups(spec: Spec, piece: Piece, target: Target, table: GemmTable) -> Iterator[tuple[str, list[Variant]]]:
    factors, k = list(zip(arrays_of(spec.signature.inputs), "ab", strict=False)), piece[0].sizes[2]
    layouts = [
        layout
        for layout in _LAYOUTS
        if all(holds(test, piece) for factor in factors for test in Facts(layout).has_strides(*factor))
    ]
    for layout in layouts if k else ():
        sized = replace(spec, n=piece[1].sizes[1], k=k * values_per_element(spec.mx))
        for each in choices.exact_variants(sized, target, table, layout):
            yield from ((layout, group) for group in choices.by_scales(spec, target, [each]))
    for layout in layouts:
        general = choices.general_variants(spec, target, table, layout)
        yield from ((layout, group) for group in choices.by_scales(spec, target, general))
    yield from ((layout, choices.unaligned_variants(spec, target, table, layout)) for layout in layouts)
    yield (layouts or _LAYOUTS)[0], [choices.any_view_variant(spec, target, table)]


class Gemm(Family[Spec, Variant]):
    name, ops, keys = "gemm", ("matmul", "linear"), Definition.__struct_fields__

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        return spec_from(op, entry)

    def signature(self, spec: Spec) -> Kernel:
        return spec.signature

    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> list[Variant]:
        return choices.bundled_variants(spec, target, table_for(target, overrides))

    def variants_for(
        self, spec: Spec, piece: Piece, target: Target, overrides: Overrides
    ) -> tuple[Spec, list[Variant]]:
        """All the tiles for one layout, so that no size recompiles."""
        known = known_of(piece, target.compute_units)
        for layout, group in _groups(spec, piece, target, table_for(target, overrides)):
            if any(choose([_stored(spec, each.name, each.facts, target)], known) for each in group):
                return replace(spec, layouts=(layout,), out=spec.result.dtype), group
        return spec, []

    def write(self, spec: Spec, variants: Sequence[Variant], job: Job) -> list[Unit]:
        """Each variant is a module of its own, to compile side by side, unless one vmfb must hold them all."""
        distinct = {variant.name: variant for variant in variants}
        groups = [distinct] if job.options.is_one_module else [dict([each]) for each in distinct.items()]
        return [self._unit(spec, group, job) for group in groups]

    def _unit(self, spec: Spec, variants: Mapping[str, Variant], job: Job) -> Unit:
        payloads = {name: Payload(name, spec, variant.facts, job.target).text() for name, variant in variants.items()}
        dispatches: dict[str, tuple[str, ScheduledDispatch]] = {
            each.dispatch.name: (name, each)
            for name, variant in variants.items()
            for each in scheduled_dispatches(payloads[name], spec, variant, job.target)
        }

        def lighter(spilling: str) -> Unit:
            name, scheduled = dispatches[spilling]
            variant = variants[name]
            schedule = lighter_tiling(scheduled.tiling, variant.is_chosen).schedule
            facts = structs.replace(variant.facts, tile_m=schedule.tile_m, tile_n=schedule.tile_n)
            return self._unit(spec, {**variants, name: Variant(facts, schedule)}, job)

        stored = tuple(_stored(spec, name, variant.facts, job.target) for name, variant in variants.items())
        assignments = [Assignment(name, job.script, each) for name, (_, each) in dispatches.items()]
        kernel = structs.replace(job.kernel, variants=stored)
        return Unit.of(kernel, list(payloads.values()), assignments, suffix=f".{next(iter(variants))}", lighter=lighter)

    def build(self, name: str, spec: Spec, *rest: Any) -> Bundle:
        try:
            return super().build(name, spec, *rest)
        except CompileError as error:
            # IREE drops an input that nothing uses before the script can hand it to the tile program.
            if "mismatch between number of function arguments" not in str(error):
                raise
            raise SpecError(
                f"the epilogue {spec.epilogue.text!r} does not depend on one of its operands; leave that one out"
            ) from None

    def identity(self, spec: Spec) -> object:
        return replace(spec, layouts=(), m=0, n=0, k=0).definition(), spec.result

    def as_called(self, spec: Spec) -> list[Spec]:
        return [replace(spec, layouts=(layout,)) for layout in spec.layouts]


FAMILY = Gemm()
