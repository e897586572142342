"""One instruction at a time, with results worked out from the ISA manuals. Compiled kernels cover the common ones."""

import numpy as np
import pytest

from sim.handwritten import lanes_of_v1


def f32(value):
    return int(np.float32(value).view(np.uint32))


def f16(low, high=0.0):
    return int(np.array([low, high], np.float16).view(np.uint32)[0])


BEFORE = 0xAAAABBBB  # in v1

# Target, instruction, the values of v2 and up (s10 and up have them too), and v1 afterwards.
VECTOR = [
    # The half that a 16-bit result leaves alone differs between generations.
    ("gfx942", "v_add_u16_e32 v1, v2, v3", [0x1FFFF, 2], 1),
    ("gfx942", "v_mad_u16 v1, v2, v3, v4", [3, 4, 5], 0xAAAA0011),
    ("gfx942", "v_mad_legacy_u16 v1, v2, v3, v4", [3, 4, 5], 0x11),
    ("gfx1030", "v_add_nc_u16 v1, v2, v3", [0x1FFFF, 2], 0xAAAA0001),
    ("gfx1030", "v_add_nc_u16 v1, v2, v3 op_sel:[1,0,1]", [0x50000, 2], 0x0007BBBB),
    ("gfx1201", "v_mul_f16_e64 v1.h, -|v2.h|, v3.l", [f16(9, -2), f16(3, 9)], f16(0, -6) | 0xBBBB),
    ("gfx1201", "v_swap_b16 v1.l, v1.h", [], 0xBBBBAAAA),
    ("gfx942", "v_mov_b32_sdwa v1, sext(v2) dst_sel:DWORD dst_unused:UNUSED_PAD src0_sel:BYTE_1", [0x8000], -128),
    (
        "gfx942",
        "v_mov_b32_sdwa v1, v2 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE src0_sel:WORD_1",
        [0x12340000],
        0xAA34BBBB,
    ),
    ("gfx942", "v_mov_b32_sdwa v1, v2 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT src0_sel:DWORD", [0x80], 0xFFFF8000),
    (
        "gfx942",
        "v_pk_add_f16 v1, v2, v3 op_sel:[1,0] op_sel_hi:[0,1] neg_hi:[0,1]",
        [f16(1, 2), f16(8, 16)],
        f16(10, -15),
    ),
    ("gfx942", "v_pk_add_f16 v1, v2, 1.0", [f16(1, 2)], f16(2, 2)),
    ("gfx942", "v_pk_add_u16 v1, v1, v1 op_sel:[1,1] op_sel_hi:[0,0]", [], 0x77765554),
    ("gfx942", "v_pk_add_i16 v1, v2, v3 clamp", [0x80007FFF, 0xFFFF0001], 0x80007FFF),
    ("gfx1100", "v_pk_fmac_f16 v2, v3, v3\nv_mov_b32 v1, v2", [f16(1, 2), f16(3, 4)], f16(10, 18)),
    ("gfx942", "v_dot2_f32_f16 v1, v2, v3, 1.0", [f16(2, 3), f16(5, 7)], f32(32)),
    ("gfx950", "v_dot2_f32_bf16 v1, v2, v3, 1.0", [0x40004040, 0xC0A040E0], f32(3 * 7 - 2 * 5 + 1)),
    ("gfx1100", "v_dot2_f16_f16 v1, v2, v3, 1.0", [f16(2, 3), f16(5, 7)], 0xAAAA0000 | f16(32)),
    ("gfx1100", "v_dot2_bf16_bf16 v1, v2, v3, v4", [0x40004040, 0xC0A040E0, 0x3F80], 0xAAAA4140),
    ("gfx1201", "v_dot4_f32_fp8_bf8 v1, v2, v3, 1.0", [0x38000040, 0xC000003C], f32(2 * 1 - 1 * 2 + 1)),
    ("gfx942", "v_dot4_i32_i8 v1, v2, v3, 5", [0xFF0000FE, 0x030000FC], -3 + 8 + 5),
    ("gfx942", "v_dot4_u32_u8 v1, v2, v3, v4 clamp", [0xFF, 0xFF, 0xFFFFFF00], -1),
    ("gfx1030", "v_dot4c_i32_i8 v1, v2, v3", [0xFF00, 0x0200], BEFORE - 2),
    ("gfx1100", "v_dot4_i32_iu8 v1, v2, v3, 0 neg_lo:[1,0,0]", [0xFF, 0xFE], -254),
    ("gfx942", "v_dot8_i32_i4 v1, v2, v3, 0", [0xF0000007, 0x20000003], -2 + 21),
    ("gfx942", "v_dot2_i32_i16 v1, v2, v3, 0", [0xFFFF0100, 0x00020100], -2 + 65536),
    ("gfx950", "v_cvt_scalef32_pk_f16_fp4 v1, v2, v3 op_sel:[0,1,0]", [0x00F10000, f32(5)], f16(2, -24)),
    ("gfx950", "v_cvt_scalef32_pk_bf16_bf8 v1, v2, 2.0 op_sel:[1,0,0]", [0xC03C0000], 0xC0804000),
    ("gfx950", "v_cvt_scalef32_f32_fp8 v1, v2, 0.5 op_sel:[1,0,0]", [0x4400], f32(1.5)),
    ("gfx942", "v_pk_mov_b32 v[6:7], v[2:3], v[4:5] op_sel:[1,0]\nv_sub_u32 v1, v6, v7", [1, 20, 3, 400], 17),
    (
        "gfx942",
        "v_fma_mixhi_f16 v1, v2, v3, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,1]",
        [f16(0, 3), f32(2)],
        f16(0, 7) | 0xBBBB,
    ),
    ("gfx1100", "v_dual_mov_b32 v2, v3 :: v_dual_mov_b32 v1, v2", [5, 6], 5),
    ("gfx942", "v_sub_u32_e64 v1, v2, v3 clamp", [1, 2], 0),
    ("gfx942", "v_add_f32_e64 v1, v2, v3 clamp", [f32(np.nan), 0], 0),
    ("gfx942", "v_add_f32_e64 v1, v2, v3 div:2", [f32(1), f32(2)], f32(1.5)),
    ("gfx942", "v_max_f32_e32 v1, v2, v3", [f32(-0.0), f32(0.0)], f32(0.0)),
    ("gfx942", "v_min_f32_e32 v1, v2, v3", [f32(0.0), f32(-0.0)], f32(-0.0)),
    ("gfx1201", "v_maximum_f32 v1, v2, v3", [f32(1), 0x7FC00000], 0x7FC00000),
    ("gfx1100", "v_maxmin_i32 v1, v2, v3, v4", [-5, 9, 4], 4),
    ("gfx942", "v_med3_f32 v1, v2, v3, v4", [f32(7), f32(-1), f32(3)], f32(3)),
    ("gfx942", "v_rcp_f32_e32 v1, v2", [f32(2.0**127)], 0),
    ("gfx942", "v_log_f32_e32 v1, v2", [1], f32(-np.inf)),
    ("gfx942", "v_sin_f32_e32 v1, v2", [f32(0.25)], f32(1)),
    ("gfx942", "v_fract_f32_e32 v1, v2", [f32(-1e-30)], 0x3F7FFFFF),
    ("gfx942", "v_frexp_exp_i32_f32_e32 v1, v2", [1], -148),
    ("gfx942", "v_cvt_i32_f32_e32 v1, v2", [f32(3e9)], 2**31 - 1),
    ("gfx942", "v_cvt_u32_f32_e32 v1, v2", [f32(np.nan)], 0),
    ("gfx942", "v_cvt_pkrtz_f16_f32 v1, v2, v3", [f32(1e9), f32(-1.0009)], f16(65504, -1)),
    ("gfx950", "v_cvt_pk_bf16_f32 v1, v2, v3", [0x3F808000, 0x3F818000], 0x3F823F80),
    ("gfx1201", "v_cvt_pk_f32_fp8_e64 v[0:1], v2 op_sel:[1,0]\nv_mbcnt_lo_u32_b32 v0, -1, 0", [0x7E000000], f32(448)),
    # The same fp8 bits are worth half as much on gfx942.
    ("gfx942", "v_cvt_f32_fp8_sdwa v1, v2 src0_sel:BYTE_1", [0x4000], f32(1)),
    ("gfx1201", "v_cvt_f32_fp8_e64 v1, v2 byte_sel:1", [0x4000], f32(2)),
    ("gfx942", "v_cvt_pk_fp8_f32 v1, v2, v3 op_sel:[0,0,1]", [f32(1), f32(240)], 0x7F40BBBB),
    ("gfx950", "v_cvt_pk_bf8_f32 v1, v2, v3", [f32(1), f32(-np.inf)], 0xAAAAFC3C),
    ("gfx942", "v_perm_b32 v1, v2, v3, v4", [0x11223344, 0x00008000, 0x0D0C0807], 0xFF00FF11),
    ("gfx942", "v_bfe_i32 v1, v2, 4, 4", [0xF0], -1),
    ("gfx942", "v_bfe_u32 v1, v2, 28, 8", [0xF0000000], 15),
    ("gfx942", "v_alignbyte_b32 v1, v2, v3, 1", [0x11, 0x22334455], 0x11223344),
    ("gfx950", "v_bitop3_b32 v1, v2, v3, v4 bitop3:0x1e", [0xF0, 0xCC, 0xAA], 0x1E),
    ("gfx942", "v_mul_i32_i24_e32 v1, v2, v3", [0x7FFFFFFF, 3], -3),
    ("gfx942", "v_ffbh_i32_e32 v1, v2", [0xFFFF0000], 16),
    ("gfx942", "v_dot4_i32_i8 v1, v2, v3, 1", [0xFF000002, 0x05000003], 2),
    ("gfx942", "v_mad_u64_u32 v[6:7], vcc, v2, v2, v[4:5]\nv_cndmask_b32 v1, 0, 1, vcc", [-1, 0, -1, -1], 1),
    ("gfx942", "v_cmp_class_f32 vcc, v2, 1\nv_cndmask_b32 v1, 0, 1, vcc", [0x7F800001], 1),
    ("gfx942", "v_cmp_class_f32 vcc, v2, 16\nv_cndmask_b32 v1, 0, 1, vcc", [0x80000001], 1),
    ("gfx90a", "v_accvgpr_write_b32 a1, v2\nv_accvgpr_read_b32 v1, a1", [7], 7),
    ("gfx1100", "s_mov_b32 m0, 2\nv_movrels_b32_e32 v1, v2", [5, 6, 7], 7),
    ("gfx942", "s_set_gpr_idx_on 1, gpr_idx(SRC0)\nv_mov_b32_e32 v1, v2\ns_set_gpr_idx_off", [5, 6], 6),
    # A search that ends at a defined bit does not care about the undefined ones beyond it.
    ("gfx1030", "v_add_nc_u16 v9, v2, 0\nv_ffbl_b32_e32 v1, v9", [0x100], 8),
]

# The instruction, the values of s10 and up, and then s9 and scc, which starts as 1.
SCALAR = [
    ("s_add_i32 s9, s10, s11", [2**31 - 1, 1], 2**31, 1),
    ("s_add_i32 s9, s10, s11", [-1, 1], 0, 0),
    ("s_addc_u32 s9, s10, s11", [-1, 0], 0, 1),
    ("s_subb_u32 s9, s10, s11", [5, 4], 0, 0),
    ("s_movk_i32 s9, 0x8000", [], -32768, 1),
    ("s_mov_b32 s9, 0\ns_cmpk_lt_u32 s10, 0xffff", [0x10000], 0, 0),
    ("s_bfe_i32 s9, s10, 0x80008", [0x8000], -128, 1),
    ("s_bfm_b32 s9, 4, 8", [], 0xF00, 1),
    ("s_lshl2_add_u32 s9, s10, s11", [2**30, 3], 3, 1),
    ("s_flbit_i32_b64 s9, s[10:11]", [1, 0], 63, 1),
    ("s_ff1_i32_b64 s9, s[10:11]", [0, 0], -1, 1),
    ("s_min_i32 s9, s10, s11", [3, -4], -4, 0),
    ("s_pack_lh_b32_b16 s9, s10, s11", [0x11112222, 0x33334444], 0x33332222, 1),
    ("s_mov_b64 s[8:9], 0x80000000", [], 0, 1),
    ("s_mov_b64 s[8:9], -2", [], -1, 1),
    ("s_mov_b64 s[8:9], 1.0", [], 0x3FF00000, 1),
]

LANE = np.arange(64)
OLD = 999
# Target, code that starts with each lane's number in v0 and OLD in v1, and v1 afterwards.
CROSS_LANE = [
    (
        "gfx942",
        "v_mov_b32_dpp v1, v0 quad_perm:[3,3,0,1] row_mask:0xf bank_mask:0xf",
        LANE // 4 * 4 + np.tile([3, 3, 0, 1], 16),
    ),
    ("gfx942", "v_mov_b32_dpp v1, v0 row_shr:2 row_mask:0xf bank_mask:0xf", np.where(LANE % 16 < 2, OLD, LANE - 2)),
    (
        "gfx942",
        "v_mov_b32_dpp v1, v0 row_shl:1 row_mask:0xf bank_mask:0xf bound_ctrl:1",
        np.where(LANE % 16 == 15, 0, LANE + 1),
    ),
    ("gfx942", "v_mov_b32_dpp v1, v0 row_ror:1 row_mask:0x1 bank_mask:0x1", [15, 0, 1, 2] + [OLD] * 60),
    ("gfx942", "v_mov_b32_dpp v1, v0 row_bcast:15 row_mask:0xa bank_mask:0xf", np.repeat([OLD, 15, OLD, 47], 16)),
    ("gfx942", "v_mov_b32_dpp v1, v0 row_bcast:31 row_mask:0xc bank_mask:0xf", np.repeat([OLD, 31], 32)),
    (
        "gfx942",
        "s_mov_b64 exec, 6\nv_mov_b32_dpp v1, v0 wave_shr:1 row_mask:0xf bank_mask:0xf",
        [OLD, OLD, 1] + [OLD] * 61,
    ),
    ("gfx1100", "v_mov_b32_dpp v1, v0 dpp8:[7,6,5,4,3,2,1,0]", LANE[:32] ^ 7),
    ("gfx1100", "s_mov_b32 s8, 0x76543210\nv_permlanex16_b32 v1, v0, s8, 0xfedcba98", LANE[:32] ^ 16),
    ("gfx950", "v_mov_b32 v2, v0\nv_permlane32_swap_b32_e32 v1, v2", [OLD] * 32 + list(range(32))),
    ("gfx942", "s_mov_b64 exec, 0x30\nv_readfirstlane_b32 s8, v0\nv_writelane_b32 v1, s8, 63", [OLD] * 63 + [4]),
    ("gfx942", "v_mbcnt_lo_u32_b32 v1, 5, 0\nv_mbcnt_hi_u32_b32 v1, 1, v1", [0, 1, 1] + [2] * 30 + [3] * 31),
    ("gfx942", "v_lshlrev_b32 v2, 2, v0\nds_bpermute_b32 v1, v2, v0 offset:4", (LANE + 1) % 64),
    ("gfx942", "v_lshlrev_b32 v2, 2, v0\nds_permute_b32 v1, v2, v0 offset:4", (LANE - 1) % 64),
    ("gfx942", 'ds_swizzle_b32 v1, v0 offset:swizzle(BITMASK_PERM,"01ppi")', LANE & 0b100111 ^ 0b01001),
    ("gfx942", "ds_swizzle_b32 v1, v0 offset:swizzle(BROADCAST,8,3)", LANE // 8 * 8 + 3),
    ("gfx942", "s_mov_b64 exec, 3\nv_cmp_eq_u32 vcc, v0, v0\nv_mov_b32 v1, vcc_lo", [3, 3] + [OLD] * 62),
    ("gfx1201", "s_mov_b32 exec_lo, 3\ns_and_not1_wrexec_b32 s8, 6\nv_mov_b32 v1, s8", [OLD, OLD, 4] + [OLD] * 29),
    ("gfx1100", "v_cmpx_gt_u32_e32 2, v0\nv_mov_b32 v1, 0", [0, 0] + [OLD] * 30),
]


def loading(values):
    return "".join(f"v_mov_b32 v{2 + n}, {value}\ns_mov_b32 s{10 + n}, {value}\n" for n, value in enumerate(values))


@pytest.mark.parametrize("target, code, values, expected", VECTOR, ids=[case[1] for case in VECTOR])
def test_vector(target, code, values, expected):
    result = lanes_of_v1(f"v_mov_b32 v1, {BEFORE}\n{loading(values)}{code}", target=target)
    assert set(map(hex, result)) == {hex(expected % 2**32)}


@pytest.mark.parametrize("code, values, expected, scc", SCALAR, ids=[case[0] for case in SCALAR])
def test_scalar(code, values, expected, scc):
    report = "v_mov_b32 v1, s9\ns_cselect_b32 s8, 1, 0\nv_writelane_b32 v1, s8, 1"
    result = lanes_of_v1(f"{loading(values)}s_cmp_eq_u32 0, 0\n{code}\n{report}")
    assert list(result[:2]) == [expected % 2**32, scc]


@pytest.mark.parametrize("target, code, expected", CROSS_LANE, ids=[case[1] for case in CROSS_LANE])
def test_cross_lane(target, code, expected):
    np.testing.assert_array_equal(lanes_of_v1(f"v_mov_b32 v1, {OLD}\n{code}", target=target), expected)


def test_a_long_branch_lands_on_its_label():
    code = """
        v_mov_b32 v1, 1
        s_getpc_b64 s[8:9]
    .Lpost_getpc0:
        s_add_u32 s8, s8, (.Lfar-.Lpost_getpc0)&4294967295
        s_addc_u32 s9, s9, (.Lfar-.Lpost_getpc0)>>32
        s_setpc_b64 s[8:9]
        v_mov_b32 v1, 2
    .Lfar:"""
    assert set(lanes_of_v1(code)) == {1}


@pytest.mark.parametrize(
    "code, values, expected",
    [
        ("v_mul_f32 v1, v2, v3", [f32(1e-40), f32(1e30)], 0),
        ("v_mul_f32 v1, v2, v3", [f32(-1e-20), f32(1e-20)], f32(-0.0)),
        ("v_pk_add_f32 v[4:5], v[2:3], v[2:3]\nv_mov_b32 v1, v5", [1, 1], 0),
        ("v_mov_b32 v1, v2", [1], 1),
        ("v_cmp_class_f32 vcc, v2, v3\nv_mov_b32 v1, vcc_lo", [1, 0x80], 0xFFFFFFFF),
        ("s_denorm_mode 15\nv_add_f32 v1, v2, v2\ns_denorm_mode 12", [1], 2),
    ],
)
def test_a_kernel_that_flushes_subnormals(code, values, expected):
    assert set(lanes_of_v1(loading(values) + code, float_denorm_mode_32=0)) == {expected}
