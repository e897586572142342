"""Seeded mixes of options, head sizes, views and lengths, beside the f64 reference."""

import random

import pytest

from attention.support import FEW, MANY, check_sizes, spec_of
from places import Place
from wavesmith.ops.attention.checks import Sizes
from wavesmith.targets import TARGETS

SCORES = [
    "score - abs(q_idx + kv_len - q_len - kv_idx) * exp2(-head - 3)",
    "where((kv_idx + batch) % 3 == 0, -inf, score)",
]
MAIN = ["cpu", *(f"sim:gfx{number}" for number in (942, 950, 1030, 1100, 1201))]


def mixed_spec(seed):
    choose = random.Random(seed).choice
    keys = {"dtype": choose(["bf16", "bf16", "f16", "f16", "f32"]), "size": choose([64, 128, choose(range(8, 257, 8))])}
    keys |= {"v_size": choose([0, 0, choose(range(8, 257, 8))])}
    keys |= {name: choose([False, True]) for name in ("causal", "window", "lse")}
    keys |= {"softcap": choose([None, None, 3.0]), "score": choose([None, None, None, *SCORES])}
    keys |= {"mask": choose(["", "", "", "bool", "f32", "bf16"]), "mask_rank": choose([1, 2, 4, 4])}
    keys |= {"sinks": choose(["", "", "f32", "bf16"])} | choose([{}, {"ends": "i32"}, {"lengths": "i64"}])
    if choose([False, False, True]):
        cache = choose(["", "f8e4m3fn", "f8e4m3fnuz", "f8e5m2"]) if keys["dtype"] != "f32" else ""
        keys |= {"page_size": choose([1, 16, 16, 48]), "cache": cache, "table": choose(["i32", "i64"])}
    return spec_of(**keys)


def check_mix(place, seed):
    """Odd seeds have few rows, so their keys are split."""
    spec, choose = mixed_spec(seed), random.Random(seed).choice
    for turn in range(3):
        group, queries = (choose([1, 4, 7]), choose([1, 1, 3])) if seed % 2 else (choose([1, 3]), choose([97, 129]))
        kv_heads, keys = choose([1, 2]), choose([1, 31, 64, 65, 257, 400] if turn else [200])
        check_sizes(place, spec, Sizes(choose([1, 3]), group * kv_heads, kv_heads, queries, keys), turn)


def _mixes():
    for number, name in enumerate(MAIN):
        for turn in range(12):
            is_sampled = turn < {"cpu": 2, "sim:gfx1030": 0}.get(name, 1)  # multiply-adds are slow to compile
            yield pytest.param(name, 13 * number + turn, marks=[pytest.mark.full] * (not is_sampled))


@pytest.mark.parametrize("name, seed", list(_mixes()))
def test_mixed_options(name, seed):
    check_mix(Place(name), seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_mixed_options_on_a_gpu(real_place, seed):
    check_mix(real_place, seed)


def _other_chips():
    others = [name for name in TARGETS if name.startswith("gfx") and f"sim:{name}" not in MAIN]
    return [pytest.param(name, marks=[pytest.mark.full] * (name != "gfx1031")) for name in others]


@pytest.mark.parametrize("chip", _other_chips())
def test_every_other_chip(chip):
    for sizes in (FEW, MANY):
        check_sizes(Place(f"sim:{chip}"), spec_of(causal=True), sizes)


@pytest.mark.full
@pytest.mark.parametrize(
    "chip, schedule",
    [
        ("gfx942", {"waves": 8, "tile_n": 128, "reads_ahead": 0, "slack": 0}),
        ("gfx950", {"direct_to_lds": False, "fragments": 2, "tile_n": 32}),
        ("gfx1201", {"waves": 2, "fragments": 2, "tile_n": 16, "few_rows": 1024, "split_tile_n": 16}),
    ],
)
def test_other_numbers(chip, schedule):
    check_sizes(Place(f"sim:{chip}"), spec_of(causal=True), MANY, schedule=schedule)
