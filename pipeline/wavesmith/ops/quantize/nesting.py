"""The range and the codes that a block of scales may take, given its greatest scale and its least.

The nearest code can be off by 0.7% of the range, which is more than a small scale and enough to overflow a large one.
"""

import math

from wavesmith.codegen.values import Value, fma, where
from wavesmith.ops.quantize.codes import block_scale, encode, flushed, look_up, magnitude_key, read_nested_scale
from wavesmith.ops.quantize.spec import TABLE_LENGTH, Spec

OVERFLOWS = (2.0**128 - 2.0**119, 65520.0)  # the least numbers that round to infinity in bf16 and in f16


def plain_range(greatest: Value, least: Value, offset: Value, spec: Spec) -> tuple[Value, Value]:
    """The range's key, and whether `safe_range` might have anything to change."""
    key = magnitude_key(greatest - offset, spec.format).apply("arith.maxui", magnitude_key(least - offset, spec.format))
    outer = key.apply("arith.shrui", 1).reinterpret()
    return key, (least < fma(outer, 1 / 64, 2.0**-120)) | (offset + outer >= min(OVERFLOWS))


def safe_range(greatest: Value, least: Value, offset: Value, spec: Spec) -> tuple[Value, Value, Value]:
    """The range's key, the lowest code and the highest."""

    def nearest(scale: Value, key: Value) -> tuple[Value, Value]:
        outer, shrink, factor = block_scale(key, spec)
        code = encode(scale - offset, shrink, factor, spec)
        return code, read_nested_scale(code, outer, offset)

    # If the least scale is off by more than its own size, the range widens until a level falls on it.
    # No larger scale can then be so far off.
    key, gap = plain_range(greatest, least, offset, spec)[0], flushed(least - offset)
    code, found = nearest(least, key)
    wider = abs(gap / look_up(where(gap < 0.0, code + 1, code - 1) & (TABLE_LENGTH - 1), "nested_table"))
    helps = ((found < 0.0) | (found > least * 2.0)) & (wider > block_scale(key, spec)[0]) & (wider < math.inf)
    key = where(helps, (wider.reinterpret() - 1) << 1, key)  # one step down, so that the level cannot overshoot

    (lowest, low), (highest, high), limit = nearest(least, key), nearest(greatest, key), offset.like(math.inf)
    for overflow in OVERFLOWS:
        limit = where(greatest < overflow, overflow, limit)
    return key, where(low < 0.0, lowest + 1, lowest), where(high >= limit, highest - 1, highest)
