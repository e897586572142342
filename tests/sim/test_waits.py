"""A use of what a load may not have filled yet, by each generation's counters."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import wavesmith as ws
from conftest import MAIN_TARGETS
from sim.handwritten import launch
from wavesmith.sim import Options, SimulationError, simulator

LOADS = "v_lshlrev_b32 v9, 2, v0\nglobal_load_dword v1, v9, s[4:5]\nglobal_load_dword v2, v9, s[4:5]\n"
LDS_READS = "v_lshlrev_b32 v9, 2, v0\nds_write_b32 v9, v0\nds_read_b32 v1, v9\nds_read_b32 v2, v9\n"
SCALAR_LOADS = "s_load_dword s8, s[4:5], 0\ns_load_dword s9, s[4:5], 0\n"
STORE = "global_store_dword v9, v0, s[4:5]\n"


def run(body, target, **more):
    launch(body, np.zeros(128, np.uint32), target=target, waits=False, lds=1024, **more)


# The code before a wait, a wait that is enough, one that is not, and the use.
RULES = {
    "loads finish in order": ("gfx942", LOADS, "s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(2)", "v_mov_b32 v3, v1"),
    "the latest needs zero": ("gfx950", LOADS, "s_waitcnt vmcnt(0)", "s_waitcnt vmcnt(1)", "v_mov_b32 v3, v2"),
    "a write would be lost": ("gfx90a", LOADS, "s_waitcnt vmcnt(0)", "s_waitcnt lgkmcnt(0)", "v_mov_b32 v2, 0"),
    "gfx9 counts stores": ("gfx908", LOADS + STORE, "s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(2)", "v_mov_b32 v3, v2"),
    "gfx10 does not": ("gfx1030", LOADS + STORE, "s_waitcnt vmcnt(0)", "s_waitcnt vmcnt(1)", "v_mov_b32 v3, v2"),
    "nor gfx11": ("gfx1100", LOADS + STORE, "s_waitcnt vmcnt(0)", "s_waitcnt_vscnt null, 0", "v_mov_b32 v3, v2"),
    "gfx9's bits": ("gfx942", LOADS, "s_waitcnt 0xf71", "s_waitcnt 0x4f70", "v_mov_b32 v3, v1"),
    "gfx11's bits": ("gfx1100", LOADS, "s_waitcnt 0x7f7", "s_waitcnt 0xbf7", "v_mov_b32 v3, v1"),
    "LDS is in order": ("gfx942", LDS_READS, "s_waitcnt lgkmcnt(1)", "s_waitcnt lgkmcnt(2)", "v_mov_b32 v3, v1"),
    "scalars are not": ("gfx942", SCALAR_LOADS, "s_waitcnt lgkmcnt(0)", "s_waitcnt lgkmcnt(1)", "s_mov_b32 s3, s8"),
    "gfx12's loads": ("gfx1201", LOADS, "s_wait_loadcnt 0x1", "s_wait_dscnt 0x0", "v_mov_b32 v3, v1"),
    "gfx12's LDS": ("gfx1201", LDS_READS, "s_wait_loadcnt_dscnt 0x1", "s_wait_kmcnt 0x0", "v_mov_b32 v3, v1"),
    "gfx12's scalars": ("gfx1201", SCALAR_LOADS, "s_wait_kmcnt 0x0", "s_wait_dscnt 0x0", "s_mov_b32 s3, s9"),
}  # fmt: skip


@pytest.mark.parametrize("rule", RULES)
def test_a_wait_must_cover_the_load(rule):
    target, before, enough, too_little, use = RULES[rule]
    run(f"{before}{enough}\n{use}", target)
    with pytest.raises(SimulationError, match=f"missing-wait: .* may not have filled it; wait until .*{use}"):
        run(f"{before}{too_little}\n{use}", target)


def test_a_load_from_the_turn_before_is_found():
    loop = "s_mov_b32 s8, 2\nv_mov_b32 v9, 0\nv_mov_b32 v1, 0\nagain:\nv_mov_b32 v3, v1\n"
    loop += "global_load_dword v1, v9, s[4:5]\ns_sub_u32 s8, s8, 1\ns_cmp_lg_u32 s8, 0\ns_cbranch_scc1 again"
    with pytest.raises(SimulationError, match=r"v1 is read while the global_load_dword at line \d+ .* vmcnt is 0"):
        run(loop, "gfx942")
    run(loop, "gfx942", options=Options(ignore="missing-wait"))


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_a_barrier_does_not_wait_for_a_write_to_lds(target):
    exchange = "v_lshlrev_b32 v9, 2, v0\nds_write_b32 v9, v0\n{}\ns_barrier\nv_xor_b32 v9, 256, v9\nds_read_b32 v1, v9"
    run(exchange.format("s_waitcnt lgkmcnt(0)"), target, block=[128])
    with pytest.raises(SimulationError, match="missing-wait"):
        run(exchange.format("s_nop 0"), target, block=[128])


X = np.ones((64, 256), ml_dtypes.bfloat16)
TILE = {"tiles": [{"tile_m": 64, "tile_n": 64, "tile_k": 64}], "shapes": []}
OURS = {
    "add": lambda device: ws.add(X, X, device=device),
    "softmax": lambda device: ws.softmax(X[:4], device=device),
    "linear": lambda device: ws.linear(X, X, device=device, schedule=TILE),
}
CHIPS = [*MAIN_TARGETS, *(pytest.param(each, marks=pytest.mark.full) for each in ("gfx908", "gfx90a", "gfx1030"))]


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", ["add", "softmax", pytest.param("linear", marks=pytest.mark.full)])
def test_removing_any_one_wait_that_a_wave_meets_is_caught(name, target, monkeypatch):
    load, loaded = simulator.Simulator.load, []
    monkeypatch.setattr(simulator.Simulator, "load", lambda self, kernel: loaded.append(kernel) or load(self, kernel))
    OURS[name](ws.SimulatedDevice(target))
    lines = loaded[0].instructions

    def error_with(mnemonic, position):
        line = replace(lines[position], mnemonic=mnemonic, operands=("2",), modifiers=(), text=f"{mnemonic} 2")
        changed = replace(loaded[0], instructions=[*lines[:position], line, *lines[position + 1 :]])
        monkeypatch.setattr(simulator.Simulator, "load", lambda self, kernel: load(self, changed))
        try:
            OURS[name](ws.SimulatedDevice(target))
        except SimulationError as error:
            return error.kind

    # One before a branch, or among the branches after a product's loop, may serve only a way that is not taken.
    multiplies = [position for position, line in enumerate(lines) if re.search("mfma|wmma|v_fmac_f32", line.mnemonic)]
    waits = [
        position
        for position, line in enumerate(lines[: max(multiplies, default=-1) if name == "linear" else -1])
        if re.match(r"s_wait(cnt$|_(load|ds|km)cnt)", line.mnemonic) and "branch" not in lines[position + 1].mnemonic
    ]
    unnoticed = [position for position in waits if error_with("s_nop", position) != "missing-wait"]
    assert len(unnoticed) < len(waits)
    assert [lines[position] for position in unnoticed if error_with("s_trap", position)] == []
