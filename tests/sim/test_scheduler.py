import numpy as np
import pytest

from sim.handwritten import launch
from wavesmith.errors import SpecError
from wavesmith.sim import Options, SimulationError

TILES = 12
TICKET = """
    v_mov_b32 v2, 0
    v_mov_b32 v3, 1
    global_atomic_add v4, v2, v3, s[6:7] sc0
    v_readfirstlane_b32 s2, v4"""
# Tile s2 waits for the word of the tile before it, and passes it on increased by one.
CHAIN = """
    v_lshlrev_b32 v2, 2, s2
.Lspin:
    global_load_dword v1, v2, s[4:5] sc1
    v_cmp_eq_u32 vcc, 0, v1
    s_cbranch_vccnz .Lspin
    v_add_u32 v1, 1, v1
    global_store_dword v2, v1, s[4:5] offset:4 sc1"""


def run_chain(numbering, options):
    words = np.zeros(TILES + 1, np.uint32)
    words[0] = 1
    launch(numbering + CHAIN, words, np.zeros(1, np.uint32), grid=[TILES], block=[1], options=options)
    return list(words)


@pytest.mark.parametrize("order", ["in_order", "reversed", "shuffled"])
@pytest.mark.parametrize("resident", [None, 1, 3])
def test_tiles_numbered_by_ticket_finish_in_any_order(order, resident):
    for seed in range(5):
        assert run_chain(TICKET, Options(seed, order, resident)) == list(range(1, TILES + 2))


@pytest.mark.parametrize("order", ["reversed", "shuffled"])
def test_tiles_numbered_by_workgroup_hang_unless_there_is_room_for_all(order):
    assert run_chain("", Options(order=order, resident=TILES)) == list(range(1, TILES + 2))
    with pytest.raises(SimulationError, match=r"hang: .* workgroups have no place to start"):
        run_chain("", Options(order=order, resident=3))


@pytest.mark.parametrize("resident", [None, 1])
def test_a_spinning_wave_neither_starves_a_slow_one_nor_counts_as_a_hang(resident):
    code = """
        v_mov_b32 v2, 0
        v_readfirstlane_b32 s8, v0
        s_cmp_eq_u32 s8, 0
        s_cbranch_scc0 .Lwork
    .Lspin:
        global_load_dword v1, v2, s[4:5] sc1
        v_cmp_eq_u32 vcc, 0, v1
        s_cbranch_vccnz .Lspin
        global_store_dword v2, v1, s[4:5] offset:4
        s_endpgm
    .Lwork:
        s_add_i32 s8, s8, 1
        s_cmp_lt_u32 s8, 500
        s_cbranch_scc1 .Lwork
        v_mov_b32 v1, s8
        global_store_dword v2, v1, s[4:5] sc1"""
    words = np.zeros(2, np.uint32)
    launch(code, words, block=[128], options=Options(resident=resident))
    assert list(words) == [500, 500]


def test_a_loop_whose_only_progress_is_in_memory_is_no_hang():
    code = """
        v_mov_b32 v2, 0
    .Lagain:
        v_mov_b32 v1, 1
        global_atomic_add v1, v2, v1, s[4:5] sc0
        v_cmp_gt_u32 vcc, 99, v1
        v_mov_b32 v1, 0
        s_cbranch_vccnz .Lagain"""
    counter = np.zeros(1, np.uint32)
    launch(code, counter, block=[1])
    assert counter[0] == 100


def start_order(**options):
    log = np.zeros(6, np.uint32)
    code = f"v_mov_b32 v5, s2\n{TICKET}\nv_lshlrev_b32 v2, 2, s2\nglobal_store_dword v2, v5, s[4:5]"
    ran = launch(code, log, np.zeros(1, np.uint32), grid=[6], block=[1], options=Options(resident=1, **options))
    return list(log[: ran.workgroups])


def test_workgroups_start_in_the_order_asked_for():
    assert start_order() == [0, 1, 2, 3, 4, 5]
    assert start_order(order="reversed") == [5, 4, 3, 2, 1, 0]
    assert start_order(order="shuffled", seed=1) == start_order(order="shuffled", seed=1)
    assert start_order(order="shuffled", seed=1) != start_order(order="shuffled", seed=2)
    assert start_order(workgroups=(-1, 2, 5, 77)) == [2, 5]
    with pytest.raises(SpecError, match="77"):
        start_order(workgroups=(77,))


@pytest.mark.parametrize("target", ["gfx908", "gfx942", "gfx1100", "gfx1201"])
def test_threads_and_workgroups_know_their_place_in_three_dimensions(target):
    unpack = "" if target == "gfx908" else "v_bfe_u32 v2, v0, 20, 10\nv_bfe_u32 v1, v0, 10, 10\nv_bfe_u32 v0, v0, 0, 10"
    y_and_z = "s_and_b32 s8, ttmp7, 0xffff\ns_lshr_b32 s9, ttmp7, 16"
    if target != "gfx1201":
        y_and_z = "s_mov_b32 s8, s3\ns_mov_b32 s9, s4"
    digits = [("s8", 3), ("s2", 2), ("v2", 4), ("v1", 3), ("v0", 7)]
    index = "v_mov_b32 v3, s9\n" + "".join(f"v_mad_u32_u24 v3, v3, {size}, {digit}\n" for digit, size in digits)
    code = f"{unpack}\n{y_and_z}\n{index}v_lshlrev_b32 v4, 2, v3\nglobal_store_dword v4, v3, s[10:11]"
    result = np.zeros(2 * 3 * 2 * 4 * 3 * 7, np.uint32)
    settings = {"system_sgpr_workgroup_id_y": 1, "system_sgpr_workgroup_id_z": 1, "system_vgpr_workitem_id": 2}
    launch(code, result, target=target, grid=[2, 3, 2], block=[7, 3, 4], first_pointer=10, **settings)
    np.testing.assert_array_equal(result, np.arange(len(result)))


@pytest.mark.parametrize(
    "bad", [{"order": "random"}, {"resident": 0}, {"workgroups": ()}, {"hang_limit": 0}, {"seed": -1}]
)
def test_bad_options_are_refused(bad):
    with pytest.raises(SpecError):
        Options(**bad)
