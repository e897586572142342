"""The check that assembly text is the code must fail when it is not."""

import re

import pytest

from sim.compiled import compile_mlir, dispatch
from sim.llvm import assert_text_is_code

LOOKUP = """
    %zero = arith.constant 0 : index
    %from = stream.binding.subspan %in[%zero] : !stream.binding -> memref<64xi32>
    %to = stream.binding.subspan %out[%zero] : !stream.binding -> memref<64xi32>
    %thread = gpu.thread_id x
    %x = memref.load %from[%thread] : memref<64xi32>
    %limit = arith.constant 1234 : i32
    %small = arith.cmpi ult, %x, %limit : i32
    scf.if %small {
      %address = llvm.mlir.addressof @primes : !llvm.ptr<4>
      %entry = llvm.getelementptr %address[%x] : (!llvm.ptr<4>, i32) -> !llvm.ptr<4>, i32
      %y = llvm.load %entry : !llvm.ptr<4> -> i32
      memref.store %y, %to[%thread] : memref<64xi32>
    }"""
TABLE = """llvm.mlir.global internal constant @primes(dense<[2, 3, 5, 7, 104729]> : tensor<5xi32>)
    {addr_space = 4 : i32} : !llvm.array<5 x i32>"""


def build(target):
    source = dispatch("lookup", ("in", "out"), LOOKUP, 1, 64, 64)
    return compile_mlir(source.replace("builtin.module {", f"builtin.module {{ {TABLE}"), target)


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
@pytest.mark.parametrize(
    "pattern, replacement, message",
    [
        (r"0x4d2", "0x4d3", "the text has"),
        (r"s_cbranch_execz", "s_cbranch_execnz", "the text has"),
        (r"\tglobal_store.*\n", "", "differ in length"),
        (r"(s_cbranch_execz \S+\n)((?s:.*))(\.LBB\w+:).*\n", r"\1\3\n\2", "the text has"),
        (r"\ts_endpgm\n", "", "differ in length"),
        (r"\.long\t104729", ".long\t104723", "differ in table primes"),
        (r"group_segment_fixed_size 0", "group_segment_fixed_size 4", "group_segment_fixed_size"),
        (r"lookup", "lookdown", "the text has kernels"),
    ],
)
def test_a_changed_text_is_not_the_code(target, pattern, replacement, message):
    compiled = build(target)
    assert_text_is_code(compiled.code_object, compiled.assembly, target)
    with pytest.raises(AssertionError, match=message):
        assert_text_is_code(compiled.code_object, re.sub(pattern, replacement, compiled.assembly), target)
