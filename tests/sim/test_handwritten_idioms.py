"""What handwritten and Triton's kernels use, and ours do not."""

import ml_dtypes
import numpy as np
import pytest

from sim.handwritten import lanes_of_v1, launch
from wavesmith.sim import SimulationError


def bits(value, dtype=np.float32):
    return int(np.array(value, dtype).view(f"u{np.dtype(dtype).itemsize}"))


def test_a_scalar_store_and_atomic_happen_once_for_each_wave():
    words = np.array([0, 3], np.uint32)
    body = "s_mov_b32 s8, 7\ns_store_dword s8, s[4:5], 0\ns_mov_b32 s9, 9\ns_atomic_dec s9, s[4:5], 4"
    launch(body, words, grid=(5,))
    assert words.tolist() == [7, 8], "below zero it starts again from 9"


@pytest.mark.parametrize("name, dtype", [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
def test_a_packed_atomic_adds_each_half(name, dtype):
    sums, pair = np.array([1, -2], dtype), bits(0.5, dtype) | bits(2, dtype) << 16
    launch(f"v_mov_b32 v1, 0\nv_mov_b32 v2, {pair}\nglobal_atomic_pk_add_{name} v1, v2, s[4:5]", sums)
    assert sums.tolist() == [33, 126]


def test_the_mode_changes_while_a_kernel_runs():
    convert = f"v_cvt_f16_f32 v1, {bits(1.0009):#x}"
    towards_zero = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 2, 2), 3\n"
    assert lanes_of_v1(convert)[0] == bits(1, np.float16) + 1
    assert lanes_of_v1(towards_zero + convert)[0] == bits(1, np.float16)
    assert lanes_of_v1(towards_zero + "s_getreg_b32 s8, hwreg(HW_REG_MODE, 0, 4)\nv_mov_b32 v1, s8")[0] == 12
    with pytest.raises(SimulationError, match="unsupported: unknown mode float_round_mode_32 1 for v_add_f32"):
        lanes_of_v1("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 1\nv_add_f32 v1, 1.0, v0")


def test_a_scaled_conversion_divides_and_fills_the_half_that_it_is_told_to():
    body = f"v_mov_b32 v1, 0x1234\nv_mov_b32 v2, {bits(12):#x}\nv_cvt_scalef32_pk_fp8_f32 v1, v2, -1.0, 4.0"
    low, high = (bits(each, ml_dtypes.float8_e4m3fn) for each in (3, -0.25))
    assert lanes_of_v1(f"{body} op_sel:[0,0,0,1]", target="gfx950")[0] == high << 24 | low << 16 | 0x1234


@pytest.mark.parametrize(
    "target, move",
    [
        ("gfx942", "s_mov_b32 s8, 2\ns_set_gpr_idx_on s8, gpr_idx(SRC0)\nv_mov_b32 v1, v4\ns_set_gpr_idx_off"),
        ("gfx1100", "s_mov_b32 m0, 2\nv_movrels_b32 v1, v4"),
    ],
)
def test_an_index_picks_a_register(target, move):
    assert lanes_of_v1(f"v_mov_b32 v4, 40\nv_mov_b32 v6, 60\n{move}", target=target)[0] == 60
