"""What IREE would get wrong in a user's program, and that `verify` would notice if it did."""

import random
import re

import numpy as np
import pytest

import wavesmith as ws
from building import assembly_of
from exported import from_text, runnable
from wavesmith.bundle import archive
from wavesmith.cli import main
from wavesmith.compiler import iree
from wavesmith.compiler.build import Source
from wavesmith.compiler.dispatches.source import LeftToIree
from wavesmith.dtypes import DTYPES
from wavesmith.ops.program import reading as program
from wavesmith.ops.program import reductions
from wavesmith.ops.program.family import FAMILY
from wavesmith.schedules import Overrides
from wavesmith.targets import TARGETS

MATRICES = "affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>"


def contraction(steps, factor, total, m=70, n=50, k=72):
    """`steps` go from %a, %b and %c to %sum."""
    a, b, c = f"tensor<{m}x{k}x{factor}>", f"tensor<{k}x{n}x{factor}>", f"tensor<{m}x{n}x{total}>"
    return f"""func.func @f(%x: {a}, %y: {b}) -> {c} {{
      %zero = arith.constant {"0" if total[0] == "i" else "0.0"} : {total}
      %room = tensor.empty() : {c}
      %start = linalg.fill ins(%zero : {total}) outs(%room : {c}) -> {c}
      %r = linalg.generic {{indexing_maps = [{MATRICES}], iterator_types = ["parallel", "parallel", "reduction"]}}
          ins(%x, %y : {a}, {b}) outs(%start : {c}) {{
      ^bb0(%a: {factor}, %b: {factor}, %c: {total}):
        {chr(10).join(steps)}
        linalg.yield %sum : {total}
      }} -> {c}
      return %r : {c}
    }}"""


def bytes_product(first, second):
    steps = [f"%u = arith.{first} %a : i8 to i32", f"%v = arith.{second} %b : i8 to i32"]
    return contraction([*steps, "%p = arith.muli %u, %v : i32", "%sum = arith.addi %c, %p : i32"], "i8", "i32")


def pointwise(op, dtype="f32", operands=1):
    array, names = f"tensor<?x{dtype}>", ["%x", "%y"][:operands]
    return f"""func.func @f({", ".join(f"{name}: {array}" for name in names)}) -> {array} {{
      %r = {op} {", ".join(names)} : {array}
      return %r : {array}
    }}"""


def test_an_unsigned_factor_stays_unsigned(every_place):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (70, 72), np.int8), rng.integers(-128, 128, (72, 50), np.int8)
    found = runnable(bytes_product("extui", "extsi"), every_place)(a, b)
    assert np.array_equal(found, a.view(np.uint8).astype(np.int32) @ b)


FLOAT_STEPS = {"math.absf": np.abs, "arith.negf": np.negative, "math.floor": np.floor, "math.ceil": np.ceil}
INTEGER_STEPS = {"math.absi": np.abs, "math.ctpop": lambda x: np.bitwise_count(x.view(np.uint32)).astype(np.int32)}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "seed", [s if s in (0, 1, 2, 11) else pytest.param(s, marks=pytest.mark.full) for s in range(30)]
)
def test_every_op_in_a_contraction_counts(every_place, seed):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    factor = ("f16", "i8", "bf16", "f32")[seed % 4]
    total, table = ("i32", INTEGER_STEPS) if factor == "i8" else ("f32", FLOAT_STEPS)
    m, n, k = rng.choice([(70, 50, 72), (64, 64, 64), (128, 32, 96)])
    a, b = (values.integers(-9, 10, shape) / (1 if factor == "i8" else 2) for shape in ((m, k), (k, n)))
    a, b = (each.astype(DTYPES[factor].numpy) for each in (a, b))
    steps, odd_place = [], rng.choice("abp")

    def step(name, value, place):
        if place != odd_place and rng.random() < 0.7:
            return name, value
        op = rng.choice(list(table))
        steps.append(f"{name}1 = {op} {name} : {total}")
        return f"{name}1", table[op](value)

    def widened(name, value):
        op = rng.choice(["extsi", "extui"]) if factor == "i8" else "extf"
        if factor != total:
            steps.append(f"%{name}0 = arith.{op} %{name} : {factor} to {total}")
        wide = (value.view(np.uint8) if op == "extui" else value).astype(DTYPES[total].numpy)
        return step(f"%{name}{'0' * (factor != total)}", wide, name)

    (u, left), (v, right) = widened("a", a), widened("b", b)
    steps.append(f"%p = arith.mul{total[0]} {u}, {v} : {total}")
    p, terms = step("%p", left[:, :, None] * right, "p")
    steps.append(f"%sum = arith.add{total[0]} %c, {p} : {total}")
    found = runnable(contraction(steps, factor, total, m, n, k), every_place)(a, b)
    assert np.array_equal(found, terms.sum(axis=1)), steps


def test_an_unsigned_convolution_stays_unsigned(place):
    text = """func.func @f(%x: tensor<1x10x10x32xi8>, %w: tensor<3x3x32x32xi8>) -> tensor<1x8x8x32xi32> {
      %start = arith.constant dense<0> : tensor<1x8x8x32xi32>
      %r = linalg.generic {iterator_types = ["parallel", "parallel", "parallel", "parallel",
            "reduction", "reduction", "reduction"],
          indexing_maps = [affine_map<(n, h, w, f, i, j, c) -> (n, h + i, w + j, c)>,
            affine_map<(n, h, w, f, i, j, c) -> (i, j, c, f)>, affine_map<(n, h, w, f, i, j, c) -> (n, h, w, f)>]}
          ins(%x, %w : tensor<1x10x10x32xi8>, tensor<3x3x32x32xi8>) outs(%start : tensor<1x8x8x32xi32>) {
      ^bb0(%a: i8, %b: i8, %c: i32):
        %u = arith.extui %a : i8 to i32
        %v = arith.extsi %b : i8 to i32
        %p = arith.muli %u, %v : i32
        %sum = arith.addi %c, %p : i32
        linalg.yield %sum : i32
      } -> tensor<1x8x8x32xi32>
      return %r : tensor<1x8x8x32xi32>
    }"""
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-128, 128, shape, np.int8) for shape in ((1, 10, 10, 32), (3, 3, 32, 32)))
    windows = np.lib.stride_tricks.sliding_window_view(x.view(np.uint8).astype(np.int32), (3, 3), (1, 2))
    assert np.array_equal(runnable(text, place)(x, w), np.einsum("nhwcij,ijcf->nhwf", windows, w))


UNARY = {
    name: getattr(np, name)
    for name in ["sin", "cos", "tan", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "sqrt"]
}
UNARY |= {
    name: getattr(np, name)
    for name in ["tanh", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "trunc"]
}
UNARY |= {
    "roundeven": np.round,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
EXTREMES = np.float32([0, 1e-40, 1e-20, 0.49999997, 0.5, 1, 2, 2.5, 3, 88.5, 100, 8388609, 1e6, 1e9, 3e38, np.inf])


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f64", marks=pytest.mark.full)])
def test_functions_are_right_over_their_whole_range(place, dtype):
    array, ops = f"tensor<?x{dtype}>", [*(f"math.{name} %x" for name in UNARY), "math.powf %x, %y", "math.atan2 %x, %y"]
    x, y = (each.ravel().astype(DTYPES[dtype].numpy) for each in np.meshgrid(*[np.r_[EXTREMES, -EXTREMES]] * 2))
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        expected = [*(each(wide) for each in UNARY.values()), wide**y, np.arctan2(wide, y)]
        expected = [each.astype(x.dtype) for each in expected]
    for start in range(0, len(ops), 14):
        some = ops[start : start + 14]
        types = ", ".join([array] * len(some))
        text = f"""func.func @f(%x: {array}, %y: {array}) -> ({types}) {{
          {" ".join(f"%r{i} = {op} : {array}" for i, op in enumerate(some))}
          return {", ".join(f"%r{i}" for i in range(len(some)))} : {types}
        }}"""
        for op, found, wanted in zip(some, runnable(text, place)(x, y), expected[start:], strict=False):
            np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=3e-45, err_msg=op)


def test_functions_are_right_in_reductions_named_ops_and_constants(place):
    text = """func.func @f(%x: tensor<2x3xf32>) -> (tensor<2xf32>, tensor<2x3xf32>, tensor<2x3xf32>) {
      %zeros = arith.constant dense<0.0> : tensor<2xf32>
      %sums = linalg.reduce ins(%x : tensor<2x3xf32>) outs(%zeros : tensor<2xf32>) dimensions = [1]
        (%a: f32, %sum: f32) {
          %sine = math.sin %a : f32
          %more = arith.addf %sum, %sine : f32
          linalg.yield %more : f32
        }
      %room = tensor.empty() : tensor<2x3xf32>
      %powers = arith.constant dense<[[3.0, 0.0, 1.0], [2.0, 5.0, 4.0]]> : tensor<2x3xf32>
      %named = linalg.elementwise <powf> ins(%x, %powers : tensor<2x3xf32>, tensor<2x3xf32>)
          outs(%room : tensor<2x3xf32>) -> tensor<2x3xf32>
      %far = arith.constant dense<[[1.0e9, 2.0e9, 3.0e9], [1.0e6, 2.0e6, 3.0e6]]> : tensor<2x3xf32>
      %table = linalg.map ins(%far : tensor<2x3xf32>) outs(%room : tensor<2x3xf32>) (%a: f32, %unused: f32) {
        %cosine = math.cos %a : f32
        linalg.yield %cosine : f32
      }
      %scaled = arith.mulf %table, %x : tensor<2x3xf32>
      return %sums, %named, %scaled : tensor<2xf32>, tensor<2x3xf32>, tensor<2x3xf32>
    }"""
    x = np.float32([[-2, 0, 1e9], [-3, -2, 1e6]])
    wide, far = x.astype(np.float64), np.outer([1e9, 1e6], [1, 2, 3])
    expected = np.sin(wide).sum(axis=1), wide ** np.array([[3, 0, 1], [2, 5, 4]]), np.cos(far) * wide
    for found, wanted in zip(runnable(text, place)(x), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_square_stays_one_multiply():
    text = pointwise("math.powf", operands=2).replace(", %y: tensor<?xf32>", "").replace("?", "4096")
    text = text.replace("%r =", "%y = arith.constant dense<2.0> : tensor<4096xf32> %r =")
    assert ".f64" not in assembly_of(from_text(text, "cuda"))


def verdict(bundle, tmp_path, capsys):
    (tmp_path / "p.wsb").write_bytes(archive.pack(bundle))
    main(["verify", str(tmp_path / "p.wsb")])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "text, target, case",
    [
        (bytes_product("extui", "extsi"), "gfx942", "integers of any size"),
        (pointwise("math.powf", operands=2), "cpu", "whole powers"),
        (pointwise("math.sin"), "cpu", "large angles"),
    ],
    ids=["extui", "powf", "sin"],
)
def test_verify_finds_what_iree_gets_wrong(text, target, case, tmp_path, capsys, monkeypatch):
    assert "1 ok, 0 failed" in verdict(from_text(text, target), tmp_path, capsys)
    with monkeypatch.context() as uncorrected:
        uncorrected.setattr(program, "unusual_products", lambda functions: ())
        uncorrected.setattr(program, "unreliable_functions", lambda ops, target: ())
        faulty = from_text(text, target)
    assert re.search(f"FAILED .*: {case}: ", verdict(faulty, tmp_path, capsys))


def test_verify_skips_a_program_whose_reference_does_not_compile(tmp_path, capsys):
    text = """func.func @f(%x: tensor<37x50xf32>) -> tensor<12x24xf32> {
      %some = stablehlo.slice %x [1:36:3, 2:50:2] : (tensor<37x50xf32>) -> tensor<12x24xf32>
      %back = stablehlo.reverse %some, dims = [0, 1] : tensor<12x24xf32>
      return %back : tensor<12x24xf32>
    }"""
    assert re.match(
        "skipped .*its reference, stock IREE on the CPU", verdict(from_text(text, "gfx942"), tmp_path, capsys)
    )


def test_gfx950_gets_no_packed_fma_whose_low_lane_it_can_drop():
    """LLVM sees to it. This is to notice a release that does not."""
    steps = ["%u = math.floor %b : f32", "%p = arith.mulf %u, %a : f32", "%sum = arith.addf %c, %p : f32"]
    text = contraction(steps, "f32", "f32", 256, 256, 256)
    form = r"v_pk_fma_f32 .*op_sel:\[0,1,0\]"
    assert re.search(form, assembly_of(from_text(text, "gfx942")))
    assert not re.search(form, assembly_of(from_text(text, "gfx950")))


def test_a_compile_that_times_out_names_its_dispatch(monkeypatch):
    def refuse(dispatch):
        raise LeftToIree("the test wants it so")

    text = """func.func @f(%x: tensor<8x50257xf32>) -> tensor<8x50257xf32> {
      %room = tensor.empty() : tensor<8x50257xf32>
      %r = linalg.softmax dimension(1) ins(%x : tensor<8x50257xf32>)
          outs(%room : tensor<8x50257xf32>) -> tensor<8x50257xf32>
      return %r : tensor<8x50257xf32>
    }"""
    monkeypatch.setattr(reductions, "describe", refuse)  # IREE's own schedule never finishes this width
    with pytest.raises(ws.CompileError, match=r"did not finish in 4 s.*f_dispatch_0_softmax"):
        FAMILY.build("p", Source("p", text.encode()), TARGETS["gfx942"], Overrides(), iree.Options(4))
