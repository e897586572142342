"""A deliberately broken kernel for each detector, beside the nearest one that is right."""

import pickle
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from sim.handwritten import lanes_of_v1, launch, make_kernel
from wavesmith.sim import Options, Region, SimulationError, Simulator
from wavesmith.targets import TARGETS

OFFSETS = "v_lshlrev_b32 v2, 2, v0\n"
LOAD = OFFSETS + "global_load_dword v1, v2, s[4:5]"
STORE = OFFSETS + "global_store_dword v2, v0, s[4:5]"


@contextmanager
def reports(kind, message):
    with pytest.raises(SimulationError, match=message) as caught:
        yield caught
    assert caught.value.kind == kind


def words(count):
    return np.zeros(count, np.uint32)


def test_an_error_names_the_kernel_workgroup_lane_and_instruction():
    code = "v_lshl_add_u32 v2, s2, 7, v0\nglobal_load_ubyte v1, v2, s[4:5]"
    with reports("out-of-bounds", "byte 325 of 'array0', which spans bytes 0 to 324") as caught:
        launch(code, np.zeros(325, np.uint8), grid=[3], block=[128])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.kernel, error.workgroup, error.wave, error.lane) == ("probe", (2, 0, 0), 1, 5)
    assert error.instruction.mnemonic == "global_load_ubyte"
    assert str(error).endswith("workgroup (2, 0, 0), wave 1, lane 5, line 6: global_load_ubyte v1, v2, s[4:5]]")


@pytest.mark.parametrize("code", [LOAD, STORE])
def test_one_byte_past_the_end(code):
    room = np.zeros(256, np.uint8)
    launch(code, room)
    with reports("out-of-bounds", "byte 255"):
        launch(code, room[:255])
    with reports("out-of-bounds", "byte -1 "):
        launch(code + " offset:-1", room)


def test_a_gap_of_a_strided_view():
    with reports("out-of-bounds", "byte 4 of 'array0', which lies between its elements"):
        launch(LOAD, words(128)[::2])


def test_a_write_to_an_input_changes_nothing():
    data = words(64)
    with reports("out-of-bounds", "'x', which is read-only"):
        launch(STORE, Region.of("x", data))
    assert not data.any()


def test_a_wild_pointer():
    with reports("out-of-bounds", "far from every array"):
        launch("v_mov_b64 v[2:3], -1\nglobal_load_dword v1, v[2:3], off", words(1))


def test_a_buffer_descriptor_that_is_longer_than_its_array():
    with reports("out-of-bounds", "byte 16"):
        launch(f"{OFFSETS}s_mov_b32 s6, 20\ns_mov_b32 s7, 0\nbuffer_load_dword v1, v2, s[4:7], 0 offen", words(4))


@pytest.mark.parametrize(
    "code, memory", [("ds_write_b32 v2, v0", "lds"), ("scratch_store_dword v2, v0, off", "scratch")]
)
def test_past_the_end_of_lds_or_scratch(code, memory):
    launch(OFFSETS + code, **{memory: 256})
    with reports("out-of-bounds", "4 bytes at 252 are outside the kernel's 255 bytes"):
        launch(OFFSETS + code, **{memory: 255})


def test_a_widened_scalar_load_may_not_use_the_extra_bytes():
    scalar = np.array([7, 8], np.uint16)[:1]
    load = "s_load_dword s8, s[6:7], 0x0\n"
    assert set(lanes_of_v1(load + "v_and_b32 v1, 0xffff, s8", scalar)) == {7}
    with reports("uninitialized", "beside an array"):
        lanes_of_v1(load + "v_mov_b32 v1, s8", scalar)
    with reports("out-of-bounds", "byte 2 of"):
        lanes_of_v1("s_load_dwordx2 s[8:9], s[6:7], 0x0", scalar)


def test_a_misaligned_atomic():
    with reports("misaligned", "4-byte alignment"):
        launch("v_mov_b32 v2, 2\nglobal_atomic_add v2, v0, s[4:5]", words(2))


@pytest.mark.parametrize(
    "code, message",
    [
        ("v_add_f32 v1, 1.0, v7", "stored value depends on never-written register v7"),
        ("v_cmp_lt_f32 vcc, 1.0, v7\nv_cndmask_b32 v1, 0, 1, vcc", "register v7"),
        ("s_mov_b64 exec, 1\nv_mov_b32 v1, 0", "register v1.*lane 1"),
        ("v_mad_u16 v1, v0, v0, v0", "register v1"),
        ("v_mov_b32_dpp v1, v0 row_shr:1 row_mask:0xf bank_mask:0xf", "register v1.*lane 0"),
        ("global_load_dword v1, v7, s[4:5]", "address depends on never-written register v7"),
        ("s_cmp_eq_u32 s20, 3\ns_cbranch_scc1 .Lend\n.Lend:", "branch depends on never-written register s20"),
        ("s_and_saveexec_b64 s[8:9], s[20:21]", "exec mask depends on never-written register s2"),
        (OFFSETS + "ds_write_b16 v2, v0\nds_read_b32 v1, v2", "never-written LDS"),
        ("scratch_load_dword v1, off, off", "never-written scratch"),
    ],
)
def test_an_undefined_value_that_matters(code, message):
    with reports("uninitialized", message):
        lanes_of_v1(code, lds=256, scratch=4)


@pytest.mark.parametrize(
    "code",
    [
        "v_mov_b32 v8, v7\nv_mov_b32 v1, v0",
        "s_mov_b64 vcc, -1\nv_cndmask_b32 v1, v7, v0, vcc",
        "v_lshl_or_b32 v8, v7, 16, v0\nv_and_b32 v1, 0xffff, v8",
        "v_perm_b32 v1, v7, v0, 0x03020100",
        "v_mov_b32 v6, v0\nv_mad_u64_u32 v[8:9], vcc, 0, 0, v[6:7]\nv_mov_b32 v1, v8",
        "v_mov_b32 v6, v0\nv_pk_add_f32 v[8:9], v[6:7], 0\nv_mov_b32 v1, v8",
        "s_andn2_b64 s[8:9], s[20:21], exec\ns_or_b64 exec, exec, s[8:9]\nv_mov_b32 v1, v0",
        OFFSETS + "ds_write_b16 v2, v0\nds_read_b32 v8, v2\nv_bfe_u32 v1, v8, 0, 16",
    ],
)
def test_an_undefined_value_that_is_dropped(code):
    assert list(lanes_of_v1(code, lds=256)) == list(range(64))


@pytest.mark.parametrize(
    "write, read", [("v_mov_b32 v7, 0", "v_mov_b32 v1, v7"), ("ds_write_b32 v2, v2", "ds_read_b32 v1, v2")]
)
@pytest.mark.parametrize("resident", [1, 2])
def test_a_workgroup_inherits_nothing_from_the_one_before(write, read, resident):
    code = f"""{OFFSETS}
        s_cmp_eq_u32 s2, 2
        s_cbranch_scc1 .Lread
        {write}
    .Lread:
        {read}
        global_store_dword v2, v1, s[4:5]"""
    with reports("uninitialized", r"workgroup \(2, 0, 0\)"):
        launch(code, words(64), grid=[3], lds=256, options=Options(resident=resident))


def test_temporary_memory_must_be_written_by_an_earlier_launch():
    room = words(64)
    simulator = Simulator(TARGETS["gfx942"])
    with simulator.call([Region.of("temporary", room, writable=True, initialized=False)]) as call:
        call.launch(make_kernel(STORE), [1], [63], [room.ctypes.data])
        call.launch(make_kernel(LOAD), [1], [63], [room.ctypes.data])
        with reports("uninitialized", "byte 252 of 'temporary', which was never written"):
            call.launch(make_kernel(LOAD), [1], [64], [room.ctypes.data])


def test_output_left_unwritten():
    output = Region.of("out", words(64), writable=True, must_write=True)
    launch(STORE, output)
    with reports("unwritten-output", "4 of the 256 bytes of 'out' were never written, the first at byte 252"):
        launch(STORE, output, block=[63])


OWN_WRITE = "ds_write_b32 v2, v0"
OTHER_READ = "ds_read_b32 v1, v3"
TWO_WAVES = OFFSETS + "v_xor_b32 v3, 256, v2\n"  # v3 addresses the other wave's word


@pytest.mark.parametrize("resident", [None, 1])
@pytest.mark.parametrize(
    "first, second",
    [
        (OWN_WRITE, OTHER_READ),
        (OTHER_READ, OWN_WRITE),
        (OWN_WRITE, "ds_write_b32 v3, v0"),
        (OWN_WRITE, "ds_add_u32 v3, v0"),
    ],
)
def test_an_lds_race(first, second, resident):
    start = TWO_WAVES + "ds_write_b32 v2, v3\ns_barrier\n"
    settings = {"block": [128], "grid": [2], "lds": 512, "options": Options(resident=resident)}
    launch(f"{start}{first}\ns_barrier\n{second}", **settings)
    with reports("lds-race", "LDS byte .* no barrier since"):
        launch(f"{start}{first}\n{second}", **settings)


def test_a_write_after_the_signal_of_a_split_barrier_is_not_covered():
    settings = {"target": "gfx1201", "block": [128], "lds": 512}
    launch(f"{TWO_WAVES}{OWN_WRITE}\ns_barrier_signal -1\ns_barrier_wait -1\n{OTHER_READ}", **settings)
    with reports("lds-race", "wrote"):
        launch(f"{TWO_WAVES}s_barrier_signal -1\n{OWN_WRITE}\ns_barrier_wait -1\n{OTHER_READ}", **settings)


def test_waves_may_write_the_same_value_to_one_place():
    result = words(1)
    code = (
        "v_mov_b32 v2, 0\nv_mov_b32 v3, 9\nds_write_b32 v2, v3\nds_read_b32 v1, v2\nglobal_store_dword v2, v1, s[4:5]"
    )
    launch(code, result, block=[256], lds=4)
    assert result[0] == 9


@pytest.mark.parametrize(
    "changes, grid, block, arguments, message",
    [
        ({}, [0], [64], [0], "empty"),
        ({}, [1], [1025], [0], "limit of 1024"),
        ({}, [2**26], [64], [0], r"2\^32"),
        ({}, [1, 65536], [64], [0], "65536"),
        ({}, [1], [64], [], "takes 1 arguments"),
        ({}, [1], [64], [2**64], "does not fit"),
        ({"metadata": {"max_flat_workgroup_size": "64"}}, [1], [128], [0], "limit of 64"),
        ({"required_block": (128, 1, 1)}, [1], [64], [0], "built for"),
        ({"descriptor": {"group_segment_fixed_size": "65540"}}, [1], [64], [0], "bytes of LDS"),
        ({"target": "gfx950"}, [1], [64], [0], "cannot run on gfx942"),
    ],
)
def test_a_launch_that_hip_would_refuse(changes, grid, block, arguments, message):
    with reports("launch", message), Simulator(TARGETS["gfx942"]).call([]) as call:
        call.launch(replace(make_kernel(""), **changes), grid, block, arguments)


SPIN = """
    v_mov_b32 v2, 0
.Lspin:
    {}
    global_load_dword v1, v2, s[4:5] sc1
    v_cmp_eq_u32 vcc, 0, v1
    s_cbranch_vccnz .Lspin"""


@pytest.mark.parametrize(
    "in_loop",
    ["s_sleep 1", "s_barrier", "global_atomic_or v2, v2, s[4:5]", "ds_write_b32 v2, v2", "v_xor_b32 v0, 1, v0"],
)
def test_a_spin_on_a_flag_that_nobody_sets(in_loop):
    with reports("hang", "memory no longer changes"):
        launch(SPIN.format(in_loop), words(1), block=[128], lds=4, options=Options(hang_limit=5000))


def test_a_loop_that_never_repeats_its_state_meets_the_limit():
    with reports("hang", "more than 500 instructions"):
        launch(SPIN.format("v_add_u32 v0, 1, v0"), words(1), options=Options(hang_limit=500))


def test_a_barrier_that_is_never_signalled():
    with reports("hang", "s_barrier_wait"):
        launch("s_barrier_wait -1", target="gfx1201")


def test_a_trap():
    with reports("trap", "s_trap 2"):
        launch("s_trap 2")


@pytest.mark.parametrize(
    "line, message",
    [
        ("v_frobnicate_b32 v1, v0", "unknown instruction v_frobnicate_b32"),
        ("v_pk_frobnicate_f16 v1, v0, v0", "unknown instruction v_pk_frobnicate_f16"),
        ("v_dual_mov_b32 v1, v0 :: v_dual_frob_b32 v2, v0", "unknown instruction v_dual_frob_b32"),
        ("v_mov_b32 v1, v0 sparkle:3", "unknown modifier sparkle:3"),
        ("v_and_b32 v1, v0, v0 clamp", "unknown modifier clamp"),
        ("v_mov_b32_dpp v1, v0 row_twist:1", "unknown modifier row_twist:1"),
        ("global_load_dword v1, v0, s[4:5] scope:SCOPE_MOON", "unknown modifier scope:SCOPE_MOON"),
        ("buffer_load_dword v1, v0, s[4:7], 0 idxen", "unknown modifier idxen"),
        ("s_mov_b32 s1, v0", "v0 is not a scalar register"),
        ("v_mov_b32 s1, v0", "s1 is not a vector register"),
        ("v_mov_b32 v1, tba_lo", "unknown operand tba_lo"),
        ("v_add_f64 v[2:3], v0, v[2:3]", "v0 is not a register of 64 bits"),
        ("s_setreg_b32 hwreg(HW_REG_TRAPSTS), s0", "unknown instruction s_setreg_b32"),
    ],
)
def test_what_is_unknown_is_named_even_where_no_wave_goes(line, message):
    with reports("unsupported", message):
        launch(f"s_endpgm\n{line}")


def test_all_that_is_unknown_is_named_at_once():
    with reports("unsupported", "v_first.*v_second .* at line 5; .*v_third"):
        launch("v_first v1, v0\nv_second v1, v0\nv_first v1, v0\nv_third v1, v0")


def test_a_float_mode_that_is_not_modelled_is_refused():
    with reports("unsupported", "float_denorm_mode_32"):
        launch("v_add_f32 v1, v0, v0", float_denorm_mode_32=1)
    with reports("unsupported", "float_round_mode_32 1 for v_add_f32"):
        launch("s_round_mode 1\nv_add_f32 v1, v0, v0")
