"""The commands, on users' programs."""

import json
import shlex
import subprocess
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy

from building import ROOT
from wavesmith.bundle.formula import Placed, evaluate
from wavesmith.bundle.plan import Plan
from wavesmith.compiler.iree import require_compiler
from wavesmith.isa.assembly import parse_assembly
from wavesmith.sim import Options, Region, Simulator
from wavesmith.targets import find_target

KEPT = ROOT / "tests" / "data" / "format2"
X, SCALE = np.arange(36, dtype="f4").reshape(3, 12), np.full(12, 2, "f4")
EXPECTED = (X * SCALE * np.arange(12, dtype="f4") + X).ravel()


@pytest.fixture
def arrays(wavesmith):
    np.save("x.npy", X)
    np.save("y.npy", X.ravel())
    np.save("expected.npy", EXPECTED)
    safetensors.numpy.save_file({"scale": SCALE}, "w.safetensors")


def stock_compile(finished):
    """Runs the command that export printed."""
    (command,) = (line for line in finished.out.splitlines() if "iree-compile" in line)
    words = shlex.split(command)[1:]
    errors = subprocess.run([require_compiler(), *words], capture_output=True, text=True, timeout=120).stderr
    return Path(words[-1]), errors


@pytest.mark.parametrize(
    "source, target",
    [
        ([ROOT / "samples" / "model.mlir", "--set", "1:threads=128"], "gfx942"),
        ([ROOT / "tests" / "programs" / "data" / "weights_inline.mlir"], "gfx1030"),
        (["--expr", "a + b", "--dtype", "bf16"], "gfx1201"),
    ],
)
def test_plain_iree_compile_gives_our_machine_code(wavesmith, source, target):
    assert wavesmith("compile", *source, "-t", target, "--name", "k", "-o", "k.wsb").status == 0
    finished = wavesmith("export", "k.wsb", "-o", "a folder/it's new")
    vmfb, errors = stock_compile(finished)
    assert (errors, "A library cannot carry" in finished.out) == ("", True)
    assert Path(f"a folder/it's new/k.{target}.hsaco").read_bytes() in vmfb.read_bytes()


def test_a_library_refuses_a_program_that_has_changed(wavesmith):
    assert wavesmith("compile", KEPT / "weighted.mlir", "-t", "gfx942", "-o", "k.wsb").status == 0
    finished, source = wavesmith("export", "k.wsb", "-o", "out"), Path("out/weighted.gfx942.mlir")
    source.write_text(source.read_text().replace("mul.Tensor %x", "div.Tensor %x"))
    vmfb, errors = stock_compile(finished)
    assert "this dispatch has changed since its schedule was exported" in errors
    assert not vmfb.exists()


def test_a_host_can_run_a_kernel_from_its_exported_plan_alone(wavesmith):
    assert wavesmith("export", KEPT / "weighted.wsb", "-t", "gfx942", "-o", ".").status == 0
    exported = json.loads(Path("weighted.gfx942.plan.json").read_text())
    assert json.loads((KEPT / "weighted.gfx942.plan.json").read_text()).items() <= exported.items()
    plan, shapes = msgspec.convert(exported["variants"][0]["plan"], Plan), [X.shape, (X.size,)]
    setup = msgspec.convert({"allocations": [], "steps": exported["setup"], "results": []}, Plan)

    def value(formula):
        return evaluate(formula, list(map(Placed, shapes)))

    def weight(length, start=0, constant=None, parameter=None):
        whole = (
            SCALE.tobytes()
            if parameter
            else bytes(length)
            if constant is None
            else Path(exported["constants"][constant]).read_bytes()
        )
        return np.frombuffer(whole, "u1")[start : start + length].copy()

    weights = [weight(**each) for each in exported["weights"]]
    buffers = [
        X.ravel().view("u1"),
        X.ravel().view("u1").copy(),
        *(np.zeros(value(n), "u1") for n in plan.allocations),
        *weights,
    ]
    kernels = parse_assembly(zipfile.ZipFile(KEPT / "weighted.wsb").read("weighted.gfx942.s").decode())
    regions = [
        Region(str(n), each.ctypes.data, 1, each.shape, (1,), True, False, True) for n, each in enumerate(buffers)
    ]
    with Simulator(find_target("gfx942"), Options()).call(regions) as call:
        for steps, memory in ((setup.steps, weights), (plan.steps, buffers)):
            for step in steps:
                pointers = [memory[place.buffer].ctypes.data + value(place.offset) for place in step.bindings]
                words = [value(each) & 0xFFFFFFFF for each in step.constants]
                block = tuple(exported["dispatches"][step.dispatch]["block"])
                call.launch(kernels[step.dispatch], tuple(map(value, step.grid)), block, pointers + words)
    place = plan.results[0].place
    np.testing.assert_array_equal(buffers[place.buffer][value(place.offset) :].view("f4")[: X.size], EXPECTED)


def test_our_own_kernels_plans_name_their_arguments(wavesmith, kept):
    assert wavesmith("export", kept, "axpy", "-t", "gfx942", "-o", ".").status == 0
    assert "size0" in json.loads(Path("axpy.gfx942.plan.json").read_text())["variants"][0]["arguments"]


def test_our_products_export_too(wavesmith):
    finished = wavesmith("export", KEPT / "kernels.wsb", "-o", "out")
    plans = [json.loads(path.read_text()) for path in Path("out").glob("*.plan.json")]
    assert (finished.status, {plan["kernel"] for plan in plans}) == (0, {"product", "quantized"})
    assert all(variant["arguments"] for plan in plans for variant in plan["variants"])


def test_export_takes_a_bundle(wavesmith):
    wavesmith("export", KEPT / "weighted.mlir", "-o", "out").assert_fails_with("first run: wavesmith compile")


def test_inspect_shows_what_a_program_needs(wavesmith):
    shown = wavesmith("inspect", KEPT / "weighted.wsb").out
    assert "needs n1 == n0 * 12" in shown
    assert "loads by name: model::scale: f32[12]" in shown
    assert "IREE's own schedule, because on the CPU" in shown


@pytest.mark.usefixtures("arrays")
def test_run_takes_a_parameter_file(wavesmith):
    words = ["run", KEPT / "weighted.wsb", "weighted", "x.npy", "y.npy", "-d", "sim:gfx942", "-o", "r.npy"]
    wavesmith(*words).assert_fails_with("--parameters")
    assert wavesmith(*words, "--parameters", "w.safetensors").status == 0
    np.testing.assert_array_equal(np.load("r.npy"), EXPECTED)


@pytest.mark.usefixtures("arrays")
def test_verify_makes_up_weights_or_takes_the_users_arrays(wavesmith):
    made_up = wavesmith("verify", KEPT / "weighted.wsb")
    assert (made_up.status, "made up" in made_up.out, "2 ok, 0 failed" in made_up.out) == (0, True, True)
    words = ["verify", KEPT / "weighted.wsb", "--input", "x.npy", "--input", "y.npy", "--expected", "expected.npy"]
    wavesmith(*words).assert_fails_with("--expected needs them too")
    assert wavesmith(*words, "-p", "w.safetensors").status == 0
    assert wavesmith(*words[:-2], "-p", "w.safetensors").status == 0
    np.save("expected.npy", EXPECTED + (np.arange(36) == 7))
    wrong = wavesmith(*words, "-p", "w.safetensors")
    assert wrong.status == 1
    assert "differs from the expected array in 1 of 36 elements; at [7] it is 105, not 106" in wrong.out
    assert wavesmith(*words, "-p", "w.safetensors", "--tolerance", "0.01").status == 0


def test_verify_notices_code_that_computes_something_else(wavesmith):
    from wavesmith.bundle import archive
    from wavesmith.runtime.loading import read_bundle

    bundle = read_bundle(KEPT / "weighted.wsb")
    bundle.files["weighted.gfx942.mlir"] = bundle.files["weighted.gfx942.mlir"].replace(b"10.0, 11.0", b"10.0, 11.1")
    Path("other.wsb").write_bytes(archive.pack(bundle))
    finished = wavesmith("verify", "other.wsb", "-t", "gfx942")
    assert (finished.status, "differs from stock IREE on the CPU" in finished.out) == (1, True)
