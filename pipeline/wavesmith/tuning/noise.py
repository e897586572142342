"""Whether a challenger is faster than the default, or only looks so."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

FEWEST_ROUNDS = 5
_FLOOR = 0.01  # clocks and memory placement move a time this much between runs, unseen within one
_SPREAD_TO_ERROR = 1.4826 * 1.2533  # from a median absolute deviation to the standard error of a median


class Comparison(NamedTuple):
    gain: float  # as a fraction of the challenger's time
    noise: float

    @property
    def is_win(self) -> bool:
        return self.gain > self.noise


def _median_and_error(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    ratios = [math.log(a / b) for a, b in zip(first, second, strict=True)]
    middle = statistics.median(ratios)
    spread = statistics.median(abs(ratio - middle) for ratio in ratios)
    return middle, _SPREAD_TO_ERROR * spread / math.sqrt(len(ratios))


def compare(default: Sequence[float], default_again: Sequence[float], challenger: Sequence[float]) -> Comparison:
    """Times from the same rounds. The default against itself shows how large a gain can come from nothing."""
    gain, error = _median_and_error(default, challenger)
    illusion, own_error = _median_and_error(default, default_again)
    return Comparison(math.expm1(gain), max(_FLOOR, math.expm1(abs(illusion) + 3 * max(error, own_error))))
