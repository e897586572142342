"""Users' own linalg files."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch

import wavesmith as ws
from building import OPTIONS, ROOT, code_of
from wavesmith.compiler.build import Source
from wavesmith.compiler.iree import Options
from wavesmith.errors import CompileError
from wavesmith.ops.program.family import FAMILY
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import Overrides
from wavesmith.targets import find_target

SEVERAL = """
func.func @whole_blocks(%a: tensor<8192xf32>, %s: f32) -> tensor<8192xf32> {
  %empty = tensor.empty() : tensor<8192xf32>
  %splat = linalg.fill ins(%s : f32) outs(%empty : tensor<8192xf32>) -> tensor<8192xf32>
  %r = arith.mulf %a, %splat : tensor<8192xf32>
  return %r : tensor<8192xf32>
}
func.func @ragged(%a: tensor<5003xi8>) -> tensor<5003xi1> {
  %zero = arith.constant dense<0> : tensor<5003xi8>
  %r = arith.cmpi sgt, %a, %zero : tensor<5003xi8>
  return %r : tensor<5003xi1>
}
func.func @small(%a: tensor<3x7xf16>) -> tensor<3x7xf16> {
  %r = arith.mulf %a, %a : tensor<3x7xf16>
  return %r : tensor<3x7xf16>
}
func.func @"rows$1"(%a: tensor<?x1024xbf16>, %b: tensor<?x1024xbf16>,
                    %room: !hal.buffer {iree.abi.output = 0 : index}) -> tensor<?x1024xbf16> {
  %r = arith.addf %a, %b : tensor<?x1024xbf16>
  return %r : tensor<?x1024xbf16>
}
func.func @joined(%a: tensor<4xf64>, %b: tensor<6xf64>) -> tensor<10xf64> {
  %r = tensor.concat dim(0) %a, %b : (tensor<4xf64>, tensor<6xf64>) -> tensor<10xf64>
  return %r : tensor<10xf64>
}
"""
MY_OP = (ROOT / "samples" / "my_op.mlir").read_text()


@functools.cache
def compiled(text, target):
    return FAMILY.build("p", Source("p.mlir", text.encode()), find_target(target), Overrides(), OPTIONS)


@pytest.fixture(params=["cpu", "gfx942", "gfx1201"])
def load(request):
    device = "cpu" if request.param == "cpu" else f"sim:{request.param}"
    return lambda text: Kernels(compiled(text, request.param), device)


def test_each_dispatch_takes_our_schedule_for_its_kind():
    bundle = compiled(MY_OP, "gfx942")
    plain, reduction = bundle.manifest.modules[0].dispatches
    assert (plain.script, reduction.script, reduction.schedule["strategy"]) == (
        "elementwise.mlir",
        "program.mlir",
        "loop",
    )
    assert (code_of(bundle, plain.name).loads[0].width, code_of(bundle, plain.name).loads[0].nontemporal) == (16, True)
    assert any(load.nontemporal for load in code_of(bundle, reduction.name).loads)


@pytest.mark.parametrize("shape", [(1, 1), (67, 131), (0, 5)])
def test_a_program_runs_on_any_view(load, shape):
    x = np.arange(shape[0] * shape[1] + 1, dtype=np.float32)[1:].reshape(shape) % 13
    y = np.asfortranarray(x * 3)
    squares, sums = load(MY_OP)["p"](x, y)
    np.testing.assert_array_equal(squares, (x - y) ** 2)
    np.testing.assert_array_equal(sums, x.sum(axis=1))


def test_results_are_of_the_inputs_kind_and_go_to_out(load):
    x, out = torch.ones(3, 4), (torch.zeros(4, 3).T, torch.zeros(3))
    assert all(isinstance(result, torch.Tensor) for result in load(MY_OP)["p"](x, x))
    assert load(MY_OP)["p"](x, 3 * x, out=out) == out
    assert (out[0].unique().tolist(), out[1].tolist()) == ([4], [4, 4, 4])


def test_each_function_is_a_kernel_whatever_its_length(load):
    kernels, x = load(SEVERAL), np.arange(8192, dtype=np.float32)
    np.testing.assert_array_equal(kernels["p.whole_blocks"](x, 0.5), x / 2)
    signed = np.arange(5003).astype(np.int8)
    np.testing.assert_array_equal(kernels["p.ragged"](signed), signed > 0)
    small = x[:21].astype(np.float16).reshape(3, 7)
    np.testing.assert_array_equal(kernels["p.small"](small), small * small)
    rows = (x[: 5 * 1024] % 64).astype(ml_dtypes.bfloat16).reshape(5, 1024)
    np.testing.assert_array_equal(kernels["p.rows$1"](rows, rows), rows + rows)
    tenths = np.arange(10) / 10
    np.testing.assert_array_equal(kernels["p.joined"](tenths[:4], tenths[4:]), tenths)


def test_every_length_takes_our_schedule():
    dispatches = compiled(SEVERAL, "gfx942").manifest.modules[0].dispatches
    assert [each.script for each in dispatches if not each.name.startswith("joined")] == ["elementwise.mlir"] * 4


@pytest.mark.parametrize(
    "x, y, message",
    [
        (np.ones((4, 2), "f4"), np.ones((3, 2), "f4"), "axis 0 of input0 is 4 and axis 0 of input1 is 3"),
        (np.ones(4, "f4"), np.ones((4, 2), "f4"), r"takes shape \(n0, n1\) for input0, but got \(4,\)"),
        (np.ones((4, 2)), np.ones((4, 2), "f4"), "takes an array of f32 for input0, but got an array of f64"),
    ],
)
def test_arrays_are_checked_before_the_launch(x, y, message):
    with pytest.raises(ws.ArgumentError, match=message):
        Kernels(compiled(MY_OP, "cpu"))["p"](x, y)


def test_a_failed_compile_shows_the_offending_line():
    with pytest.raises(ws.CompileError, match=r"^p\.mlir:16:\d+: .*\n    %difference = arith.subz %a, %b : f32$"):
        compiled(MY_OP.replace("arith.subf", "arith.subz"), "gfx942")


def test_a_file_with_nothing_to_call_is_an_error():
    with pytest.raises(ws.CompileError, match="no public func"):
        compiled("module {}", "cpu")


def test_a_compile_has_a_time_limit():
    with pytest.raises(ws.CompileError, match=r"did not finish in 0\.001 s"):
        FAMILY.build("p", Source("p.mlir", MY_OP.encode()), find_target("cpu"), Overrides(), Options(timeout=0.001))


def test_a_name_that_assembly_cannot_hold_is_refused():
    source = Source("p.mlir", MY_OP.replace("@my_op", '@"my op"').encode())
    with pytest.raises(CompileError, match="name its function with"):
        FAMILY.build("p", source, find_target("gfx942"), Overrides(), OPTIONS)
