"""Tune an attention for one set of lengths."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler.iree import Options
from wavesmith.dtypes import F32
from wavesmith.ops.attention import checks
from wavesmith.ops.attention.family import FAMILY, attention_numbers, record_key
from wavesmith.ops.attention.schedule import tiles_for
from wavesmith.ops.attention.spec import Spec
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.spaces import streaming
from wavesmith.ops.spaces.chips import LAUNCH_SECONDS, chip_of
from wavesmith.ops.spaces.places import Work
from wavesmith.ops.spaces.problem import Kernel, Problem, Sizes, Untunable, Workload, legal
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_USUAL = checks.Sizes(sequences=1, heads=32, kv_heads=8, queries=4096, keys=4096)
_WHOLE = {"waves": (2, 4, 8), "fragments": (1, 2), "tile_n": (32, 64, 128), "reads_ahead": (1, 2, 4)}
_SPLIT = {"split_tile_n": (16, 32, 64), "waves_per_cu": (4, 8, 16, 32), "reads_ahead": (1, 2, 4)}
_FEW_ROWS = 32


def _spec(problem: Problem) -> Spec:
    return Spec.from_entry(problem.entry["op"], problem.entry)


def _is_split(problem: Problem) -> bool:
    return problem.sizes["queries"] * problem.sizes["heads"] <= _FEW_ROWS * problem.sizes["kv_heads"]


def problems(entry: Entry, target: Target, sizes: Sizes) -> Iterator[Problem]:
    if target.driver == "cpu":
        raise Untunable("attention is tuned only for GPUs")
    usual = _USUAL._replace(queries=1) if entry.spec.given.page_size else _USUAL
    own = {name: sizes.named.get(name, size) for name, size in usual._asdict().items()}
    if own["heads"] % own["kv_heads"]:
        raise Untunable(f"heads = {own['heads']} is not a multiple of kv_heads = {own['kv_heads']}")
    fixed = entry.overrides.numbers(target, FAMILY.name)
    yield Problem(entry.name, FAMILY.name, record_key(entry.spec), entry.spec.signature.definition, own, fixed)


def _choices(problem: Problem) -> dict[str, Any]:
    return _SPLIT if _is_split(problem) else _WHOLE


def default(problem: Problem, target: Target) -> Values:
    """As they are once the tile fits."""
    numbers, chosen = attention_numbers(_spec(problem), target, problem.overrides({}))
    tile = tiles_for(_spec(problem), target, numbers, chosen, _is_split(problem))[0]
    return {name: getattr(tile, name.removeprefix("split_"), numbers[name]) for name in _choices(problem)}


def candidates(problem: Problem, target: Target) -> Iterator[Values]:
    def checked(numbers: Values) -> Values:
        design = FAMILY.variants(_spec(problem), target, problem.overrides(numbers))[0]
        tiles_for(_spec(problem), target, design.numbers, design.chosen, _is_split(problem))
        return {name: numbers[name] for name in _choices(problem)}

    return legal(problem, _choices(problem), checked)


def estimate(problem: Problem, numbers: Values, target: Target) -> float:
    """The slower of its products and of reading each key and value once."""
    spec, sizes, chip = _spec(problem), checks.Sizes(**problem.sizes), chip_of(target)
    elements = sizes.sequences * sizes.keys * (spec.size + spec.v_size)
    reading = elements * sizes.kv_heads * spec.cache.size / chip.bandwidth
    multiplying = 2 * elements * sizes.heads * sizes.queries / (1 + spec.given.causal) / chip.flops
    return (LAUNCH_SECONDS + max(reading, multiplying)) * streaming.doubt(numbers, default(problem, target))


def build(problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
    spec, overrides = _spec(problem), problem.overrides(numbers)
    design = FAMILY.variants(spec, target, overrides)[not _is_split(problem)]
    return FAMILY.build("candidate", spec, target, overrides, options, [design])


class _Workload(Workload):
    def check(self, kernel: Kernel, numbers: Values) -> None:
        spec, sizes = _spec(self._problem), checks.Sizes(1, 2, 1, 2 if _is_split(self._problem) else 70, 290)
        inputs = checks.sample_inputs(spec, sizes, np.random.default_rng(0))
        checks.check(spec, inputs, kernel(**inputs))

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        spec, place = _spec(self._problem), self._place
        inputs = checks.sample_inputs(spec, checks.Sizes(**self._problem.sizes), np.random.default_rng(1))
        rows = inputs["q"].shape[:3]
        out = place.empty(spec.dtype, (*rows, spec.v_size))
        return place.put_all(inputs) | {"out": (out, place.empty(F32, rows)) if spec.given.lse else out}

    def bind(self, kernel: Kernel) -> Work:
        return lambda: kernel(**self._arguments)


workload = _Workload
