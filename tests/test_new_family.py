"""The walk-through in docs/new-family.md, followed in a copy of the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from building import ROOT
from hip.test_hip import build_stand_in
from launching_from_c import cc

PAGE = (ROOT / "docs" / "new-family.md").read_text()
FROM_PYTHON = """
import numpy as np, wavesmith as ws
x = np.arange(2000.0) ** 2
for device in ("cpu", "sim:gfx1201"):
    print(np.array_equal(ws.diff(x[::2], device=device), np.diff(x[::2])))
"""
FROM_C = """
import ctypes, os, pathlib, numpy as np
from hip.stand_in import StandIn
from wavesmith.runtime.loading import read_bundle
hip = StandIn(os.environ["HIP_STAND_IN"])
hip.knows(read_bundle(pathlib.Path("diff.wsb")))
x, out = (hip.array(each).memory for each in (np.float32([1, 4, 9, 16]), np.zeros(3, "f4")))
pointers = [ctypes.c_void_p(each.ctypes.data) for each in (x, out)]
print(ctypes.CDLL("./steps.so").wavesmith_steps(None, *pointers, ctypes.c_int64(4), None, ctypes.c_size_t()), out)
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for part in ("pipeline", "mlir", "transforms", "launcher"):
        shutil.copytree(ROOT / part, folder / part)
    for name, after, text in re.findall(r'^```\w+ title="(.+?)"(?: after="(.+)")?\n((?s:.*?))^```', PAGE, re.M):
        path = folder / name
        assert path.exists() == bool(after) and (text.count("\n") == 1 if after else "diff" in name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(path.read_text().replace(f"{after}\n", f"{after}\n{text}") if after else text)
    return folder


def python(folder, *words, **variables):
    paths = os.pathsep.join([str(folder / "pipeline"), str(ROOT / "tests")])
    environment = {**os.environ, "PYTHONPATH": paths, "WAVESMITH_CACHE": str(folder / "cache"), **variables}
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_works_from_python(checkout):
    assert python(checkout, "-c", FROM_PYTHON).split() == ["True", "True"]


def test_it_works_on_the_command_line_and_from_c(checkout):
    commands = [line.split() for line in re.search(r"```sh\n(.*?)```", PAGE, re.S)[1].splitlines()]
    printed = {words[1]: python(checkout, "-m", *words) for words in commands}
    assert "diff.mlir threads=256" in printed["inspect"]
    assert "2 ok, 0 failed" in printed["verify"]
    hip = build_stand_in(checkout / "libamdhip64.so.7")
    cc(checkout / "steps.so", "-shared", "-fPIC", checkout / "c" / "steps.gfx942.c", hip)
    assert python(checkout, "-c", FROM_C, HIP_STAND_IN=hip) == "0 [3. 5. 7.]\n"
