import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import wavesmith as ws
from building import ROOT
from exported import POOLING
from wavesmith.cli import main

ADD = ("compile", "--expr", "a + b", "--dtype", "f32", "-q")
LIST = '[kernels.negate]\nexpr = "-x"  # é\ndtype = "i32"\n'


def test_two_builds_in_different_folders_give_the_same_bytes(tmp_path):
    for folder in (tmp_path / "one", tmp_path / "an other" / "deeper"):
        shutil.copytree(ROOT / "tests" / "data", folder)
        command = [sys.executable, "-m", "wavesmith", "compile", folder / "format1" / "kernels.toml", "-o", "k.wsb"]
        environment = {**os.environ, "TMPDIR": str(folder), "PYTHONHASHSEED": str(len(folder.name))}
        subprocess.run([*command, "-t", "gfx942,cpu,cuda"], cwd=folder, env=environment, check=True, timeout=300)
    first, second = (path.read_bytes() for path in tmp_path.rglob("k.wsb"))
    assert first == second


def test_a_list_saved_on_windows_gives_the_same_bundle(wavesmith):
    Path("clean.toml").write_bytes(LIST.encode())
    Path("windows.toml").write_bytes(LIST.replace("\n", "\r\n").encode("utf-8-sig"))
    for name in ("clean", "windows"):
        assert wavesmith("compile", f"{name}.toml", "-t", "cpu", "-o", f"{name}.wsb").status == 0
    assert Path("clean.wsb").read_bytes() == Path("windows.wsb").read_bytes()


@pytest.mark.parametrize(
    "text, message",
    [
        (LIST.replace("dtype", "dtpye"), "[kernels.negate]: unknown key 'dtpye'; did you mean dtype"),
        (LIST.replace("kernels", "kernel"), "unknown key 'kernel'"),
        (LIST + "schedule = { thread = 64 }", "did you mean threads"),
        (LIST + "scalars = { x = 'real' }", "'real'"),
        (LIST + "op = 'elementwse'", "did you mean elementwise"),
        (LIST.replace('"-x"', '"-x +"'), "cannot parse the expression"),
        (LIST.replace('expr = "-x"', ""), "missing required field `expr`"),
        (LIST.replace("negate", '"../up"'), "must be at most 100 letters"),
        (LIST + LIST, "line 4"),
        ("format = 2\n" + LIST, "has format 2"),
        ("", "lists no kernel"),
        ("[kernels.p]\nfile = 'absent.mlir'", "absent.mlir: No such file"),
    ],
)
def test_a_bad_list_gets_one_line(wavesmith, text, message):
    Path("k.toml").write_bytes(text.encode())
    wavesmith("compile", "k.toml", "-t", "gfx942", "-o", "k.wsb").assert_fails_with(message)


@pytest.mark.parametrize(
    "words, message",
    [
        (("-t", "gfx9420", "-o", "k.wsb"), "did you mean gfx942"),
        (("-t", "gfx942"), "say where the result goes"),
        (("-t", "gfx942,cpu", "-o", "k.vmfb"), "one kernel for one target"),
        (("-t", "gfx942", "-o", "absent/k.wsb"), "folder does not exist"),
        (("-t", "gfx942", "-o", "k.toml"), "must end in .wsb"),
        (("-t", "gfx942", "-o", "k.wsb", "--set", "threads"), "takes NAME=VALUE"),
        (("-t", "gfx942", "-o", "k.wsb", "--set", "threads=100"), "wave of 64"),
        (("-t", "gfx942", "-o", "k.wsb", "--expr", "a +* b"), "cannot parse"),
        (("-o", "k.wsb"), "required: -t/--target"),
    ],
)
def test_bad_options_get_one_line(wavesmith, words, message):
    wavesmith(*ADD, *words).assert_fails_with(message)
    assert os.listdir() == []


def test_a_failed_compile_keeps_the_old_file_and_the_stages(kept, wavesmith):
    Path("k.wsb").write_bytes(earlier := kept.read_bytes())
    Path("bad.mlir").write_text(
        (ROOT / "transforms/elementwise.mlir").read_text().replace("linalg.generic", "linalg.matmul")
    )
    finished = wavesmith(*ADD, "-t", "gfx942", "-o", "k.wsb", "--transform", "bad.mlir", "--keep-ir", "ir")
    assert finished.status == 1
    assert len(finished.err.splitlines()) <= 2
    assert (Path("k.wsb").read_bytes(), sorted(os.listdir())) == (earlier, ["bad.mlir", "ir", "k.wsb"])
    assert list(Path("ir").rglob("*.executable-sources.mlir"))


def test_settings_reach_the_code_and_every_stage_is_kept(wavesmith):
    Path("s.toml").write_text("[gfx942.elementwise]\nthreads = 128\nvector_bytes = 4\n")
    options = ("--schedule", "s.toml", "--set", "vector_bytes=8", "--keep-ir", "ir")
    assert wavesmith(*ADD, "-t", "MI300X", "-o", "add.wsb", *options).status == 0
    printed = wavesmith("inspect", "add.wsb").out
    assert "threads=128 elements_per_thread=16 vector_bytes=8" in printed
    assert "x8B nt" in printed
    assert {".mlir", ".ll", ".rocmasm", ".hsaco", ".vmfb"} <= {path.suffix for path in Path("ir").rglob("*")}


@pytest.mark.parametrize("target, device", [("cpu", "cpu"), ("mi300x", "sim:gfx942")])
def test_a_lone_vmfb_describes_itself(wavesmith, target, device):
    options = ("--expr", "a * x", "--dtype", "x=f32", "--scalar", "a", "-t", target)
    assert wavesmith("compile", *options, "-o", "scale.vmfb").status == 0
    x = np.arange(60, dtype=np.float32).reshape(6, 10)[::2, ::-3]
    np.testing.assert_array_equal(ws.load("scale.vmfb", device)["scale"](a=2, x=x), 2 * x)
    whole = Path("scale.vmfb").read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:-1], whole[:-900] + b"x" + whole[-899:]):
        Path("scale.vmfb").write_bytes(damaged)
        wavesmith("inspect", "scale.vmfb").assert_fails_with("damaged")


def stock(tool, *words):
    return subprocess.check_output([Path(sys.executable).with_name(tool), *words], text=True, timeout=120)


def test_stock_iree_runs_a_vmfb_from_a_bundle(wavesmith):
    wavesmith(*ADD, "-t", "cpu", "-o", "add.wsb")
    zipfile.ZipFile("add.wsb").extract("add.cpu.vmfb")
    inputs = [f"--input={each}" for each in ("4xf32=1 2 3 4", "4xf32=10 20 30 40", "4xf32", "4", "0", "0", "0")]
    assert "4xf32=11 22 33 44" in stock("iree-run-module", "--module=add.cpu.vmfb", "--function=contiguous", *inputs)


def test_a_vmfb_from_stock_iree_loads_and_runs(wavesmith):
    flags = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")
    stock("iree-compile", ROOT / "samples/my_op.mlir", *flags, "--iree-llvmcpu-target-cpu=generic", "-o", "bare.vmfb")
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    squares, sums = ws.load("bare.vmfb")["my_op"](x, 2 * x)
    assert (squares.tolist(), sums.tolist()) == ((x * x).tolist(), [6, 22, 38])
    assert "(input0: f32[" in wavesmith("inspect", "bare.vmfb").out
    wavesmith("run", "bare.vmfb", "my_op", "-d", "sim:gfx942").assert_fails_with("compiled for cpu, not for gfx942")


@pytest.mark.parametrize(
    "source, words, message",
    [
        ("k.toml", ["--set", "nontemporal_loads=true"], "--set: none of these kernels takes nontemporal_loads"),
        ("k.toml", ["--schedule", "s.toml"], "s.toml: none of these kernels takes vector_bytes"),
        ("own.toml", [], "the schedule of k: none of these kernels takes tile_m"),
        ("p.mlir", ["--set", "threads=128"], "takes threads; every dispatch keeps IREE's schedule"),
    ],
)
def test_a_number_that_reaches_no_kernel_is_an_error(source, words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("k.toml").write_text('[kernels.k]\nop = "linear"\ndtype = "f16"\nschedule = { split_k = 1 }')
    Path("own.toml").write_text('[kernels.k]\nexpr = "-x"\ndtype = "f32"\nschedule = { tile_m = 32 }')
    Path("s.toml").write_text("[elementwise]\nvector_bytes = 8")
    Path("p.mlir").write_text(POOLING)
    assert main(["compile", source, "-q", "-t", "gfx942", "-o", "k.wsb", *words]) == 1
    assert message in capsys.readouterr().err and not Path("k.wsb").exists()
