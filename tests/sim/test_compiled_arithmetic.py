"""Every arith and math op as LLVM and ocml expand it: division, range reduction, 64-bit integers and the rest."""

import pytest

from sim.arithmetic import DTYPES, compile_arithmetic, wrong_results
from sim.llvm import assert_text_is_code

EVERY_TYPE = {name: 1 if name == "f64" else 2 for name in DTYPES}
# Target, wave size, and the vector length of each type.
BUILDS = [
    ("gfx942", 64, EVERY_TYPE),
    ("gfx1201", 32, EVERY_TYPE),
    ("gfx908", 64, {"i32": 1, "f32": 1}),
    ("gfx90a", 64, {"i8": 16, "f16": 2}),
    ("gfx950", 64, {"i16": 4, "bf16": 2}),
    ("gfx1030", 32, {"i8": 2, "f16": 2}),
    ("gfx1100", 32, {"i8": 4, "f16": 2}),
    ("gfx1101", 64, {"i64": 1}),
    ("gfx1102", 32, {"i16": 8}),
    ("gfx1151", 32, {"f64": 1}),
    ("gfx1152", 32, {"i32": 4}),
    ("gfx1200", 64, {"i64": 2}),
]

pytestmark = pytest.mark.parametrize("target, wave_size, widths", BUILDS, ids=[build[0] for build in BUILDS])


@pytest.mark.thinned
def test_every_op_matches_numpy(target, wave_size, widths):
    compiled = compile_arithmetic(target, widths, wave_size)
    assert [wrong for name, width in widths.items() for wrong in wrong_results(compiled, target, name, width)] == []


def test_the_text_that_ran_is_the_code(target, wave_size, widths):
    compiled = compile_arithmetic(target, widths, wave_size)
    assert_text_is_code(compiled.code_object, compiled.assembly, target)
