"""Bit manipulation that scalar and vector instructions share."""

import numpy as np

from wavesmith.sim.arrays import Lanes

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def width(a: Lanes) -> int:
    return int(a.itemsize * 8)


def unsigned(a: Lanes) -> Lanes:
    return a.view(f"u{a.itemsize}")


def signed(a: Lanes) -> Lanes:
    return a.view(f"i{a.itemsize}")


def shift_left(a: Lanes, count: Lanes) -> Lanes:
    return a << (count & (width(a) - 1)).astype(a.dtype)


def shift_right(a: Lanes, count: Lanes) -> Lanes:
    return a >> (count & (width(a) - 1)).astype(a.dtype)


def join(high: Lanes, low: Lanes) -> Lanes:
    wide = f"u{2 * low.itemsize}"
    return unsigned(high).astype(wide) << width(low) | unsigned(low)


def extract(a: Lanes, offset: Lanes, count: Lanes) -> Lanes:
    """A bit field, with its sign if `a` has one."""
    spare = (width(a) - np.minimum(count, width(a))).astype(a.dtype)
    return np.where(count == 0, 0, shift_right(a, offset) << spare >> spare)


def reverse(a: Lanes) -> Lanes:
    return _REVERSED_BYTES[np.ascontiguousarray(a).view(np.uint8)].view(a.dtype).byteswap()


def lowest_set(a: Lanes) -> Lanes:
    """Its position, or -1."""
    return np.where(a == 0, -1, np.bitwise_count(~a & (a - 1)).astype(np.int32))


def leading_zeros(a: Lanes) -> Lanes:
    """-1 if there is no set bit."""
    return lowest_set(reverse(a))


def leading_signs(a: Lanes) -> Lanes:
    return leading_zeros(unsigned(a ^ a >> (width(a) - 1)))


def multiply_high(a: Lanes, b: Lanes) -> Lanes:
    wide = f"{a.dtype.kind}8"
    return a.astype(wide) * b.astype(wide) >> 32


def add_with_carry(a: Lanes, b: Lanes, carry: Lanes = False) -> tuple[Lanes, Lanes]:
    partial = a + b
    total = partial + carry
    return total, (partial < a) | (total < partial)


def subtract_with_borrow(a: Lanes, b: Lanes, borrow: Lanes = False) -> tuple[Lanes, Lanes]:
    partial = a - b
    return partial - borrow, (a < b) | (partial < borrow)
