"""The HIP calls, against a stand-in library and against HIP's own header."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from wavesmith.runtime.drivers import hip, hip_library, hip_memory

HERE = Path(__file__).parent
# Where the headers were asked for by name, as in CI, nothing may be skipped.
pytestmark = pytest.mark.skipif(
    "HIP_INCLUDE" not in os.environ and (not shutil.which("cc") or sys.platform != "linux"),
    reason="needs Linux and a C compiler",
)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def build_stand_in(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    run("cc", "-shared", "-fPIC", "-pthread", "-o", path, HERE / "stand_in.c")
    return str(path)


@pytest.mark.parametrize("file", ["scenarios.py", "launchers.py"])
def test_scenarios(tmp_path, file):
    environment = {**os.environ, "HIP_STAND_IN": build_stand_in(tmp_path / "libamdhip64.so.7")}
    assert "passed" in run(sys.executable, "-m", "pytest", "-q", HERE / file, env=environment)


def test_pytorchs_copy_comes_before_the_systems(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    system = build_stand_in(tmp_path / "rocm" / "lib" / "libamdhip64.so.6")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "ROCM_PATH": str(tmp_path / "rocm")}
    assert system in run(sys.executable, "-m", "wavesmith", "doctor", env=environment)
    pytorchs = build_stand_in(tmp_path / "torch" / "lib" / "libamdhip64.so")
    assert pytorchs in run(sys.executable, "-m", "wavesmith", "doctor", env=environment)


def test_our_calls_match_the_header():
    include = Path(os.environ.get("HIP_INCLUDE") or Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "include"))
    if "HIP_INCLUDE" not in os.environ and not (include / "hip" / "hip_runtime_api.h").exists():
        pytest.skip("needs HIP's headers, in HIP_INCLUDE or under ROCM_PATH")
    facts = {
        "PROPERTIES_SIZE": hip_library.PROPERTIES_SIZE,
        "ARCH_NAME_OFFSET": hip_library.ARCH_NAME_OFFSET,
        "NO_DEVICE": hip_library._NO_DEVICE,
        "COPY_BY_ADDRESS": hip._COPY_BY_ADDRESS,
        "NO_TIMING": hip_memory.NO_TIMING,
        "RELAXED": hip_memory.RELAXED,
        **{f"NAME_{role.upper()}": name for role, name in hip.HipDriver.NAMES.items()},
    }
    defines = [f"-D{name}={value}" for name, value in facts.items()]
    run("cc", "-fsyntax-only", "-Werror", f"-I{include}", *defines, HERE / "signatures.c")
