"""Llama 4 stores its experts in two stacks, but quantized, transformers wants three layers for each expert."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.storage.tensor_files import Derived, Slot, Stored

# A stack is [expert, in, out], and these layers share its last axis in this order.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def _columns(expert: Stored, first: int, count: int) -> NDArray[Any]:
    return expert.read()[:, first : first + count].T


def split(name: str, stack: Stored) -> dict[str, Stored]:
    """Each layer's weight, to be read when it is needed."""
    module, _, leaf = name.rpartition(".")
    dtype, shape = stack.slot.dtype, stack.slot.shape
    if leaf not in _STACKS or len(shape) != 3 or dtype is None:
        raise ArgumentError(f"transformers wants {name} in another form once it is quantized, and wavesmith has none")
    whole, part = Slot.of(dtype, shape[1:]), Slot.of(dtype, (shape[2] // len(_STACKS[leaf]), shape[1]))
    parts: dict[str, Stored] = {}
    for number in range(shape[0]):
        expert = Stored(whole, stack.path, stack.offset + number * whole.length)
        for place, layer in enumerate(_STACKS[leaf]):
            make = partial(_columns, expert, place * part.shape[0], part.shape[0])
            parts[f"{module}.{number}.{layer}.weight"] = Derived(part, stack.path, expert.offset, (name,), make)
    return parts


def stacks_among(names: Iterable[str]) -> dict[str, list[list[str]]]:
    """For each stack, the weights of each expert."""
    counts: dict[str, int] = defaultdict(int)
    for name in names:
        if found := re.fullmatch(r"(.+)\.(\d+)\.\w+\.weight", name):
            counts[found[1]] = max(counts[found[1]], int(found[2]) + 1)
    return {
        f"{module}.{leaf}": [[f"{module}.{number}.{layer}.weight" for layer in layers] for number in range(count)]
        for module, count in counts.items()
        for leaf, layers in _STACKS.items()
    }
