"""Paths and files as users write them."""

import os
import shutil
import struct
from pathlib import Path

import pytest

import wavesmith as ws
from building import ROOT
from wavesmith import files
from wavesmith.jit import cache
from wavesmith.ops.kernel_list import read_kernel_list
from wavesmith.schedules import records
from wavesmith.tuning.journal import Journal

DEEP = 5000


@pytest.fixture
def home(tmp_path, monkeypatch, wavesmith):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    shutil.copy(ROOT / "tests" / "tuning" / "data" / "records-1.toml", folder / "tuned.toml")
    return folder


def test_a_tilde_in_the_environment_is_the_home_folder(home, monkeypatch):
    monkeypatch.setenv("WAVESMITH_CACHE", "~/x")
    monkeypatch.setenv(records.VARIABLE, os.pathsep.join(["~/tuned.toml"] * 2))
    assert cache.directory() == home / "x"
    assert records.from_environment() == list(records.read(home / "tuned.toml")) * 2


def test_a_tilde_in_a_kernel_list_is_the_home_folder(home):
    shutil.copy(ROOT / "samples" / "my_op.mlir", home)
    (home / "s.toml").write_text("[elementwise]\nthreads = 64")
    (home / "t.mlir").write_text("// mine")
    text = "records = '~/tuned.toml'\n[kernels.k]\nfile = '~/my_op.mlir'\nschedule = '~/s.toml'\ntransform = '~/t.mlir'"
    Path("k.toml").write_text(text)
    (entry,) = read_kernel_list(Path("k.toml"))
    assert entry.overrides.records and entry.overrides.script.text == "// mine"
    assert entry.overrides.tables == ({("", "elementwise"): {"threads": 64}},)


def test_a_tilde_that_the_shell_left_is_the_home_folder(home, wavesmith, kept):
    shutil.copy(kept, home / "k.wsb")
    assert wavesmith("export", "~/k.wsb", "--output=~/out").status == 0
    assert (home / "out").is_dir() and not Path("~").exists()
    assert "axpy" in ws.load("~/k.wsb")


@pytest.mark.parametrize(
    "text, message",
    [
        ("format = " + "[" * DEEP + "]" * DEEP, "nested more than 32 deep"),
        ("format = " + "{a=" * DEEP + "1" + "}" * DEEP, "nested more than 32 deep"),
        ("[format" + ".a" * DEEP + "]", "nested more than 32 deep"),
        ("format = " + "9" * DEEP, "bad.toml"),
        ("format = 0x" + "f" * DEEP, "more than 64 bits"),
        ("format =\xa01", "'format =\\xa01'"),
    ],
    ids=["arrays", "tables", "heading", "decimal", "hexadecimal", "unseen"],
)
@pytest.mark.parametrize("words", [["bad.toml"], ["--expr=a", "--dtype=f32", "--schedule", "bad.toml"]])
def test_strange_toml_is_one_line_of_error(wavesmith, text, message, words):
    Path("bad.toml").write_text(text, encoding="utf-8")
    wavesmith("compile", *words, "-t", "cpu", "-o", "k.wsb").assert_fails_with(message)


@pytest.mark.parametrize("header", ["[" * DEEP, "1+" * 4500 + "1"], ids=["lists", "sum"])
def test_a_deeply_nested_npy_header_is_one_line_of_error(wavesmith, kept, header):
    Path("x.npy").write_bytes(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode())
    wavesmith("run", kept, "axpy", 1, "x.npy", "x.npy").assert_fails_with("is not a .npy file")


def test_deeply_nested_notes_of_a_run_are_passed_over(tmp_path):
    (path := tmp_path / "notes").write_text('\n{"key":"a","x":' + "[" * DEEP + '\n{"key":"b","starts":1}')
    assert Journal(path)["b"].starts == 1


def test_an_unchanged_file_is_not_read_again_and_any_edit_is_noticed(tmp_path, monkeypatch):
    (path := tmp_path / "s.toml").touch()
    for number in range(100, 200):  # many within one tick of the clock, all of one length
        path.write_text(str(number))
        assert files.current_text(path) == str(number)
    monkeypatch.setattr(files, "_CLOCK_TICK", -(10**18))
    text = files.current_text(path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "read_text", lambda path: pytest.fail("it was read again"))
        assert files.current_text(path) is text
    path.write_text("longer")
    assert files.current_text(path) == "longer"
