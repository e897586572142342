"""A bad call or schedule is refused with its cause, before any compile."""

from dataclasses import replace

import numpy as np
import pytest

import wavesmith as ws
from quantized_linear.support import quantized
from wavesmith.compiler import iree
from wavesmith.ops.quantized_linear.spec import Spec

X, Q = np.ones((3, 64), np.float16), quantized(np.ones((6, 64)))
SHARED = {"from": 0, "tile_m": 32, "tile_n": 64, "waves_n": 2, "waves_k": 2}
TILE = {"from": 0, "tile_m": 64, "tile_n": 64, "tile_k": 64, "waves_m": 2, "waves_n": 2, "stages": 1}


@pytest.fixture(autouse=True)
def no_compiles(monkeypatch):
    monkeypatch.setattr(iree.Workspace, "run", lambda *_: pytest.fail("it compiled"))


@pytest.mark.parametrize(
    "x, q, options, message",
    [
        (X[:, :32], Q, {}, r"disagree on K \(32 and 64\)"),
        (X.astype("f8"), Q, {}, "x must be f32, f16 or bf16, not f64"),
        (2.0, Q, {}, "x must be an array"),
        (np.ones((), "f4"), Q, {}, "x has no dimensions"),
        (X, replace(Q, shape=(2, 3, 64)), {}, r"a matrix of N by K, and these have shape \(2, 3, 64\)"),
        (X, replace(Q, table=np.ones(256, "f4"), format="int8"), {}, "weights with a table of their own"),
        (X, replace(Q, absmax=Q.absmax[:5]), {}, "takes 6 elements for absmax"),
        (X, replace(Q, data=Q.data[::-1]), {}, "needs data to be contiguous, but .* strides"),
        (X, Q, {"bias": np.ones(5, "f4")}, "does not broadcast"),
        (X, Q, {"activation": "gleu"}, "unknown activation"),
        (X, Q, {"epilogue": "product + n", "operands": {"n": 1}}, "has 'n' already"),
        (X, Q, {"out": np.ones((3, 5), "f2")}, r"the result has shape \(3, 6\)"),
        (X, Q, {"out": np.ones((3, 6), "f2"), "dtype": "f32"}, "dtype= is f32, but out= is an array of f16"),
        (X, Q, {"out": np.ones((3, 6), "i4")}, "would lose it"),
        (X, Q, {"format": "mxfp4"}, "format= is for plain arrays"),
        (X, Q, {"baias": 1}, "no option 'baias'"),
    ],
)
def test_a_bad_call(x, q, options, message):
    with pytest.raises(ws.WavesmithError, match=message):
        ws.linear(x, q, **options)


def test_k_past_the_limit():
    k = 2**22 + 64
    q = ws.Quantized("nf4", 64, (1, k), "f32", np.zeros(k // 2, np.uint8), np.zeros(k // 64, np.float32))
    with pytest.raises(ws.ArgumentError, match="<= 4194304, but x has shape"):
        ws.linear(np.zeros(k, np.float32), q)


@pytest.mark.parametrize(
    "target, schedule, message",
    [
        ("gfx942", {"waves": 3}, "waves = 3 must be a power of two from 1 to 16"),
        ("gfx942", {"table_copies": 64}, "bytes of LDS, and gfx942 has 65536"),
        ("gfx942", {"tiles": []}, "at least one entry"),
        ("gfx942", {"tiles": [TILE | {"tile_m": "64"}]}, "whole numbers"),
        ("gfx942", {"tiles": [TILE, TILE]}, "two entries of tiles"),
        ("gfx942", {"tiles": [TILE | {"tile_m": 48}]}, "tile_m must be a multiple of 32"),
        ("gfx942", {"shared_x": [{"from": 0}]}, "whole numbers for from, tile_m, tile_n, waves_n, waves_k"),
        ("gfx942", {"shared_x": [SHARED | {"tile_m": 48}]}, "needs powers of two"),
        ("gfx942", {"shared_x": [SHARED | {"waves_k": 8}]}, "bytes of LDS"),
        ("gfx1100", {"shared_x": [SHARED | {"waves_k": 1}]}, "too little of x"),
        ("gfx942", {"fragment": 1}, "unknown quantized_linear schedule number"),
        ("cpu", {"task_depth": 4096}, "a task needs"),
        ("cpu", {"task_rows": 100}, "must be a multiple of register_rows"),
    ],
)
def test_an_illegal_schedule(target, schedule, message):
    with pytest.raises(ws.SpecError, match=message):
        ws.linear.precompile(target, X, Q, schedule=schedule)


@pytest.mark.parametrize(
    "entry, message",
    [
        ({"format": "mxfp4", "zeros": True}, "mxfp4 has no zeros"),
        ({"block_size": 48}, "power of two"),
        ({"k": 0}, "at least 1"),
        ({"epilogue": "product + a + b + d + e + f"}, "too many operands"),
    ],
)
def test_a_bad_entry(entry, message):
    with pytest.raises(ws.SpecError, match=message):
        Spec.from_entry({"format": "nf4", "dtype": "bf16", **entry})
