"""What each code stands for, and where one code ends and the next begins."""

from functools import cache

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from wavesmith.dtypes import DTYPES
from wavesmith.ops.quantize.spec import Format

Table = NDArray[np.float32]
DECADES = 7

# The NormalFloat levels of the QLoRA paper.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4_TWELFTHS = (0, 0.0625, 8, 12, 4, 6, 2, 3)
# bitsandbytes' GPU kernels round these midpoints to a few digits.
_FP4_BOUNDARIES = (0.00260417, 0.0859375, 0.20833333, 0.29166667, 0.4166667, 0.583333, 0.8333333)


def _dynamic() -> Table:
    """Decade i below 1, from the smallest up, is cut into 2^i equal cells, and each has a level at its middle."""
    tenth, magnitudes = np.float32(0.1), []
    for decade in range(DECADES):
        cells = 2**decade
        step, edge = float((1 - tenth) / cells), np.arange(cells + 1)
        # As torch.linspace rounds: from the nearer end, once.
        edges = np.where(edge < (cells + 1) // 2, float(tenth) + step * edge, 1 - step * (cells - edge)).astype("f4")
        magnitudes += list((edges[1:] + edges[:-1]) / 2 * np.float32(10.0 ** (decade + 1 - DECADES)))
    return np.array([*(-each for each in reversed(magnitudes)), 0, *magnitudes, 1], np.float32)


def element_type(form: Format) -> np.dtype[np.generic]:
    """Of the formats whose codes are small floats."""
    return DTYPES[form.fp8].numpy if form.fp8 else np.dtype(ml_dtypes.float4_e2m1fn)


def largest_element(form: Format) -> float:
    return float(ml_dtypes.finfo(element_type(form)).max)


@cache
def levels(form: Format) -> Table:
    """By code. A value reads back as its level times its block's scale."""
    if form.name == "nf4":
        return np.array(_NF4, np.float32)
    if form.name == "fp4":
        positive = np.array(_FP4_TWELFTHS, np.float32) / np.float32(12)
        return np.concatenate([positive, -positive])
    if form.name == "int8":
        return _dynamic()
    elements = np.arange(2**form.bits, dtype=np.uint8).view(element_type(form)).astype(np.float32)
    return elements if form.is_microscaled else elements / np.float32(largest_element(form))


@cache
def boundaries(form: Format) -> Table:
    """Ascending, and closed by infinity. A value's rank is the number of these below it; FP4 ranks magnitudes."""
    if form.name == "fp4":
        return np.array([*_FP4_BOUNDARIES, np.inf], np.float32)
    middles = (levels(form)[1:] + levels(form)[:-1]) / np.float32(2)
    if form.name == "int8":  # a tie takes the even code
        middles[1::2] = np.nextafter(middles[1::2], np.float32(-np.inf))
    return np.append(middles, np.float32(np.inf))
