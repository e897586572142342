"""The elementwise family: which variants a kernel has, and how each is written."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from msgspec import structs

from wavesmith.bundle.conventions import numbered
from wavesmith.bundle.conventions.broadcast import Access, Views
from wavesmith.bundle.manifest import Kernel, Variant
from wavesmith.compiler import ir
from wavesmith.compiler.build import Assignment, Unit
from wavesmith.compiler.dispatches.source import Dispatch
from wavesmith.jit.family import Family, Job
from wavesmith.ops.elementwise.generated import VariantRows
from wavesmith.ops.elementwise.payload import write_variant
from wavesmith.ops.elementwise.promises import schedule_dispatch
from wavesmith.ops.elementwise.rows import Cut
from wavesmith.ops.elementwise.schedule import Schedule, schedule_for
from wavesmith.ops.elementwise.spec import Definition, Spec, spec_from
from wavesmith.ops.elementwise.tiles import Tile
from wavesmith.ops.elementwise.variants import AS_ROWS, best_variant, bundled_variants, recorded_views, variant_name
from wavesmith.ops.inputs import with_casts
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import Overrides, Script, shipped_script
from wavesmith.targets import Target


class Design(NamedTuple):
    views: Views
    schedule: Schedule


def written(
    function: str, spec: Spec, design: Design, target: Target, script: Script
) -> tuple[str, Assignment, Variant]:
    (views, schedule), kernel, count = design, spec.signature, len(spec.arrays)
    variant = views.variant(function, numbered(kernel.inputs, kernel.outputs), spec.passed.arguments(kernel))
    payload, ways = write_variant(variant.calls[0], spec, views, target), views.access
    operands = [(t.size, cast(Access, AS_ROWS.get(way, way))) for t, way in zip(spec.array_dtypes, ways, strict=True)]
    inputs, outputs = operands[:count], operands[count:]
    if views.layout == "rows":
        vector = views.run if views.rank == 1 else 1
        scheduled = schedule_dispatch(function, inputs, outputs, target, schedule, views.run, vector)
        return payload, Assignment(function, script, scheduled), variant
    root, functions = ir.functions_in(payload)
    fitted = schedule.fitted(target, views.run, inputs, outputs)
    fitted = replace(fitted, vector_bytes=min(fitted.vector_bytes, schedule.vector_bytes))
    turned = tuple(size for (size, _), way in zip(operands, ways, strict=True) if way == "transposed")
    tile = Tile(views.rank - 2, *views.narrow, views.transposed_bytes, turned) if turned else None
    cut = Cut(views.layout, views.run, views.rank - 1, tile)
    rows = VariantRows(Dispatch(functions[function], root), cut, fitted, target)
    whole = rows.with_whole_tile(sum(size for size, _ in inputs))
    return payload, Assignment(function, shipped_script("elementwise_views"), whole), variant


class Elementwise(Family[Spec, Design]):
    name, ops, keys = "elementwise", ("elementwise",), Definition.__struct_fields__

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        return spec_from(entry)

    def signature(self, spec: Spec) -> Kernel:
        return spec.signature

    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> list[Design]:
        schedule = schedule_for(target, overrides, spec.record_key)
        return [Design(views, schedule) for views in bundled_variants(spec, target, schedule)]

    def variants_for(self, spec: Spec, piece: Piece, target: Target, overrides: Overrides) -> tuple[Spec, list[Design]]:
        schedule = schedule_for(target, overrides, spec.record_key)
        if len(piece[-1].sizes) > spec.max_rank:
            return spec, []
        best = best_variant(spec, target, schedule, piece)
        return replace(spec, views=(recorded_views(spec, schedule, piece),)), [Design(best, schedule)]

    def write(self, spec: Spec, variants: Sequence[Design], job: Job) -> list[Unit]:
        functions: dict[str, Design] = {}
        for design in variants:
            function = variant_name(design.views, len(spec.arrays))
            functions[function if function not in functions else f"{function}_{len(functions)}"] = design
        # A user's script sees plain linalg. The other variants' loops are our own business.
        scripts = {name: job.script if name == "contiguous" else shipped_script(self.name) for name in functions}
        parts = [written(name, spec, design, job.target, scripts[name]) for name, design in functions.items()]
        payloads, assignments, stored = zip(*parts, strict=True)
        return [Unit.of(structs.replace(job.kernel, variants=stored), payloads, assignments)]

    def identity(self, spec: Spec) -> object:
        return spec.results, [(each.name, each.dtype, int(each.weight)) for each in spec.inputs]

    def as_called(self, spec: Spec) -> list[Spec]:
        return [replace(spec, inputs=tuple(replace(each, broadcast=None) for each in spec.inputs), views=())]

    def entries(self, specs: Collection[Spec]) -> Iterator[dict[str, Any]]:
        """One for each kernel, with the views that it was called on. Unlike a variant, those hold on any target."""
        for plain in {replace(spec, views=()) for spec in specs}:
            seen = {each for spec in specs if replace(spec, views=()) == plain for each in spec.views}
            views = tuple(each for each in sorted(seen) if each != (1, ("stream",) * len(each[1])))
            entry = replace(plain, views=views).definition()
            if plain.stored_as:
                entry["expr"] = with_casts(entry["expr"], replace(plain, stored_as=()).results, plain.stored_as)
            yield entry


FAMILY = Elementwise()
