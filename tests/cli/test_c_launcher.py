"""The C launcher's arithmetic, and the sample on a real GPU. tests/hip/launchers.py runs kernels with no GPU."""

import itertools
import shutil
import subprocess

import pytest

from launching_from_c import SAMPLE, cc, export, sample_kernels
from wavesmith.bundle import formula, scalars
from wavesmith.cli.c_launcher import _c
from wavesmith.errors import ArgumentError
from wavesmith.runtime.devices import find_device

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
NUMBERS = (0, 1, -1, 2, -3, 7, 63, 2**31, -(2**63), 2**63 - 1)
UNARY = ("neg", "abs", "invert", "square", "floor", "ceil", "trunc", "round", "sign", "relu", "logical_not")


def cases():
    """A C expression, and its value or None for an error."""
    for name, a, b in itertools.product(formula.OPERATIONS, NUMBERS, NUMBERS):
        part = [name, a, 32] if "extend" in name else [name, a, b, 5] if name == "select" else [name, a, b]
        yield _c(part), formula.evaluate(part, ()) if b or not ("div" in name or "rem" in name) else None
    for name, a, b in itertools.product(scalars.ARITHMETIC, NUMBERS, NUMBERS):
        part = (name, a) if name in UNARY else (name, a, b, 5) if name == "where" else (name, a, b)
        try:
            value = scalars.evaluator(part)(())
        except ArgumentError:
            value = 0 if part[:2] == ("shl", 0) and b > 0 else None  # too long a shift for Python alone
        is_exact = isinstance(value, int) and abs(value) < 2**64
        yield _c(scalars.Passed("i64", ("low_bits", part))), value if is_exact else None


def test_c_works_formulas_out_as_python_does(tmp_path):
    export(tmp_path, {"k": {"expr": "x", "dtype": "f32"}}, "gfx942")
    expected = dict(cases())
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "k.h"\n#define WS_HIP 9\n#include "wavesmith_launcher.h"\n'
        "static ws_call whole, *c = &whole;\n"
        'static void show(int64_t value) { printf("%lld\\n", c->error ? 404 : (long long)value); c->error = 0; }\n'
        f"int main(void) {{ {''.join(f'show({text});' for text in expected)} }}\n"
    )
    program = cc(tmp_path / "main", "-I", tmp_path / "c", tmp_path / "main.c")
    found = map(int, subprocess.check_output([program], timeout=60).split())
    wanted = [404 if value is None else (value + 2**63) % 2**64 - 2**63 for value in expected.values()]
    assert [(text, a, b) for text, a, b in zip(expected, found, wanted, strict=True) if a != b] == []


def test_a_programs_names_stay_text(tmp_path):
    name = "a.b$c"
    (tmp_path / "p.mlir").write_text(
        f'func.func @"{name}"(%x: tensor<?xf32> {{iree.abi.name = "*/int"}}) -> tensor<?xf32> {{\n'
        "  %y = arith.addf %x, %x : tensor<?xf32>\n  return %y : tensor<?xf32>\n}\n"
    )
    (source,) = export(tmp_path, {"9-é": {"file": "p.mlir"}}, "cuda")
    cc(tmp_path / "p.o", "-c", source)
    assert b"wavesmith_9___set_up" in (tmp_path / "p.o").read_bytes()


@pytest.mark.gpu
def test_the_sample_on_a_gpu(real_place, tmp_path):
    real_place.require_gpu()
    device = find_device(real_place.name)
    sources = export(tmp_path, sample_kernels(), device.target.name)
    driver = ["-DWITH_CUDA", "-l:libcuda.so.1"] if device.target.driver == "cuda" else [device.driver.library.path]
    program = cc(tmp_path / "sample", "-I", tmp_path / "c", SAMPLE, *sources, *driver)
    assert subprocess.check_output([program], text=True, timeout=120).count(" ok\n") == 5
