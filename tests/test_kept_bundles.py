"""Kept bundles of formats 2 and 3, and a kept schedule file with a table for products."""

import subprocess
import sys

import numpy as np
import pytest

import wavesmith as ws
from building import ROOT
from wavesmith.ops.gemm.table import table_for
from wavesmith.schedules import Overrides
from wavesmith.targets import find_target

KEPT = ROOT / "tests" / "data" / "format2"


def small_integers(*shape):
    return np.random.default_rng(0).integers(-1, 2, shape).astype("bfloat16")


@pytest.mark.parametrize("m, n, k, launches", [(64, 64, 128, 1), (3, 40, 4096, 2)], ids=["exact shape", "split K"])
def test_a_kept_product_runs(m, n, k, launches):
    device, x, w, bias = ws.SimulatedDevice("gfx950"), small_integers(m, k), small_integers(n, k), small_integers(n)
    result = ws.load(KEPT / "kernels.wsb", device)["product"](x, w, bias=bias)
    np.testing.assert_array_equal(result, (x.astype("f4") @ w.astype("f4").T + bias).astype("bfloat16"))
    assert len(device.launches) == launches


def test_a_kept_quantized_layer_runs():
    x, w = small_integers(2, 128), small_integers(64, 128)
    codes = np.array([0, 7, 15], "u1")[w.astype(int) + 1].reshape(-1, 2)  # NF4's -1, 0 and 1
    data, absmax = codes[:, 0] << 4 | codes[:, 1], np.ones(128, "f4")
    result = ws.load(KEPT / "kernels.wsb", "sim:gfx950")["quantized"](x, data, absmax, n=64)
    np.testing.assert_array_equal(result, (x.astype("f4") @ w.astype("f4").T).astype("bfloat16"))


def test_a_kept_schedule_file_gives_its_tiles_and_shapes():
    table = table_for(find_target("gfx950"), Overrides().with_file(KEPT / "schedule.toml"))
    assert [(each.tile_m, each.split_k, each.group_m) for each in table.general("bf16", "nt")] == [(16, 0, 4)]
    assert {sizes: each.tile_m for sizes, each in table.exact("bf16", "nt").items()} == {(64, 64, 128): 64}


@pytest.mark.parametrize(
    "file, kernels", [("format2/families.wsb", "scaled split joined places restored"), ("format3/kernels.wsb", "")]
)
def test_a_kept_bundle_verifies(file, kernels):
    command = [sys.executable, "-m", "wavesmith", "verify", KEPT.parent / file, *kernels.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.endswith(" 0 failed, 0 skipped\n"), done.stdout + done.stderr


def test_a_kept_nested_quantizer_runs():
    """Its machine code has another code for a scale that equals the mean, so `verify` would rightly fail it."""
    x = np.random.default_rng(0).standard_normal(20_000, np.float32)
    kept = ws.load(KEPT / "families.wsb", "sim:gfx942")["nested"](x)
    today = ws.quantize(x, "nf4", nested=True)
    np.testing.assert_array_equal(kept[0], today.data)
    np.testing.assert_array_equal(kept[1], today.absmax)
