"""Reductions and softmax as IREE schedules them by itself, with shuffles, LDS, barriers and buffers."""

import ml_dtypes
import numpy as np
import pytest

from sim.compiled import compile_mlir
from wavesmith.sim import Options, Region, Simulator
from wavesmith.targets import TARGETS

ROWS = 6
DTYPES = {"f32": np.float32, "f16": np.float16, "i32": np.int32}


def softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


# Name: type, row length, the linalg op or its reduction's body and first value, and the reference.
PROGRAMS = {
    "sum_f32": ("f32", 4096, ("arith.addf", "0.0"), lambda x: x.sum(axis=1)),
    "sum_i32": ("i32", 1000, ("arith.addi", "0"), lambda x: x.sum(axis=1)),
    "max_f16": ("f16", 2048, ("arith.maxnumf", "-100.0"), lambda x: x.max(axis=1)),
    "softmax_f32": ("f32", 4096, None, softmax),
    "softmax_ragged": ("f32", 333, None, softmax),
}


def function(name, dtype, length, reduction):
    source = f"tensor<{ROWS}x{length}x{dtype}>"
    if reduction:
        result = f"tensor<{ROWS}x{dtype}>"
        body = f"""%first = arith.constant dense<{reduction[1]}> : {result}
            %r = linalg.reduce {{ {reduction[0]} }} ins(%x : {source}) outs(%first : {result}) dimensions = [1]"""
    else:
        result = source
        body = f"""%empty = tensor.empty() : {result}
            %r = linalg.softmax dimension(1) ins(%x : {source}) outs(%empty : {result}) -> {result}"""
    return f"func.func @{name}(%x: {source}) -> {result} {{\n{body}\nreturn %r : {result}\n}}\n"


def run(compiled, name, target, x, shape, options=None):
    kernel = compiled.kernel(name)
    result = np.zeros(shape, x.dtype)
    regions = [Region.of("x", x), Region.of("result", result, writable=True, must_write=True)]
    with Simulator(TARGETS[target], options or Options()).call(regions) as call:
        call.launch(kernel, compiled.grids[kernel.name], kernel.required_block, [x.ctypes.data, result.ctypes.data])
    return result


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("target", ["gfx908", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"])
@pytest.mark.thinned
def test_result_matches_numpy(target, name):
    module = "".join(function(name, *program[:3]) for name, program in PROGRAMS.items())
    compiled = compile_mlir(module, target)
    dtype, length, reduction, reference = PROGRAMS[name]
    # Small integers add up exactly in any order.
    x = np.random.default_rng(0).integers(-9, 9, (ROWS, length)).astype(DTYPES[dtype])
    x[:, 77] += np.arange(ROWS, dtype=x.dtype) * 3
    expected = reference(x.astype(np.float64))
    for options in (Options(), Options(order="shuffled", resident=2)):
        result = run(compiled, name, target, x, expected.shape, options)
        np.testing.assert_allclose(result, expected, rtol=0 if reduction else 3e-6)


@pytest.mark.parametrize(
    "target, name, dtype",
    [
        ("gfx942", "f8E4M3FNUZ", ml_dtypes.float8_e4m3fnuz),
        ("gfx950", "f8E5M2", ml_dtypes.float8_e5m2),
        ("gfx1201", "f8E4M3FN", ml_dtypes.float8_e4m3fn),
    ],
)
def test_every_fp8_value_is_widened_and_rounded(target, name, dtype):
    compiled = compile_mlir(
        f"""func.func @shrink(%x: tensor<4096x{name}>) -> tensor<4096x{name}> {{
          %factor = arith.constant dense<0.3> : tensor<4096xf32>
          %wide = arith.extf %x : tensor<4096x{name}> to tensor<4096xf32>
          %scaled = arith.mulf %wide, %factor : tensor<4096xf32>
          %r = arith.truncf %scaled : tensor<4096xf32> to tensor<4096x{name}>
          return %r : tensor<4096x{name}>
        }}""",
        target,
    )
    x = np.arange(4096).astype(np.uint8).view(dtype)
    result = run(compiled, "shrink", target, x, x.shape)
    expected = (x.astype(np.float32) * np.float32(0.3)).astype(dtype)
    np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))
