"""A chip that the user describes in a file. Each command has its own process, which forgets the chip."""

import json
import os
import subprocess
import sys

import pytest

from building import ROOT

KEPT = ROOT / "tests" / "data" / "format3" / "gfx1153.toml"
ADD = ("compile", "--expr", "a + b", "--dtype", "f16", "-q", "-o", "k.wsb")


@pytest.fixture
def apart(tmp_path):
    def run(*words, **variables):
        command, environment = [sys.executable, "-m", "wavesmith", *words], {**os.environ, **variables}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return run


def test_its_bundle_runs_without_the_file(apart):
    assert apart(*ADD, "-t", KEPT).returncode == 0
    variant = json.loads(apart("inspect", "k.wsb", "--json").stdout)["kernels"][0]["variants"][0]
    assert (variant["target"], variant["dispatches"][0]["threads"]) == ("gfx1153", 128)
    assert "1 ok, 0 failed" in apart("verify", "k.wsb").stdout


def test_the_environment_makes_it_a_target_by_any_of_its_names(apart, tmp_path):
    (tmp_path / "chips").mkdir()
    (tmp_path / "chips" / KEPT.name).write_bytes(b"\xef\xbb\xbf" + KEPT.read_bytes().replace(b"\n", b"\r\n"))
    assert "gfx1153" not in apart("targets").stdout
    assert "gfx1153" in apart("targets", WAVESMITH_TARGETS="chips").stdout
    assert apart(*ADD, "-t", "Radeon 820M", WAVESMITH_TARGETS="chips").returncode == 0


@pytest.mark.parametrize(
    "name, old, new, message",
    [
        ("gfx1153", "compute_units", "compute_unit", "did you mean compute_units"),
        ("gfx1153", "threads", "thread", "did you mean threads"),
        ("gfx1153", 'like = "gfx1150"', 'like = "rdna5"', "no chip or generation 'rdna5'"),
        ("gfx1153", "= 2", '= "two"', "compute_units"),
        ("gfx1153", "format = 1", "format = 2", "format 2"),
        ("gfx942", "", "", "is a target already"),
        ("mine", "", "", "LLVM's name"),
    ],
)
def test_a_mistake_is_named(apart, tmp_path, name, old, new, message):
    (tmp_path / f"{name}.toml").write_text(KEPT.read_text().replace(old, new))
    finished = apart(*ADD, "-t", f"{name}.toml")
    assert finished.returncode and message in finished.stderr and finished.stderr.count("\n") == 1
