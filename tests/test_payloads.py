"""The payload is the program: change its math, and the result changes or the compile refuses."""

import re

import jinja2
import pytest

from building import ROOT, verified
from wavesmith.errors import CompileError
from wavesmith.ops import FAMILIES
from wavesmith.ops.checking import Mismatch
from wavesmith.ops.kernel_list import read_entry
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import NO_OVERRIDES
from wavesmith.targets import TARGETS

TILE = {"tile_m": 32, "tile_n": 32, "waves_m": 1, "waves_n": 1, "split_k": 1}
ENTRIES = {
    "elementwise": {"expr": "a * b", "dtype": "f32"},
    "rowwise": {"op": "rowwise", "expr": "x * sum(x)", "dtype": "f32", "widths": [64]},
    "select": {"op": "select", "where": "x > 0", "dtype": "f32"},
    "quantize": {"op": "dequantize", "format": "nf4", "dtype": "f32"},
    "gemm": {"op": "linear", "dtype": "f32", "bias": True, "schedule": TILE},
    "quantized_linear": {"op": "quantized_linear", "format": "nf4", "dtype": "f16"},
    "quantize_matrix": {"op": "dequantize_matrix", "format": "int4", "dtype": "f32"},
    "attention": {"op": "attention", "dtype": "f16", "size": 32},
    "experts": {"op": "grouped_linear", "dtype": "f16", "biases": ["bias"], "transposed": True, "k": 1},
}


def verify(family, monkeypatch, template=None, old="", new=""):
    """With one of the templates in mlir/ giving other math."""
    render = jinja2.Template.render

    def changed(self, *given):
        text = render(self, *given)
        return re.sub(old, new, text) if self.name == template else text

    monkeypatch.setattr(jinja2.Template, "render", changed)
    bundle = read_entry("k", ENTRIES[family]).build(TARGETS["gfx942"], NO_OVERRIDES)
    return verified(bundle, bundle.manifest.kernels[0], Kernels(bundle, "sim:gfx942")["k"], "sim:gfx942")


def test_every_family_is_here():
    assert {*ENTRIES, "program"} == set(FAMILIES)


@pytest.mark.parametrize(
    "family, old, new",
    [
        ("elementwise", "arith.mulf", "arith.subf"),
        ("rowwise", "%more = arith.addf", "%more = arith.maximumf"),
        ("select", "cmpf ogt", "cmpf olt"),
        ("quantize", "arith.mulf", "arith.subf"),
        ("gemm", r"(%addf_\d+ = arith.)addf", r"\1subf"),
        ("quantized_linear", "arith.addf", "arith.subf"),
        ("quantize_matrix", "arith.subf", "arith.addf"),
        ("attention", "arith.addf", "arith.subf"),
        ("experts", "arith.addf", "arith.subf"),
    ],
)
def test_other_math_gives_another_result(monkeypatch, family, old, new):
    own = f"{family}/kernel.mlir"
    with pytest.raises(Mismatch):
        verify(family, monkeypatch, own if (ROOT / "mlir" / own).exists() else "thread_program.mlir", old, new)


def test_a_product_that_matrix_units_cannot_do_is_refused(monkeypatch):
    with pytest.raises(CompileError, match="its reduction is not the multiply and add"):
        verify("gemm", monkeypatch, "gemm/kernel.mlir", "%product = arith.mulf", "%product = arith.subf")


@pytest.mark.parametrize(
    "family, old, new",
    [
        ("select", "cmpi sle", "cmpi slt"),
        ("quantized_linear", "%high, %low", "%low, %high"),
        ("attention", "divf %sum, %total", "mulf %sum, %total"),
        pytest.param("experts", "cmpi sle", "cmpi slt", marks=pytest.mark.full),
    ],
)
def test_verify_runs_the_definition(monkeypatch, family, old, new):
    with pytest.raises(Mismatch):
        verify(family, monkeypatch, f"{family}/definition.mlir", old, new)


def test_a_programs_own_math_reaches_its_kernel(tmp_path):
    (tmp_path / "p.mlir").write_text((ROOT / "samples" / "my_op.mlir").read_text().replace("arith.subf", "arith.addf"))
    changed, usual = (
        read_entry("k", {"file": str(each)}).build(TARGETS["gfx942"])
        for each in (tmp_path / "p.mlir", ROOT / "samples" / "my_op.mlir")
    )
    with pytest.raises(Mismatch):
        verified(usual, usual.manifest.kernels[0], Kernels(changed, "sim:gfx942")["k"])
