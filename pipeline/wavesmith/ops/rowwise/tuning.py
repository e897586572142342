"""Tune a row-wise kernel on dense rows of one width."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler.iree import Options
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.rowwise.checks import check, inputs_of
from wavesmith.ops.rowwise.family import FAMILY, Design
from wavesmith.ops.rowwise.schedule import Schedule, power_above, schedule_for
from wavesmith.ops.rowwise.spec import Spec, spec_from
from wavesmith.ops.rowwise.variants import Variants
from wavesmith.ops.spaces import streaming
from wavesmith.ops.spaces.places import Place, Work
from wavesmith.ops.spaces.problem import Kernel, Problem, Sizes, Untunable, Workload, legal
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_USUAL_WIDTH = 4096
_PATTERN_ROWS = 61  # of random values, which then repeat


def problems(entry: Entry, target: Target, sizes: Sizes) -> Iterator[Problem]:
    """A record serves every width, so the first that is named decides."""
    spec: Spec = entry.spec
    if spec.tables or all(role == "column" for role in spec.roles[: len(spec.arrays)]):
        raise Untunable("its time depends on the ids that it looks up" if spec.tables else "its rows have one element")
    width = max(
        2, sizes.named.get("width") or next(iter((*spec.widths, *(each.width for each in spec.views))), _USUAL_WIDTH)
    )
    shape = {"rows": max(1, sizes.items_for(target) // width), "width": width}
    definition = replace(spec, widths=(width,), views=()).definition()
    yield Problem(
        entry.name, FAMILY.name, spec.record_key, definition, shape, entry.overrides.numbers(target, FAMILY.name)
    )


def choices(target: Target) -> dict[str, Sequence[Any]]:
    if target.driver == "cpu":
        return {"vector_bytes": (32, 64), "loads_in_flight": (1, 2, 4, 8)}
    numbers = {"threads": (64, 128, 256, 512), "vectors_per_thread": (1, 2, 4), "loads_in_flight": (2, 4, 8)}
    return {**numbers, "threads_per_row": (256, 1024), **streaming.switches(target)}


def checked(base: Schedule, target: Target, numbers: Values) -> Values:
    (schedule := replace(base, **numbers)).check(target)  # type: ignore[arg-type]
    return asdict(schedule)


def _designs(problem: Problem, numbers: Values, target: Target) -> list[Design]:
    spec, schedule = spec_from(problem.entry), schedule_for(target, problem.overrides(numbers))
    return [Design(views, schedule) for views in Variants(spec, target, schedule).for_width(problem.sizes["width"])]


def default(problem: Problem, target: Target) -> Values:
    return asdict(schedule_for(target, problem.overrides({})))


def candidates(problem: Problem, target: Target) -> Iterator[Values]:
    """Of those that give the same code, only the nearest to the default."""
    base, usual, found = schedule_for(target, problem.overrides({})), default(problem, target), dict[Any, Values]()
    every = legal(problem, choices(target), partial(checked, base, target))
    for numbers in sorted([usual, *every], key=lambda each: streaming.doubt(each, usual)):
        views = tuple(design.views for design in _designs(problem, numbers, target))
        found.setdefault((views, numbers["nontemporal_loads"], numbers["nontemporal_stores"]), numbers)
    return iter(found.values())


def model(numbers: Values, target: Target, item_sizes: Sequence[int], rows: int, width: int) -> float:
    """`item_sizes` are those of the arrays that stream."""
    schedule = Schedule(**numbers)  # type: ignore[arg-type]
    run, each = schedule.run_for(item_sizes, width), sum(item_sizes)
    sharing = schedule.in_registers(target, width, run, 1) or schedule.looping(run, each, power_above(width // run))
    group_bytes, held = sharing.teams * width * each, sharing.vectors * run * 4
    trips = -(-width // sharing.trip)
    return streaming.seconds(
        target, rows * width * each, sharing.threads, group_bytes, held, run * max(item_sizes), trips
    )


def estimate(problem: Problem, numbers: Values, target: Target) -> float:
    spec = spec_from(problem.entry)
    kinds = [*(each.broadcast for each in spec.arrays), *[None] * len(spec.results)]
    sizes = [
        dtype.size for dtype, role, kind in zip(spec.array_dtypes, spec.roles, kinds, strict=True) if not (role or kind)
    ]
    return model(numbers, target, sizes or [4], **problem.sizes) * streaming.doubt(numbers, default(problem, target))


def build(problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
    spec, overrides = spec_from(problem.entry), problem.overrides(numbers)
    return FAMILY.build("candidate", spec, target, overrides, options, _designs(problem, numbers, target))


class _Workload(Workload):
    def __init__(self, problem: Problem, place: Place) -> None:
        super().__init__(problem, place)
        self._spec, self._shape = spec_from(problem.entry), (problem.sizes["rows"], problem.sizes["width"])

    def _inputs(self, rows: int) -> dict[str, Any]:
        return inputs_of(self._spec, np.random.default_rng(0), (rows, self._shape[1]))

    def check(self, kernel: Kernel, numbers: Values) -> None:
        check(self._spec, kernel, self._inputs(min(self._shape[0], 3)), np.random.default_rng(0))

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        rows = self._shape[0]
        few = self._inputs(min(rows, _PATTERN_ROWS))
        inputs = {
            name: np.resize(each, (rows, each.shape[1])) if np.ndim(each) == 2 else each for name, each in few.items()
        }
        shapes = [(rows, 1) if is_per_row else self._shape for is_per_row in self._spec.is_per_row]
        out = tuple(map(self._place.empty, [node.dtype for node in self._spec.results], shapes))
        return {**self._place.put_all(inputs), "out": out}

    def bind(self, kernel: Kernel) -> Work:
        return partial(kernel, **self._arguments)


workload = _Workload
