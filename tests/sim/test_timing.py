"""The cycle model, on kernels whose bounds can be worked out by hand. Nothing here reads a clock."""

import json
from itertools import groupby, pairwise

import numpy as np
import pytest

import wavesmith as ws
from conftest import MAIN_TARGETS
from sim.handwritten import make_text
from wavesmith.bench.estimates import estimate_linear
from wavesmith.sim import timeline
from wavesmith.targets import TARGETS

TURNS = 1000
MFMA = "v_mfma_f32_16x16x16_f16 v[{0}:{1}], v[2:3], v[2:3], v[{0}:{1}]"
WMMA = "v_wmma_f32_16x16x16_f16 v[{0}:{1}], v[0:{2}], v[0:{2}], v[{0}:{1}]"


def looped(body, target="gfx942", before="", grid=1, block=256, data=64, device=None, **settings):
    loop = f"{before}\ns_mov_b32 s8, {TURNS}\nagain:\n{body}\ns_sub_u32 s8, s8, 1\ns_cmp_lg_u32 s8, 0\n"
    code = make_text(loop + "s_cbranch_scc1 again", target, waits=False, **settings).encode()
    device, array = device or ws.SimulatedDevice(target), np.zeros(data, np.uint8)
    (estimate,) = device.estimate(lambda: device.launch(code, grid, block, [array]))
    assert not array.any(), "an estimate leaves memory as it was"
    return estimate


@pytest.mark.parametrize("target, cycles", [("gfx942", 16), ("gfx1100", 32), ("gfx1201", 16)])
def test_matrix_instructions_take_their_published_cycles(target, cycles):
    line, size, last = (MFMA, 4, 0) if target == "gfx942" else (WMMA, 8, 7 if target == "gfx1100" else 3)
    body = "\n".join(line.format(first, first + size - 1, last) for first in list(range(16, 16 + 8 * size, size)) * 4)
    estimate = looped(body, target, block=4 * TARGETS[target].wave_size)
    assert estimate.cycles == pytest.approx(TURNS * 32 * cycles, rel=0.05)
    assert estimate.bound.endswith("matrix unit") and estimate.loop_efficiency > 0.95


@pytest.mark.parametrize("ways, cycles", [(1, 16), (2, 32), (4, 64), (8, 128)])
def test_four_waves_reading_lds_take_the_times_that_the_gluon_tutorials_measured(ways, cycles):
    body = "\n".join(f"ds_read_b128 v[{first}:{first + 3}], v1" for first in range(4, 132, 4))
    before = f"v_and_b32 v1, 63, v0\nv_mul_u32_u24 v1, {16 * ways}, v1"
    estimate = looped(body + "\ns_barrier", "gfx950", before, lds=8192)
    assert estimate.cycles / TURNS / 32 == pytest.approx(cycles, rel=0.06)


def test_a_wait_for_each_load_is_the_first_stall_and_more_waves_hide_it():
    body = "global_load_dword v2, v1, s[4:5]\nv_add_u32 v1, 1024, v1\ns_waitcnt vmcnt(0)\n"
    body += "global_store_dword v1, v1, s[4:5]"
    one, four = (looped(body, before="v_lshlrev_b32 v1, 2, v0", block=each, data=2**21) for each in (64, 256))
    assert one.bound == "latency" and one.cycles > 500 * TURNS
    assert str(one.stalls[0].instruction) == "s_waitcnt vmcnt(0)" and one.stalls[0].share > 0.8
    assert four.cycles < 1.2 * one.cycles


def test_lds_limits_how_many_workgroups_run_at_once():
    device = ws.SimulatedDevice("gfx942", compute_units=10)
    small, large = (looped("s_nop 15", grid=40, device=device, lds=size) for size in (16384, 32768))
    assert [(each.residents, each.rounds) for each in (small, large)] == [(4, 1), (2, 2)]
    assert large.cycles > 1.5 * small.cycles


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_a_large_add_runs_near_the_bandwidth_of_memory(target):
    x, y, out = (np.zeros(2**27, np.float32) for _ in range(3))
    device = ws.SimulatedDevice(target)
    (estimate,) = device.estimate(lambda: ws.add(x, y, out=out, device=device))
    assert estimate.bound.endswith("memory")
    assert 0.6 < 3 * x.nbytes / estimate.seconds / 1e9 / TARGETS[target].gigabytes_per_second < 1


@pytest.mark.parametrize(
    "target, kind, least",
    [
        ("gfx950", "bf16", 0.95),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in (("gfx950", "mxfp4", 0.8), *((chip, "bf16", 0.95) for chip in ("gfx942", "gfx1100", "gfx1201")))
        ),
    ],
)
def test_our_largest_tiles_keep_the_matrix_units_busy(target, kind, least):
    _, (estimate,) = estimate_linear(target, kind, 4096, 4096, 4096)
    assert estimate.loop_efficiency > least


def test_only_a_chip_that_was_checked_states_an_error():
    assert "the model's median error on this chip is" in str(looped("s_nop 0", "gfx950"))
    assert "unchecked on this chip" in str(looped("s_nop 0", "gfx1201"))


def test_a_timeline_has_a_track_for_each_wave_whose_slices_never_overlap():
    events = json.loads(json.dumps(timeline([looped("ds_read_b32 v1, v0\ns_waitcnt 0", lds=512)])))["traceEvents"]
    tracks = [list(own) for _, own in groupby((each for each in events if each["ph"] == "X"), lambda e: e["tid"])]
    assert len(tracks) == 4 and {"ds_read_b32", "wait for LDS"} <= {each["name"] for each in tracks[0]}
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-9 for track in tracks for a, b in pairwise(track))
