"""The formats whose blocks follow a matrix's rows give the reference's bits."""

import numpy as np
import pytest

import wavesmith as ws
from quantize.support import TYPES, assert_same_bits, dequantize, quantize
from quantized_linear.support import held
from wavesmith.dtypes import DTYPES
from wavesmith.ops.weights import reference
from wavesmith.ops.weights.samples import sample_weights
from wavesmith.ops.weights.schemes import Scheme, scheme_of

FULL = pytest.mark.full


@pytest.mark.sampled
@pytest.mark.parametrize(
    "format, block, dtype, shape",
    [
        ("int4", 96, "bf16", (2, 7, 200)),
        ("fp8_block", None, "f16", (133, 141)),
        pytest.param("int4", 0, "f32", (7, 4102), marks=FULL),
        pytest.param("int4", 1024, "f16", (7, 2048), marks=FULL),
        pytest.param("fp8_block", 0, "bf16", (3, 7, 520), marks=FULL),
    ],
)
def test_there_and_back(every_place, format, block, dtype, shape):
    random = np.random.default_rng(0)
    x = (random.standard_normal(shape) * 10.0 ** random.integers(-3, 3, (shape[-2], 1))).astype(TYPES[dtype])
    q = quantize(every_place, x, format, block)
    assert np.linalg.norm(dequantize(every_place, q).astype(float) - x) < (
        0.2 if format == "int4" else 0.04
    ) * np.linalg.norm(x.astype(float))
    x[..., 1, :], x[..., 2, -1], x[..., 3, 0], x[..., 4, :] = 0, np.nan, -np.inf, 1e-39
    q = quantize(every_place, x, format, block)
    for name, wanted in reference.quantize(x, q.layout).items():
        assert_same_bits(q.arrays[name], wanted)
    assert_same_bits(dequantize(every_place, q), reference.dequantize(q.arrays, shape, q.layout, DTYPES[dtype]))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "keys, k",
    [
        ({"format": "int4", "block_size": 32, "zeros": True, "order": True, "scale_dtype": "f16"}, 70),
        pytest.param({"format": "nvfp4"}, 48, marks=FULL),
        pytest.param({"format": "fp8_block", "block_rows": 2, "block_size": 32}, 96, marks=FULL),
    ],
)
def test_every_code_dequantizes(every_place, keys, k):
    scheme, shape, random = scheme_of(Scheme(**keys)), (3, 5, k), np.random.default_rng(0)
    parts = sample_weights(scheme, shape, random)
    parts["data"][...] = np.arange(parts["data"].size).reshape(parts["data"].shape) % 256
    parts["absmax"][...] = random.uniform(0.01, 126, parts["absmax"].shape)
    assert_same_bits(
        dequantize(every_place, held(scheme, shape, parts, "bf16")),
        reference.dequantize(parts, shape, scheme, DTYPES["bf16"]),
    )


@pytest.mark.parametrize(
    "shape, format, options, message",
    [
        ((64,), "int4", {}, r"takes shape \(n, k\) for x"),
        ((2, 63), "int4", {}, "k % 2"),
        ((2, 64), "int4", {"block_size": 48}, "a multiple of 32, or 0"),
        ((2, 64), "int4", {"nested": True}, "int4 has no nested"),
        ((2, 64), "nf4", {"block_rows": 2}, "only fp8_block has it"),
        ((2, 64), "nvfp4", {}, "reads nvfp4"),
    ],
)
def test_a_bad_call(shape, format, options, message):
    with pytest.raises(ws.WavesmithError, match=message):
        ws.quantize(np.ones(shape, "f4"), format, **options)
