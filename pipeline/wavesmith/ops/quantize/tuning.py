"""Tune a quantize or dequantize kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler.iree import Options
from wavesmith.ops.checking import Mismatch
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.quantize import reference
from wavesmith.ops.quantize.checks import differences
from wavesmith.ops.quantize.family import FAMILY, Design
from wavesmith.ops.quantize.schedule import VECTOR_BYTES, Schedule, Tiling, schedule_for, tile_values
from wavesmith.ops.quantize.spec import TABLE_LENGTH, Spec
from wavesmith.ops.spaces import streaming
from wavesmith.ops.spaces.places import Place, Work
from wavesmith.ops.spaces.problem import Kernel, Problem, Sizes, Workload, legal
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_BLOCK_OVERHEAD = 8  # the shuffles and the reciprocal cost a thread about as much as this many more bytes


def _spec(entry: Any) -> Spec:
    return Spec.from_entry(entry["op"], entry)


def problems(entry: Entry, target: Target, sizes: Sizes) -> Iterator[Problem]:
    definition, items = _spec(entry.table).definition(), {"items": sizes.items_for(target)}
    yield Problem(entry.name, "quantize", definition, definition, items, entry.overrides.numbers(target, "quantize"))


def _tiling(schedule: Schedule, spec: Spec, target: Target) -> Tiling:
    schedule.check(target)
    tiling = tile_values(spec, target, schedule)
    tiling.schedule.check(target)
    return tiling


def default(problem: Problem, target: Target) -> Values:
    return asdict(_tiling(schedule_for(target, problem.overrides({})), _spec(problem.entry), target).schedule)


def candidates(problem: Problem, target: Target) -> Iterator[Values]:
    base, spec = schedule_for(target, problem.overrides({})), _spec(problem.entry)
    by_vectors = spec.op == "dequantize" and target.driver != "cpu"
    choices: dict[str, Sequence[Any]] = {
        "wave_size": (target.wave_size, 64),
        "threads": streaming.thread_counts(target),
        **({"dequantize_vectors": (1, 2, 4, 8, 16)} if by_vectors else {"bytes_per_thread": (16, 32, 64, 128)}),
        **streaming.switches(target),
    }
    return legal(problem, choices, lambda numbers: asdict(_tiling(replace(base, **numbers), spec, target).schedule))  # type: ignore[arg-type]


def estimate(problem: Problem, numbers: Values, target: Target) -> float:
    spec = _spec(problem.entry)
    tiling = tile_values(spec, target, Schedule(**numbers))  # type: ignore[arg-type]
    moved, held = spec.dtype.size + spec.format.bits / 8, tiling.run * tiling.runs * spec.dtype.size
    width = tiling.run * spec.dtype.size if target.driver == "cpu" else VECTOR_BYTES
    seconds = streaming.seconds(
        target, problem.sizes["items"] * moved, tiling.threads, tiling.tile * moved, held, width
    )
    overhead = 1 + 0.1 * _BLOCK_OVERHEAD / held
    return seconds * overhead * streaming.doubt(numbers, default(problem, target))


def build(problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
    overrides = problem.overrides(numbers)
    variants = [Design(schedule_for(target, overrides), has_copies=False)]
    return FAMILY.build("candidate", _spec(problem.entry), target, overrides, options, variants)


class _Workload(Workload):
    def __init__(self, problem: Problem, place: Place) -> None:
        super().__init__(problem, place)
        self._spec, self._items = _spec(problem.entry), problem.sizes["items"]
        self._table = {"table": np.linspace(-1, 1, TABLE_LENGTH, dtype=np.float32)} if self._spec.has_table else {}

    def check(self, kernel: Kernel, numbers: Values) -> None:
        spec = self._spec
        tile = tile_values(spec, self._place.device.target, Schedule(**numbers)).tile  # type: ignore[arg-type]
        x = streaming.sample(np.random.default_rng(0), spec.dtype, (streaming.checked_items(tile),))
        parts = reference.quantize(x, spec, **self._table)
        if spec.op == "quantize":
            found, expected = kernel(x, **self._table), parts
        else:
            found = (kernel(**parts, **self._table, count=x.size),)
            expected = {"x": reference.dequantize(parts | self._table, x.size, spec)}
        for result, (name, wanted) in zip(found, expected.items(), strict=True):
            if (wrong := differences(result.ravel(), wanted.ravel())).size:
                raise Mismatch(f"{name} is wrong in {wrong.size} of {wanted.size} elements")

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        spec, place, random = self._spec, self._place, np.random.default_rng(0)
        parts, values = spec.parts(self._items), {"x": (spec.dtype, (self._items,))}
        inputs, outputs = (values, parts) if spec.op == "quantize" else (parts, values)
        arguments = place.put_all(
            {name: streaming.sample(random, *kind) for name, kind in inputs.items()} | self._table
        )
        count = {"count": self._items} if spec.op == "dequantize" else {}
        return {**arguments, **count, "out": tuple(place.empty(*kind) for kind in outputs.values())}

    def bind(self, kernel: Kernel) -> Work:
        return partial(kernel, **self._arguments)


workload = _Workload
