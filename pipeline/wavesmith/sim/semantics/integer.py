"""Vector integer arithmetic and logic."""

import operator

import numpy as np

from wavesmith.sim.arrays import Lanes
from wavesmith.sim.semantics import bits
from wavesmith.sim.semantics.table import Poison, Table


def _low24(a: Lanes) -> Lanes:
    return a << 8 >> 8


def _wide_multiply_add(a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes]:
    """The second result is bit 64 of the sum."""
    product = a.astype(c.dtype) * b.astype(c.dtype)
    total, carry = bits.add_with_carry(bits.unsigned(product), bits.unsigned(c))
    return total, carry ^ (product < 0) ^ (c < 0)


def _permute_bytes(high: Lanes, low: Lanes, selectors: Lanes) -> Lanes:
    if selectors.size > 1 and (selectors == selectors.flat[0]).all():
        selectors = selectors[:1, :1]
    result = np.uint32(0)
    for shift in (0, 8, 16, 24):
        selector = selectors >> shift & 0xFF
        # 0 to 7 pick a byte, 8 to 11 the sign of an odd byte, 12 is zero and the rest are all ones.
        index = np.where(selector < 8, selector, 2 * selector - 15)
        word = (low, high)[int(index.item() > 3)] if index.size == 1 else np.where(index > 3, high, low)
        byte = word >> (index & 3) * 8 & 0xFF
        if selector.max() > 7:
            special = np.where(selector < 12, byte >> 7, selector > 12) * np.uint32(0xFF)
            byte = np.where(selector < 8, byte, special)
        result = result | byte << shift
    return result


def _truth_table(a: Lanes, b: Lanes, c: Lanes, table: Lanes) -> Lanes:
    result = a & b & c & 0
    for row in range(8):
        if int(table.item()) >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _below(lane: Lanes) -> Lanes:
    return (np.uint64(1) << lane) - 1


def median(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


TABLE = Table()
add = TABLE.add

add("T = T", {"v_mov_T": lambda a: a, "v_not_T": np.invert}, Poison.BITS, "b16 b32 b64")
add("T T = T@dst T@second", {"v_swap_T": lambda a, b: (b, a)}, Poison.BITS, "b16 b32")
add(
    "T = T T",
    {"v_and_T": operator.and_, "v_or_T": operator.or_, "v_xor_T": operator.xor, "v_xnor_T": lambda a, b: ~(a ^ b)},
    Poison.BITS,
    "b16 b32",
)
add("T = T T mask", {"v_cndmask_T": lambda a, b, pick: np.where(pick, b, a)}, Poison.BITS, "b16 b32")
add("b32 = b32 b32 mask@vcc", {"v_cndmask_b32": lambda a, b, pick: np.where(pick, b, a)}, Poison.BITS)
add("T = T T T u8@bitop3", {"v_bitop3_T": _truth_table}, Poison.BITS, "b16 b32")
add("b32 = b32", {"v_bfrev_b32": bits.reverse}, Poison.BITS)
add("b32 = b32 b32", {"v_bfm_b32": lambda count, at: bits.shift_left((1 << (count & 31)) - 1, at)})
add("T = T u32 u32", {"v_bfe_T": lambda a, at, count: bits.extract(a, at, count & 31)}, Poison.BITS, "u32 i32")
add(
    "b32 = b32 b32 b32",
    {
        "v_or3_b32": lambda a, b, c: a | b | c,
        "v_xor3_b32": lambda a, b, c: a ^ b ^ c,
        "v_and_or_b32": lambda a, b, c: a & b | c,
        "v_lshl_or_b32": lambda a, count, c: bits.shift_left(a, count) | c,
        "v_bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
        "v_alignbit_b32": lambda high, low, count: bits.join(high, low) >> (count & 31),
        "v_alignbyte_b32": lambda high, low, count: bits.join(high, low) >> (count & 3) * 8,
        "v_perm_b32": _permute_bytes,
    },
    Poison.BITS,
)
for _count, _size in (("u16", 16), ("u32", 32), ("u32", 64)):
    _right = {"v_lshrrev_T": lambda count, a: bits.shift_right(a, count)}
    _left = {"v_lshlrev_T": lambda count, a: bits.shift_left(a, count)}
    add(f"T = {_count} T", _left | _right, Poison.BITS, f"b{_size}")
    add(f"T = {_count} T", {"v_ashrrev_T": _right["v_lshrrev_T"]}, Poison.BITS, f"i{_size}")

add("i32 = b32", {"v_ffbh_u32": bits.leading_zeros, "v_ffbl_b32": bits.lowest_set}, Poison.COUNT)
add("i32 = i32", {"v_ffbh_i32": bits.leading_signs})
add("u32 = b32 u32", {"v_bcnt_u32_b32": lambda a, b: np.bitwise_count(a) + b})
add(
    "u32 = b32 u32 u32@lane",
    {
        "v_mbcnt_lo_u32_b32": lambda mask, b, lane: np.bitwise_count(mask & _below(lane)) + b,
        "v_mbcnt_hi_u32_b32": lambda mask, b, lane: np.bitwise_count(mask & _below(lane) >> 32) + b,
    },
    Poison.UPWARD,
)

_INTEGERS = "u16 i16 u32 i32"
add(
    "T = T T",
    {"v_add_T": operator.add, "v_sub_T": operator.sub, "v_subrev_T": lambda a, b: b - a},
    Poison.UPWARD,
    _INTEGERS,
    saturates=True,
)
add(
    "T = T T T",
    {"v_mad_T": lambda a, b, c: a * b + c, "v_mad_legacy_T": lambda a, b, c: a * b + c},
    Poison.UPWARD,
    "u16 i16",
    saturates=True,
)
add("T = T T", {"v_mul_lo_T": operator.mul}, Poison.UPWARD, "u16 u32")
add("T = T T", {"v_mul_hi_T": bits.multiply_high}, types="u32 i32")
for _sign in "ui":
    _T = f"{_sign}32"
    add("T = T T", {f"v_mul_T_{_sign}24": lambda a, b: _low24(a) * _low24(b)}, Poison.UPWARD, _T)
    add("T = T T", {f"v_mul_hi_T_{_sign}24": lambda a, b: bits.multiply_high(_low24(a), _low24(b))}, Poison.UPWARD, _T)
    add("T = T T T", {f"v_mad_T_{_sign}24": lambda a, b, c: _low24(a) * _low24(b) + c}, Poison.UPWARD, _T)
    _half = f"{_sign}16"
    add(f"T = {_half} {_half} T", {f"v_mad_T_{_half}": lambda a, b, c: a.astype(c.dtype) * b + c}, Poison.UPWARD, _T)
    add(f"T mask = {_T} {_T} T", {f"v_mad_T_{_T}": _wide_multiply_add}, Poison.UPWARD, f"{_sign}64")
add(
    "u32 = u32 u32 u32",
    {
        "v_add3_u32": lambda a, b, c: a + b + c,
        "v_xad_u32": lambda a, b, c: (a ^ b) + c,
        "v_add_lshl_u32": lambda a, b, count: bits.shift_left(a + b, count),
        "v_lshl_add_u32": lambda a, count, c: bits.shift_left(a, count) + c,
    },
    Poison.UPWARD,
)
add("u64 = u64 u32 u64", {"v_lshl_add_u64": lambda a, count, c: bits.shift_left(a, count & 7) + c}, Poison.UPWARD)
add("u32 = u32 u32 u32", {"v_sad_u32": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c})
add(
    "u32 mask = u32 u32",
    {
        "v_add_co_u32": bits.add_with_carry,
        "v_sub_co_u32": bits.subtract_with_borrow,
        "v_subrev_co_u32": lambda a, b: bits.subtract_with_borrow(b, a),
    },
    Poison.UPWARD,
)
add(
    "u32 mask = u32 u32 mask",
    {
        "v_addc_co_u32": bits.add_with_carry,
        "v_subb_co_u32": bits.subtract_with_borrow,
        "v_subbrev_co_u32": lambda a, b, borrow: bits.subtract_with_borrow(b, a, borrow),
    },
    Poison.UPWARD,
)

add("T = T T", {"v_min_T": np.minimum, "v_max_T": np.maximum}, types=_INTEGERS)
add(
    "T = T T T",
    {
        "v_min3_T": lambda a, b, c: np.minimum(np.minimum(a, b), c),
        "v_max3_T": lambda a, b, c: np.maximum(np.maximum(a, b), c),
        "v_minmax_T": lambda a, b, c: np.maximum(np.minimum(a, b), c),
        "v_maxmin_T": lambda a, b, c: np.minimum(np.maximum(a, b), c),
        "v_med3_T": median,
    },
    types=_INTEGERS,
)
