"""MX and block-scaled fp8, against references that share nothing with the package."""

import math

import ml_dtypes
import numpy as np
import pytest

from quantize.support import TYPES, assert_same_bits, dequantize, quantize, weights

# The element type and its emax, from section 5 of the OCP Microscaling Formats specification.
MX = {
    "mxfp4": (ml_dtypes.float4_e2m1fn, 2),
    "mxfp8": (ml_dtypes.float8_e4m3fn, 8),
    "mxfp8_e5m2": (ml_dtypes.float8_e5m2, 15),
}
FP8 = {
    "fp8": (ml_dtypes.float8_e4m3fn, 448),
    "fp8_fnuz": (ml_dtypes.float8_e4m3fnuz, 240),
    "fp8_e5m2": (ml_dtypes.float8_e5m2, 57344),
    "fp8_e5m2_fnuz": (ml_dtypes.float8_e5m2fnuz, 57344),
}


def to_mx(block, element, emax):
    """Section 6.3: the scale is the largest power of two in the block over the element type's. Elements saturate."""
    largest, limit = np.abs(block).max(), float(ml_dtypes.finfo(element).max)
    scale = 2.0 ** max(math.floor(math.log2(largest)) - emax if largest else -127, -127)
    return np.float64(scale).astype(ml_dtypes.float8_e8m0fnu), (block / scale).clip(-limit, limit).astype(element)


def every_value(dtype):
    """A sweep of the normal 16-bit values, in order and then mixed; for f32, in order and then just past each tie."""
    x = np.arange(2**16, dtype=np.uint16).view(TYPES["f16" if dtype == "f16" else "bf16"])
    with np.errstate(invalid="ignore"):
        x = x[np.isfinite(x) & (np.abs(x.astype(np.float32)) >= 2.0**-126)].astype(TYPES[dtype])
    x = x[: len(x) // 1024 * 1024]
    mixed = x.reshape(-1, 1024)[:, np.random.default_rng(0).permutation(1024)]
    others = np.nextafter(x, np.float32(np.inf) * x) if dtype == "f32" else mixed.ravel()
    return np.concatenate([x, others, weights(dtype, 32, 8192)])


@pytest.mark.parametrize("dtype", ["bf16", "f32", pytest.param("f16", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", MX)
def test_mx_follows_the_specification(place, name, dtype):
    x = every_value(dtype)
    scales, elements = map(np.array, zip(*(to_mx(b, *MX[name]) for b in x.astype("f8").reshape(-1, 32)), strict=True))
    codes = elements.view(np.uint8).ravel()
    q = quantize(place, x, name)
    assert_same_bits(q.absmax, scales.view(np.uint8))
    assert_same_bits(q.data, codes[::2] | codes[1::2] << 4 if name == "mxfp4" else codes)
    values = (elements.astype("f8") * scales.astype("f8")[:, None]).ravel()
    values = np.where(np.abs(values) < 2.0**-126, values * 0, values)
    assert_same_bits(dequantize(place, q), values.astype(x.dtype))


@pytest.mark.parametrize("name", MX)
def test_an_mx_block_with_nan_or_infinity_is_all_nan(place, name):
    x = np.ones((3, 32), np.float32)
    x[0, 5], x[1, 7] = np.nan, -np.inf
    q = quantize(place, x, name)
    assert q.absmax.tolist() == [255, 255, 127 - MX[name][1]]
    assert_same_bits(dequantize(place, q), np.float32([[np.nan], [np.nan], [1]]).repeat(32, axis=1))


@pytest.mark.parametrize("name", FP8)
def test_fp8_scales_each_block_to_the_types_largest(place, name):
    element, limit = FP8[name]
    x = weights("f32", 128, 128 * 200).reshape(-1, 128)
    x[1, 0] = 1
    absmax = np.abs(x).max(axis=1, keepdims=True)
    elements = (x * (1 / absmax) * limit).clip(-limit, limit).astype(element)
    q = quantize(place, x, name)
    assert_same_bits(q.absmax, absmax.ravel())
    assert_same_bits(q.data, elements.view(np.uint8).ravel())
    np.testing.assert_allclose(dequantize(place, q), elements.astype("f8") * absmax / limit, rtol=2**-22)


@pytest.mark.parametrize("name", FP8)
def test_fp8_keeps_zeros_and_nan(place, name):
    x = np.zeros((2, 128), np.float32)
    x[1, :2] = np.nan, -3
    assert_same_bits(dequantize(place, quantize(place, x, name)), x)
