"""Check grouped_linear and moe kernels."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wavesmith.compiler import iree
from wavesmith.ops.checking import Mismatch, Trial
from wavesmith.ops.experts.reference import by_definition, wrong_rows
from wavesmith.ops.experts.spec import Spec
from wavesmith.ops.gemm.checks import small_integers
from wavesmith.ops.weights.samples import sample_weights

_TOP_K, _EXPERTS = 2, 3
_X_SIZE = 2.0**-7  # so that f16 holds a gated product


def sample_inputs(
    spec: Spec, shape: tuple[int, int, int], routing: Sequence[Any], tokens: int, random: np.random.Generator
) -> dict[str, Any]:
    """`shape` is that of w, or of down. `routing` is the offsets or the ids."""
    experts, n, k = shape
    inputs: dict[str, Any] = {"experts": experts, "intermediate": k} if spec.gate else {"n": n}
    inputs["x"] = small_integers(random, spec.x, (tokens, n if spec.gate else k))
    inputs["x"][...] = inputs["x"].astype(float) * (_X_SIZE if spec.gate else 1)
    inputs[spec.routing_name] = np.array(routing, spec.routing.numpy)
    for stack in spec.stacks:
        own = (experts, 2 * k, n) if stack.name == "gate_up" else shape
        if stack.scheme:
            inputs |= {stack.prefix + name: each for name, each in sample_weights(stack.scheme, own, random).items()}
        elif spec.is_transposed:
            inputs[stack.name] = small_integers(random, spec.x, (experts, own[2], own[1])).swapaxes(1, 2)
        else:
            inputs[stack.name] = small_integers(random, spec.x, own)
        if stack.bias:
            inputs[f"{stack.prefix}bias"] = small_integers(random, stack.bias, own[:2])
    if spec.shares:
        inputs["weights"] = (random.uniform(0.1, 1, inputs["ids"].shape) / 16).astype(spec.shares.numpy)
    return inputs


def _cases(trial: Trial, spec: Spec) -> Iterator[tuple[int, tuple[int, int, int]]]:
    """Rows for each expert and a shape, which together take each variant."""
    fewer: dict[bool, int] = {}
    first, last = (max(32, each.k_multiple) for each in (spec.stacks[0], spec.stacks[-1]))
    for variant in trial.bundle.on(trial.device.target.name, trial.kernel.variants):
        is_regular = variant.guard["facts"]["regular"]
        regular = (first, last) if spec.gate else (40, 3 * last)
        yield fewer.get(is_regular, 0), (_EXPERTS, *(regular if is_regular else (22, 38)))
        fewer[is_regular] = variant.guard["facts"]["rows_each_below"]


def verify(trial: Trial) -> Iterator[str]:
    spec, random = Spec.from_entry(trial.kernel.definition["op"], trial.kernel.definition), trial.random
    for rows_each, shape in _cases(trial, spec):
        tokens = 1 + _EXPERTS * rows_each // (_TOP_K if spec.gate else 1)
        if spec.gate:
            routings = {
                "mixed": random.integers(-1, _EXPERTS + 1, (tokens, _TOP_K)),
                "one expert": np.ones((tokens, _TOP_K)),
            }
        else:
            routings = {
                "mixed": np.sort(random.integers(tokens, size=_EXPERTS)),
                "one expert": np.array([0, tokens, tokens]),
            }
        for name, routing in routings.items():
            yield f"{tokens} tokens, weights of {shape}, {name}"
            inputs = sample_inputs(spec, shape, routing.tolist(), tokens, random)
            mask = wrong_rows(spec, inputs, result := trial.call(**inputs))
            if iree.find_compiler():
                mask |= wrong_rows(spec, inputs, result, by_definition)
            if (wrong := np.flatnonzero(mask)).size:
                raise Mismatch(f"{len(wrong)} of {tokens} rows are wrong, the first being row {wrong[0]}")
