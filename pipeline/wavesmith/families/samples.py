"""Seeded inputs for checking kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.dtypes import DType, Kind
from wavesmith.runtime.arrays import empty_on_host

SCALARS = {Kind.FLOAT: 1.7, Kind.INT: 3, Kind.BOOL: True}


def random_array(random: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
    """Aligned, so that a view decides which variant it takes. Integers are half small, half of any size."""
    array: NDArray[Any] = empty_on_host(dtype, shape)
    if dtype.kind == Kind.FLOAT:
        array[...] = random.standard_normal(shape) * 2
    elif dtype.kind == Kind.BOOL:
        array[...] = random.random(shape) < 0.5
    else:
        small = random.integers(-4 * dtype.is_signed, 9, shape).astype(dtype.numpy)
        limits = np.iinfo(dtype.numpy)
        anything = random.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True)
        array[...] = np.where(random.random(shape) < 0.5, small, anything)
    return array
