"""Tune a linear layer with quantized weights for few rows, as when a model generates text."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler.iree import Options
from wavesmith.ops.checking import Mismatch
from wavesmith.ops.gemm.spec import EpilogueSpec
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.quantized_linear.checks import sample_inputs
from wavesmith.ops.quantized_linear.family import FAMILY
from wavesmith.ops.quantized_linear.reference import wrong_elements
from wavesmith.ops.quantized_linear.schedule import schedule_for
from wavesmith.ops.quantized_linear.spec import OP, Spec
from wavesmith.ops.spaces import streaming
from wavesmith.ops.spaces.chips import LAUNCH_SECONDS, chip_of
from wavesmith.ops.spaces.places import Work
from wavesmith.ops.spaces.problem import Kernel, Problem, Sizes, Untunable, Workload, legal
from wavesmith.ops.weights.samples import sample_weights
from wavesmith.schedules import numbers_for
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_CHOICES = {
    "fragments": (1, 2, 4),
    "waves": (4, 8, 16),
    "waves_per_cu": (8, 16, 32),
    "table_copies": (8, 16, 32),
    "nontemporal_loads": (False, True),
}
_ROW_COUNTS = (1, 16)
_COLD_BYTES, _MOST_COPIES = 2**29, 64  # a model's other layers push each one's weights out of the cache


def problems(entry: Entry, target: Target, sizes: Sizes) -> Iterator[Problem]:
    if target.driver == "cpu":
        raise Untunable("quantized linear layers are tuned only for GPUs")
    shapes = [(entry.table["n"], entry.table["k"])] if entry.table.keys() >= {"n", "k"} else []
    if not (shapes := shapes or [(n, k) for _, n, k in sizes.shapes]):
        raise Untunable("its sizes are open; give it n and k, or name some with --shape 1xNxK")
    for n, k in shapes:
        spec = Spec.from_entry({**entry.table, "n": n, "k": k})
        plain = replace(spec, epilogue=EpilogueSpec(), out=spec.x).definition()
        fixed = entry.overrides.numbers(target, OP)
        yield Problem(f"{entry.name}:{n}x{k}", OP, spec.record_key, plain, {"n": n, "k": k}, fixed)


def default(problem: Problem, target: Target) -> Values:
    numbers, _ = numbers_for(OP, target, problem.overrides({}))
    return {name: numbers[name] for name in _CHOICES}


def _shapes(problem: Problem, numbers: Values, target: Target) -> list[object]:
    spec = Spec.from_entry(problem.entry)
    return list(schedule_for(target, problem.overrides(numbers)).variants(spec, spec.k_multiple, target).values())


def candidates(problem: Problem, target: Target) -> Iterator[Values]:
    """Many numbers are upper limits. Of those that give the same kernels, the nearest to the default stands for all."""
    usual = default(problem, target)
    shapes: dict[str, Values] = {}

    def keep(numbers: Values) -> Values:
        own, key = {name: numbers[name] for name in _CHOICES}, repr(_shapes(problem, numbers, target))
        shapes[key] = min(shapes.get(key, own), own, key=lambda each: streaming.doubt(each, usual))
        return own

    keep(usual)
    list(legal(problem, _CHOICES, keep))
    return iter(shapes.values())


def estimate(problem: Problem, numbers: Values, target: Target) -> float:
    """Each count of rows reads the weights once. A workgroup takes whole rows of them, so few leave CUs idle."""
    n, k, chip = problem.sizes["n"], problem.sizes["k"], chip_of(target)
    few: Any = _shapes(problem, numbers, target)[0]
    reading = few.scheme.bytes_of((n, k)) / chip.bandwidth
    seconds = LAUNCH_SECONDS + reading * max(1, 0.8 * chip.units * few.columns / n)
    return float(len(_ROW_COUNTS) * seconds * streaming.doubt(numbers, default(problem, target)))


def build(problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
    spec, overrides = Spec.from_entry(problem.entry), problem.overrides(numbers)
    return FAMILY.build("candidate", spec, target, overrides, options, FAMILY.variants(spec, target, overrides)[:1])


class _Workload(Workload):
    def check(self, kernel: Kernel, numbers: Values) -> None:
        spec, random = Spec.from_entry(self._problem.entry), np.random.default_rng(0)
        for rows, every_level in itertools.product(_ROW_COUNTS, (False, True)):
            inputs = sample_inputs(spec, (rows, 9 * spec.k_multiple), 150, random, every_level)
            if wrong := wrong_elements(spec, inputs, kernel(**inputs), self._place.device.target).sum():
                raise Mismatch(f"with {rows} rows, {wrong} results are wrong")

    @cached_property
    def _arguments(self) -> list[Iterator[dict[str, Any]]]:
        """For each count of rows, its calls on one copy of the weights after another."""
        spec, place, random = Spec.from_entry(self._problem.entry), self._place, np.random.default_rng(0)
        n, k = self._problem.sizes["n"], self._problem.sizes["k"]
        parts = sample_weights(spec.weights, (n, k), random, every_level=True)
        rest = [
            {"x": place.put(streaming.sample(random, spec.x, (m, k))), "n": n, "out": place.empty(spec.out, (m, n))}
            for m in _ROW_COUNTS
        ]
        count = min(_MOST_COPIES, 2 * -(-_COLD_BYTES // parts["data"].nbytes // 2))
        copies = [place.put_all(parts) for _ in range(count)]
        return [itertools.cycle([weights | each for weights in copies[i::2]]) for i, each in enumerate(rest)]

    def bind(self, kernel: Kernel) -> Work:
        return lambda: [kernel(**next(calls)) for calls in self._arguments]


workload = _Workload
