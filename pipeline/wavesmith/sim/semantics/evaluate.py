"""Apply an operation to values, and follow undefined bits through it."""

import itertools
from collections.abc import Sequence

import numpy as np

from wavesmith.sim.arrays import Array, Lanes
from wavesmith.sim.semantics.table import Operation, Poison
from wavesmith.sim.state.registers import Value


def evaluate(operation: Operation, sources: Sequence[Value], active: Array | None) -> list[Value]:
    """Poison outside the `active` lanes may be dropped, as their results are."""
    results = _apply(operation, [source.bits for source in sources])
    poisons = {
        index: source.poison
        for index, source in enumerate(sources)
        if source.poison is not None and (source.poison if active is None else (source.poison != 0) & active).any()
    }
    if not poisons:
        return [Value(result) for result in results]
    origin = sources[min(poisons)].origin
    spread = _spread(operation, sources, poisons, results)
    return [
        Value(result, poison, origin) if poison.any() else Value(result)
        for result, poison in zip(results, spread, strict=True)
    ]


def _apply(operation: Operation, sources: Sequence[Lanes]) -> list[Lanes]:
    typed = [bits.view(slot.type.dtype) for bits, slot in zip(sources, operation.sources, strict=True)]
    results = operation.function(*typed)
    return [
        result.astype(slot.type.dtype, copy=False).view(slot.type.unsigned)
        for result, slot in zip(results if len(operation.results) > 1 else [results], operation.results, strict=True)
    ]


def _spread(
    operation: Operation, sources: Sequence[Value], poisons: dict[int, Lanes], results: list[Lanes]
) -> list[Lanes]:
    types = [slot.type for slot in operation.results]
    if operation.poison is Poison.ALL:
        touched = sum(poison != 0 for poison in poisons.values()) != 0
        return [np.multiply(touched, type.ones) for type in types]
    if operation.poison is Poison.PAIR:
        half = types[0].width // 2
        low_half = types[0].ones >> half
        return [sum((poison != 0) * (low_half << half * index) for index, poison in poisons.items())]
    # Try each source's undefined bits as all zeros and as all ones, and see which bits of the results care.
    changed = [np.zeros_like(result) for result in results]
    trial = [source.bits for source in sources]
    for choice in itertools.product((False, True), repeat=len(poisons)):
        for ones, (index, poison) in zip(choice, poisons.items(), strict=True):
            trial[index] = sources[index].bits | poison if ones else sources[index].bits & ~poison
        others = _apply(operation, trial)
        changed = [bits | (result ^ other) for bits, result, other in zip(changed, results, others, strict=True)]
    if operation.poison is Poison.UPWARD:
        return [(bits | -bits) & type.ones for bits, type in zip(changed, types, strict=True)]
    if operation.poison is Poison.COUNT:
        return [(bits != 0) * type.ones for bits, type in zip(changed, types, strict=True)]
    return changed
