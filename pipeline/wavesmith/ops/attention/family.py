"""The attention family."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from wavesmith.bundle.formula import holds
from wavesmith.bundle.manifest import Kernel
from wavesmith.codegen.tiles.cpu_blocks import BLOCK_ROWS
from wavesmith.compiler.build import Unit
from wavesmith.errors import SpecError
from wavesmith.jit.family import Family, Job
from wavesmith.ops.attention.cpu import CpuTask, most_rows
from wavesmith.ops.attention.gpu import Workgroup
from wavesmith.ops.attention.results import write_merge
from wavesmith.ops.attention.schedule import Tile, check_numbers, lighter_tiles, tiles_for
from wavesmith.ops.attention.spec import PAGED, PLAIN, Definition, Spec
from wavesmith.ops.attention.variants import has_few_rows, variant_of, views
from wavesmith.ops.thread_programs import ThreadProgram, unit_of
from wavesmith.runtime.choice import known_of
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import Overrides, check_names, numbers_for, tuned_numbers
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_MERGING_THREADS = 256


class Design(NamedTuple):
    is_split: bool
    numbers: dict[str, Any]
    chosen: tuple[str, ...]


def record_key(spec: Spec) -> Values:
    return {"op": spec.op, "dtype": spec.dtype.name, "size": spec.size, "v_size": spec.v_size}


def attention_numbers(spec: Spec, target: Target, overrides: Overrides) -> tuple[dict[str, Any], tuple[str, ...]]:
    """An entry of `sizes` is a whole tile, so it gives way if the user or a record sets any part of it."""
    numbers, chosen = numbers_for(PLAIN, target, overrides, record_key(spec))
    given = {*chosen, *tuned_numbers(PLAIN, target, overrides, record_key(spec))}
    for entry in numbers.pop("sizes", ()):
        if not isinstance(entry, dict) or type(entry.get("size")) is not int:
            raise SpecError(f"each of sizes must be a table with a head size and its numbers, not {entry!r:.60}")
        check_names(PLAIN, own := {name: each for name, each in entry.items() if name != "size"}, numbers, " in sizes")
        if entry["size"] == spec.size and spec.dtype.size == 2 and spec.op == PLAIN and given.isdisjoint(own):
            numbers |= own
    return numbers, chosen


def _gpu_unit(spec: Spec, design: Design, job: Job, tiles: Sequence[Tile]) -> Unit:
    """With the first of the tiles. If that spills, the next is tried."""
    tile, target = tiles[0], job.target
    variant = variant_of(spec, target, design.numbers, tile.tile_m, tile.is_split, tile.passes)
    written = 1 if tile.is_split else len(spec.signature.outputs)
    programs = [ThreadProgram(variant.calls[0], target, tile.threads, written, ("tasks",))]
    Workgroup(programs[0], tile).write()
    for call in variant.calls[1:]:
        programs.append(ThreadProgram(call, target, _MERGING_THREADS, len(spec.signature.outputs), ("rows",)))
        write_merge(programs[-1], spec)

    def lighter(dispatch: str) -> Unit:
        return _gpu_unit(spec, design, job, lighter_tiles(tiles, dispatch))

    return replace(unit_of(job, [variant], programs, f".{variant.name}"), lighter=lighter)


def _cpu_unit(spec: Spec, design: Design, job: Job) -> Unit:
    rows = min(design.numbers["task_rows"], most_rows(spec))
    variant = variant_of(spec, job.target, design.numbers, rows)
    program = ThreadProgram(variant.calls[0], job.target, 1, len(spec.signature.outputs), ("tasks",))
    CpuTask(program, spec, rows).write()
    return unit_of(job, [variant], [program])


class Attention(Family[Spec, Design]):
    name, ops, keys = PLAIN, (PLAIN, PAGED), Definition.__struct_fields__

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        return Spec.from_entry(op, entry)

    def signature(self, spec: Spec) -> Kernel:
        return spec.signature

    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> list[Design]:
        numbers, chosen = attention_numbers(spec, target, overrides)
        if target.driver != "cpu":
            check_numbers(numbers, target)
        elif numbers["task_rows"] < 1 or numbers["task_rows"] % BLOCK_ROWS:
            raise SpecError(f"task_rows must be a multiple of {BLOCK_ROWS}, not {numbers['task_rows']}")
        return [Design(is_split, numbers, chosen) for is_split in (True, False)[target.driver == "cpu" :]]

    def variants_for(self, spec: Spec, piece: Piece, target: Target, overrides: Overrides) -> tuple[Spec, list[Design]]:
        """The device may have fewer CUs than its target, so a call that could take either gets both."""
        designs = self.variants(spec, target, overrides)
        if not all(holds(each, piece) for each in views(spec, target)):
            return spec, []
        if len(designs) == 1:
            return spec, designs
        test = has_few_rows(spec, designs[0].numbers)
        fewest, most = (holds(test, known_of(piece, units)) for units in (1, target.compute_units))
        return spec, designs[:1] if fewest else designs if most else designs[1:]

    def write(self, spec: Spec, variants: Sequence[Design], job: Job) -> list[Unit]:
        if job.target.driver == "cpu":
            return [_cpu_unit(spec, each, job) for each in variants]
        return [
            _gpu_unit(spec, each, job, tiles_for(spec, job.target, each.numbers, each.chosen, each.is_split))
            for each in variants
        ]


FAMILY = Attention()
