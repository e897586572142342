"""rocPRIM's hang on MI300: workgroups start out of order, and those that run wait for one that has no place."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import wavesmith as ws
from selecting import assert_same, signed_items
from wavesmith.sim import SimulationError

_TILES = {"threads": 64, "items_per_thread": 2}


def _select(x, seed, **numbers):
    device = ws.SimulatedDevice("gfx942", seed=seed, order="shuffled", resident=2)
    return ws.select(x, "x > 0", device=device, schedule=_TILES | numbers)


def test_block_ids_hang_and_tickets_do_not(full):
    for seed in range(100 if full else 15):
        x = signed_items(np.random.default_rng(seed), 9 * 128 - seed, 0.5)
        with pytest.raises(SimulationError) as caught:
            _select(x, seed, tile_order="block_id")
        assert caught.value.kind == "hang", seed
        assert_same(_select(x, seed), x[x > 0], seed)


def test_block_ids_are_right_when_workgroups_start_in_order():
    x = signed_items(np.random.default_rng(0), 10 * 128, 0.5)
    device = ws.SimulatedDevice("gfx942", resident=2)
    assert_same(ws.select(x, "x > 0", device=device, schedule=_TILES | {"tile_order": "block_id"}), x[x > 0])


@pytest.mark.parametrize("seed", range(5))
def test_a_status_of_two_words_is_never_read_half_written(seed):
    x = np.random.default_rng(seed).integers(-(2**63), 2**63, 30 * 128)
    device = ws.SimulatedDevice("gfx942", seed=seed, order="shuffled", resident=12)
    assert_same(ws.cumsum(x, device=device, schedule=_TILES), np.cumsum(x))


def test_the_sample_shows_both():
    sample = Path(__file__).parents[2] / "samples" / "select_hang.py"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    finished = subprocess.run([sys.executable, sample], capture_output=True, text=True, timeout=300, env=environment)
    hang, success = finished.stdout.splitlines()
    assert hang.startswith("block_id: hang:")
    assert success.endswith("equal to NumPy's")
