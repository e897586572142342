"""The matrix instructions' lane layouts, checked on kernels from IREE, whose own tests run on AMD GPUs."""

import re

import ml_dtypes
import numpy as np
import pytest

from sim.compiled import compile_mlir
from sim.stock_gemm import Gemm, compile_gemms, run, run_gemm
from wavesmith.isa.assembly import parse_assembly
from wavesmith.sim import Options, SimulationError


def mfma(*forms):
    """Each as the 16x16 instruction and as the 32x32 one, which has half the depth."""
    return [
        f"MFMA_{'I32' if types == 'I8' else 'F32'}_{size}x{size}x{depth * 16 // size}_{types}"
        for depth, types in forms
        for size in (16, 32)
    ]


def pairings(first, second):
    return [first, second, f"{first}_{second}", f"{second}_{first}"]


def wmma(unit, *forms):
    return [f"{unit}_{'I32' if types == 'I8' else 'F32'}_16x16x16_{types}" for types in forms]


OCP = pairings("F8E4M3FN", "F8E5M2")
INTRINSICS = {
    "gfx908": mfma((16, "F16"), (8, "BF16"), (16, "I8")),
    "gfx90a": mfma((16, "BF16")),
    "gfx942": [
        *mfma((16, "F16"), (16, "BF16"), (32, "I8")),
        "MFMA_F32_16x16x4_F32",
        *mfma(*((32, types) for types in pairings("F8E4M3FNUZ", "F8E5M2FNUZ"))),
    ],
    "gfx950": mfma((32, "F16"), (32, "BF16"), (64, "I8"), (32, OCP[2]), *((128, types) for types in OCP)),
    "gfx1100": wmma("WMMAR3", "F16", "BF16", "I8"),
    "gfx1201": wmma("WMMAR4", "F16", "BF16", "I8", *OCP),
}


def small_gemm(intrinsic):
    depth = int(re.search(r"x(\d+)_", intrinsic)[1])
    return Gemm(intrinsic, shape=(64, 128, 8 * depth), tile=(64, 64, 2 * depth))


@pytest.mark.parametrize("target, intrinsic", [(target, name) for target in INTRINSICS for name in INTRINSICS[target]])
@pytest.mark.thinned
def test_each_matrix_instruction(target, intrinsic):
    compiled = compile_gemms(map(small_gemm, INTRINSICS[target]), target)
    gemm = small_gemm(intrinsic)
    shape = re.search(r"\d+x\d+x\d+", intrinsic)[0]
    assert any(shape in line.mnemonic for line in compiled.kernel(gemm.name).instructions)
    result, _ = run_gemm(compiled, gemm, target)
    np.testing.assert_array_equal(result, gemm.expected())


DIRECT = Gemm("MFMA_F32_16x16x32_BF16", (64, 128, 1024), (64, 64, 64), transpose_b=False, direct=True)
STAGED = [DIRECT, Gemm("MFMA_I32_16x16x64_I8", transpose_b=False)]


@pytest.mark.parametrize("options", [Options(), Options(resident=1, seed=3)])
@pytest.mark.parametrize(
    "gemm, marks",
    [(STAGED[0], ["buffer_load_dwordx4 .* lds", "ds_read_b64_tr_b16"]), (STAGED[1], ["ds_read_b64_tr_b8"])],
)
def test_direct_loads_and_transposing_reads(gemm, marks, options):
    compiled = compile_gemms(STAGED, "gfx950")
    text = "\n".join(line.text for line in compiled.kernel(gemm.name).instructions)
    assert all(re.search(mark, text) for mark in marks)
    np.testing.assert_array_equal(run_gemm(compiled, gemm, "gfx950", options)[0], gemm.expected())


@pytest.mark.parametrize(
    "pattern, replacement, message",
    [
        (r"vmcnt\((\d+)\)", lambda match: f"vmcnt({int(match[1]) + 1})", "missing-wait: "),
        (r"s_barrier", "s_nop 0", "(lds-race|missing-wait): .*LDS byte"),
    ],
)
def test_a_pipeline_with_a_laxer_wait_or_no_barrier_is_caught(pattern, replacement, message):
    compiled = compile_gemms(STAGED, "gfx950")
    broken = parse_assembly(re.sub(pattern, replacement, compiled.assembly))[compiled.kernel(DIRECT.name).name]
    with pytest.raises(SimulationError, match=message):
        run_gemm(compiled, DIRECT, "gfx950", kernel=broken)


SCALED = """
!codes = tensor<128x16x32xf4E2M1FN>
!scales = tensor<128x16xf8E8M0FNU>
!pairs = tensor<128x16x16xi8>
!exponents = tensor<128x16xi8>
!sums = tensor<128x128xf32>
func.func @product(%a_bits: !pairs, %b_bits: !pairs, %a_scales_bits: !exponents, %b_scales_bits: !exponents) -> !sums {
  %a = iree_tensor_ext.bitcast %a_bits : !pairs -> !codes
  %b = iree_tensor_ext.bitcast %b_bits : !pairs -> !codes
  %a_scales = iree_tensor_ext.bitcast %a_scales_bits : !exponents -> !scales
  %b_scales = iree_tensor_ext.bitcast %b_scales_bits : !exponents -> !scales
  %zeros = arith.constant dense<0.0> : !sums
  %c = linalg.generic {
      indexing_maps = [affine_map<(m, n, k, i) -> (m, k, i)>, affine_map<(m, n, k, i) -> (n, k, i)>,
          affine_map<(m, n, k, i) -> (m, k)>, affine_map<(m, n, k, i) -> (n, k)>, affine_map<(m, n, k, i) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction", "reduction"]}
      ins(%a, %b, %a_scales, %b_scales : !codes, !codes, !scales, !scales) outs(%zeros : !sums) {
  ^bb0(%x: f4E2M1FN, %y: f4E2M1FN, %x_scale: f8E8M0FNU, %y_scale: f8E8M0FNU, %sum: f32):
    %left = arith.scaling_extf %x, %x_scale : f4E2M1FN, f8E8M0FNU to f32
    %right = arith.scaling_extf %y, %y_scale : f4E2M1FN, f8E8M0FNU to f32
    %term = arith.mulf %left, %right : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !sums
  return %c : !sums
}
func.func @widen(%a_bits: !pairs, %scales_bits: !exponents) -> tensor<128x16x32xf32> {
  %a = iree_tensor_ext.bitcast %a_bits : !pairs -> !codes
  %scales = iree_tensor_ext.bitcast %scales_bits : !exponents -> !scales
  %empty = tensor.empty() : tensor<128x16x32xf32>
  %wide = linalg.generic {
      indexing_maps = [affine_map<(m, k, i) -> (m, k, i)>, affine_map<(m, k, i) -> (m, k)>,
          affine_map<(m, k, i) -> (m, k, i)>], iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%a, %scales : !codes, !scales) outs(%empty : tensor<128x16x32xf32>) {
  ^bb0(%x: f4E2M1FN, %scale: f8E8M0FNU, %unused: f32):
    %value = arith.scaling_extf %x, %scale : f4E2M1FN, f8E8M0FNU to f32
    linalg.yield %value : f32
  } -> tensor<128x16x32xf32>
  return %wide : tensor<128x16x32xf32>
}"""


def mxfp4(seed):
    """Packed codes, their scales and their values."""
    random = np.random.default_rng(seed)
    codes, scales = random.integers(0, 16, (128, 512), np.uint8), random.integers(126, 129, (128, 16), np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * 2.0 ** (scales - 127.0).repeat(32, axis=1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales, values


@pytest.mark.parametrize("name, mnemonic", [("product", "v_mfma_scale_"), ("widen", "v_cvt_scalef32_")])
def test_mxfp4(name, mnemonic):
    compiled = compile_mlir(SCALED, "gfx950")
    kernel = compiled.kernel(name)
    assert any(line.mnemonic.startswith(mnemonic) for line in kernel.instructions)
    (a, a_scales, left), (b, b_scales, right) = mxfp4(0), mxfp4(1)
    inputs, expected = ([a, b, a_scales, b_scales], left @ right.T) if name == "product" else ([a, a_scales], left)
    result = np.zeros(expected.shape, np.float32)
    run(kernel, compiled.grids[kernel.name], "gfx950", inputs, result)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.full
def test_a_product_that_fills_a_chip():
    gemm = Gemm(DIRECT.intrinsic, (3072, 3264, 1536), (256, 192, 64), (4, 2), transpose_b=False, direct=True)
    result, counters = run_gemm(compile_gemms([gemm], "gfx950"), gemm, "gfx950")
    assert counters.workgroups == 204
    np.testing.assert_array_equal(result, gemm.expected())


ATTENTION = """
!heads = tensor<2x128x64xf16>
func.func @attention(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %scale = arith.constant 0.125 : f16
  %empty = tensor.empty() : !heads
  %result = iree_linalg_ext.attention <{indexing_maps = [
      affine_map<(h, m, d, n, e) -> (h, m, d)>, affine_map<(h, m, d, n, e) -> (h, n, d)>,
      affine_map<(h, m, d, n, e) -> (h, n, e)>, affine_map<(h, m, d, n, e) -> ()>,
      affine_map<(h, m, d, n, e) -> (h, m, e)>]}>
      ins(%q, %k, %v, %scale : !heads, !heads, !heads, f16) outs(%empty : !heads) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !heads
  return %result : !heads
}"""


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_attention_which_flushes_subnormals(target):
    compiled = compile_mlir(ATTENTION, target)
    kernel = compiled.kernel("attention")
    inputs = np.random.default_rng(0).normal(size=(3, 2, 128, 64)).astype(np.float16)
    result = np.zeros_like(inputs[0])
    run(kernel, compiled.grids[kernel.name], target, inputs, result)
    q, k, v = inputs.astype(np.float64)
    weights = np.exp(q @ k.swapaxes(1, 2) / 8)
    np.testing.assert_allclose(result, weights / weights.sum(axis=2, keepdims=True) @ v, atol=2e-3)
