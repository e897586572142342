"""Every kind of kernel gives each row its own expert's product, however the rows are dealt out."""

import numpy as np
import pytest

from experts.support import check
from places import Place
from wavesmith.ops.experts.spec import Spec

GPT_OSS = {"interleaved": True, "limit": 7.0, "alpha": 1.702, "shift": 1.0, "biases": ["gate_up_bias", "down_bias"]}
ROWS_EACH = (0.1, 3, 20, 100)  # these reach every variant


def _cases(sample, others):
    return [*sample, *(pytest.param(*each, marks=pytest.mark.full) for each in others)]


GROUPED = _cases(
    [({"dtype": "bf16", "biases": ["bias"]}, (45, 72))],
    [
        ({"dtype": "f16", "transposed": True, "types": {"offsets": "i64"}}, (72, 64)),
        ({"dtype": "f32"}, (13, 37)),
        ({"dtype": "bf16", "format": "nf4", "nested": True}, (45, 96)),
        ({"dtype": "f16", "format": "fp8_block", "block_size": 32, "block_rows": 16}, (45, 128)),
        ({"dtype": "bf16", "format": "int4", "zeros": True, "order": True, "block_size": 32}, (7, 70)),
    ],
)
MOE = _cases(
    [({"dtype": "bf16", "format": "int4", "zeros": True, "block_size": 32, "scale_dtype": "bf16"}, (128, 96))],
    [
        ({"dtype": "bf16", "format": "mxfp4", **GPT_OSS}, (96, 96)),
        ({"dtype": "bf16", "transposed": True, **GPT_OSS}, (40, 24)),
        ({"dtype": "f16", "activation": "gelu_tanh", "types": {"ids": "i32", "weights": "f32"}}, (64, 72)),
        ({"dtype": "f32", "transposed": True, "activation": "relu"}, (13, 5)),
        ({"dtype": "f16", "format": "nvfp4", "down": {"format": "fp8_block", "block_size": 0}}, (64, 32)),
        ({"dtype": "bf16", "format": "int4", "order": True, "block_size": 32, "down": {}}, (64, 40)),
    ],
)


def check_grouped(place, entry, shape, rows_each=ROWS_EACH):
    spec, random = Spec.from_entry("grouped_linear", entry), np.random.default_rng(0)
    for each in rows_each:
        experts = 30 if each < 1 else 4
        rows = int(experts * each) + 1
        for offsets in (np.sort(random.integers(rows, size=experts)), np.where(np.arange(experts) > 1, rows, 0)):
            check(place, spec, (experts, *shape), offsets, rows)


def check_moe(place, entry, shape, rows_each=ROWS_EACH):
    spec, random = Spec.from_entry("moe", entry), np.random.default_rng(0)
    for each in rows_each:
        experts, top_k = (20, 5) if each < 1 else (3, 2)
        tokens = int(experts * each / top_k) + 1
        wild = random.choice([-1, -(2**31), experts, 2**31 - 1, *[*range(experts)] * 3], (tokens, top_k))
        for ids in (wild, np.full((tokens, top_k), experts - 1))[: 1 + (each != 100)]:
            check(place, spec, (experts, *shape), ids, tokens)


@pytest.mark.sampled
@pytest.mark.parametrize("entry, shape", GROUPED)
def test_grouped_linear(every_place, entry, shape):
    check_grouped(every_place, entry, shape)


@pytest.mark.sampled
@pytest.mark.parametrize("entry, shape", MOE)
def test_moe(every_place, entry, shape):
    check_moe(every_place, entry, shape)


@pytest.mark.full
@pytest.mark.parametrize("chip", ["gfx908", "gfx90a", "gfx1030", "gfx1151"])
def test_other_generations(chip):
    check_grouped(Place(f"sim:{chip}"), *GROUPED[0])
    check_moe(Place(f"sim:{chip}"), *MOE[0])
