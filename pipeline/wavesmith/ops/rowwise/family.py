"""The row-wise family: which variants a kernel has, and how each is written."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from wavesmith.bundle.conventions.rows import RowViews
from wavesmith.bundle.formula import Formula, holds
from wavesmith.bundle.manifest import Kernel, Variant
from wavesmith.compiler.build import Assignment, Spills, Unit
from wavesmith.jit.family import Family, Job
from wavesmith.ops.inputs import with_casts
from wavesmith.ops.rowwise import named
from wavesmith.ops.rowwise.payload import Part, write_dispatch
from wavesmith.ops.rowwise.schedule import Schedule, schedule_for
from wavesmith.ops.rowwise.scheduled import Reading, ScheduledRows
from wavesmith.ops.rowwise.spec import Definition, Layout, Spec, spec_from
from wavesmith.ops.rowwise.variants import Variants, variant_name
from wavesmith.runtime.choice import known_of
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import Overrides
from wavesmith.targets import Target


class Design(NamedTuple):
    views: RowViews
    schedule: Schedule


def variant_of(spec: Spec, views: RowViews, functions: Sequence[str], partials: int = 0) -> Variant:
    return views.variant(functions, spec.signature, spec.passed.arguments(spec.signature), partials)


@lru_cache(1024)
def _requirements(spec: Spec, views: RowViews) -> tuple[Formula, ...]:
    return variant_of(spec, views, [""]).requires


@lru_cache(1024)
def _seen_with(spec: Spec, layout: Layout) -> Spec:
    return replace(spec, views=(layout,))


def _unit(spec: Spec, design: Design, name: str, job: Job, suffix: str) -> Unit:
    (views, schedule), target = design, job.target

    def read(function: str, partials: int) -> tuple[str, Reading]:
        part = Part(spec, views, variant_of(spec, views, [function], partials).calls[0], target)
        payload = write_dispatch(function, [part])
        return payload, Reading(payload, [part])

    written = [read(name, 0)]
    rounds = written[0][1].works[0].rounds(True)[0] if views.sharing.strategy == "split" else []
    functions, partials = [*(f"{name}_pass{n + 1}" for n in range(len(rounds))), name], sum(map(len, rounds))
    written = [read(each, partials) for each in functions] if rounds else written
    assignments = [
        Assignment(reading.name, job.script, ScheduledRows(reading, schedule, target, phase))
        for phase, (_, reading) in enumerate(written)
    ]

    def lighter(dispatch: str) -> Unit:
        if not (sharing := views.sharing.lighter()):
            raise Spills(dispatch, "vector_bytes or threads_per_row")
        longest = views.longest or views.sharing.longest
        return _unit(
            spec, Design(structs.replace(views, sharing=sharing, longest=longest), schedule), name, job, suffix
        )

    kernel = structs.replace(job.kernel, variants=(variant_of(spec, views, functions, partials),))
    return Unit.of(kernel, [payload for payload, _ in written], assignments, suffix=suffix, lighter=lighter)


class Rowwise(Family[Spec, Design]):
    name, ops, keys = "rowwise", ("rowwise", *named.EXPRESSIONS), Definition.__struct_fields__

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        return spec_from(entry if op == "rowwise" else named.entry_of(op, entry))

    def signature(self, spec: Spec) -> Kernel:
        return spec.signature

    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> list[Design]:
        schedule = schedule_for(target, overrides, spec.record_key)
        return [Design(views, schedule) for views in Variants(spec, target, schedule).bundled()]

    def variants_for(self, spec: Spec, piece: Piece, target: Target, overrides: Overrides) -> tuple[Spec, list[Design]]:
        schedule = schedule_for(target, overrides, spec.record_key)
        layout, found = Variants(spec, target, schedule).for_piece(piece)
        known = known_of(piece, target.compute_units)
        if layout.rank > spec.max_rank or not all(holds(each, known) for each in _requirements(spec, found[-1])):
            return spec, []
        return _seen_with(spec, layout), [Design(views, schedule) for views in found]

    def write(self, spec: Spec, variants: Sequence[Design], job: Job) -> list[Unit]:
        """A module for each, so that they compile side by side."""
        names: list[str] = []
        for name in (variant_name(design.views) for design in variants):
            names.append(name if name not in names else f"{name}_{len(names)}")
        return [_unit(spec, design, name, job, f".{name}") for name, design in zip(names, variants, strict=True)]

    def identity(self, spec: Spec) -> object:
        return spec.math, [(each.name, each.dtype, int(each.weight)) for each in spec.inputs], spec.roles

    def as_called(self, spec: Spec) -> list[Spec]:
        inputs = tuple(each if each.broadcast == "column" else replace(each, broadcast=None) for each in spec.inputs)
        return [replace(spec, inputs=inputs, widths=(), views=())]

    def entries(self, specs: Collection[Spec]) -> Iterator[dict[str, Any]]:
        """One for each kernel, with the views that it was called on."""
        for plain in {replace(spec, views=()) for spec in specs}:
            seen = {each for spec in specs if replace(spec, views=()) == plain for each in spec.views}
            entry = replace(plain, views=tuple(sorted(seen))).definition()
            if plain.stored_as:
                entry["expr"] = with_casts(entry["expr"], replace(plain, stored_as=()).results, plain.stored_as)
            yield entry


FAMILY = Rowwise()
