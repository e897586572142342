"""Tune a kernel of the select family. `tile_order` is never varied: without a ticket, the look-back can hang."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from wavesmith.bundle.conventions.flat import Walk
from wavesmith.bundle.manifest import Bundle
from wavesmith.codegen.expression.nodes import Weight
from wavesmith.compiler.iree import Options
from wavesmith.dtypes import I64
from wavesmith.ops.checking import SCALARS
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.select import reference
from wavesmith.ops.select.checks import compare, compare_counts
from wavesmith.ops.select.family import FAMILY
from wavesmith.ops.select.schedule import Schedule, schedule_for
from wavesmith.ops.select.spec import Spec, spec_from
from wavesmith.ops.spaces import streaming
from wavesmith.ops.spaces.places import Place, Work
from wavesmith.ops.spaces.problem import Kernel, Problem, Sizes, Workload, legal
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_LOOK_BACK_TRIPS = 4  # a ticket, a status written, the earlier ones read, and the stores


def _spec(entry: Any) -> Spec:
    return spec_from(entry["op"], entry)


def problems(entry: Entry, target: Target, sizes: Sizes) -> Iterator[Problem]:
    spec, items = _spec(entry.table), {"items": sizes.items_for(target)}
    fixed = entry.overrides.numbers(target, "select")
    yield Problem(entry.name, "select", spec.record_key, spec.definition(), items, fixed)


def _fit(schedule: Schedule, spec: Spec, target: Target) -> Values:
    schedule.check(target)
    return schedule.fitted(spec, target, Walk(0)).numbers()


def default(problem: Problem, target: Target) -> Values:
    return _fit(schedule_for(target, problem.overrides({})), _spec(problem.entry), target)


def candidates(problem: Problem, target: Target) -> Iterator[Values]:
    base, spec = schedule_for(target, problem.overrides({})), _spec(problem.entry)
    choices: dict[str, Sequence[Any]] = {"items_per_thread": (2**14, 2**15, 2**16, 2**17, 2**18)}
    if target.driver != "cpu":
        choices = {
            "threads": (128, 256, 512),
            "items_per_thread": (base.items_per_thread, 256),
            "tile_bytes": (base.tile_bytes, 8192, 15360, 31744, 61440),
            "loads_in_flight": (base.loads_in_flight, 4, 12),
            "status_bytes": (32, 128),
            **streaming.switches(target),
        }
    return legal(problem, choices, lambda numbers: _fit(replace(base, **numbers), spec, target))  # type: ignore[arg-type]


def estimate(problem: Problem, numbers: Values, target: Target) -> float:
    spec, schedule = _spec(problem.entry), Schedule(**numbers)  # type: ignore[arg-type]
    loaded = sum(each.dtype.size for each in spec.arrays)
    stored = sum(dtype.size for dtype in spec.output_dtypes) / (1 if spec.is_whole else 2)
    held = schedule.loads_in_flight * schedule.vector_bytes
    seconds = streaming.seconds(
        target,
        problem.sizes["items"] * (loaded + stored),
        schedule.threads,
        schedule.threads * schedule.items_per_thread * (loaded + stored),
        held,
        schedule.vector_bytes,
        trips=_LOOK_BACK_TRIPS + -(-schedule.items_per_thread * loaded // held),
        lds=schedule.lds_bytes(spec, target),
    )
    return seconds * streaming.doubt(numbers, default(problem, target))


def build(problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
    spec, overrides = _spec(problem.entry), problem.overrides(numbers)
    return FAMILY.build("candidate", spec, target, overrides, options, FAMILY.variants(spec, target, overrides)[:1])


class _Workload(Workload):
    def __init__(self, problem: Problem, place: Place) -> None:
        super().__init__(problem, place)
        self._spec, self._items = _spec(problem.entry), problem.sizes["items"]

    def _inputs(self, items: int) -> dict[str, Any]:
        random, spec = np.random.default_rng(0), self._spec
        inputs: dict[str, Any] = {each.name: SCALARS[each.dtype.kind] for each in spec.scalars}
        for each in spec.arrays:
            shape = () if each.weight == Weight.ZERO_DIM else (*(1,) * (spec.axes - 1), items)
            inputs[each.name] = streaming.sample(random, each.dtype, shape)
        if not spec.predicates and spec.op != "cumsum":  # so that there are zeros, and runs of equal items
            is_zero = np.resize(random.random(65_537) < 0.6, items)
            for each in spec.arrays:
                inputs[each.name][..., is_zero] = 0
        return inputs

    def check(self, kernel: Kernel, numbers: Values) -> None:
        inputs = self._inputs(streaming.checked_items(int(numbers["threads"]) * int(numbers["items_per_thread"])))
        returned = kernel(**inputs)
        found = list(returned) if isinstance(returned, tuple) else [returned]
        expected, counts = reference.results(self._spec, inputs)
        if self._spec.layout == "joined":
            compare_counts(found.pop(), counts)
        compare(self._spec, inputs, found, expected)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        spec, place = self._spec, self._place
        shape = (self._items, spec.axes) if spec.axes else (self._items,)
        arguments = place.put_all(self._inputs(self._items))
        arguments["out"] = tuple(place.empty(dtype, shape) for dtype in spec.output_dtypes)
        if spec.counts:
            arguments["count"] = place.empty(I64, (spec.counts,) if spec.counts > 1 else ())
        return arguments

    def bind(self, kernel: Kernel) -> Work:
        return partial(kernel, **self._arguments)


workload = _Workload
