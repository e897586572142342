import os
import subprocess
import sys

import pytest

from building import ROOT
from wavesmith.schedules import records

KERNELS = """
[kernels.bias_add]
expr = "x * scale + bias"
dtype = "bf16"
scalars = { scale = "float" }
broadcast = { bias = "row" }
[kernels.split]
op = "partition"
dtype = "i32"
[kernels.pack]
op = "quantize"
format = "nf4"
dtype = "bf16"
[kernels.unpack]
op = "dequantize"
format = "int8"
dtype = "f32"
"""
WITHOUT_THE_COMPILER = "import sys; sys.modules['iree.compiler'] = None"


def test_candidates_compiled_here_are_timed_where_there_is_no_compiler(wavesmith, tmp_path):
    (tmp_path / "k.toml").write_text(KERNELS)
    done = wavesmith("tune", "k.toml", "-t", "cpu", "--size", 10_000, "--candidates", 1, "-o", "c.wsb")
    assert "8 kernels for 4 problems" in done.out
    assert wavesmith("inspect", "c.wsb").status == 0

    (tmp_path / "sitecustomize.py").write_text(WITHOUT_THE_COMPILER)
    path = os.pathsep.join([str(tmp_path), str(ROOT / "pipeline")])
    there = {**os.environ, "PYTHONPATH": path, "WAVESMITH_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "wavesmith", "tune", "c.wsb", "-o", "r.toml"]
    timed = subprocess.run(command, env=there, capture_output=True, text=True, timeout=300)
    assert (timed.returncode, "dropped" in timed.stderr) == (0, False), timed.stderr
    found = records.read(tmp_path / "r.toml")
    assert sorted(each.name for each in found) == ["bias_add", "pack", "split", "unpack"]
    assert {(each.target, each.figures, each.work) for each in found} == {("cpu", "measured", "items = 10000")}
    assert all(each.microseconds <= each.default_microseconds for each in found)


def test_with_no_device_the_result_is_labelled_an_estimate(wavesmith, tmp_path):
    done = wavesmith(
        "tune",
        "--expr",
        "a + b",
        "--size",
        30_000,
        "--set",
        "threads=1024",
        "--candidates",
        2,
        "-t",
        "mi300x",
        "-o",
        "r.toml",
    )
    (record,) = records.read(tmp_path / "r.toml")
    assert "estimates" in done.err
    assert (record.target, record.figures, record.device, record.noise_percent) == ("gfx942", "estimated", "", None)
    assert "nothing timed" in record.method


def test_a_run_whose_only_shape_is_left_out_says_so(wavesmith):
    done = wavesmith("tune", "--shape", "8x8x8", "--layout", "NT", "--dtype", "f64", "-t", "gfx942", "--list")
    assert done.status == 1
    assert "left out 8x8x8-f64-nt, with 1 call: " in done.err and "everything was left out" in done.err


@pytest.mark.parametrize(
    "words, message",
    [
        (["-o", "r.toml"], "nothing to tune"),
        (["--expr", "a"], "say where the result goes"),
        (["--expr", "a", "-o", "nowhere/r.toml"], "its folder does not exist"),
        (["--expr", "a", "-o", "k.toml"], "not a file of tuning records"),
        (["--expr", "a", "--budget", "soon", "--list"], "--budget takes a time"),
        (["--expr", "a", "--size", "0", "--list"], "--size takes whole numbers"),
        (["--expr", "a", "--set", "thread=64", "--list"], "did you mean threads"),
        (["--shape", "4x4", "--list"], "--shape takes MxNxK"),
        (["k.toml", "--only", "splat", "--list"], "did you mean split"),
        ([ROOT / "tests" / "tuning" / "data" / "records-1.toml", "--list"], "holds tuning records, not kernels"),
        (["missing.log", "--list"], "missing.log: No such file"),
        (["k.toml", "-d", "cpu", "-o", "r.toml"], "cannot time kernels for gfx942"),
        (["k.toml", "-d", "cpu", "-o", "c.wsb"], "to time elsewhere"),
        ([ROOT / "tests" / "tuning" / "data" / "candidates-1.wsb", "--size", 9, "--list"], "sizes already"),
        ([ROOT / "tests" / "data" / "format1" / "kernels.wsb", "-o", "r.toml"], "holds no candidates"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(wavesmith, tmp_path, words, message):
    (tmp_path / "k.toml").write_text(KERNELS)
    wavesmith("tune", "-t", "gfx942", *words).assert_fails_with(message)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"k.toml": KERNELS}
