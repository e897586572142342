"""The elementwise family: which variants a kernel has, and how each is written."""

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from msgspec import structs

from wavesmith.bundle.conventions import Array, numbered
from wavesmith.bundle.conventions.broadcast import Access, Views
from wavesmith.bundle.formula import holds
from wavesmith.bundle.manifest import Kernel, Variant
from wavesmith.compiler.build import Assignment, Unit
from wavesmith.jit.family import Family, Job
from wavesmith.ops.elementwise.payload import write_variant
from wavesmith.ops.elementwise.promises import schedule_dispatch
from wavesmith.ops.elementwise.schedule import Schedule, schedule_for
from wavesmith.ops.elementwise.spec import Definition, Spec, spec_from
from wavesmith.ops.elementwise.variants import best_variant, bundled_variants, run_of, variant_name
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
    operands = [(dtype.size, access) for dtype, access in zip(spec.array_dtypes, views.access, strict=True)]
    vector = views.run if views.rank == 1 else 1
    scheduled = schedule_dispatch(function, operands[:count], operands[count:], target, schedule, views.run, vector)
    return write_variant(variant.calls[0], spec, views, target), Assignment(function, script, scheduled), variant


def _best_access(views: Views, array: Array, piece: Piece) -> Access:
    return next(each for each in get_args(Access) if all(holds(test, piece) for test in views.allows(array, each)))  # type: ignore[no-any-return]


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
        schedule, sizes = schedule_for(target, overrides, spec.record_key), piece[-1].sizes
        if len(sizes) > spec.max_rank:
            return spec, []
        anywhere, access = (
            tuple(_best_access(views, each, piece) for each in numbered(spec.signature.inputs, spec.signature.outputs))
            for aligned in (False, target.needs_aligned_vectors)
            for views in [Views(len(sizes), run_of(spec, schedule), (), aligned)]
        )
        best = best_variant(spec, target, schedule, len(sizes), sizes[-1], access)
        return replace(spec, views=((len(sizes), anywhere),)), [Design(best, schedule)]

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
            if plain.stored_as:  # a kernel list has no out=, so its types become casts
                tree = ast.parse(plain.expression.text, mode="eval").body
                texts = map(ast.unparse, tree.elts if isinstance(tree, ast.Tuple) else [tree])
                results = zip(texts, replace(plain, stored_as=()).results, plain.stored_as, strict=True)
                entry["expr"] = ", ".join(
                    text if node.dtype is to else f"cast({text}, '{to}')" for text, node, to in results
                )
            yield entry


FAMILY = Elementwise()
