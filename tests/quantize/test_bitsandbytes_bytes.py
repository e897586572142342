"""The bytes are those of bitsandbytes' GPU kernels."""

from pathlib import Path

import numpy as np
import pytest
import torch

import wavesmith as ws
from quantize.support import (
    TYPES,
    assert_same_bits,
    check_round_trip,
    dequantize,
    quantize,
    to_numpy,
    to_torch,
    weights,
)
from wavesmith.ops.quantize import tables
from wavesmith.ops.quantize.reference import unpack
from wavesmith.ops.quantize.spec import FORMATS

RECORDED = np.load(Path(__file__).parents[1] / "sim" / "data" / "bitsandbytes-gpu.npz")


@pytest.fixture(scope="module")
def functional():
    return pytest.importorskip("bitsandbytes.functional")


def assert_differs_only_at_boundaries(q, their_data, x):
    """Within 2 ulp of one, because its CUDA kernels take an approximate reciprocal. Its zeros have code 0."""
    form = q.spec.format
    differing = np.flatnonzero(unpack(q.data, form) != unpack(their_data, form))
    differing = differing[q.absmax[differing // q.block_size] > 0]
    scaled = x[differing].astype(np.float64) / q.absmax[differing // q.block_size]
    edges = tables.boundaries(form)[:-1]
    distance = np.abs((np.abs(scaled) if q.format == "fp4" else scaled)[:, None] - edges)
    assert (distance <= 2 * np.abs(np.spacing(edges))).any(axis=1).all()


@pytest.mark.parametrize("block", [64, *(pytest.param(n, marks=pytest.mark.full) for n in (256, 4096))])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["nf4", "fp4", "int8"])
def test_the_bytes_that_a_gpu_gave(place, name, dtype, block):
    x = RECORDED["x"].astype(TYPES[dtype])
    data, absmax = (RECORDED[f"{name}_{x.dtype.name}_{block}_{part}"] for part in ("data", "absmax"))
    q = quantize(place, x, name, block)
    assert_same_bits(q.absmax, absmax)
    assert q.data.size == data.size
    assert_differs_only_at_boundaries(q, data, x)


def test_the_tables_are_its_tables(functional):
    np.testing.assert_array_equal(tables.levels(FORMATS["int8"]), functional.create_dynamic_map())
    for name in ("nf4", "fp4"):
        np.testing.assert_array_equal(tables.levels(FORMATS[name]), functional.get_4bit_type(name, "cpu"))


def led_by_one(values):
    """Blocks of 32 whose scale is 1, so that each value meets the boundaries as it is."""
    rows = np.resize(values, (-(-len(values) // 31), 31))
    return np.column_stack([np.ones(len(rows)), rows]).astype(np.float32)


def around(edges):
    near = (np.abs(edges).view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).clip(0).view(np.float32).ravel()
    spread = np.concatenate([near, np.linspace(0, 1, 5000), np.geomspace(1e-9, 1, 5000)])
    return np.concatenate([spread, -spread])


@pytest.mark.parametrize("name", ["nf4", "fp4", "int8"])
def test_each_boundary_is_exact(place, name):
    check_round_trip(place, led_by_one(around(tables.boundaries(FORMATS[name])[:-1])), name, 32)


def test_known_codes(place):
    assert quantize(place, np.float32([1, -1, 0.5]), "nf4", 32).data.tobytes().hex() == "f0c7"
    assert quantize(place, np.float32([1, -1, 1e-9, -1e-9]), "fp4", 32).data.tobytes().hex() == "3b08"
    levels = tables.levels(FORMATS["int8"])
    ties = (levels[200:202] + levels[201:203]) / 2
    assert quantize(place, np.float32([1, -1, 0, *ties]), "int8", 32).data.tolist() == [255, 0, 127, 200, 202]


def test_the_dynamic_table_as_the_callers_gives_the_same_bytes(place):
    x = led_by_one(around(tables.boundaries(FORMATS["int8"])[:-1]))
    own = quantize(place, x, "int8", 32, table=tables.levels(FORMATS["int8"]))
    assert_same_bits(own.data, quantize(place, x, "int8", 32).data)


@pytest.mark.parametrize("repeats", [1, 2, 7])
def test_a_callers_table_gives_its_nearest_level(place, repeats):
    table = np.sort(np.random.default_rng(0).uniform(-1, 1, 256).astype(np.float32)).repeat(repeats)[:256]
    table[np.abs(table) < 0.1] = 0
    x = led_by_one(around(np.concatenate([table, (table[1:] + table[:-1]) / 2])).clip(-1, 1))
    _, restored = check_round_trip(place, x, "int8", 32, table=table)
    best = np.abs(x.astype(np.float64)[..., None] - table).min(axis=-1)
    np.testing.assert_allclose(np.abs(restored - x.astype(np.float64)), best, rtol=0, atol=2**-23)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ["nf4", "fp4"])
def test_its_weights_dequantize_to_its_values(functional, name, nested):
    x = to_torch(weights("bf16", 64, 300 * 64)).view(300, 64)
    data, state = functional.quantize_4bit(x, quant_type=name, compress_statistics=nested)
    nesting = (state.state2.absmax, state.offset) if nested else ()
    q = ws.Quantized(name, state.blocksize, state.shape, state.dtype, data, state.absmax, *nesting)
    assert torch.equal(ws.dequantize(q), functional.dequantize_4bit(data, state))


def test_nested_scales_stand_around_their_mean():
    x = np.random.default_rng(0).standard_normal(5000 * 64, np.float32)
    plain, nested = ws.quantize(x), ws.quantize(x, nested=True)
    np.testing.assert_allclose(nested.nested_offset, plain.absmax.mean(dtype=np.float64), rtol=2**-22)
    inner = ws.quantize(plain.absmax - nested.nested_offset, "int8", 256)
    assert_same_bits(nested.absmax, inner.data)
    assert_same_bits(nested.nested_absmax, inner.absmax)


@pytest.mark.parametrize("name, block", [("nf4", 64), ("fp4", 64), ("int8", 4096)])
def test_beside_its_kernels_on_a_gpu(real_place, name, block):
    x = weights("bf16", block, 2**20 + 1)
    q = quantize(real_place, x, name, block)
    restored = dequantize(real_place, q)
    real_place.require_gpu()
    functional, on_gpu = pytest.importorskip("bitsandbytes.functional"), real_place.put(to_torch(x))
    if name == "int8":
        data, state = functional.quantize_blockwise(on_gpu, blocksize=block)
    else:
        data, state = functional.quantize_4bit(on_gpu, blocksize=block, quant_type=name)
    assert_same_bits(q.absmax, to_numpy(state.absmax))
    assert_differs_only_at_boundaries(q, to_numpy(data), x)
    theirs = functional.dequantize_blockwise if name == "int8" else functional.dequantize_4bit
    assert_same_bits(restored, to_numpy(theirs(real_place.put(to_torch(q.data)), state)))
