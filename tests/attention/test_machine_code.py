"""What the gfx code reads and multiplies. A kernel that spills, or lacks its matrix instruction, does not build."""

from functools import partial

import pytest
import torch

import wavesmith as ws
from attention.support import randoms, spec_of
from building import OPTIONS
from wavesmith.isa.summary import summarize
from wavesmith.ops.attention.family import FAMILY
from wavesmith.schedules import NO_OVERRIDES
from wavesmith.targets import TARGETS


def counted(*arrays, chip="gfx942", **options):
    device = ws.SimulatedDevice(chip)
    ws.attention(*arrays, **options, device=device)
    return device.launches[0][1]


def test_hidden_tiles_are_skipped():
    """Each product reads its factor from LDS."""
    arrays = randoms(torch.bfloat16, heads=1, kv_heads=1, queries=512, keys=512)
    every_key, first_keys = (torch.arange(512) < count for count in (512, 64))
    full, causal, windowed, unmasked, masked = (
        counted(*arrays, **options).lds_bytes
        for options in ({}, {"causal": True}, {"causal": True, "window": 32}, {"mask": every_key}, {"mask": first_keys})
    )
    assert masked < 0.4 * unmasked and causal < 0.7 * full and windowed < 0.7 * causal


def test_decoding_reads_each_key_once_for_its_group_in_many_workgroups():
    q, k, v = randoms(torch.bfloat16, heads=8, kv_heads=1, queries=1, keys=1024)
    counters = counted(q, k, v)
    assert counters.workgroups == 32
    assert 0 < counters.bytes_loaded - 2 * k.nbytes <= 32 * 2 * q.nbytes  # each loads a tile of 16 queries


@pytest.mark.parametrize("chosen, wanted", [({}, (8, 128)), ({"reads_ahead": 1}, (8, 128)), ({"waves": 2}, (2, 64))])
def test_a_head_sizes_own_tile_gives_way_to_the_users(chosen, wanted):
    (_, numbers, _), _ = FAMILY.variants(spec_of(size=128), TARGETS["gfx950"], NO_OVERRIDES.with_numbers(chosen))
    assert (numbers["waves"], numbers["tile_n"]) == wanted


def _defaults():
    for target in ("gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "cuda"):
        for size in (32, 96, 128, 192, 256):
            yield pytest.param(target, size, marks=[pytest.mark.full] * ((target, size) != ("cuda", 128)))


@pytest.mark.parametrize("name, size", list(_defaults()))
def test_a_default_kernel_has_wide_loads_and_does_not_spill(name, size):
    target = TARGETS[name]
    bundle = FAMILY.build("k", spec_of(size=size, causal=True), target, NO_OVERRIDES, OPTIONS)
    for module in bundle.manifest.modules:
        code = summarize(bundle.assembly(module), target)[module.name.rpartition(".")[2]]
        assert not code.spills and bool(code.matrix_instructions) == (name != "gfx1030")
        assert {load.width for load in code.loads} == {16}


def test_the_cycle_model_sees_a_causal_grids_uneven_work():
    """Every batch repeats one pattern, so samples that lie whole batches apart would all be alike."""
    device, arrays = ws.SimulatedDevice("gfx942", compute_units=8), randoms(torch.bfloat16, 1, 1, 1024, 1024, batch=64)
    full, causal = (
        device.estimate(partial(ws.attention, *arrays, each, device=device))[0].cycles for each in (False, True)
    )
    assert 0.45 < causal / full < 0.7
