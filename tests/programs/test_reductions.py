"""Reductions in users' programs take the row-wise family's kernels."""

import numpy as np
import pytest

from exported import POOLING, compiled, dispatches, from_text, loaded, runnable, verify, widest
from wavesmith.runtime.loading import Kernels

SOFTMAX = """!rows = tensor<?x{width}xbf16>
func.func @f(%x: !rows) -> !rows {{
  %y = linalg.softmax dimension(1) ins(%x : !rows) outs(%x : !rows) -> !rows
  return %y : !rows
}}"""
# What it adds to is no identity, and an f16 total would lose all the ones after 2,048.
ALONG = """!x = tensor<{shape}xf16>
!y = tensor<{kept}xf16>
func.func @f(%x: !x, %start: !y) -> !y {{
  %y = linalg.reduce {{ arith.{op} }} ins(%x : !x) outs(%start : !y) dimensions = {axes}
  return %y : !y
}}"""


def softmax_of(x):
    powers = np.exp(x.astype("f8") - x.astype("f8").max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


@pytest.mark.parametrize("width, called", [(4097, [4097]), (50257, [50257]), ("?", [1, 7, 300, 2000, 8199, 9000])])
def test_a_softmax_of_any_width(place, width, called):
    kernel = runnable(SOFTMAX.format(width=width), place)
    for x in (np.random.default_rng(0).normal(0, 3, (3, each)).astype("bfloat16") for each in called):
        x[1, : x.shape[1] // 2] = -np.inf
        np.testing.assert_allclose(kernel(x).astype("f8"), softmax_of(x), rtol=2**-7)


@pytest.mark.parametrize("target", ["gfx1201", "cuda"])
@pytest.mark.parametrize("width", [2880, pytest.param(50257, marks=pytest.mark.full), "?"])
def test_it_moves_sixteen_bytes_at_a_time(target, width):
    ((dispatch, code),) = dispatches(from_text(SOFTMAX.format(width=width), target))
    assert (dispatch.script, widest(code.loads), widest(code.stores)) == ("program.mlir", 16, 16)


@pytest.mark.parametrize(
    "shape, axes, op", [((3, 5, 1000), [1, 2], "addf"), ((3000, 24), [0], "addf"), ((2, 70, 3), [1], "maximumf")]
)
def test_any_axes(place, shape, axes, op):
    kept = [size for axis, size in enumerate(shape) if axis not in axes]
    text = ALONG.format(shape="x".join(map(str, shape)), kept="x".join(map(str, kept)), axes=axes, op=op)
    x, start = np.random.default_rng(0).integers(0, 4, shape).astype("f2"), np.full(kept, 2.5, "f2")
    expected = x.sum(tuple(axes), "f4") + start if op == "addf" else np.maximum(x.max(tuple(axes)), start)
    np.testing.assert_allclose(runnable(text, place)(x, start), expected, rtol=2**-10)


@pytest.mark.parametrize("name", ["add_rmsnorm_dyn", "softmax_static"])
def test_exported_norms(name):
    assert verify(compiled(name)) and dispatches(compiled(name))[-1][0].schedule["strategy"] == "registers"


def test_pooling_keeps_irees_schedule_and_says_why():
    ((dispatch, _),) = dispatches(from_text(POOLING, "gfx942"))
    assert (dispatch.script, dispatch.reason) == ("", "it reduces over windows")


def test_an_unsigned_type_of_stablehlo_stays_unsigned():
    (kernel,) = compiled("hlo").manifest.kernels
    assert (kernel.inputs[-1].dtype, kernel.outputs[-1].dtype) == ("u8", "u8") and verify(compiled("hlo"))


def test_an_unsigned_result_of_the_torch_dialect_stays_unsigned_on_the_cpu():
    _, result = loaded("u8", "cpu")(np.full((2, 300), 100, "u1"))
    assert result.dtype == np.uint8


@pytest.mark.parametrize("op", ["maximumf", "minimumf"])
def test_a_maximum_keeps_nan(place, op):
    x = np.float16([[np.nan, 1, 2], [3, 1, 2], [3, 1, 2]])
    text = ALONG.format(shape="3x3", kept="3", axes=[1], op=op)
    assert np.isnan(runnable(text, place)(x, np.float16([2, 2, np.nan]))).tolist() == [True, False, True]
    text = f"func.func @f(%x: !t, %y: !t) -> !t {{\n%z = arith.{op} %x, %y : !t\nreturn %z : !t }}"
    both = runnable("!t = tensor<3xf16>\n" + text, place)(x[0].copy(), x[0, ::-1].copy())
    assert np.isnan(both).tolist() == [True, False, True]


def test_pooling_keeps_nan():
    x = np.ones((2, 66, 4), "f4")
    x[0, 5] = np.nan
    assert (
        np.isnan(
            Kernels(from_text(POOLING, "gfx942"), "sim:gfx942")["p"](x, x[0, 0, :3], np.zeros((2, 64, 4), "f4"))
        ).sum()
        == 12
    )
