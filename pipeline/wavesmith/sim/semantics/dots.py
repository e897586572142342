"""Dot products of the elements that two registers hold, added to a third."""

import itertools

import ml_dtypes
import numpy as np

from wavesmith.sim.arrays import Lanes
from wavesmith.sim.semantics import bits
from wavesmith.sim.semantics.matrix import FORMATS
from wavesmith.sim.semantics.table import Function, Table


def _float_dot(left: str, right: str) -> Function:
    def dot(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        first, second = (
            FORMATS[name].values(np.ascontiguousarray(words)[..., None]) for name, words in ((left, a), (right, b))
        )
        return np.einsum("...k,...k", first, second, dtype=np.float64) + c

    return dot


def _bf16_dot(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    total = _float_dot("bf16", "bf16")(a, b, c.view(ml_dtypes.bfloat16).astype(np.float64))
    return bits.unsigned(total.astype(ml_dtypes.bfloat16))


def _integer_dot(width: int, always_signed: int = 0) -> Function:
    """Bit 0 of `signed` says that the elements of a have signs, and bit 1 those of b."""

    def element(word: Lanes, shift: int, signed: Lanes) -> Lanes:
        field = word.astype(np.int64) >> shift & (1 << width) - 1
        return field - (field >> width - 1 & signed) * (1 << width)

    def dot(a: Lanes, b: Lanes, c: Lanes, signed: Lanes = always_signed) -> Lanes:
        return c + sum(element(a, at, signed & 1) * element(b, at, signed >> 1 & 1) for at in range(0, 32, width))

    return dot


TABLE = Table()
add = TABLE.add

for _name in ("f16", "bf16"):
    add("f32 = b32 b32 f32", {f"v_dot2_f32_{_name}": _float_dot(_name, _name)})
    add("f32 = b32 b32 f32@dst", {f"v_dot2{suffix}_f32_{_name}": _float_dot(_name, _name) for suffix in ("c", "acc")})
add("f16 = b32 b32 f16", {"v_dot2_f16_f16": _float_dot("f16", "f16")})
add("b16 = b32 b32 b16", {"v_dot2_bf16_bf16": _bf16_dot})
for _a, _b in itertools.product(("fp8", "bf8"), repeat=2):
    add("f32 = b32 b32 f32", {f"v_dot4_f32_{_a}_{_b}.ocp": _float_dot(f"{_a}.ocp", f"{_b}.ocp")})

for _width in (4, 8, 16):
    _dot = f"v_dot{32 // _width}"
    add("u32 = u32 u32 u32", {f"{_dot}_u32_u{_width}": _integer_dot(_width)}, saturates=True)
    add("i32 = u32 u32 i32", {f"{_dot}_i32_i{_width}": _integer_dot(_width, 0b11)}, saturates=True)
    add("i32 = u32 u32 i32@dst", {f"{_dot}c_i32_i{_width}": _integer_dot(_width, 0b11)})
    add("i32 = u32 u32 i32 u8@neg_lo", {f"{_dot}_i32_iu{_width}": _integer_dot(_width)}, saturates=True)
