"""Each kind of memory instruction, used rightly."""

import numpy as np
import pytest

from sim.handwritten import lanes_of_v1, launch
from wavesmith.sim import Options, Region

LANE = np.arange(64)


def descriptor(size, flags=0x27000):
    return f"s_mov_b64 s[8:9], s[6:7]\ns_mov_b32 s10, {size}\ns_mov_b32 s11, {flags}\n"


@pytest.mark.parametrize(
    "code, expected",
    [
        ("global_load_dword v1, v2, s[6:7] offset:1", 0x84838281),
        ("global_load_sbyte v1, v2, s[6:7] offset:2", 0xFFFFFF82),
        ("global_load_ushort v1, v2, s[6:7] offset:2", 0x8382),
        ("global_load_sbyte_d16_hi v1, v2, s[6:7]", 0xFF800007),
        ("global_load_d16_b16 v1, v2, s[6:7]", 0x8180),
        ("s_load_dword s8, s[6:7], 0x6\nv_mov_b32 v1, s8", 0x87868584),
    ],
)
def test_loads_take_any_alignment_and_widen(code, expected):
    result = lanes_of_v1(f"v_mov_b32 v1, 7\nv_mov_b32 v2, 0\n{code}", np.arange(0x80, 0x88, dtype=np.uint8))
    assert set(result) == {expected}


def test_a_buffer_load_gives_zero_for_each_dword_out_of_range():
    code = "v_lshlrev_b32 v2, 3, v0\nbuffer_load_dwordx2 v[4:5], v2, s[8:11], 0 offen\nv_add_u32 v1, v4, v5"
    result = lanes_of_v1(descriptor(12) + code, np.array([1, 2, 40], np.uint32))
    assert list(result) == [3, 40] + [0] * 62


def test_a_buffer_store_out_of_range_is_dropped():
    data = np.full(8, 99, np.uint32)
    code = "v_lshlrev_b32 v2, 2, v0\nbuffer_store_b32 v0, v2, s[8:11], null offen offset:4"
    lanes_of_v1(f"v_mov_b32 v1, 0\n{descriptor(16, 0x31027000)}{code}", data, target="gfx1201")
    assert list(data) == [99, 0, 1, 2, 99, 99, 99, 99]


def test_scratch_is_private_to_a_lane():
    code = "v_mov_b32 v2, 4\nscratch_store_dword v2, v0, off\nscratch_load_dword v1, off, off offset:4"
    np.testing.assert_array_equal(lanes_of_v1(code, scratch=8), LANE)


def test_older_chips_reach_scratch_through_a_descriptor():
    code = "buffer_store_dword v0, off, s[0:3], 0 offset:4\ns_movk_i32 s8, 256\nbuffer_load_dword v1, off, s[0:3], s8"
    result = lanes_of_v1(code, target="gfx90a", scratch=8, user_sgpr_private_segment_buffer=1)
    np.testing.assert_array_equal(result, LANE)


def test_a_flat_address_reaches_lds():
    code = """
        s_mov_b64 s[8:9], src_shared_base
        v_lshlrev_b32 v2, 2, v0
        v_mov_b32 v3, s9
        flat_store_dword v[2:3], v0
        v_mov_b32 v2, 0
        ds_read2_b32 v[4:5], v2 offset0:3 offset1:60
        v_add_u32 v1, v4, v5"""
    assert set(lanes_of_v1(code, lds=256)) == {63}


@pytest.mark.parametrize(
    "target, lookup",
    [
        ("gfx942", "s_add_u32 s8, s8, table@rel32@lo+8\ns_addc_u32 s9, s9, table@rel32@hi+16"),
        (
            "gfx1201",
            "s_sext_i32_i16 s9, s9\ns_add_co_u32 s8, s8, table@rel32@lo+12\ns_add_co_ci_u32 s9, s9, table@rel32@hi+20",
        ),
    ],
)
def test_a_relocation_reaches_into_a_constant_table(target, lookup):
    data = (
        ".type other,@object\nother:\n.long 1\n.size other\n.type table,@object\ntable:\n.long 5\n.long 6\n.size table"
    )
    code = f"s_getpc_b64 s[8:9]\n{lookup}\ns_load_dword s10, s[8:9], 0x0\nv_mov_b32 v1, s10"
    assert set(lanes_of_v1(code, target=target, data=data)) == {6}


def test_atomic_adds_hand_out_each_ticket_once_in_a_seeded_order():
    code = """
        v_mov_b32 v2, 0
        v_mov_b32 v3, 1
        global_atomic_add v1, v2, v3, s[4:5] sc0
        v_lshl_add_u32 v4, s2, 6, v0
        v_lshlrev_b32 v4, 2, v4
        global_store_dword v4, v1, s[6:7]"""

    def tickets(seed):
        counter, drawn = np.zeros(1, np.uint32), np.zeros(512, np.uint32)
        assert launch(code, counter, drawn, grid=[8], options=Options(seed)).atomics == counter[0] == 512
        return list(drawn)

    assert sorted(tickets(1)) == list(range(512))
    assert tickets(1) == tickets(1) != tickets(2)


def test_one_lane_wins_a_compare_and_swap():
    cell = np.array([0], np.uint32)
    code = "v_mov_b32 v2, 0\nv_add_u32 v4, 1, v0\nv_mov_b32 v5, 0\nglobal_atomic_cmpswap v1, v2, v[4:5], s[6:7] sc0"
    seen = lanes_of_v1(code, cell)
    assert list(np.flatnonzero(seen == 0) + 1) == [cell[0]]


@pytest.mark.parametrize("name, expected", [("smin", -1), ("umin", 0), ("sub", 5 - LANE.sum() + 64), ("or", -1)])
def test_atomics_combine_every_lane(name, expected):
    cell = np.array([5], np.int32)
    launch(f"v_mov_b32 v2, 0\nv_add_u32 v3, -1, v0\nglobal_atomic_{name} v2, v3, s[4:5]", cell)
    assert cell[0] == expected


def test_lds_atomics_of_several_waves_are_no_race_and_stay_in_their_workgroup():
    totals = np.zeros(3, np.uint32)
    code = """
        v_mov_b32 v2, 0
        ds_write_b32 v2, v2
        s_barrier
        v_mov_b32 v3, s2
        ds_add_u32 v2, v3
        s_barrier
        ds_read_b32 v1, v2
        v_lshlrev_b32 v3, 2, v3
        global_store_dword v3, v1, s[4:5]"""
    launch(code, totals, grid=[3], block=[128], lds=4)
    assert list(totals) == [0, 128, 256]


def test_a_store_may_span_interleaved_regions():
    both = np.zeros((64, 2), np.uint32)
    even, odd = (Region.of(str(n), both[:, n], writable=True, must_write=True) for n in (0, 1))
    launch("v_lshlrev_b32 v2, 3, v0\nv_not_b32 v1, v0\nglobal_store_dwordx2 v2, v[0:1], s[4:5]", even, odd)
    np.testing.assert_array_equal(both.view(np.int32).T, [LANE, ~LANE])


def test_the_last_workgroup_of_a_huge_array_runs_alone():
    data = np.zeros(2**32 + 256, np.uint8)
    code = """
        s_mov_b32 s3, 0
        s_lshl_b64 s[8:9], s[2:3], 8
        s_add_u32 s4, s4, s8
        s_addc_u32 s5, s5, s9
        v_lshlrev_b32 v2, 2, v0
        global_store_dword v2, v0, s[4:5]"""
    region = Region.of("huge", data, writable=True, must_write=True)
    counters = launch(code, region, grid=[2**24 + 1], options=Options(workgroups=(-1,)))
    assert counters.workgroups == 1
    np.testing.assert_array_equal(data[-512:].view(np.uint32), [0] * 64 + list(LANE))
