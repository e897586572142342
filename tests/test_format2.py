"""The products in a kept bundle of format 2, and a kept schedule file with a table for them."""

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
