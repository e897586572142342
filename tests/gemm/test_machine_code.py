"""What the machine code of each default GEMM tile must show."""

import itertools
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import wavesmith as ws
from building import GFX, OPTIONS, assembly_of
from sim.llvm import assert_text_is_code
from tiles import GELU, Tile
from wavesmith.bundle import archive
from wavesmith.bundle.conventions.matrix import LAYOUTS
from wavesmith.cli import main
from wavesmith.codegen.emitter import Emitter
from wavesmith.codegen.tiles import tiling
from wavesmith.ops.gemm.family import FAMILY
from wavesmith.ops.gemm.spec import spec_from
from wavesmith.ops.gemm.table import table_for
from wavesmith.ops.gemm.variants import bundled_variants, general_variants
from wavesmith.schedules import Overrides
from wavesmith.sim.decode import matrix
from wavesmith.targets import TARGETS

HIPBLASLT = (3072, 3264, 1536)
LAYER = (0, 512, 512)


def table_of(target):
    return table_for(TARGETS[target], Overrides())


def default_tiles(target):
    """All have a dynamic M. N and K are open, as Python's calls have them, or fixed, as in most bundles."""
    table = table_of(target)
    for dtype, layout, epilogue in itertools.product(("f16", "bf16"), LAYOUTS, ({}, GELU)):
        entry = {"dtype": dtype, **epilogue}
        sizes = LAYER if (dtype == "f16") == bool(epilogue) else (0, 0, 0)
        for schedule in table.all_tiles(dtype, layout):
            for split_k in {1, schedule.split_k}:
                yield Tile(target, replace(schedule, split_k=split_k), layout, entry, sizes)
        for (_, n, k), schedule in table.exact(dtype, layout).items():
            yield Tile(target, schedule, layout, entry, (0, n, k))


def sampled(target):
    tiles = list(default_tiles(target))
    chosen = random.Random(target).sample(tiles, 3 if target in ("gfx942", "gfx950", "gfx1201") else 1)
    return [pytest.param(tile, id=str(tile), marks=[] if tile in chosen else pytest.mark.full) for tile in tiles]


def assert_is_clean(tile):
    tile = replace(tile)  # so that its compiled code goes when the test ends
    code = tile.code
    loop = code.main_loop
    assert loop.has_matrix_instructions == (tile.target == "cuda" or bool(TARGETS[tile.target].matrix))
    assert not code.spills
    assert not code.scratch_bytes
    assert set(loop.global_load_widths) == {16}
    assert min(loop.lds_read_widths) >= 8
    assert loop.accumulator_moves == 0
    assert "v_readfirstlane_b32" not in loop.mnemonics, "a descriptor is in vector registers"
    if tile.target == "cuda":
        assert max(store.width for store in code.stores) >= 8
        return
    counters, store_widths = tile.run()
    assert min(store_widths) >= 8
    assert counters.main_loop_lds_bank_conflicts <= 0.05 * counters.main_loop_lds_passes > 0


@pytest.mark.parametrize("tile", [each for target in (*GFX, "cuda") for each in sampled(target)])
@pytest.mark.thinned
def test_a_default_16_bit_tile(tile):
    assert_is_clean(tile)


@pytest.mark.parametrize(
    "target, layout, entry, sizes",
    [("gfx908", "nn", GELU, (0, 0, 0)), ("gfx1201", "nn", {}, (3072, 256, 64))],
    ids=["crashed LLVM", "divided in vector registers"],
)
def test_a_largest_tile_that_llvm_finds_hard(target, layout, entry, sizes):
    assert_is_clean(
        Tile(target, table_of(target).all_tiles("f16", layout)[0], layout, {"dtype": "f16", **entry}, sizes)
    )


@pytest.fixture(scope="module")
def hipblaslt():
    return Tile("gfx950", table_of("gfx950").exact("bf16", "nn")[HIPBLASLT], "nn", {"dtype": "bf16"}, HIPBLASLT)


def test_hipblaslts_loop_is_tight_and_its_loads_are_spread(hipblaslt):
    loop = hipblaslt.code.main_loop
    assert loop.mnemonics["v_mfma_f32_16x16x32_bf16"] == loop.mix["matrix"]
    assert loop.instructions_per_matrix <= 2.5
    assert (loop.mix["direct load"], loop.mix["global load"], loop.longest_load_run) == (14, 0, 1)
    assert_is_clean(replace(hipblaslt, sizes=(256, 192, 1536)))


def test_the_stored_text_is_the_shipped_code(hipblaslt):
    radeon = Tile("gfx1201", table_of("gfx1201").all_tiles("f16", "nn")[-2], "nn", {"dtype": "f16", **GELU})
    for tile in (hipblaslt, radeon):
        assert_text_is_code(
            tile.bundle.code_object(tile.bundle.manifest.modules[0], 0), assembly_of(tile.bundle), tile.target
        )


@pytest.mark.parametrize("order, expected", [("M4 R2 L", "(MMMMRRD){4}"), ("L8 R8 M16", "D{8}R{8}M{16}")])
def test_the_order_shows_in_the_main_loop(order, expected):
    schedule = replace(
        table_of("gfx950").all_tiles("bf16", "nt")[0], tile_m=128, tile_n=128, waves_m=2, waves_n=2, order=order
    )
    loop = Tile("gfx950", schedule, "nt", {"dtype": "bf16"}, LAYER).code.main_loop
    letters = "".join(letter * int(count or 1) for letter, count in re.findall(r"([MRD])(\d*)", loop.order))
    assert re.search(expected, letters * 2), loop.order


def _product(target, **numbers):
    spec = spec_from("linear", {"dtype": "f16"})
    table = table_for(TARGETS[target], Overrides().with_numbers(numbers))
    variants = general_variants(spec, TARGETS[target], table, "nt")[:1]
    return FAMILY.build("k", spec, TARGETS[target], Overrides(), OPTIONS, variants)


def test_an_order_that_did_not_take_is_an_error(monkeypatch):
    monkeypatch.setattr(Emitter, "keep_order", lambda code, is_strict=False: None)
    with pytest.raises(ws.CompileError, match="does not have the order 'M R "):
        _product("gfx950")


def test_another_matrix_instruction_is_an_error(monkeypatch):
    usual = tiling.instructions_for
    monkeypatch.setattr(tiling, "instructions_for", lambda *given: {"mfma_32x32": usual(*given)["mfma_16x16"]})
    with pytest.raises(ws.CompileError, match=r"multiplies with v_mfma_f32_16x16x16_f16, not mfma 32x32"):
        _product("gfx942", instruction="mfma_32x32", tile_m=64, tile_n=64, waves_m=2, waves_n=2)


def test_gfx90a_flushes_subnormal_factors_and_gfx942_does_not():
    a, b = np.full((16, 16), 2.0**-20, np.float16), np.ones((16, 16), np.float16)
    found = [ws.matmul(a, b, dtype="f32", device=f"sim:{chip}")[0, 0] for chip in ("gfx90a", "gfx942")]
    assert found == [0, 2.0**-16]


@pytest.mark.parametrize("error, verdict", [(1e-4, "1 ok, 0 failed"), (0.5, "0 ok, 1 failed")])
def test_verify_allows_rdna3s_inexact_sums_and_no_more(error, verdict, tmp_path, monkeypatch, capsys):
    spec, exact = spec_from("linear", {"dtype": "f16", "out_dtype": "f32", "activation": "relu"}), matrix._add
    target = TARGETS["gfx1100"]
    variants = bundled_variants(spec, target, table_for(target, Overrides().with_numbers({"tile_m": 64, "tile_n": 64})))
    (tmp_path / "k.wsb").write_bytes(archive.pack(FAMILY.build("k", spec, target, Overrides(), OPTIONS, variants[-1:])))
    monkeypatch.setattr(matrix, "_add", lambda product, *rest: exact(product - error / 8 * (product < 0), *rest))
    main(["verify", str(tmp_path / "k.wsb")])
    assert verdict in capsys.readouterr().out
