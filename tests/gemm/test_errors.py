"""Bad calls and illegal schedules are refused with their reason, before any compile."""

import re

import numpy as np
import pytest

import wavesmith as ws
from wavesmith.codegen.tiles import order
from wavesmith.compiler import iree
from wavesmith.ops.gemm.spec import spec_from

A, B = np.ones((4, 32), np.float16), np.ones((32, 8), np.float16)
BYTES = np.ones((4, 16), np.uint8)


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    monkeypatch.setattr(iree.Workspace, "run", lambda *_: pytest.fail("it reached the compiler"))


@pytest.mark.parametrize(
    "a, b, options, message",
    [
        (A, A, {}, "disagree on K (32 and 4): a is (4, 32) and b is (4, 32)"),
        (np.stack([A] * 2), np.stack([B] * 3), {}, "batch dimensions do not broadcast"),
        (A[0, 0, ...], B, {}, "a has no dimensions"),
        (2.0, B, {}, "a must be an array, not a Python float"),
        (A, B.astype("f4"), {}, "the factors are f16 and f32"),
        (A.astype("f8"), B.astype("f8"), {}, "needs both f16, bf16, f32 or i8"),
        (A, B, {"bias": np.ones(4, "f2")}, "bias has shape (4,), which does not broadcast to the result's (4, 8)"),
        (A, B, {"c": np.ones((2, 4, 8), "f2")}, "c has shape (2, 4, 8)"),
        (A, B, {"beta": 2}, "beta= multiplies c=, which was not given"),
        (A, B, {"beta": A @ B}, "beta= multiplies c=, which was not given"),
        (A, B, {"epilogue": "product * up", "operands": [A @ B]}, "operands= takes a dict by name"),
        (A, B, {"epilogue": "product * up", "operands": A @ B}, "operands= takes a dict by name"),
        (A, ws.Quantized("nf4", 64, (8, 32), "f16", np.ones((128, 1), "u1"), np.ones(4, "f4")), {}, "go to linear"),
        (A, B, {"schedule": 128}, "schedule= takes a dict of numbers or a file's path, not 128"),
        (A, B, {"activation": "gleu"}, "did you mean gelu"),
        (A, B, {"activation": "relu(product) + __import__"}, "unknown activation"),
        (A, B, {"epilogue": "product * up"}, "names 'up', which is not among its operands"),
        (A, B, {"epilogue": "product", "operands": {"up": 1.0}}, "'up' is given as an operand, but"),
        (A, B, {"epilogue": "up", "operands": {"up": 1}}, "uses 'product'"),
        (A, B, {"epilogue": "product, product"}, "one expression"),
        (A, B, {"epilogue": "product * a", "operands": {"a": 2.0}}, "'a' names a factor of matmul"),
        (A, B, {"bias": B[0], "operands": {"bias": B[0]}}, "both as an option and among the operands"),
        (A, B, {"out": np.ones((8, 4), "f2")}, "out has shape (8, 4), but the result has shape (4, 8)"),
        (A, B, {"out": np.ones((4, 8), "i4")}, "i32 would lose it"),
        (A, B, {"out": np.ones((4, 8), "f4"), "dtype": "f16"}, "dtype= is f16, but out= is an array of f32"),
        (A, A.T, {"scale_a": np.ones(4, "f4")}, "it must be one number, or (4, 1), one for each row"),
        (BYTES, BYTES.T, {"format": "mxfp4"}, "needs both scale_a and scale_b"),
        (BYTES, BYTES.T, {"format": "mxfp4", "scale_a": BYTES, "scale_b": BYTES.T}, "size(scale_a, -1) * 16 =="),
        (BYTES, BYTES.T, {"format": "mxfp4", "scale_a": 1.0, "scale_b": 1.0}, "scale_a must be an array"),
        (BYTES, BYTES.T, {"format": "mxfp4", "scale_a": BYTES[:, :1], "scale_b": BYTES.T[:1], "device": "sim:gfx942"},
         "gfx942 has no instruction for mxfp4"),
        (A.astype("float8_e4m3fn"), B.astype("float8_e4m3fn"), {"device": "sim:gfx942"}, "are f8e4m3fnuz and"),
        (np.broadcast_to(A[:1], (2**31, 32)), B, {}, "M, N and K can be at most"),
        (A, B, {"epilogue": "product + p + q + r + s + t + u", "operands": dict.fromkeys("pqrstu", A @ B)},
         "too many operands"),
    ],
)  # fmt: skip
def test_a_bad_call(a, b, options, message):
    with pytest.raises(ws.WavesmithError, match=re.escape(message)):
        ws.matmul(a, b, **options)


def test_linear_names_an_unknown_option():
    with pytest.raises(ws.ArgumentError, match="linear has no option 'activaton'; did you mean activation"):
        ws.linear(A, B.T, activaton="relu")
    with pytest.raises(ws.ArgumentError, match="no option 'up'; choose from bias, "):
        ws.linear(A, B.T, up=1.0)


def test_precompile_takes_its_target_first():
    with pytest.raises(ws.ArgumentError, match="precompile takes a target's name first"):
        ws.matmul.precompile(A, B)


@pytest.mark.parametrize(
    "chip, numbers, message",
    [
        ("gfx942", {"tile_m": 100}, "tile_m must be a multiple of 32"),
        ("gfx942", {"tile_k": 48}, "tile_k must be a power of two"),
        ("gfx950", {"tile_k": 16}, "at least the 32 that mfma_16x16 takes"),
        ("gfx942", {"tile_m": 256, "tile_n": 192, "stages": 2}, "needs 114688 bytes of LDS, and a workgroup has 65536"),
        ("gfx942", {"direct_to_lds": True}, "no 16-byte load direct to LDS"),
        ("gfx950", {"stages": 1}, "need at least 2 stages"),
        ("gfx942", {"waves_m": 8, "waves_n": 4}, "2048 threads, and the limit is 1024"),
        ("gfx1201", {"instruction": "mfma_16x16"}, "no instruction 'mfma_16x16'"),
        ("gfx1201", {"tile_m": 128, "tile_n": 128, "waves_m": 1, "waves_n": 2}, "registers, and has 256"),
        (
            "gfx942",
            {"tile_m": 16, "tile_k": 32, "waves_m": 1, "waves_n": 4},
            "256 threads cannot share 1024 bytes of A",
        ),
        ("gfx942", {"group_m": 0}, "group_m must be from 1 to 64"),
        ("gfx942", {"order": "M L | M R L"}, "One of M and R may come first"),
        ("gfx942", {"order": "M R"}, "has each of M (multiply), R (LDS read) and L (global load)"),
        ("gfx942", {"order": 'M R L" } $X'}, "it must be 'compiler', or a pattern"),
        ("gfx942", {"tile_m": "big"}, "tile_m must be a whole number"),
        ("gfx942", {"tiles": [{"tile_x": 1}]}, "unknown gemm schedule number 'tile_x' in tiles"),
        ("gfx942", {"tiles": [{"types": ["half"]}]}, "unknown type 'half' in tiles"),
        ("gfx942", {"shapes": [{"m": 4}]}, "each of shapes needs n and k"),
    ],
)
def test_an_illegal_schedule(chip, numbers, message):
    with pytest.raises(ws.SpecError, match=re.escape(message)):
        ws.matmul(A, B, schedule=numbers, device=f"sim:{chip}")


@pytest.mark.parametrize(
    "entry, message",
    [
        ({}, "'a' has no type"),
        ({"dtype": "f16", "n": 8}, "fix n and k together"),
        ({"dtype": "f16", "layouts": ["nx"]}, "unknown layout 'nx'"),
        ({"format": "mxfp4", "n": 8, "k": 40}, "k cannot be 40"),
        ({"dtype": "f16", "m": "3"}, "Expected `int`"),
    ],
)
def test_a_bad_entry(entry, message):
    with pytest.raises(ws.SpecError, match=re.escape(message)):
        spec_from("matmul", entry)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_only_amd_chips_take_nontemporal_numbers(target):
    with pytest.raises(ws.SpecError, match="nontemporal accesses are for AMD targets"):
        ws.matmul.precompile(target, A, B, schedule={"nontemporal_b": True})


def test_an_order_repeats_and_skips_what_has_run_out():
    assert order.phases("M2 R L", 2, 6, 2, 4, has_one_stage=False) == ["MMRLMMRLMM", "MMRLMMRLMM"]
    assert order.phases("M R L", 2, 3, 2, 2, has_one_stage=True) == ["MLMLMRR", "MRMRM"]
    assert order.phases("M R | M2 R L", 2, 6, 2, 4, has_one_stage=False) == ["MMRLMMRLMML", "MRMRM|MMLM"]
