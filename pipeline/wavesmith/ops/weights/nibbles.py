"""Two 4-bit codes in a byte, along the last axis, the first in the low half."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def unpacked(data: NDArray[Any]) -> NDArray[np.uint8]:
    """Wider words count as their little-endian bytes."""
    data = np.ascontiguousarray(data).view(np.uint8)
    codes = np.empty((*data.shape[:-1], 2 * data.shape[-1]), np.uint8)
    np.bitwise_and(data, 15, out=codes[..., ::2])
    np.right_shift(data, 4, out=codes[..., 1::2])
    return codes


def packed(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    data = np.array(codes[..., ::2], order="C")
    data[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return data
