"""A bundled product takes any size and view with no compiler, and each call gets the variant that fits it."""

import pytest
import torch

import wavesmith as ws
from products import assert_same, exact, factors, integers
from wavesmith.bundle.conventions.matrix import Facts, Size, best_fit
from wavesmith.cli import main
from wavesmith.compiler import iree
from wavesmith.ops.gemm.spec import spec_from
from wavesmith.ops.gemm.table import table_for
from wavesmith.ops.gemm.variants import general_variants
from wavesmith.ops.kernel_list import read_entry
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import Overrides
from wavesmith.targets import TARGETS

SCHEDULE = """
format = 1

[gfx950.gemm]
tiles = [
  { tile_m = 64, tile_n = 64 },
  { tile_m = 16, tile_n = 64, tile_k = 128, waves_m = 1, waves_n = 4, split_k = 0 },
]
shapes = [{ types = ["f16"], layout = "nt", m = 96, n = 64, k = 4096, tile_m = 96, tile_n = 32 }]
"""


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    path = tmp_path_factory.mktemp("gemm") / "schedule.toml"
    path.write_text(SCHEDULE)
    entry = {"op": "linear", "dtype": "f16", "n": 64, "k": 4096, "bias": True, "out_dtype": "f32"}
    listed = read_entry("layer", entry | {"types": {"bias": "f32"}})
    device = ws.SimulatedDevice("gfx950")
    return Kernels(listed.build(device.target, Overrides().with_file(path), iree.Options()), device)["layer"], device


def test_each_call_takes_the_first_variant_that_fits(layer, monkeypatch):
    kernel, device = layer
    monkeypatch.setattr(iree, "find_compiler", lambda: None)
    odd, strided = integers((40, 66), torch.float16)[:, 1:], integers((40, 128), torch.float16)[:, ::2]
    for (a, b), variant in (
        (factors(96, 64, 4096, torch.float16, "nt"), "nt_m96_n64_k4096_96x32x64"),
        (factors(3, 64, 4096, torch.float16, "nt"), "nt_n64_k4096_16x64x128_split"),
        (factors(30, 50, 64, torch.float16, "nt"), "nt_64x64x64"),
        ((odd, odd.T), "nt_64x64x64_unaligned"),
        ((strided, strided.T), "any_16x64x128"),
        (factors(30, 50, 64, torch.float16, "tn"), "any_16x64x128"),
    ):
        bias = integers((b.shape[1],))
        assert_same(kernel(a, b.T, bias), exact(a, b) + bias)
        assert device.launches[0][0] == variant
    x = integers((8, 8), torch.float16)
    with pytest.raises(ws.ArgumentError, match=r"takes one row for bias, but got shape \(8, 8\)"):
        kernel(x, x, x.float())
    with pytest.raises(ws.ArgumentError, match="takes an array of f16 for x, but got an array of f32"):
        kernel(x.float(), x, x[0].float())


def test_one_vmfb_holds_every_variant(tmp_path):
    (tmp_path / "k.toml").write_text('[kernels.layer]\nop = "linear"\ndtype = "i8"\n')
    assert main(["compile", str(tmp_path / "k.toml"), "-t", "gfx1201", "-o", str(tmp_path / "k.vmfb")]) == 0
    device = ws.SimulatedDevice("gfx1201")
    a, b = factors(3, 40, 8192, torch.int8, "nt")
    assert_same(ws.load(tmp_path / "k.vmfb", device)["layer"](a, b.T), exact(a, b))
    assert len(device.launches) == 2


def test_no_size_compiles_again(monkeypatch):
    ws.linear.precompile("gfx1201", *[integers((64, 64), torch.int8)] * 2)
    monkeypatch.setattr(iree.Workspace, "run", lambda *_: pytest.fail("it compiled again"))
    for m, n, k in ((1, 4096, 4096), (7, 100, 30), (5000, 3000, 64)):
        ws.linear.precompile("gfx1201", torch.empty(m, k, dtype=torch.int8), torch.empty(n, k, dtype=torch.int8))


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1100", "gfx1201", "cuda"])
def test_general_tiles_are_chosen_to_fill_the_chip(chip):
    target = TARGETS[chip]
    variants = general_variants(spec_from("linear", {"dtype": "bf16"}), target, table_for(target, Overrides()), "nt")
    tiles = [variant.facts for variant in variants]

    def chosen(*size) -> Facts:
        return tiles[best_fit(tiles, Size(*size), target.compute_units)]

    assert chosen(16384, 16384, 4096) == tiles[0]
    assert chosen(1, 16384, 4096).tile_m == 16
    assert chosen(64, 64, 2**16).work(Size(64, 64, 2**16), target.compute_units)["workgroups"] >= 64
    assert chosen(64, 64, 64).split_k == 1


def test_an_operand_that_the_compiler_folds_away_is_named_as_the_cause():
    with pytest.raises(ws.SpecError, match="does not depend on one of its operands"):
        ws.matmul(
            *factors(20, 16, 32, torch.int8),
            epilogue="product + 0 * step",
            operands={"step": torch.ones(16, dtype=torch.int32)},
        )
