"""LLVM's assembler and disassembler, which are programs that the user installs."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wavesmith.errors import DeviceError, SpecError
from wavesmith.files import PACKAGE

VARIABLE = "WAVESMITH_LLVM"
_OLDEST = 20  # the first that knows gfx950
_TIMEOUT_SECONDS = 120


class MissingTool(DeviceError):
    """No LLVM that is new enough was found."""


@functools.cache
def _version(path: str) -> int:
    found = re.search(r"version (\d+)", subprocess.run([path, "--version"], capture_output=True, text=True).stdout)
    return int(found[1]) if found else 0


def find_tool(name: str) -> str:
    folders = [PACKAGE.parents[1] / ".llvm/bin", Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm/bin")]
    places = [shutil.which(name, path=folder) for folder in folders]
    places += map(shutil.which, [name, *(f"{name}-{version}" for version in range(_OLDEST + 9, _OLDEST - 1, -1))])
    if chosen := os.environ.get(VARIABLE):
        places = [shutil.which(name, path=os.path.expanduser(chosen))]
    for path in places:
        if path and _version(path) >= _OLDEST:
            return path
    raise MissingTool(
        f"this needs {name} of LLVM {_OLDEST} or later{f', which {chosen} lacks' * bool(chosen)}; run"
        f" `micromamba create -p llvm -c conda-forge llvm-tools` and set {VARIABLE} to llvm/bin"
    )


def run_tool(name: str, *arguments: str | Path, stdin: str | None = None) -> str:
    command = [find_tool(name), *arguments]
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, encoding="utf-8", errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SpecError(f"{name} did not finish in {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        raise SpecError(f"{name} refused the code: {done.stderr[:2000]}")
    return done.stdout


@contextmanager
def code_file(contents: bytes = b"") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.o")
        path.write_bytes(contents)
        yield path
