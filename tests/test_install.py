"""The package as users get it: installed outside the checkout, with and without the compiler."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from building import ROOT

USE = """
import numpy as np, wavesmith as ws
assert "installed" in ws.__file__
x = np.arange(40, dtype="f4").reshape(4, 10)[::2, 1::3]
assert (ws.load("k.wsb")["k"](x, x) == x * x).all()
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def link_dependencies(folder, names):
    """Only these packages, so that a missing dependency or a use of the compiler shows."""
    for name in names:
        for file in importlib.metadata.files(name):
            if ".." not in file.parts and file.locate().exists() and not (folder / file).exists():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).symlink_to(file.locate())


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_installed_copy_compiles_and_runs(tmp_path, source):
    pip = (sys.executable, "-m", "pip", "-q")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    site = tmp_path / "installed"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site, package)
    link_dependencies(site, ["iree-base-runtime", "ml_dtypes", "msgspec", "numpy", "platformdirs", "zstandard"])
    isolated = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site), "WAVESMITH_CACHE": str(tmp_path / "c")}}

    compiler = tmp_path / "compiler"
    link_dependencies(site, ["jinja2", "markupsafe", "safetensors", "tomli_w", "tqdm"])
    link_dependencies(compiler, ["iree-base-compiler"])
    with_compiler = {"cwd": tmp_path, "env": {**isolated["env"], "PYTHONPATH": f"{site}{os.pathsep}{compiler}"}}
    command = (sys.executable, "-S", Path(site, "bin", "wavesmith"))
    run(*command, "compile", "--expr", "a * b", "--dtype", "f32", "-t", "cpu,gfx942", "-o", "k.wsb", **with_compiler)
    run(sys.executable, "-S", "-c", USE + "assert (ws.sub(x, 1) == x - 1).all()", **with_compiler)

    assert "IREE compiler  not installed" in run(*command, "doctor", **isolated)
    run(sys.executable, "-S", "-c", USE, **isolated)
    assert "2 ok, 0 failed" in run(*command, "verify", "k.wsb", **isolated)
