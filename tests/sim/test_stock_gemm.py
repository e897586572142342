"""The matrix instructions' lane layouts, checked on kernels from IREE, whose own tests run on AMD GPUs."""

import re

import numpy as np
import pytest

from sim.stock_gemm import Gemm, compile_gemms, run_gemm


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
def test_each_matrix_instruction(target, intrinsic):
    compiled = compile_gemms(map(small_gemm, INTRINSICS[target]), target)
    gemm = small_gemm(intrinsic)
    shape = re.search(r"\d+x\d+x\d+", intrinsic)[0]
    assert any(shape in line.mnemonic for line in compiled.kernel(gemm.name).instructions)
    result, _ = run_gemm(compiled, gemm, target)
    np.testing.assert_array_equal(result, gemm.expected())
