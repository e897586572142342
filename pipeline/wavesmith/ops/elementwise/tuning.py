"""Tune an elementwise expression on whole arrays, or with the broadcasts that its entry declares."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.bundle.manifest import Bundle
from wavesmith.codegen.expression.nodes import Weight
from wavesmith.compiler.iree import Options
from wavesmith.ops.checking import SCALARS
from wavesmith.ops.elementwise.checks import compare
from wavesmith.ops.elementwise.family import FAMILY
from wavesmith.ops.elementwise.schedule import Schedule, schedule_for
from wavesmith.ops.elementwise.spec import Spec, spec_from
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.spaces import streaming
from wavesmith.ops.spaces.places import Place, Work
from wavesmith.ops.spaces.problem import Kernel, Problem, Sizes, Workload, legal
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_ROW = 4096


def problems(entry: Entry, target: Target, sizes: Sizes) -> Iterator[Problem]:
    spec, items = replace(spec_from(entry.table), views=()), {"items": sizes.items_for(target)}
    fixed = entry.overrides.numbers(target, "elementwise")
    yield Problem(entry.name, "elementwise", spec.record_key, spec.definition(), items, fixed)


def choices(target: Target) -> dict[str, Sequence[Any]]:
    is_cpu = target.driver == "cpu"
    return {
        "threads": streaming.thread_counts(target),
        "elements_per_thread": (2**12, 2**14, 2**16, 2**18) if is_cpu else (4, 8, 16, 32, 64),
        "vector_bytes": (32, 64, 128) if is_cpu else (4, 8, 16),
        **streaming.switches(target),
    }


def fit(schedule: Schedule, target: Target, inputs: Sequence[int], outputs: Sequence[int]) -> Values:
    """As arrays of these item sizes get it. Those numbers in a record then give the very same code."""
    schedule.check(target)
    stream: Access = "stream"
    operands = [[(size, stream) for size in sizes] for sizes in (inputs, outputs)]
    return dict(schedule.fitted(target, schedule.run_for([*inputs, *outputs]), *operands).numbers())


def model(numbers: Values, target: Target, inputs: Sequence[int], outputs: Sequence[int], items: int) -> float:
    threads, elements, width = (int(numbers[name]) for name in ("threads", "elements_per_thread", "vector_bytes"))
    moved = sum(inputs) + sum(outputs)
    return streaming.seconds(target, items * moved, threads, threads * elements * moved, elements * sum(inputs), width)


def _item_sizes(problem: Problem) -> tuple[list[int], list[int]]:
    spec = spec_from(problem.entry)
    return [each.dtype.size for each in spec.arrays], [node.dtype.size for node in spec.results]


def default(problem: Problem, target: Target) -> Values:
    return fit(schedule_for(target, problem.overrides({})), target, *_item_sizes(problem))


def candidates(problem: Problem, target: Target) -> Iterator[Values]:
    base, sizes = schedule_for(target, problem.overrides({})), _item_sizes(problem)
    return legal(problem, choices(target), lambda numbers: fit(replace(base, **numbers), target, *sizes))  # type: ignore[arg-type]


def estimate(problem: Problem, numbers: Values, target: Target) -> float:
    seconds = model(numbers, target, *_item_sizes(problem), problem.sizes["items"])
    return seconds * streaming.doubt(numbers, default(problem, target))


def _has_rows(spec: Spec) -> bool:
    kinds = [each.broadcast for each in spec.arrays if each.weight == Weight.ARRAY]
    return any(kinds) and not all(kinds)


def build(problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
    spec, overrides = spec_from(problem.entry), problem.overrides(numbers)
    variants = [each for each in FAMILY.variants(spec, target, overrides) if each.views.layout == "rows"]
    return FAMILY.build("candidate", spec, target, overrides, options, variants[: 1 + _has_rows(spec)])


class _Workload(Workload):
    def __init__(self, problem: Problem, place: Place) -> None:
        super().__init__(problem, place)
        self._spec, self._items = spec_from(problem.entry), problem.sizes["items"]

    def _shape(self, items: int) -> tuple[int, ...]:
        return (max(2, -(-items // _ROW)), _ROW) if _has_rows(self._spec) else (items,)

    def _inputs(self, items: int) -> dict[str, Any]:
        random, shape = np.random.default_rng(0), self._shape(items)
        shapes: dict[str | None, tuple[int, ...]] = {"row": shape[1:], "column": (shape[0], 1)}
        inputs: dict[str, Any] = {each.name: SCALARS[each.dtype.kind] for each in self._spec.scalars}
        for each in self._spec.arrays:
            own = shapes.get(each.broadcast, shape) if len(shape) > 1 else shape
            inputs[each.name] = streaming.sample(random, each.dtype, () if each.weight == Weight.ZERO_DIM else own)
        return inputs

    def check(self, kernel: Kernel, numbers: Values) -> None:
        inputs = self._inputs(streaming.checked_items(int(numbers["threads"]) * int(numbers["elements_per_thread"])))
        compare(self._spec, inputs, kernel(**inputs))

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        inputs = self._inputs(self._items)
        shape = np.broadcast_shapes(*map(np.shape, inputs.values()))
        out = tuple(self._place.empty(node.dtype, shape) for node in self._spec.results)
        return {**self._place.put_all(inputs), "out": out}

    def bind(self, kernel: Kernel) -> Work:
        return partial(kernel, **self._arguments)


workload = _Workload
