"""Check linear layers with quantized weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wavesmith.bundle.conventions.matrix import PackedFacts
from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.compiler import iree
from wavesmith.ops.checking import SCALARS, Mismatch, Trial
from wavesmith.ops.gemm.checks import small_integers
from wavesmith.ops.quantized_linear.reference import wrong_by_definition, wrong_elements
from wavesmith.ops.quantized_linear.spec import Spec
from wavesmith.ops.weights.samples import sample_weights
from wavesmith.runtime.arrays import empty_on_host

_MARGIN = 16  # columns beside a result, which must not change


def sample_inputs(
    spec: Spec, shape: tuple[int, ...], n: int, random: np.random.Generator, every_level: bool = False
) -> dict[str, Any]:
    """`shape` is x's. With `every_level`, each row of x picks out one weight."""
    x, (*rows, k) = small_integers(random, spec.x, shape), shape
    if spec.weights.quantizes_x:  # these lose nothing in any format
        x[...] = random.choice([-2, -1, 0, 1, 2, 4], shape)
    if every_level:
        x[...] = np.arange(k) == random.integers(k, size=(*rows, 1))
    inputs = {"x": x, **sample_weights(spec.weights, (n, k), random, every_level), "n": n}
    shapes = {"matrix": (*rows, n), "row": (n,), "column": (*rows, 1), "item": ()}
    for each in spec.epilogue.operands:
        inputs[each.name] = (
            small_integers(random, each.dtype, shapes[each.spread]) if each.spread else SCALARS[each.dtype.kind]
        )
    return inputs


def sizes_for(bundle: Bundle, kernel: Kernel) -> list[tuple[int, int]]:
    """A ragged M and K that take each variant."""
    sizes: dict[tuple[int, int], None] = {}
    for target in bundle.targets:
        fewer: dict[int, int] = {}
        for facts in (PackedFacts(**variant.guard["facts"]) for variant in bundle.on(target, kernel.variants)):
            m = min(fewer.get(facts.k_multiple, 0) + 19, facts.max_rows or 2**31)
            sizes[m, 77 + ("block_rows" in kernel.definition) if facts.is_general else 5 * facts.k_multiple] = None
            fewer[facts.k_multiple] = facts.max_rows
    return list(sizes)


def verify(trial: Trial) -> Iterator[str]:
    bundle, kernel, call, random, device, _ = trial
    spec, n = Spec.from_entry(kernel.definition), 45
    cases = [(size, every_level) for size in sizes_for(bundle, kernel) for every_level in (False, True)]
    for shape, every_level in (*cases, ((2, 3, 128), False), ((2, 0), False)):
        yield f"x of shape {shape}" + ", every level" * every_level
        inputs = sample_inputs(spec, shape, n, random, every_level)
        room = empty_on_host(spec.out, (*shape[:-1], n + _MARGIN))
        room[...] = 1
        result = call(**inputs, out=room[..., :n])
        mask = wrong_elements(spec, inputs, result, device.target)
        if every_level and iree.find_compiler():
            mask |= wrong_by_definition(spec, inputs, result, device.target)
        if (wrong := np.argwhere(mask)).size:
            raise Mismatch(f"{len(wrong)} of {result.size} elements are wrong, the first at {tuple(wrong[0].tolist())}")
        if (room[..., n:] != 1).any():
            raise Mismatch("it wrote outside the result")
