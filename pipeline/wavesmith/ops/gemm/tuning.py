"""Tune a matrix product for one shape.

A candidate is compiled with dynamic sizes and no epilogue, so that one compile serves every shape. Its main loop is the
one that a record's kernel gets.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from wavesmith.bundle.conventions.matrix import MAX_SIZE, Facts, Size, best_fit
from wavesmith.bundle.manifest import Bundle
from wavesmith.codegen.tiles.product import CHUNK, MX_BLOCK, values_per_element
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.compiler.iree import Options
from wavesmith.dtypes import DTYPES, Kind
from wavesmith.errors import SpecError
from wavesmith.ops.checking import Mismatch
from wavesmith.ops.gemm import candidates as gemm_tiles
from wavesmith.ops.gemm import model as gemm_model
from wavesmith.ops.gemm import reference
from wavesmith.ops.gemm.family import FAMILY
from wavesmith.ops.gemm.spec import Spec, spec_from
from wavesmith.ops.gemm.table import GemmTable, table_for
from wavesmith.ops.gemm.variants import Variant, exact_variants, general_variants, variant_of
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.spaces.chips import chip_of
from wavesmith.ops.spaces.places import Place, Work
from wavesmith.ops.spaces.problem import Kernel, Problem, Sizes, Untunable, Workload
from wavesmith.ops.spaces.streaming import sample
from wavesmith.runtime.devices import SimulatedDevice
from wavesmith.schedules import NO_OVERRIDES, Overrides
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_ROW_COUNTS = (16, 256, 4096)  # for an entry that leaves M open
_SAMPLED = 24  # whole rows, and whole columns, of a result that are compared with the reference
_SIMULATED = 272, 272, 320  # more than one tile each way, and little more
_POISON = 0x7F


def problem_for(spec: Spec, layout: str, size: Size, target: Target, overrides: Overrides, name: str = "") -> Problem:
    """`size` counts K in values. Raises SpecError if no record could serve it."""
    if max(size) > MAX_SIZE:
        raise SpecError(f"M, N and K can be at most {MAX_SIZE}")
    types = {"a": spec.a.name, "b": spec.b.name}
    entry: dict[str, Any] = {"types": types, "format": spec.mx, "layouts": [layout]}
    entry["out_dtype"] = replace(spec, epilogue=type(spec.epilogue)(), out=None).result.dtype.name
    if spec.out and spec.out.size > 1 and spec.out.kind == DTYPES[entry["out_dtype"]].kind:
        entry["out_dtype"] = spec.out.name
    sizes = {"m": size.m, "n": size.n, "k": size.k}
    shaped = spec_from("matmul", entry | sizes)
    table = table_for(target, replace(overrides, records=(), reads_environment=False))
    if exact_variants(shaped, target, table, layout):  # the default is then compiled for these sizes alone
        entry["default_sizes"] = sizes
    problem = Problem(
        f"{name}{':' * bool(name)}{size.m}x{size.n}x{size.k}-{spec.type_name}-{layout}",
        "gemm",
        {"type": spec.type_name, "layout": layout, **sizes},
        entry,
        sizes | ({"batches": size.batches} if size.batches > 1 else {}),
        overrides.numbers(target, "gemm"),
    )
    try:
        facts, stored = _default_variant(problem, target).facts, _size(problem)
    except SpecError as error:  # such as a type that the chip lacks
        raise Untunable(str(error)) from None
    for role, outer in (("a", size.m), ("b", size.n)) if target.driver != "cpu" else ():
        along_k = facts.along_k("a" if role == "a" else "b")
        line = (stored.k if along_k else outer) * spec.a.size
        if line % facts.alignment or not (along_k or line >= CHUNK):
            raise Untunable(
                f"the rows of {role} do not allow {CHUNK}-byte loads, so it takes a kernel that records do not choose"
            )
    return problem


def problems(entry: Entry, target: Target, sizes: Sizes) -> Iterator[Problem]:
    spec = spec_from(entry.table["op"], entry.table)
    fixed = spec.m, spec.n, spec.k
    shapes = [shape for shape in sizes.shapes if all(own in (0, size) for own, size in zip(fixed, shape, strict=True))]
    if not (shapes or spec.n):
        raise Untunable("its sizes are open; name some with --shape MxNxK")
    for shape in shapes or [(m, spec.n, spec.k) for m in ([spec.m] if spec.m else _ROW_COUNTS)]:
        for layout in spec.layouts:
            yield problem_for(spec, layout, Size(*shape), target, entry.overrides, entry.name)


def _spec(problem: Problem) -> Spec:
    return spec_from("matmul", problem.entry)


def _size(problem: Problem) -> Size:
    """With K in stored elements."""
    size = Size(**problem.sizes)
    return size._replace(k=size.k // values_per_element(problem.entry["format"]))


def _table(problem: Problem, target: Target) -> GemmTable:
    return table_for(target, problem.overrides({}))


def _default_variant(problem: Problem, target: Target) -> Variant:
    spec, table = _spec(problem), _table(problem, target)
    (layout,) = spec.layouts
    if sizes := problem.entry.get("default_sizes"):
        return exact_variants(replace(spec, **sizes), target, table, layout)[0]
    variants = general_variants(spec, target, table, layout)
    return variants[best_fit([each.facts for each in variants], _size(problem), target.compute_units)]


def default(problem: Problem, target: Target) -> Values:
    return _default_variant(problem, target).schedule.numbers()


def legal_schedules(spec: Spec, layout: str, target: Target, table: GemmTable) -> Iterator[Values]:
    product = spec.product(Facts(layout))
    listed = gemm_tiles.schedules(table.all_tiles(spec.type_name, layout)[0], product, target)
    for schedule in (*(each.schedule for each in general_variants(spec, target, table, layout)), *listed):
        with suppress(SpecError):
            yield variant_of(spec, target, replace(schedule, **table.chosen), layout).schedule.numbers()


def candidates(problem: Problem, target: Target) -> Iterator[Values]:
    return legal_schedules(_spec(problem), problem.entry["layouts"][0], target, _table(problem, target))


def _schedule(numbers: Mapping[str, Any]) -> Schedule:
    return Schedule(**numbers)


def modelled(spec: Spec, layout: str, size: Size, numbers: Values, target: Target) -> gemm_model.Estimate:
    tiling = Tiling(_schedule(numbers), spec.product(Facts(layout)), target)
    return gemm_model.estimate(tiling, size, spec.result.dtype.size)


def _modelled(problem: Problem, numbers: Values, target: Target) -> gemm_model.Estimate:
    return modelled(_spec(problem), problem.entry["layouts"][0], _size(problem), numbers, target)


def estimate(problem: Problem, numbers: Values, target: Target) -> float:
    if target.driver == "cpu":
        return gemm_model.estimate_on_cpu(_schedule(numbers), _size(problem), chip_of(target))
    return _modelled(problem, numbers, target).seconds


def explain(problem: Problem, numbers: Values, target: Target) -> str:
    if target.driver == "cpu":
        return ""
    _, workgroups, rounds, limit = _modelled(problem, numbers, target)
    return f"{workgroups} workgroups, {rounds} on the busiest CU, bound by {limit}"


def build(problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
    spec = _spec(problem)
    variant = (
        variant_of(spec, target, _schedule(numbers), spec.layouts[0]) if numbers else _default_variant(problem, target)
    )
    return FAMILY.build("candidate", spec, target, NO_OVERRIDES, options, [variant])


class _Workload(Workload):
    def __init__(self, problem: Problem, place: Place, size: Size | None = None) -> None:
        super().__init__(problem, place)
        self._spec, self._size = _spec(problem), size or _size(problem)
        self._random = np.random.default_rng(0)
        self._picked = [self._random.choice(side, min(side, _SAMPLED), replace=False) for side in self._size[:2]]

    @cached_property
    def _stored(self) -> list[NDArray[Any]]:
        """The factors as they lie in memory, and any scales."""
        spec, (m, n, k, batches), facts = self._spec, self._size, Facts(self._spec.layouts[0])
        shapes = [(m, k) if facts.along_k("a") else (k, m), (n, k) if facts.along_k("b") else (k, n)]
        factors = [
            sample(self._random, dtype, (batches, *shape))
            for dtype, shape in zip((spec.a, spec.b), shapes, strict=True)
        ]
        blocks = k * values_per_element(spec.mx) // MX_BLOCK
        return factors + [
            self._random.integers(126, 129, (batches, side, blocks), np.uint8) for side in (m, n) if spec.mx
        ]

    def _as_inputs(self, stored: list[Any], transposed: Any) -> dict[str, Any]:
        flips = [letter == "t" for letter in self._spec.layouts[0]] + [False, True]
        pairs = zip(self._spec.factors, stored, flips, strict=False)
        return {factor.name: transposed(array) if flip else array for factor, array, flip in pairs}

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        place, (m, n, _, batches) = self._place, self._size
        inputs = self._as_inputs([place.put(each) for each in self._stored], place.transposed)
        return inputs | {"out": place.empty(self._spec.result.dtype, (batches, m, n))}

    @cached_property
    def _expected(self) -> list[NDArray[Any]]:
        """The last batch's picked rows, and its picked columns."""
        inputs = self._as_inputs([each[-1] for each in self._stored], np.transpose)
        (rows, columns), names = self._picked, list(inputs)
        by_rows = inputs | {name: inputs[name][rows] for name in names[::2]}
        by_columns = inputs | {name: inputs[name][:, columns] for name in names[1::2]}
        return [reference.sums(self._spec, each).astype(np.float64) for each in (by_rows, by_columns)]

    @cached_property
    def _poison(self) -> NDArray[Any]:
        (m, n, _, batches), dtype = self._size, self._spec.result.dtype
        return np.full((batches, m, n * dtype.size), _POISON, np.uint8).view(dtype.numpy)

    def check(self, kernel: Kernel, numbers: Values) -> None:
        if not isinstance(self._place.device, SimulatedDevice):
            return self._compare(kernel)
        small = Size(*map(min, self._size[:3], _SIMULATED))
        return _Workload(self._problem, self._place, small)._compare(kernel)

    def _compare(self, kernel: Kernel) -> None:
        dtype, out = self._spec.result.dtype, self._arguments["out"]
        self._place.write(out, self._poison)
        kernel(**self._arguments)
        result, bits = self._place.read(out), f"u{dtype.size}"
        if (result.view(bits) == self._poison.view(bits).flat[0]).any():
            raise Mismatch("it left part of the result unwritten")
        rounding = max(float(ml_dtypes.finfo(dtype.numpy).eps), 1e-3) if dtype.kind == Kind.FLOAT else 0
        found = result[-1][self._picked[0]], result[-1][:, self._picked[1]]
        for part, expected in zip(found, self._expected, strict=True):
            if not np.allclose(part.astype(np.float64), expected, rounding, rounding * expected.std() / 4):
                raise Mismatch("its result differs from NumPy's")

    def bind(self, kernel: Kernel) -> Work:
        return partial(kernel, **self._arguments)


workload = _Workload
