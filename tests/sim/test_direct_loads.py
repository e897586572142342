"""Loads that go straight to LDS, and the waits and barriers that they need."""

import numpy as np
import pytest

from sim.handwritten import launch
from wavesmith.sim import Options, SimulationError

SOURCE = np.arange(1, 1025, dtype=np.uint32)
# Two waves. v2 points at a thread's own dword, and v3 at that of its partner in the other wave.
START = """
    v_lshlrev_b32 v2, 2, v0
    v_xor_b32 v3, 256, v2
    v_readfirstlane_b32 s12, v2
    s_mov_b32 m0, s12
    s_mov_b64 s[8:9], s[4:5]
    s_mov_b32 s10, 1000
    s_mov_b32 s11, 0x27000
"""
STEPS = {
    "load": "buffer_load_dword v2, s[8:11], 0 offen lds",
    "load_again": "buffer_load_dword v3, s[8:11], 0 offen lds",
    "load_beyond": "buffer_load_dword v2, s[8:11], 0 offen offset:512 lds",
    "global": "global_load_lds_dword v2, s[4:5]",
    "plain_load": "global_load_dword v9, v2, s[4:5]",
    "plain_store": "global_store_dword v2, v0, s[6:7]",
    "wait0": "s_waitcnt vmcnt(0)",
    "wait1": "s_waitcnt vmcnt(1) lgkmcnt(0)",
    "wait_lds": "s_waitcnt lgkmcnt(0)",
    "barrier": "s_barrier",
    "read_own": "ds_read_b32 v1, v2",
    "read_other": "ds_read_b32 v1, v3",
    "read_beyond": "ds_read_b32 v1, v2 offset:512",
    "write": "ds_write_b32 v2, v2",
}
THREAD = np.arange(128)


def run(steps, resident=None):
    result = np.zeros(128, np.uint32)
    lines = [*(STEPS.get(step, step) for step in steps), STEPS["wait_lds"], "global_store_dword v2, v1, s[6:7]"]
    settings = {"grid": [3], "block": [128], "lds": 4096, "options": Options(resident=resident), "waits": False}
    launch(START + "\n".join(lines), SOURCE, result, target="gfx950", **settings)
    return result


@pytest.mark.parametrize("resident", [None, 2])
@pytest.mark.parametrize(
    "steps, expected",
    [
        ("load wait0 read_own", THREAD + 1),
        ("global wait0 barrier read_other", (THREAD ^ 64) + 1),
        ("load load_beyond wait1 read_own", THREAD + 1),
        ("load plain_load wait1 read_own", THREAD + 1),
        ("load plain_store wait1 read_own", THREAD + 1),
        ("load load_again wait0 read_own", (THREAD ^ 64) + 1),
        ("load_beyond wait0 read_beyond", np.where(THREAD < 122, THREAD + 129, 0)),
        ("load wait0 barrier read_other barrier load_again", (THREAD ^ 64) + 1),
    ],
)
def test_a_load_lands_at_the_wait_that_covers_it(steps, expected, resident):
    np.testing.assert_array_equal(run(steps.split(), resident), expected)


@pytest.mark.parametrize("resident", [None, 2])
@pytest.mark.parametrize(
    "steps, message",
    [
        ("load read_own", "has not waited for its load"),
        ("load wait_lds barrier read_other", "has not waited for its load"),
        ("load wait1 read_own", "has not waited for its load"),
        ("plain_load load wait1 read_own", "has not waited for its load"),
        ("load load_again wait1 read_own", "has not waited for its load"),
        ("load write", "has not waited for its load"),
        ("load barrier wait0 read_other", "no barrier since|has not waited"),
        ("load wait0 barrier read_other wait_lds load_again", "no barrier since|has not waited"),
        ("write barrier read_other", "had not waited for its write"),
    ],
)
def test_a_missing_wait_or_barrier(steps, message, resident):
    with pytest.raises(SimulationError, match=message) as caught:
        run(steps.split(), resident)
    assert caught.value.kind == ("missing-wait" if "waited" in caught.value.detail else "lds-race")


def test_a_wide_load_gives_each_lane_16_bytes():
    steps = ["s_lshl_b32 m0, s12, 2", "v_lshlrev_b32 v4, 4, v0", "global_load_lds_dwordx4 v4, s[4:5]"]
    np.testing.assert_array_equal(run([*steps, "wait0", "barrier", "read_beyond"]), THREAD + 129)


def test_a_load_past_the_end_of_lds():
    with pytest.raises(SimulationError, match="outside the kernel's 4096 bytes of LDS"):
        run(["s_mov_b32 m0, 4000", "load"])
