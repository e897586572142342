"""inspect, run and verify, on whole and on damaged bundles."""

import json
import random
import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from msgspec import structs

import wavesmith as ws
from building import ROOT
from sim.llvm import assert_text_is_code
from wavesmith.bundle import archive
from wavesmith.bundle.manifest import Bundle
from wavesmith.runtime.devices import gpus
from wavesmith.runtime.loading import read_bundle

X, Y = np.arange(12, dtype=np.float32).reshape(3, 4), np.array([1, 2, 3, 4], np.int16)


def rezip(source, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile("changed.wsb", "w") as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return "changed.wsb"


@pytest.mark.parametrize("file", ["kernels.wsb", "axpy.vmfb"])
def test_files_of_format_1_open_whole(wavesmith, kept, file):
    finished = wavesmith("verify", kept.with_name(file), "-t", "gfx942")
    assert (finished.status, finished.out.splitlines()[-1]) == (0, f"{1 + (file == kept.name)} ok, 0 failed, 0 skipped")


def sample_list(full):
    """Without --full, it lacks the products, which are slow to compile and have bundle tests of their own."""
    if full:
        return ROOT / "samples/kernels.toml"
    shutil.copy(ROOT / "samples/my_op.mlir", ".")
    Path("kernels.toml").write_text((ROOT / "samples/kernels.toml").read_text().partition("[kernels.linear_nf4]")[0])
    return "kernels.toml"


def test_the_samples_compile_and_verify(wavesmith, full):
    targets = "gfx942,gfx950,gfx1100,gfx1201,cpu" if full else "gfx1201"
    assert wavesmith("compile", sample_list(full), "-t", targets, "-o", "k.wsb").status == 0
    finished = wavesmith("verify", "k.wsb")
    assert finished.out.endswith(" ok, 0 failed, 0 skipped\n"), finished.out
    bundle = read_bundle(Path("k.wsb"))
    for module in (module for module in bundle.manifest.modules if module.target != "cpu"):
        assert_text_is_code(bundle.code_object(module, 0), bundle.assembly(module), module.target)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("s_endpgm", "s_finish", "unsupported"),
        ("v_cvt_f32_i32", "v_cvt_f32_u32", "is wrong in"),
        ("global_store_dwordx2", "; ", "unwritten"),
    ],
    ids=["unknown", "wrong", "unwritten"],
)
def test_verify_fails_on_a_broken_kernel(wavesmith, kept, old, new, message):
    bundle = read_bundle(kept)
    text = bundle.files["axpy.gfx942.s"].replace(old.encode(), new.encode())
    Path("broken.wsb").write_bytes(archive.pack(Bundle(bundle.manifest, {**bundle.files, "axpy.gfx942.s": text})))
    finished = wavesmith("verify", "broken.wsb", "axpy", "-t", "gfx942")
    assert finished.status == 1
    assert finished.out.startswith("FAILED  axpy on sim:gfx942: length")
    assert message in finished.out


def test_inspect_shows_schedules_and_machine_code(wavesmith, kept):
    text = wavesmith("inspect", kept, "-t", "mi300x").out
    assert "(a: f64, x: f32[...], y: i16[...]) -> (out0: f32[...])" in text
    assert "IREE's own schedule, because it reduces" in text
    assert "global_load_dwordx2" in wavesmith("inspect", kept, "axpy", "--asm").out
    variant = json.loads(wavesmith("inspect", kept, "axpy", "--json").out)["kernels"][0]["variants"][0]
    (dispatch,) = variant["dispatches"]
    assert dispatch["loads"][0] == {"bytes": 8, "nontemporal": True, "count": 9}
    facts = [dispatch[name] for name in ("wave_size", "lds_bytes", "spills", "waves_per_simd")]
    assert (variant["target"], facts, dispatch["schedule"]["vector_bytes"]) == ("gfx942", [64, 0, 0, 8], 8)
    assert f".vgpr_count:     {dispatch['vector_registers']}\n" in zipfile.ZipFile(kept).read("axpy.gfx942.s").decode()


def test_run_takes_npy_files_and_counts_in_the_simulator(wavesmith, kept):
    np.save("x.npy", np.asfortranarray(X).astype(">f4"))
    np.save("y.npy", Y)
    finished = wavesmith("run", kept, "axpy", "-2.5", "y=y.npy", "-o", "r.npy", "x.npy", "-d", "sim:gfx942", "--stats")
    np.testing.assert_array_equal(np.load("r.npy"), -2.5 * X + Y)
    assert ["bytes", "stored", "48"] in [line.split() for line in finished.out.splitlines()]


@pytest.mark.parametrize("inputs", [["both.safetensors"], ["both.safetensors:x", "both.safetensors:y"]])
def test_run_takes_safetensors_files(wavesmith, kept, inputs):
    safetensors.numpy.save_file({"x": X, "y": Y}, "both.safetensors")
    assert wavesmith("run", kept, "axpy", "a=2", *inputs, "-o", "r.safetensors", "-d", "sim:gfx942").status == 0
    np.testing.assert_array_equal(safetensors.numpy.load_file("r.safetensors")["out0"], 2 * X + Y)


def test_run_handles_types_that_npy_has_no_name_for(wavesmith):
    wavesmith("compile", "--expr", "cast(x, 'f8e5m2'), -x", "--dtype", "bf16", "-t", "cpu", "-o", "k.wsb")
    np.save("x.npy", Y.astype(ml_dtypes.bfloat16))
    assert wavesmith("run", "k.wsb", "k", "x.npy", "-o", "a.npy", "-o", "b.npy").status == 0
    assert np.load("a.npy").view(ml_dtypes.float8_e5m2).tolist() == [1, 2, 3, 4]
    safetensors.torch.save_file({"anything": torch.tensor(Y).bfloat16()}, "x.safetensors")
    assert wavesmith("run", "k.wsb", "k", "x.safetensors", "-o", "r.safetensors").status == 0
    results = safetensors.torch.load_file("r.safetensors")
    assert (results["out0"].dtype, results["out1"].tolist()) == (torch.float8_e5m2, [-1, -2, -3, -4])


@pytest.mark.parametrize(
    "words, message",
    [
        (("axp", "1", "x.npy", "y.npy"), "has no kernel 'axp'; did you mean axpy"),
        (("axpy", "1", "x.npy"), "takes 3 inputs (a, x, y), but got 2"),
        (("axpy", "1", "x.npy", "x.npy"), "takes an array of i16 for y, but got an array of f32"),
        (("axpy", "1", "x.npy", "absent.npy"), "absent.npy: No such file"),
        (("axpy", "1", "x.npy", "cut.npy"), "cut.npy is not a .npy file"),
        (("axpy", "1", "x.npy", "cut.safetensors"), "not a whole safetensors file"),
        (("axpy", "1", "x.npy", "y.npy", "-d", "sim:gfx1201"), "compiled for gfx942, cpu, not for gfx1201"),
        (("axpy", "1", "x.npy", "y.npy", "-o", "r.txt"), "must end in .npy"),
    ],
)
def test_bad_runs_get_one_line(wavesmith, kept, words, message):
    np.save("x.npy", X)
    np.save("y.npy", Y)
    for name in ("cut.npy", "cut.safetensors"):
        Path(name).write_bytes(Path("y.npy").read_bytes()[:-3])
    wavesmith("run", kept, "-d", "sim:gfx942", *words).assert_fails_with(message)


@pytest.mark.parametrize("kind, message", [("hip", "libamdhip64|hip:0"), ("cuda", "CUDA|cuInit")])
def test_a_missing_driver_gets_one_line(wavesmith, kept, kind, message):
    if gpus(kind):
        pytest.skip("this machine has such a GPU")
    finished = wavesmith("run", kept, "axpy", "--device", f"{kind}:0")
    finished.assert_fails_with("wavesmith: error: ")
    assert any(word in finished.err for word in message.split("|"))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda name, data: data + b" " if name == "axpy.cpu.vmfb" else data, "axpy.cpu.vmfb does not match"),
        (
            lambda name, data: data.replace(b'"i16"', b'"i32"') if name.endswith("json") else data,
            "manifest.json does not",
        ),
        (lambda name, data: None if name == "axpy.gfx942.s" else data, "axpy.gfx942.s does not match"),
        (lambda name, data: None if name == "SHA256SUMS" else data, "altered or damaged"),
        (lambda name, data: None if name == "manifest.json" else data, "has no manifest.json"),
        (
            lambda name, data: data.replace(b'{"format":1', b'{"format":99'),
            "has format 99, and this wavesmith reads up to",
        ),
    ],
)
def test_an_altered_or_newer_bundle_gets_one_line(wavesmith, kept, change, message):
    wavesmith("inspect", rezip(kept, change)).assert_fails_with(message)


@pytest.mark.parametrize("keep", [0, 10, 5000, -1])
def test_a_truncated_bundle_gets_one_line(wavesmith, kept, keep):
    Path("cut.wsb").write_bytes(kept.read_bytes()[:keep])
    wavesmith("verify", "cut.wsb").assert_fails_with("cut.wsb is truncated")


def test_a_changed_byte_is_refused_or_harmless(kept, tmp_path):
    whole, original, rng = kept.read_bytes(), read_bundle(kept), random.Random(0)
    for place in [*rng.sample(range(len(whole)), 100), *range(len(whole) - 200, len(whole))]:
        (tmp_path / "k.wsb").write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            assert read_bundle(tmp_path / "k.wsb") == original
        except ws.BundleError as error:
            assert "\n" not in str(error)


def test_a_bundle_past_the_limit_is_refused_unread(wavesmith, kept, monkeypatch):
    with open("huge.wsb", "wb") as file:
        file.truncate(2**31 + 1)
    wavesmith("inspect", "huge.wsb").assert_fails_with("the limit is 2,147,483,648")
    monkeypatch.setattr(archive, "MAX_BYTES", kept.stat().st_size + 1)  # which it passes only once unpacked
    wavesmith("inspect", kept).assert_fails_with("the limit is")


def test_code_for_another_cpu_is_refused(wavesmith, kept):
    bundle = read_bundle(kept)
    modules = tuple(structs.replace(module, cpu_level="riscv64") for module in bundle.manifest.modules)
    Path("k.wsb").write_bytes(archive.pack(Bundle(structs.replace(bundle.manifest, modules=modules), bundle.files)))
    with pytest.raises(ws.DeviceError, match="needs riscv64, which this CPU lacks"):
        ws.load("k.wsb")["axpy"](1.0, X, Y)


def test_targets_doctor_and_bench_options(wavesmith):
    assert len(json.loads(wavesmith("targets", "--json").out)) == 21
    assert "gfx1201 elementwise: threads=256" in wavesmith("targets", "RX 9070 XT").out
    assert "IREE compiler  3.14" in wavesmith("doctor").out
    wavesmith("bench", "startp").assert_fails_with("did you mean startup")
