"""The disk cache, from processes of their own."""

import os
import shutil
import subprocess
import sys

import pytest

CALL = (
    "import numpy as np, wavesmith as ws; x = np.arange(64.0); print(ws.elementwise('x * 3 - 1')({view}{options})[1])"
)
NO_COMPILER = "import sys; sys.modules['iree.compiler'] = None; "


def start(cache, before="", view="x", options=""):
    command = [sys.executable, "-c", before + CALL.format(view=view, options=options)]
    environment = {**os.environ, "WAVESMITH_CACHE": str(cache)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output(*args, **named):
    return start(*args, **named).communicate(timeout=120)[0].strip()


def test_several_processes_fill_one_entry(tmp_path):
    processes = [start(tmp_path) for _ in range(3)]
    assert [process.communicate(timeout=120)[0].strip() for process in processes] == ["2.0"] * 3
    assert [path.suffix for path in tmp_path.iterdir()] == [".wsb"]
    assert output(tmp_path, NO_COMPILER) == "2.0"


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:900] + bytes(8) + data[908:]])
def test_a_damaged_entry_is_compiled_again(tmp_path, damage):
    output(tmp_path)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert output(tmp_path) == "2.0"
    assert entry.read_bytes() == whole


def test_a_kill_while_writing_leaves_no_entry(tmp_path):
    assert output(tmp_path, "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); ") == ""
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    assert output(tmp_path) == "2.0"


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    printed = output(tmp_path / "file" / "cache")
    assert "cannot keep kernels in" in printed
    assert printed.endswith("2.0")


def test_a_cache_filled_for_another_target_is_read_with_no_compiler(tmp_path):
    fill = "import numpy as np, wavesmith as ws; ws.elementwise('x * 3 - 1').precompile('mi300x', np.ones(9)); "
    output(tmp_path / "here", fill)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert output(tmp_path / "there", NO_COMPILER, options=", device='sim:gfx942'") == "2.0"
    missing = output(tmp_path / "there", NO_COMPILER, options=", device='sim:gfx950'")
    assert "'x * 3 - 1' (x: f64) for gfx950 is not in the cache" in missing


def test_the_command_line_fills_it_for_any_view(tmp_path):
    command = [
        sys.executable,
        "-m",
        "wavesmith",
        "compile",
        "--expr",
        "x*3-1",
        "--dtype",
        "f64",
        "-t",
        "cpu",
        "--cache",
    ]
    subprocess.run(command, env={**os.environ, "WAVESMITH_CACHE": str(tmp_path)}, check=True, timeout=120)
    assert output(tmp_path, NO_COMPILER, view="x[::-7]") == "167.0"
