"""Reductions and softmax as IREE schedules them by itself, with shuffles, LDS, barriers and buffers."""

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


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("target", ["gfx908", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"])
def test_result_matches_numpy(target, name):
    module = "".join(function(name, *program[:3]) for name, program in PROGRAMS.items())
    kernel = compile_mlir(module, target).kernel(name)
    dtype, length, reduction, reference = PROGRAMS[name]
    # Small integers add up exactly in any order.
    x = np.random.default_rng(0).integers(-9, 9, (ROWS, length)).astype(DTYPES[dtype])
    x[:, 77] += np.arange(ROWS, dtype=x.dtype) * 3
    expected = reference(x.astype(np.float64))
    for options in (Options(), Options(order="shuffled", resident=2)):
        result = np.zeros(expected.shape, x.dtype)
        regions = [Region.of("x", x), Region.of("result", result, writable=True, must_write=True)]
        with Simulator(TARGETS[target], options).call(regions) as call:
            call.launch(
                kernel,
                compile_mlir(module, target).grids[kernel.name],
                kernel.required_block,
                [x.ctypes.data, result.ctypes.data],
            )
        np.testing.assert_allclose(result, expected, rtol=0 if reduction else 3e-6)
