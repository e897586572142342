"""What the machine code of each default GEMM tile must show."""

import itertools
import random
import re
from dataclasses import replace

import pytest

from building import GFX, assembly_of
from sim.llvm import assert_text_is_code
from tiles import GELU, Tile
from wavesmith.bundle.gemm import LAYOUTS
from wavesmith.schedules import Overrides, gemm_table
from wavesmith.targets import TARGETS

HIPBLASLT = (3072, 3264, 1536)
LAYER = (0, 512, 512)


def table_of(target):
    return gemm_table(TARGETS[target], Overrides())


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
    assert loop.has_matrix_instructions == (tile.target != "gfx1030")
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
