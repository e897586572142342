"""Products that other libraries have got wrong, and hipBLASLt's shape."""

import ml_dtypes
import numpy as np
import pytest
import torch

import wavesmith as ws
from products import LARGEST, SMALLEST, one_tile, run
from wavesmith.targets import TARGETS

BF16 = ml_dtypes.bfloat16
BEYOND_2_GIB, VERY_TALL = 32769, 9_000_001


def test_scaling_reaches_every_tile(every_place):
    a, b, c = torch.ones(300, 4), torch.ones(4, 300), torch.ones(300, 300)
    assert (run(every_place, ws.matmul, a, b, alpha=2, beta=3, c=c, tile=("f32", SMALLEST)) == 11).all()


def test_a_ragged_last_tile_beyond_2_gib(real_place):
    ones = torch.ones(BEYOND_2_GIB, 1, dtype=torch.bfloat16)
    result = run(real_place, ws.matmul, ones, ones.T)
    assert result.shape == (BEYOND_2_GIB, BEYOND_2_GIB)
    assert [int(each) for each in result.view(torch.int16).aminmax()] == [0x3F80] * 2


@pytest.mark.parametrize("target", ["gfx950", pytest.param("gfx1201", marks=pytest.mark.full)])
def test_the_last_tile_beyond_2_gib_in_the_simulator(target):
    # Pages of zeros take no memory until they are written.
    ones, result = np.ones((BEYOND_2_GIB, 1), BF16), np.zeros((BEYOND_2_GIB, BEYOND_2_GIB), np.uint16)
    # Without bands of tiles or dies, the last workgroups are those of the last rows.
    schedule = one_tile(TARGETS[target], "bf16", LARGEST, group_m=1, xcds=1)
    device = ws.SimulatedDevice(target, workgroups=(-2, -1))
    ws.matmul(ones, ones.T, out=result.view(BF16), device=device, schedule=schedule)
    written = schedule["tiles"][0]["tile_n"] + 1
    assert result[-1].tolist() == [0] * (BEYOND_2_GIB - written) + [0x3F80] * written
    assert not result[[0, 1, -2]].any()


@pytest.mark.parametrize("transposed", [False, True])
def test_more_tiles_than_a_grid_has_in_y(real_place, transposed):
    ones, eye = torch.ones(VERY_TALL, 4), torch.eye(4)
    result = run(real_place, ws.matmul, *((eye, ones.T) if transposed else (ones, eye)), tile=("f32", SMALLEST))
    assert result.shape == ((4, VERY_TALL) if transposed else (VERY_TALL, 4))
    assert (result == 1).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_more_tiles_than_a_grid_has_in_y_in_the_simulator(transposed):
    ones, eye = np.ones((VERY_TALL, 4), np.float32), np.eye(4, dtype=np.float32)
    device = ws.SimulatedDevice("gfx942", workgroups=(0, -1))
    schedule = one_tile(TARGETS["gfx942"], "f32", SMALLEST, xcds=1)
    factors, shape = ((eye, ones.T), (4, VERY_TALL)) if transposed else ((ones, eye), (VERY_TALL, 4))
    result = ws.matmul(*factors, out=np.zeros(shape, np.float32), device=device, schedule=schedule)
    assert (result.take([0, -1], axis=int(transposed)) == 1).all()


def hipblaslt_factors():
    random = np.random.default_rng(0)
    return [random.integers(-3, 4, shape).astype(np.float32) for shape in ((3072, 1536), (1536, 3264))]


def test_hipblaslts_shape_takes_its_tile_and_is_right_everywhere():
    (a, b), device = hipblaslt_factors(), ws.SimulatedDevice("gfx950")
    result = ws.matmul(a.astype(BF16), b.astype(BF16), device=device)
    ((name, counters),) = device.launches
    assert (name.rpartition("_")[2], counters.workgroups) == ("256x192x64", 204)
    assert counters.main_loop_lds_bank_conflicts <= 0.05 * counters.main_loop_lds_passes
    np.testing.assert_array_equal(result.astype(np.float32), (a @ b).astype(BF16).astype(np.float32))


def test_removing_its_entry_changes_the_code():
    a, b = (each.astype(BF16) for each in hipblaslt_factors())
    device, launches = ws.SimulatedDevice("gfx950", workgroups=(0,)), []
    for schedule in (None, {"shapes": []}):
        ws.matmul(a, b, device=device, schedule=schedule)
        launches += device.launches
    (with_entry, ours), (without, general) = launches
    assert "256x192" in with_entry
    assert "256x192" not in without
    assert ours.main_loop_instructions != general.main_loop_instructions
