"""Tune the dispatches of a user's program, one at a time. It is the whole function that is timed."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from wavesmith.bundle import manifest
from wavesmith.bundle.conventions.matrix import Size
from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler.iree import Options
from wavesmith.errors import SpecError, suggest
from wavesmith.jit import cache
from wavesmith.ops.checking import Given, Trial
from wavesmith.ops.elementwise import tuning as elementwise
from wavesmith.ops.elementwise.schedule import schedule_for
from wavesmith.ops.gemm import tuning as gemm
from wavesmith.ops.gemm.spec import Spec, spec_from
from wavesmith.ops.gemm.table import table_for
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.program import checks as program
from wavesmith.ops.program import reading
from wavesmith.ops.program.choice import DispatchInfo, labels_of, recognise
from wavesmith.ops.program.family import FAMILY, read_source
from wavesmith.ops.rowwise import tuning as rowwise
from wavesmith.ops.rowwise.schedule import schedule_for as rowwise_schedule_for
from wavesmith.ops.spaces import streaming
from wavesmith.ops.spaces.places import Place, Work
from wavesmith.ops.spaces.problem import Kernel, Problem, Sizes, Untunable, Workload, legal
from wavesmith.runtime.loading import Kernels
from wavesmith.runtime.signature import spell_requirement
from wavesmith.schedules import Overrides
from wavesmith.schedules.records import Record, Values
from wavesmith.targets import Target

IS_CHECKED_IN_SIMULATOR = False  # a program has sizes of its own, which may take hours
_OUTCOMES = ("layout", "strategy", "team", "vectors")  # of a schedule, which a dispatch lists beside its numbers
_ITEMS, _MOST_ROWS = 2**24, 4096  # by default, in the largest argument and along one axis of a matrix


def _overrides(fixed: Mapping[str, Any]) -> Overrides:
    return Overrides(({("", family): numbers for family, numbers in fixed.items()},), reads_environment=False)


def _compile(entry: Mapping[str, Any], target: Target, options: Options, records: tuple[Record, ...] = ()) -> Bundle:
    source = read_source(Path(entry["file"]))
    if hashlib.sha256(source.data).hexdigest() != entry["digest"]:
        raise SpecError(f"{entry['file']} has changed since the tuning began")
    overrides = replace(_overrides(entry["fixed"]), records=records)
    build = partial(FAMILY.build, "candidate", source, target, overrides, options)
    return build() if records else cache.obtain(cache.path_for(target, entry["digest"], overrides), build, source.label)


def _dynamic_sizes(kernel: manifest.Kernel, sizes: Sizes) -> dict[str, int]:
    shapes = [parameter.shape or () for parameter in kernel.passed]
    names = sorted({size for shape in shapes for size in shape if isinstance(size, str)})
    for name in sizes.named.keys() - set(names) if names else ():
        raise SpecError(f"--size names {name!r}, which is not a dynamic size of the program; {suggest(name, names)}")
    side = 2**31
    for shape in shapes:
        if count := sum(isinstance(size, str) for size in shape):
            room = (sizes.items or _ITEMS) / max(1, math.prod(size for size in shape if isinstance(size, int)))
            side = min(side, 2 ** int(math.log2(max(1, room)) / count), _MOST_ROWS if len(shape) > 1 else side)
    chosen = {name: sizes.named.get(name, side) for name in names}
    if (unmet := program.unmet_by(kernel, chosen)) is not None:
        raise Untunable(f"it needs {spell_requirement(kernel, unmet):.200}; name its sizes with --size NAME=N")
    return chosen


def problems(entry: Entry, target: Target, sizes: Sizes) -> Iterator[Problem]:
    path = (entry.folder / entry.table["file"]).resolve()
    source, stem = read_source(path), Path(entry.table["file"]).stem
    fixed = {family: entry.overrides.numbers(target, family) for family in ("elementwise", "gemm", "rowwise")}
    whole = {"file": str(path), "digest": hashlib.sha256(source.data).hexdigest(), "fixed": fixed}
    bundle = _compile(whole, target, Options())
    taken = {dispatch.name: dispatch.schedule for dispatch in bundle.manifest.modules[0].dispatches}
    listed = [recognise(dispatch, target) for dispatch in reading.read(source, target, Options()).dispatches]
    ours = [info for info in listed if info.family in fixed and taken[info.name]]
    if not ours:
        raise Untunable("none of its dispatches takes a schedule of ours; `wavesmith inspect` says why")
    found = []
    for kernel in bundle.manifest.kernels:
        dynamic, function = (
            _dynamic_sizes(kernel, sizes),
            bundle.manifest.modules[0].functions[kernel.definition["function"]],
        )
        for info in (info for info in ours if info.name in function.dispatches):
            own = _overrides(fixed).for_dispatch(stem, info.name, labels_of(info.name)).numbers(target, info.family)
            work = _describe(info, max(dynamic.values(), default=1))
            numbers = {name: value for name, value in taken[info.name].items() if name not in _OUTCOMES}
            described = whole | {"function": kernel.definition["function"], "default": numbers, **work}
            name = f"{entry.name}:{next(iter(labels_of(info.name)), info.name)}"
            found.append(Problem(name, "program", {"program": stem, "dispatch": info.name}, described, dynamic, own))
    seconds = [estimate(problem, default(problem, target), target) for problem in found]
    for problem, share in zip(found, seconds, strict=True):
        yield structs.replace(problem, weight=share * len(found) / sum(seconds))


def _describe(info: DispatchInfo, dynamic: int) -> dict[str, Any]:
    """What its candidates and their estimates follow from. `dynamic` stands for each size that is not known."""
    work: Any = info.work
    if info.family == "gemm":
        batches, m, n, k = (size or dynamic for size in work.shape)
        return {
            "types": {"a": work.spec.a.name, "b": work.spec.b.name},
            "layout": work.layout,
            "size": [m, n, k, batches],
        }
    if info.family == "rowwise":
        *sizes, width = (size.constant or dynamic for size in (*work.rows.sizes, work.rows.width))
        return {"item_sizes": work.item_sizes, "rows": math.prod(sizes), "width": width}
    inputs, outputs = ([dtype.size for dtype, _ in side] for side in (work.inputs, work.outputs))
    return {"item_sizes": [inputs or [1], outputs], "items": math.prod(size or dynamic for size in work.shape)}


def _product(problem: Problem) -> tuple[Spec, str]:
    return spec_from("matmul", {"types": problem.entry["types"]}), problem.entry["layout"]


def default(problem: Problem, target: Target) -> Values:
    return dict(problem.entry["default"])


def candidates(problem: Problem, target: Target) -> Iterator[Values]:
    fixed = Overrides(reads_environment=False).with_numbers(problem.fixed)
    if "layout" in problem.entry:
        schedules = gemm.legal_schedules(*_product(problem), target, table_for(target, fixed))
        return (numbers for numbers in schedules if numbers["split_k"] == 1)  # a dispatch is one launch
    if "width" in problem.entry:
        usual = rowwise_schedule_for(target, fixed)
        return legal(problem, rowwise.choices(target), partial(rowwise.checked, usual, target))
    base = schedule_for(target, fixed)
    sizes = problem.entry["item_sizes"]
    return legal(problem, elementwise.choices(target), lambda n: elementwise.fit(replace(base, **n), target, *sizes))  # type: ignore[arg-type]


def estimate(problem: Problem, numbers: Values, target: Target) -> float:
    if "layout" in problem.entry:
        return gemm.modelled(*_product(problem), Size(*problem.entry["size"]), numbers, target).seconds
    if "width" in problem.entry:
        seconds = rowwise.model(numbers, target, *(problem.entry[key] for key in ("item_sizes", "rows", "width")))
    else:
        inputs, outputs = problem.entry["item_sizes"]
        seconds = elementwise.model(numbers, target, inputs, outputs, problem.entry["items"])
    return seconds * streaming.doubt(numbers, problem.entry["default"])


def build(problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
    """The numbers go in as a record, so that they are fitted to the dispatch just as they will be later."""
    key = problem.kernel | {"program": Path(problem.entry["file"]).stem}
    records = (Record(target.name, "program", key, numbers, "estimated"),) if numbers else ()
    bundle = _compile(problem.entry, target, options, records)
    kernels = tuple(
        each for each in bundle.manifest.kernels if each.definition["function"] == problem.entry["function"]
    )
    return Bundle(structs.replace(bundle.manifest, kernels=kernels), bundle.files)


class _Workload(Workload):
    """The default comes first, and its results are what the others must give. `verify` checks the default."""

    def __init__(self, problem: Problem, place: Place) -> None:
        super().__init__(problem, place)
        self._given: Given | None = None

    def open(self, bundle: Bundle) -> Kernel:
        self._bundle, (self._kernel,) = bundle, bundle.manifest.kernels
        if self._given is None:
            self._weights = program.made_up_parameters(bundle)
        return Kernels(bundle, self._place.device, parameters=self._weights or None)[self._kernel.name]

    @cached_property
    def _inputs(self) -> list[Any]:
        return program.sample_inputs(self._kernel, self._problem.sizes, np.random.default_rng(0))

    @cached_property
    def _arguments(self) -> list[Any]:
        return [self._place.put(each) if isinstance(each, np.ndarray) else each for each in self._inputs]

    def check(self, kernel: Kernel, numbers: Values) -> None:
        if self._given is None:
            results = kernel(*[each.copy() if isinstance(each, np.ndarray) else each for each in self._inputs])
            self._given = Given(None, self._inputs, results if isinstance(results, tuple) else (results,))
        else:
            random = np.random.default_rng(0)
            list(program.verify(Trial(self._bundle, self._kernel, kernel, random, self._place.device, self._given)))

    def bind(self, kernel: Kernel) -> Work:
        return self._place.replay_of(partial(kernel, *self._arguments))


workload = _Workload
