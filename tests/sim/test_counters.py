import json

import numpy as np
import pytest

from sim.handwritten import launch


def test_instructions_are_counted_by_class_for_each_wave_that_runs_them():
    code = "s_mov_b32 s8, 3\n.Lloop:\nv_mov_b32 v1, 0\ns_nop 0\ns_sub_u32 s8, s8, 1\ns_cbranch_scc0 .Lloop\ns_barrier"
    counters = launch(code, grid=[5], block=[128])
    each = {"valu": 4, "salu": 5, "vmem": 0, "smem": 0, "lds": 0, "branch": 5, "barrier": 1, "wait": 5}
    assert (counters.workgroups, counters.waves) == (5, 10)
    assert counters.as_dict()["instructions"] == {name: 10 * count for name, count in each.items()}
    doubled = json.loads(json.dumps((counters + counters).as_dict()))
    assert doubled["total_instructions"] == 2 * 10 * 20


@pytest.mark.parametrize(
    "stride, offset, lines", [(0, 0, 1), (4, 0, 2), (4, 1, 3), (-4, 252, 2), (256, 0, 64), (256, 126, 128)]
)
def test_cache_lines(stride, offset, lines):
    room = np.zeros(20000, np.uint8)
    aligned = room[-room.ctypes.data % 128 :]
    code = f"v_and_b32 v2, 63, v0\nv_mad_i32_i24 v2, v2, {stride}, {offset}\nglobal_load_dword v1, v2, s[4:5]"
    counters = launch(code, aligned, block=[128])
    assert (counters.bytes_loaded, counters.cache_lines_loaded) == (512, 2 * lines)


@pytest.mark.parametrize("target, mark", [("gfx90a", "glc slc"), ("gfx942", "nt"), ("gfx1201", "th:TH_LOAD_NT")])
def test_nontemporal_share(target, mark):
    code = f"v_mov_b32 v2, 0\nglobal_load_dwordx3 v[4:6], v2, s[4:5] {mark}\nglobal_store_dword v2, v4, s[4:5]"
    assert launch(code, np.zeros(3, np.uint32), target=target).nontemporal_share == 0.75


@pytest.mark.parametrize(
    "target, read, stride, passes, conflicts",
    [
        ("gfx942", "ds_read_b32 v1", 4, 2, 0),
        ("gfx942", "ds_read_b32 v1", 0, 2, 0),
        ("gfx942", "ds_read_u8 v1", 1, 2, 0),
        ("gfx942", "ds_read_b32 v1", 8, 4, 2),
        ("gfx942", "ds_read_b32 v1", 128, 64, 62),
        ("gfx942", "ds_read_b32 v1", 132, 2, 0),
        ("gfx942", "ds_read_b128 v[4:7]", 16, 8, 0),
        ("gfx950", "ds_read_b128 v[4:7]", 16, 4, 0),
        ("gfx950", "ds_read_b32 v1", 4, 1, 0),
        ("gfx950", "ds_read_b32 v1", 8, 2, 1),
        ("gfx950", "ds_read_b128 v[4:7]", 20, 64, 60),
        ("gfx950", "ds_read_b64 v[4:5]", 8, 2, 0),
        ("gfx950", "ds_read_b64_tr_b16 v[4:5]", 16, 4, 2),
        ("gfx950", "ds_read2_b64 v[4:7]", 8, 8, 0),
        ("gfx942", "ds_read_b64 v[4:5]", 8, 4, 0),
        ("gfx1201", "ds_load_b128 v[4:7]", 32, 8, 4),
    ],
)
def test_lds_bank_conflicts(target, read, stride, passes, conflicts):
    counters = launch(f"v_mul_u32_u24 v2, {stride}, v0\n{read}, v2", target=target, lds=16384)
    assert (counters.lds_passes, counters.lds_bank_conflicts) == (passes, conflicts)


@pytest.mark.parametrize(
    "target, code, lane_zero_meets",
    [
        ("gfx942", "ds_read_b128 v[4:7], v2", [1, 2, 3, 20, 21, 22, 23]),
        ("gfx950", "ds_read_b128 v[4:7], v2", [1, 2, 3, *range(12, 16), *range(20, 28)]),
        ("gfx950", "ds_write_b128 v2, v[4:7]", list(range(1, 8))),
        ("gfx950", "ds_write_b64 v2, v[4:5]", list(range(1, 16))),
        ("gfx950", "ds_read_b32 v4, v2", list(range(1, 64))),
        ("gfx1100", "ds_load_b128 v[4:7], v2", [1, 2, 3, 20, 21, 22, 23]),
        ("gfx1201", "ds_load_b128 v[4:7], v2", list(range(1, 8))),
    ],
)
def test_only_lanes_of_one_phase_conflict(target, code, lane_zero_meets):
    def conflicts(lane):
        two_lanes = f"s_mov_b64 exec, 1\ns_bitset1_b64 exec, {lane}\nv_lshlrev_b32 v2, 8, v0\n"
        return launch(two_lanes + code, target=target, lds=16384).lds_bank_conflicts

    assert [lane for lane in range(1, 64 if "gfx9" in target else 32) if conflicts(lane)] == lane_zero_meets


def test_the_main_loop_is_counted_apart():
    code = """
        v_lshlrev_b32 v2, 3, v0
        ds_read_b32 v1, v2
        s_mov_b32 s8, 2
    .Lloop:
        ds_read_b32 v1, v2
        v_mfma_f32_16x16x4_f32 a[0:3], v1, v1, a[0:3]
        s_sub_u32 s8, s8, 1
        s_cbranch_scc0 .Lloop"""
    counters = launch(code, lds=512, grid=[2])
    assert (counters.lds_passes, counters.main_loop_lds_passes, counters.main_loop_lds_bank_conflicts) == (32, 24, 12)
    assert counters.main_loop_instructions == 30
