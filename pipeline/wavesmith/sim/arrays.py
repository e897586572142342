"""Array types and views that the whole simulator shares."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# An array whose element type an instruction's signature decides, where a static type cannot follow.
Lanes: TypeAlias = Any


def _windows(memory: Array, size: int) -> Array:
    """Every run of `size` elements as one item, so that a gather moves whole runs from any alignment."""
    item = np.dtype((np.void, size * memory.itemsize))
    return np.ndarray((len(memory) - size + 1,), item, memory, strides=(memory.itemsize,))


def gather(memory: Array, starts: Array, size: int) -> Array:
    """One row of `size` elements for each start."""
    rows: Array = _windows(memory, size)[starts].view(memory.dtype).reshape(-1, size)
    return rows


def scatter(memory: Array, starts: Array, rows: Array) -> None:
    windows = _windows(memory, rows.shape[1])
    windows[starts] = np.ascontiguousarray(rows, memory.dtype).view(windows.dtype).ravel()


def first_true(flags: Array) -> tuple[int, int]:
    """The row and column of the first nonzero element."""
    row, column = divmod(int(np.argmax(flags != 0)), flags.shape[1])
    return row, column
