"""The model of kernels that wait for memory, and the inputs that they are timed on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.dtypes import DType
from wavesmith.ops.checking import random_array
from wavesmith.ops.spaces.chips import LAUNCH_SECONDS, chip_of, resident_groups
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_PATTERN = 1_048_583  # a prime, so that no tile sees the same values as its neighbour
_BASE_REGISTERS = 24  # for addresses and arithmetic
_CPU_TASK_SECONDS = 1e-6


def seconds(
    target: Target, moved: float, threads: int, group_bytes: float, held: int, width: int, trips: int = 1, lds: int = 0
) -> float:
    """A workgroup moves `group_bytes` of `moved` in `trips` trips to memory.

    Each thread holds `held` bytes at once, loaded `width` at a time.
    """
    chip, groups = chip_of(target), max(1.0, moved / group_bytes)
    if target.driver == "cpu":
        resident, lifetime = min(groups, chip.units), _CPU_TASK_SECONDS
    else:
        resident = min(groups, chip.units * resident_groups(chip, threads, _BASE_REGISTERS + held // 4, lds))
        lifetime = trips * chip.latency
    # Little's law: what is in flight, over the time that it is in flight, bounds the rate.
    waiting, streaming = groups / resident * lifetime, moved / chip.bandwidth
    busy = (waiting**3 + streaming**3) ** (1 / 3)
    narrowness = 1 + 0.03 * max(0, (32 if target.driver == "cpu" else 16) / width - 1)
    # The chip drains while the last workgroups finish.
    tail = 0.1 * busy * resident / groups
    return float(LAUNCH_SECONDS + busy * narrowness + tail)


def doubt(numbers: Values, default: Values) -> float:
    """The model cannot see caches, so it trusts a schedule less the further that is from the target's own."""
    return 1.01 ** sum(value != default[name] for name, value in numbers.items())


def switches(target: Target) -> dict[str, tuple[bool, ...]]:
    both = (False, True) if target.driver == "hip" else (False,)
    return {"nontemporal_loads": both, "nontemporal_stores": both}


def thread_counts(target: Target) -> tuple[int, ...]:
    return (1,) if target.driver == "cpu" else (64, 128, 256, 512, 1024)


def checked_items(tile: int) -> int:
    """Two whole workgroups and part of a third."""
    return 2 * tile + tile // 3 + 5


def sample(random: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
    """Random values, repeated if there are very many."""
    array: NDArray[Any] = empty_on_host(dtype, shape)
    flat, pattern = array.reshape(-1), random_array(random, dtype, (min(array.size, _PATTERN),))
    for start in range(0, array.size, _PATTERN):
        flat[start : start + _PATTERN] = pattern[: array.size - start]
    return array
