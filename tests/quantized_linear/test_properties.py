"""Every kind of kernel gives the product with the dequantized weights, at awkward sizes."""

from dataclasses import replace

import numpy as np
import pytest

import wavesmith as ws
from places import Place
from quantize.support import TYPES
from quantized_linear.support import check_exact, check_real_weights
from wavesmith.ops.quantized_linear.spec import Spec
from wavesmith.targets import TARGETS

# With few columns, these reach each kernel for few rows, several passes, those that share x, and the tiles.
ROWS = (1, 3, 5, 8, 9, 16, 17, 40, 170, 555, 4100)


def spec_of(format, nested, block, dtype, **entry):
    return Spec.from_entry({"format": format, "nested": nested, "block_size": block, "dtype": dtype, **entry})


def check_sizes(place, spec, k_multiple, columns=(1, 7, 16, 45, 131), rows=ROWS, **options):
    """K is an odd number of `k_multiple`, so blocks and steps end inside rows wherever they can."""
    random = np.random.default_rng(k_multiple)
    for m in rows:
        n, k = (
            int(random.choice(columns)),
            k_multiple * int(random.choice([1, 3, 5][: 2 if m > 1000 else 3] if m > 40 else [1, 3, 19, 37])),
        )
        check_exact(place, spec, (m, k), n, random, **options)
    for m in (1, 16, rows[-2]):
        check_exact(place, spec, (m, 3 * k_multiple), columns[-1], random, every_level=True, **options)
        check_real_weights(place, spec, m, columns[-1], k_multiple * (5 if k_multiple > 1 else 201), random, **options)


def _cases():
    sample = [
        ("nf4", True, 64, "bf16", 128),
        ("fp4", False, 32, "f16", 32),
        ("fp4", True, 4096, "f32", 64),
        ("nf4", True, 32, "bf16", 1),
    ]
    yield from sample
    for i, (block, k_multiple) in enumerate([(32, 128), (64, 32), (64, 64), (256, 128), (64, 1), (1024, 1)]):
        for j, dtype in enumerate(("bf16", "f16", "f32")):
            yield pytest.param(
                ("nf4", "fp4")[(i + j) % 2], j != i % 3, block, dtype, k_multiple, marks=pytest.mark.full
            )


@pytest.mark.sampled
@pytest.mark.parametrize("format, nested, block, dtype, k_multiple", list(_cases()))
def test_formats_types_and_sizes(every_place, format, nested, block, dtype, k_multiple):
    check_sizes(every_place, spec_of(format, nested, block, dtype), k_multiple)


def _published():
    int4 = {"format": "int4", "scale_dtype": "f16"}
    yield int4 | {"zeros": True, "order": True, "block_size": 96}, "bf16", 32
    yield {"format": "fp8_block", "quantizes_x": True}, "bf16", 128
    yield {"format": "nvfp4"}, "f16", 64
    for each in (
        (int4, "f16", 128),
        (int4 | {"zeros": True, "block_size": 32}, "f16", 128),
        (int4 | {"zeros": True, "block_size": 0}, "f32", 2),
        ({"format": "nvfp4"}, "bf16", 32),
        ({"format": "mxfp4"}, "bf16", 128),
        ({"format": "mxfp4"}, "f16", 64),
        (int4 | {"scale_dtype": "bf16"}, "bf16", 128),
        ({"format": "mxfp4", "quantizes_x": True}, "bf16", 128),
        ({"format": "mxfp4"}, "f16", 1),
        ({"format": "mxfp8", "quantizes_x": True}, "f16", 128),
        ({"format": "fp8_block", "block_size": 0, "quantizes_x": True}, "f16", 128),
        ({"format": "fp8_block", "block_size": 32, "block_rows": 5}, "bf16", 32),
        ({"format": "fp8_block"}, "f32", 1),
        ({"format": "int8", "block_size": 64}, "f32", 64),
    ):
        yield pytest.param(*each, marks=pytest.mark.full)


@pytest.mark.sampled
@pytest.mark.parametrize("keys, dtype, k_multiple", list(_published()))
def test_published_formats(every_place, keys, dtype, k_multiple, full):
    spec, random = Spec.from_entry({**keys, "dtype": dtype, "bias": True}), np.random.default_rng(0)
    sizes = (1, 45, 19), (3, 131, 3), (9, 17, 5), (16, 140, 1), (40, 33, 3), (170, 70, 5), (555, 131, 3), (8200, 7, 1)
    for m, n, steps in (*sizes, *[(100, 45, 11), (1500, 131, 3)] * full):
        check_exact(every_place, spec, (m, steps * k_multiple), n, random)
    for m in (1, 16, 170, 555, *[4100] * full):
        check_exact(every_place, spec, (m, 3 * k_multiple), 45, random, every_level=True)


@pytest.mark.parametrize("chip", ["gfx942", pytest.param("gfx1201", marks=pytest.mark.full)])
def test_many_rows_take_the_fp8_instruction_with_every_ocp_code(chip):
    random, device = np.random.default_rng(0), ws.SimulatedDevice(chip)
    q = replace(ws.quantize(random.standard_normal((130, 256)).astype("f4"), "fp8_block"), quantizes_x=True)
    q.data[0], q.data[1, :200], q.data[2, 5] = np.where(np.arange(256) % 128 == 127, 0, np.arange(256)), 0x80, 0xFF
    x, bias = random.standard_normal((555, 256)).astype(TYPES["bf16"]), np.zeros(130, TYPES["bf16"])
    found, wanted = ws.linear(x, q, bias, device=device).astype(float), x.astype(float) @ ws.dequantize(q).T
    assert [name for name, _ in device.launches] == ["quantize_x", "narrow_tiles_64x64"]
    assert np.array_equal(np.isnan(found), np.isnan(wanted))
    assert np.nanmax(np.linalg.norm(found - wanted, axis=0) / np.linalg.norm(wanted, axis=0)) < 0.04


@pytest.mark.full
def test_a_wide_layer_takes_several_fragments_a_wave(every_place):
    spec, random = spec_of("nf4", True, 64, "bf16"), np.random.default_rng(0)
    for m, k in ((1, 640), (7, 128), (21, 128)):
        check_exact(every_place, spec, (m, k), 8203, random)


def _other_chips():
    """The default sample has the one with no matrix instruction."""
    for chip, target in TARGETS.items():
        if target.driver == "hip" and chip not in ("gfx942", "gfx950", "gfx1100", "gfx1201"):
            yield pytest.param(chip, marks=() if chip == "gfx1030" else pytest.mark.full)


@pytest.mark.parametrize("chip", list(_other_chips()))
def test_every_other_chip(chip):
    check_sizes(Place(f"sim:{chip}"), spec_of("nf4", True, 64, "bf16"), 64, columns=(45,), rows=(1, 16, 555, 2100))


@pytest.mark.sampled
@pytest.mark.parametrize("k", [192, pytest.param(77, marks=pytest.mark.full)])
def test_an_epilogue_with_every_kind_of_operand(every_place, k, full):
    entry = {
        "bias": True,
        "activation": "gelu",
        "epilogue": "product * up + gate * shift",
        "scalars": {"alpha": "float", "shift": "int"},
        "types": {"bias": "f32", "gate": "i8"},
        "broadcast": {"gate": "column"},
        "out_dtype": "f32",
    }
    spec, random = spec_of("nf4", False, 64, "f16", **entry), np.random.default_rng(0)
    for rows in ((2,), (3, 5), (2, 300), (4100,))[: None if full else 3]:
        check_exact(every_place, spec, (*rows, k), 13, random)


def _shared(*numbers):
    return dict(zip(("from", "tile_m", "tile_n", "waves_n", "waves_k"), numbers, strict=True))


@pytest.mark.full
@pytest.mark.parametrize(
    "chip, schedule",
    [
        ("gfx942", {"few_rows": 32, "table_copies": 4, "waves": 16, "nontemporal_loads": True}),
        ("gfx950", {"light_rows": 2, "shared_x": [_shared(0, 16, 32, 1, 4), _shared(2**17, 128, 128, 4, 1)]}),
        ("gfx1100", {"shared_x": [_shared(0, 32, 32, 2, 2), _shared(2**17, 64, 64, 4, 2)]}),
        ("gfx1201", {"few_rows": 32, "table_copies": 8, "waves": 1, "order": "compiler"}),
    ],
)
def test_other_numbers_give_the_same_result(chip, schedule):
    check_sizes(Place(f"sim:{chip}"), spec_of("nf4", True, 64, "bf16"), 64, schedule=schedule)
