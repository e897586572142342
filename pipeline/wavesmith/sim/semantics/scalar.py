"""Scalar integer arithmetic and logic. Most of it also sets scc."""

import operator

import numpy as np

from wavesmith.sim.arrays import Lanes
from wavesmith.sim.semantics import bits
from wavesmith.sim.semantics.table import Function, Poison, Table


def _flag_nonzero(functions: dict[str, Function]) -> dict[str, Function]:
    def flagged(function: Function) -> Function:
        return lambda *sources: (result := function(*sources), result != 0)

    return {name: flagged(function) for name, function in functions.items()}


def _add_signed(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    total = a + b
    return total, (a ^ total) & (b ^ total) < 0


def _subtract_signed(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    difference = a - b
    return difference, (a ^ b) & (a ^ difference) < 0


def _shift_and_add(count: int) -> Function:
    return lambda a, b: (total := (a.astype(np.uint64) << count) + b, total >> 32 != 0)


def _save_exec(logic: Function) -> Function:
    return lambda a, old: (old, new := logic(a, old), new != 0)


def _bit(like: Lanes, position: Lanes) -> Lanes:
    return bits.shift_left(np.ones_like(like), position)


_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
}

TABLE = Table()
add = TABLE.add
_WORDS = "b32 b64"

add("T = T", {"s_mov_T": lambda a: a, "s_brev_T": bits.reverse}, Poison.BITS, _WORDS)
add("T = T T bit@scc", {"s_cselect_T": lambda a, b, pick: np.where(pick, a, b)}, Poison.BITS, _WORDS)
add("T = T T@dst bit@scc", {"s_cmov_T": lambda a, b, pick: np.where(pick, a, b)}, Poison.BITS, _WORDS)
add("i32 = T", {"s_sext_i32_T": lambda a: a}, Poison.BITS, "i8 i16")
add("i32 = i16", {"s_movk_i32": lambda a: a})
add("T bit@scc = T", _flag_nonzero({"s_not_T": operator.invert}), Poison.BITS, _WORDS)
for _name, _logic in _LOGIC.items():
    add("T bit@scc = T T", _flag_nonzero({f"s_{_name}_T": _logic}), Poison.BITS, _WORDS)
    add("T T@exec bit@scc = T T@exec", {f"s_{_name}_saveexec_T": _save_exec(_logic)}, Poison.BITS, _WORDS)
for _name in ("andn1", "andn2"):
    _write_exec = {f"s_{_name}_wrexec_T": lambda a, mask, logic=_LOGIC[_name]: (new := logic(a, mask), new, new != 0)}
    add("T T@exec bit@scc = T T@exec", _write_exec, Poison.BITS, _WORDS)

_shifts = _flag_nonzero({"s_lshl_T": bits.shift_left, "s_lshr_T": bits.shift_right})
add("T bit@scc = T u32", _shifts, Poison.BITS, _WORDS)
add("T bit@scc = T u32", _flag_nonzero({"s_ashr_T": bits.shift_right}), Poison.BITS, "i32 i64")
add(
    "T bit@scc = T u32",
    _flag_nonzero({"s_bfe_T": lambda a, field: bits.extract(a, field, field >> 16 & 0x7F)}),
    Poison.BITS,
    "u32 i32 u64 i64",
)
add("b32 = u32 u32", {"s_bfm_b32": lambda count, at: bits.shift_left(_bit(count, count) - 1, at)})
add("b64 = u32 u32", {"s_bfm_b64": lambda count, at: bits.shift_left(_bit(count.astype(np.uint64), count) - 1, at)})
add(
    "T = u32 T@dst",
    {"s_bitset0_T": lambda at, a: a & ~_bit(a, at), "s_bitset1_T": lambda at, a: a | _bit(a, at)},
    Poison.BITS,
    _WORDS,
)
add(
    "bit@scc = T u32",
    {"s_bitcmp0_T": lambda a, at: a & _bit(a, at) == 0, "s_bitcmp1_T": lambda a, at: a & _bit(a, at) != 0},
    Poison.BITS,
    _WORDS,
)
add(
    "b32 = b32 b32",
    {
        "s_pack_ll_b32_b16": lambda a, b: a & 0xFFFF | b << 16,
        "s_pack_lh_b32_b16": lambda a, b: a & 0xFFFF | b & 0xFFFF0000,
        "s_pack_hl_b32_b16": lambda a, b: a >> 16 | b << 16,
        "s_pack_hh_b32_b16": lambda a, b: a >> 16 | b & 0xFFFF0000,
    },
    Poison.BITS,
)
add(
    "i32 bit@scc = T",
    _flag_nonzero({"s_bcnt1_i32_T": np.bitwise_count, "s_bcnt0_i32_T": lambda a: np.bitwise_count(~a)}),
    types=_WORDS,
)
add(
    "i32 = T",
    {
        "s_ff1_i32_T": bits.lowest_set,
        "s_ff0_i32_T": lambda a: bits.lowest_set(~a),
        "s_flbit_i32_T": bits.leading_zeros,
    },
    Poison.COUNT,
    types=_WORDS,
)
add("i32 = i32", {"s_flbit_i32": bits.leading_signs})
add("i32 = i64", {"s_flbit_i32_i64": bits.leading_signs})

add("u32 bit@scc = u32 u32", {"s_add_u32": bits.add_with_carry, "s_sub_u32": bits.subtract_with_borrow}, Poison.UPWARD)
add(
    "u32 bit@scc = u32 u32 bit@scc",
    {"s_addc_u32": bits.add_with_carry, "s_subb_u32": bits.subtract_with_borrow},
    Poison.UPWARD,
)
add("u32 bit@scc = u32 u32", {f"s_lshl{count}_add_u32": _shift_and_add(count) for count in (1, 2, 3, 4)}, Poison.UPWARD)
add("i32 bit@scc = i32 i32", {"s_add_i32": _add_signed, "s_sub_i32": _subtract_signed}, Poison.UPWARD)
add("i32 bit@scc = i16 i32@dst", {"s_addk_i32": _add_signed}, Poison.UPWARD)
add("u64 = u64 u64", {"s_add_u64": operator.add, "s_sub_u64": operator.sub, "s_mul_u64": operator.mul}, Poison.UPWARD)
add("i32 = i32 i32", {"s_mul_i32": operator.mul}, Poison.UPWARD)
add("i32 = i16 i32@dst", {"s_mulk_i32": operator.mul}, Poison.UPWARD)
add("T = T T", {"s_mul_hi_T": bits.multiply_high}, types="u32 i32")
add("i32 bit@scc = i32", _flag_nonzero({"s_abs_i32": np.abs}))
add("i32 bit@scc = i32 i32", _flag_nonzero({"s_absdiff_i32": lambda a, b: np.abs(a - b)}))
add(
    "T bit@scc = T T",
    {"s_min_T": lambda a, b: (np.minimum(a, b), a < b), "s_max_T": lambda a, b: (np.maximum(a, b), a > b)},
    types="u32 i32",
)
