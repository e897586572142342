"""What is particular to products on the CPU: its tiles and slabs, its vectors, and its limits."""

import re

import ml_dtypes
import numpy as np
import pytest

import wavesmith as ws
from wavesmith.compiler import iree
from wavesmith.errors import SpecError
from wavesmith.ops.gemm import variants
from wavesmith.ops.gemm.family import FAMILY
from wavesmith.ops.gemm.spec import spec_from
from wavesmith.ops.gemm.table import table_for
from wavesmith.schedules import Overrides
from wavesmith.targets import find_target

# Leaves the payload's linalg as it is, and runs it as plain loops in one workgroup.
PLAIN_LOOPS = """
!op = !transform.any_op
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%dispatch: !op {transform.consumed}) {
    %ops = transform.structured.match ops{["linalg.generic"]} in %dispatch : (!op) -> !op
    %sums, %epilogue = transform.split_handle %ops : (!op) -> (!op, !op)
    %element, %loops:3 = transform.structured.fuse %epilogue tile_sizes [1, 1, 1] : (!op) -> (!op, !op, !op, !op)
    transform.apply_patterns to %dispatch {
      transform.apply_patterns.tensor.fold_tensor_empty
      transform.apply_patterns.canonicalization
    } : !op
    %in_place = transform.apply_registered_pass "iree-eliminate-empty-tensors" to %dispatch : (!op) -> !op
    %func = transform.iree.bufferize %in_place : (!op) -> !op
    transform.iree.hoist_static_alloc %func : (!op) -> ()
    %loops_only = transform.apply_registered_pass "convert-linalg-to-loops" to %func : (!op) -> !op
    %done = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>
        -> !transform.any_param
    transform.annotate %loops_only "translation_info" = %done : !op, !transform.any_param
    transform.yield
  }
}"""


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def in_layout(matrix, letter):
    return {"n": matrix, "t": np.asfortranarray(matrix), "s": matrix.repeat(2, axis=1)[:, ::2]}[letter]


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt", "ss"])
def test_sizes_around_each_block_tile_and_slab(layout):
    for m, n, k in [(2, 2, 2), (6, 16, 8), (7, 17, 9), (53, 63, 31), (54, 64, 32), (55, 65, 33), (115, 137, 101)]:
        a, b = integers(m, k), integers(k, n)
        np.testing.assert_array_equal(ws.matmul(in_layout(a, layout[0]), in_layout(b, layout[1])), a @ b)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, ml_dtypes.float8_e4m3fn])
def test_few_rows_which_are_summed_along_k(dtype):
    for m, n, k in [(1, 1, 1), (1, 71, 133), (2, 5, 16), (4, 64, 7), (18, 67, 50), (19, 67, 50), (55, 9, 40)]:
        x, w = integers(m, k), integers(n, k)[::-1].copy()
        result = ws.linear(x.astype(dtype), w.astype(dtype), dtype="f32")
        np.testing.assert_array_equal(result, x @ w.T)


def test_what_an_earlier_slab_left_in_the_stack_reaches_no_other_sum():
    x, w = integers(25, 35), integers(11, 35)
    x[0, 20], w[2, 20] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ws.linear(x, w), (x[:, None] * w).sum(axis=2))


def test_a_result_in_place_and_one_with_gaps():
    a, b, c = integers(60, 40), integers(40, 70), integers(60, 70)
    expected, room = a @ b + 2 * c, np.zeros((60, 140), np.float32)
    ws.matmul(a, b, beta=2, c=c, out=room[:, ::2])
    np.testing.assert_array_equal(room[:, ::2], expected)
    assert not room[:, 1::2].any()
    np.testing.assert_array_equal(ws.matmul(a, b, beta=2, c=c, out=c), expected)


def mx_operands(format):
    random = np.random.default_rng(0)
    dtype = ml_dtypes.float4_e2m1fn if format == "mxfp4" else ml_dtypes.float8_e4m3fn
    values = random.integers(-4, 5, (2, 70, 96)).astype(dtype)
    scales, codes = random.integers(125, 130, (2, 70, 3), np.uint8), values.view(np.uint8)
    x, w = values.astype(np.float64) * 2.0 ** (scales - 127.0).repeat(32, axis=2)
    return (codes[..., ::2] | codes[..., 1::2] << 4 if format == "mxfp4" else values), scales, x @ w.T


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("as_loops", [False, True])
def test_the_tile_program_and_the_linalg_payload_agree(format, as_loops, tmp_path):
    (script := tmp_path / "loops.mlir").write_text(PLAIN_LOOPS)
    (x, w), scales, sums = mx_operands(format)
    bias, options = integers(70), {"transform": script if as_loops else None, "activation": "relu", "dtype": "f32"}
    result = ws.linear(x, w, bias, scale_a=scales[0], scale_b=scales[1], format=format, **options)
    np.testing.assert_array_equal(result, np.maximum(sums + bias, 0))


def test_the_linalg_payload_of_a_batch(tmp_path):
    (script := tmp_path / "loops.mlir").write_text(PLAIN_LOOPS)
    a, b, c = integers(3, 5, 7, dtype=np.int8), integers(7, 9, dtype=np.int8), integers(3, 5, 9, dtype=np.int32)
    np.testing.assert_array_equal(ws.matmul(a, b, alpha=2, c=c, transform=script), 2 * (a.astype(int) @ b) + c)


@pytest.mark.parametrize(
    "level, multiply_add, count",
    [("x86-64-v3", r"vfmadd\w+ps.*%ymm", 12), ("x86-64-v4", r"vfmadd\w+ps.*%zmm", 24), ("aarch64", r"fmla.*\.4s", 24)],
)
def test_each_cpu_keeps_a_block_of_sums_in_its_widest_registers(level, multiply_add, count):
    spec, target = spec_from("linear", {"dtype": "bf16"}), find_target(f"cpu:{level}")
    wanted = variants.general_variants(spec, target, table_for(target, Overrides()), "nt")
    bundle = FAMILY.build("linear", spec, target, Overrides(), iree.Options(), wanted)
    blocks = re.split(r"^\.LBB\w+:", bundle.assembly(bundle.manifest.modules[0]), flags=re.MULTILINE)
    assert max(len(re.findall(multiply_add, block)) for block in blocks) == count


@pytest.mark.parametrize(
    "schedule, reason",
    [({"tile_m": 64}, "tile_m must be a multiple of 6"), ({"tile_n": 256}, "bytes of stack, and a task has 32768")],
)
def test_an_illegal_tile_is_refused(schedule, reason):
    with pytest.raises(SpecError, match=reason):
        ws.matmul(integers(4, 4), integers(4, 4), schedule=schedule)
