"""The machine code holds what the schedule promised. These read the text itself, not our summary of it."""

import re

import pytest

from building import GFX, assembly_of, bias_add, build, code_of
from sim.llvm import assert_text_is_code
from wavesmith.errors import CompileError
from wavesmith.isa.assembly import parse_assembly
from wavesmith.ops.elementwise.schedule import schedule_for as elementwise_schedule
from wavesmith.schedules import Overrides
from wavesmith.targets import TARGETS

MARKS = {
    "gfx908": ("glc slc", "glc slc"),
    "gfx90a": ("glc slc", "glc slc"),
    "gfx94": ("nt", "nt"),
    "gfx95": ("nt", "nt"),
    "gfx10": ("slc", "glc slc"),
    "gfx11": ("slc dlc", "glc slc dlc"),
    "gfx12": ("th:TH_LOAD_NT", "th:TH_STORE_NT"),
}


def accesses(bundle, kind, name="contiguous"):
    """(bytes, cache modifiers) of each, in order."""
    found = []
    for each in parse_assembly(assembly_of(bundle))[name].instructions:
        if each.mnemonic.startswith(f"global_{kind}"):
            widths = {"dwordx4": 16, "b128": 16, "dwordx2": 8, "b64": 8, "dword": 4, "b32": 4}
            modifiers = " ".join(word for word in each.modifiers if not word.startswith("offset"))
            found.append((widths.get(each.mnemonic.rpartition("_")[2], "narrow"), modifiers))
    return found


def loads_before_first_wait(bundle, name="contiguous"):
    text = "\n".join(each.text for each in parse_assembly(assembly_of(bundle))[name].instructions)
    return re.split(r"s_wait(?:cnt vmcnt|_loadcnt)", text[text.index("global_load") :])[0].count("global_load")


@pytest.mark.parametrize("target", GFX)
@pytest.mark.thinned
def test_each_chip_gets_its_own_numbers(target):
    bundle, schedule = bias_add(target), elementwise_schedule(TARGETS[target], Overrides())
    sweeps, kernel = schedule.elements_per_thread // 8, parse_assembly(assembly_of(bundle))["contiguous"]
    assert f'-{target}"' in assembly_of(bundle)
    assert int(kernel.metadata["wavefront_size"]) == (64 if target.startswith("gfx9") else 32)
    assert int(kernel.metadata["max_flat_workgroup_size"]) == schedule.threads
    for name in ("contiguous", "broadcast_2d", "rows_3d"):
        assert [width for width, _ in accesses(bundle, "load", name)[: 2 * sweeps]] == [16] * 2 * sweeps
        assert accesses(bundle, "store", name)[:sweeps] == [(16, "")] * sweeps
        assert loads_before_first_wait(bundle, name) == 2 * sweeps
    assert {mark for _, mark in accesses(bundle, "load")} == {"nt" if target in ("gfx942", "gfx950") else ""}
    assert not re.search(r"s_barrier|scratch_(load|store)|\bds_", assembly_of(bundle))


@pytest.mark.parametrize("target", GFX)
@pytest.mark.thinned
def test_the_stored_text_is_the_shipped_code(target):
    bundle = bias_add(target)
    assert_text_is_code(bundle.code_object(bundle.manifest.modules[0], 0), assembly_of(bundle), target)


@pytest.mark.parametrize("target", GFX)
def test_every_number_changes_the_code(target):
    numbers = {"threads": 192, "elements_per_thread": 32, "vector_bytes": 8}
    bundle = build(target, nontemporal_loads=True, nontemporal_stores=True, **numbers)
    load_mark, store_mark = next(marks for prefix, marks in MARKS.items() if target.startswith(prefix))
    assert accesses(bundle, "load")[:16] == [(8, load_mark)] * 16
    assert accesses(bundle, "store")[:8] == [(8, store_mark)] * 8
    assert loads_before_first_wait(bundle) == 16
    assert ".max_flat_workgroup_size: 192" in assembly_of(bundle)


@pytest.mark.parametrize(
    "expr, dtype, loads",
    [
        ("a + b", "f32", 8),
        ("a + b", "i8", 2),
        ("a * b", "f64", 16),
        ("silu(a) * b", "bf16", 4),
        ("gelu(a + b)", "f32", 8),
        ("sin(a) + b", "f16", 4),
        ("where(a > b, a, c), a ** b", "f32", 12),
    ],
)
def test_gfx942_reads_16_elements_a_thread_nontemporally_before_it_waits(expr, dtype, loads):
    bundle = build("gfx942", expr, dtype)
    assert accesses(bundle, "load")[:loads] == [(16, "nt")] * loads
    assert loads_before_first_wait(bundle) == loads == code_of(bundle).loads_before_first_wait


@pytest.mark.parametrize("vector_bytes", [4, 8])
def test_narrower_vectors_stay_nontemporal(vector_bytes):
    assert accesses(build("gfx942", dtype="f32", vector_bytes=vector_bytes), "load")[0] == (vector_bytes, "nt")


def test_nontemporal_loads_can_be_turned_off():
    assert {mark for _, mark in accesses(build("gfx942", nontemporal_loads=False), "load")} == {""}


def test_a_reused_row_stays_in_the_cache():
    bundle = bias_add("gfx942")
    assert sorted(accesses(bundle, "load", "broadcast_2d")[:4]) == [(16, ""), (16, ""), (16, "nt"), (16, "nt")]
    assert set(accesses(bundle, "load", "rows_3d")) == {(16, "")}
    assert set(accesses(bundle, "load", "short_rows_2d")) == {(16, "nt"), ("narrow", "")}


def test_a_tile_issues_all_its_loads_before_it_waits():
    bundle = build("gfx942", entry={"views": ["2d: stream transposed stream"]}, variants=slice(1, 2))
    assert sorted(accesses(bundle, "load", "transposed_2d")[:4]) == [(16, ""), (16, ""), (16, "nt"), (16, "nt")]
    assert loads_before_first_wait(bundle, "transposed_2d") == 4


def test_many_inputs_get_fewer_elements_a_thread_unless_the_user_insists():
    expr = " + ".join(f"x{i}" for i in range(15))
    assert build("gfx942", expr, "f64").manifest.modules[0].dispatches[0].schedule["elements_per_thread"] == 2
    with pytest.raises(CompileError, match="spills registers"):
        build("gfx942", expr, "f64", elements_per_thread=32)


def test_cuda_has_wide_accesses_and_native_conversions():
    ptx = assembly_of(build("cuda", "gelu(a + b)", threads=64, elements_per_thread=32))
    assert ptx.count("ld.global.nc.v4.b32") >= 8
    assert ptx.count("st.global.v4.b32") >= 4
    assert all(word in ptx for word in (".maxntid 64", "cvt.rn.bf16x2.f32", "ex2.approx"))
    assert "bar.sync" not in ptx
    assert ".v4.b32" not in assembly_of(build("cuda", vector_bytes=8))


@pytest.mark.parametrize(
    "target, numbers, instruction",
    [
        ("cpu:x86-64-v3", {}, r"vaddps.*%ymm"),
        ("cpu:x86-64-v3", {"vector_bytes": 16}, r"vaddps.*%xmm"),
        ("cpu:aarch64", {}, r"fadd\s+v\d+\.4s"),
    ],
)
def test_the_cpu_uses_simd(target, numbers, instruction):
    assert re.search(instruction, assembly_of(build(target, dtype="f32", **numbers)))
