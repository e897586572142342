"""Tune a layer of experts for one number of tokens."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler.iree import Options
from wavesmith.ops.checking import Mismatch
from wavesmith.ops.experts.checks import sample_inputs
from wavesmith.ops.experts.family import FAMILY, record_key, variants_of
from wavesmith.ops.experts.reference import wrong_rows
from wavesmith.ops.experts.spec import Spec
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.spaces import streaming
from wavesmith.ops.spaces.chips import LAUNCH_SECONDS, chip_of
from wavesmith.ops.spaces.places import Work
from wavesmith.ops.spaces.problem import Kernel, Problem, Sizes, Untunable, Workload, legal
from wavesmith.schedules import numbers_for
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_FEW_ROWS = {"fragments": (1, 2, 4), "waves": (2, 4), "table_copies": (8, 16, 32), "nontemporal_loads": (False, True)}
_ORDERS = ("M R M2 L", "M2 R M2 R L", "M R | M2 R M L", "R8 L4 M16", "compiler")
_ROUTINGS = 8  # calls take turns with them, so that they do not find their experts in the cache


def _spec(problem: Problem) -> Spec:
    return Spec.from_entry(problem.entry["op"], problem.entry)


def problems(entry: Entry, target: Target, sizes: Sizes) -> Iterator[Problem]:
    if target.driver == "cpu" or not sizes.shapes:
        raise Untunable(
            "experts are tuned only for GPUs, and need --shape TOKENSxNxK, where N of a moe is its intermediate size"
        )
    tokens, n, k = sizes.shapes[0]
    spec = Spec.from_entry(
        entry.table["op"], {**entry.table, "k": k, **({"intermediate": n} if entry.spec.gate else {})}
    )
    counts = {"experts": sizes.named.get("experts", 32), "top_k": sizes.named.get("top_k", 4) if spec.gate else 1}
    fixed = entry.overrides.numbers(target, FAMILY.name)
    yield Problem(
        entry.name,
        FAMILY.name,
        record_key(spec),
        spec.definition(),
        {"tokens": tokens, "n": n, "k": k, **counts},
        fixed,
    )


def _choices(problem: Problem) -> dict[str, Any]:
    rows_each = problem.sizes["tokens"] * problem.sizes["top_k"] / problem.sizes["experts"]
    return _FEW_ROWS if rows_each < 16 and all(each.scheme for each in _spec(problem).stacks) else {"order": _ORDERS}


def default(problem: Problem, target: Target) -> Values:
    numbers, _ = numbers_for(FAMILY.name, target, problem.overrides({}))
    return {name: numbers[name] for name in _choices(problem)}


def candidates(problem: Problem, target: Target) -> Iterator[Values]:
    def checked(numbers: Values) -> Values:
        variants_of(spec, FAMILY.variants(spec, target, problem.overrides(numbers))[0], target)
        return {name: numbers[name] for name in _choices(problem)}

    spec = _spec(problem)
    return legal(problem, _choices(problem), checked)


def estimate(problem: Problem, numbers: Values, target: Target) -> float:
    """Each expert in use is read once."""
    spec, sizes = _spec(problem), problem.sizes
    scheme, shape = spec.stacks[0].scheme, (sizes["n"], sizes["k"])
    each = (scheme.bytes_of(shape) if scheme else shape[0] * shape[1] * spec.x.size) * (3 if spec.gate else 1)
    reading = min(sizes["experts"], sizes["tokens"] * sizes["top_k"]) * each / chip_of(target).bandwidth
    return (2 * len(spec.stacks) * LAUNCH_SECONDS + reading) * streaming.doubt(numbers, default(problem, target))


def build(problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
    spec, overrides = _spec(problem), problem.overrides(numbers)
    return FAMILY.build("candidate", spec, target, overrides, options, FAMILY.variants(spec, target, overrides)[:1])


class _Workload(Workload):
    def _routing(self, tokens: int, experts: int, random: np.random.Generator) -> Any:
        spec, top_k = _spec(self._problem), self._problem.sizes["top_k"]
        found = random.integers(experts, size=(tokens, top_k))
        return (found if spec.gate else np.bincount(found.ravel(), minlength=experts).cumsum()).astype(
            spec.routing.numpy
        )

    def _inputs(self, tokens: int, experts: int, n: int, k: int) -> dict[str, Any]:
        spec, random = _spec(self._problem), np.random.default_rng(0)
        shape = (experts, k, n) if spec.gate else (experts, n, k)
        return sample_inputs(spec, shape, self._routing(tokens, experts, random), tokens, random)

    def check(self, kernel: Kernel, numbers: Values) -> None:
        """On a few experts, with as many rows for each."""
        sizes = self._problem.sizes
        inputs = self._inputs(min(-(-2 * sizes["tokens"] // sizes["experts"]), 512), 2, 128, 256)
        if wrong := wrong_rows(_spec(self._problem), inputs, kernel(**inputs)).sum():
            raise Mismatch(f"{wrong} rows are wrong")

    @cached_property
    def _calls(self) -> Iterator[dict[str, Any]]:
        spec, place, random = _spec(self._problem), self._place, np.random.default_rng(1)
        tokens, experts, n, k = (self._problem.sizes[name] for name in ("tokens", "experts", "n", "k"))
        shared = place.put_all(self._inputs(tokens, experts, n, k)) | {
            "out": place.empty(spec.x, (tokens, k if spec.gate else n))
        }
        routings = [place.put(self._routing(tokens, experts, random)) for _ in range(_ROUTINGS)]
        return itertools.cycle([shared | {spec.routing_name: each} for each in routings])

    def bind(self, kernel: Kernel) -> Work:
        return lambda: kernel(**next(self._calls))


workload = _Workload
