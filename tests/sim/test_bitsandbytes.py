"""bitsandbytes' own ROCm kernels, built by hipcc and taken from its installed wheel."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from sim.llvm import skipping_if_unavailable
from wavesmith.bench import bitsandbytes_rocm
from wavesmith.bench.bitsandbytes_rocm import MANGLED_TYPES
from wavesmith.sim import Region, Simulator
from wavesmith.targets import TARGETS

RECORDED = np.load(Path(__file__).with_name("data") / "bitsandbytes-gpu.npz")
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# The NormalFloat levels of the QLoRA paper.
NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)

pytestmark = [
    pytest.mark.parametrize("target_name", ["gfx942", "gfx1201"]),
    pytest.mark.parametrize("dtype", DTYPES),
    pytest.mark.parametrize("block", [64, 256, 4096]),
]


find_kernel = skipping_if_unavailable()(bitsandbytes_rocm.find_kernel)
quantize_nf4 = skipping_if_unavailable()(bitsandbytes_rocm.quantize_nf4)


def codes_of(data, count):
    return np.stack([data >> 4, data & 15], axis=-1).ravel()[:count]


def output(name, array):
    return Region.of(name, array, writable=True, must_write=True)


def test_quantize_gives_the_bytes_that_a_gpu_gave(target_name, dtype, block):
    x = RECORDED["x"].astype(DTYPES[dtype])
    expected = RECORDED[f"nf4_{dtype}_{block}_data"].ravel()
    data, absmax, _ = quantize_nf4(x, block, TARGETS[target_name])

    np.testing.assert_array_equal(absmax, RECORDED[f"nf4_{dtype}_{block}_absmax"])
    differing = np.flatnonzero(codes_of(data, len(x)) != codes_of(expected, len(x)))
    scaled = x[differing].astype(np.float32) / absmax[differing // block]
    boundaries = (NF4[1:] + NF4[:-1]) / 2
    assert (np.abs(scaled[:, None] - boundaries) <= 2 * np.abs(np.spacing(boundaries))).any(axis=1).all()


def test_dequantize_scales_the_table_and_rounds_once(target_name, dtype, block):
    data = RECORDED[f"nf4_{dtype}_{block}_data"].ravel()
    # Every thread of the last tile reads a scale, also those past the end, which use it for nothing.
    absmax = np.pad(RECORDED[f"nf4_{dtype}_{block}_absmax"], (0, 1024 // block), constant_values=np.nan)
    count = len(RECORDED["x"])
    result = np.zeros(count, DTYPES[dtype])
    kernel = find_kernel(target_name, f"kDequantizeBlockwiseI{MANGLED_TYPES[dtype]}Li512ELi64ELi8ELi2E")
    regions = [Region.of("data", data), Region.of("absmax", absmax), output("result", result)]
    with Simulator(TARGETS[target_name]).call(regions) as call:
        pointers = [array.ctypes.data for array in (data, absmax, result)]
        call.launch(kernel, [-(-count // 1024)], [64], [0, *pointers, block // 2, count])

    expected = (NF4[codes_of(data, count)] * absmax.repeat(block)[:count]).astype(DTYPES[dtype])
    np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))
