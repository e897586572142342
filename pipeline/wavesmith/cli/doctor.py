"""Say what this machine can compile and run, and what to do about whatever is missing."""

import argparse
import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

from wavesmith.cli.text import table
from wavesmith.compiler import iree
from wavesmith.errors import DeviceError
from wavesmith.jit import cache
from wavesmith.runtime.devices import Gpu
from wavesmith.runtime.drivers.cuda import cuda_library
from wavesmith.runtime.drivers.hip_library import hip_library
from wavesmith.targets import cpu_levels

Rows = Iterator[tuple[str, str]]
_KERNEL_DRIVER = Path("/dev/kfd")
_FIRST_ROCM = {"gfx950": (7, 0), "gfx1200": (6, 4), "gfx1201": (6, 4)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> None:
    print(table(report()))


def report() -> list[tuple[str, str]]:
    rows = list(_software())
    sections: dict[str, Callable[[], Rows]] = {"cpu": _cpu, "ROCm": _rocm, "CUDA": _cuda}
    for name, section in sections.items():
        try:
            rows += section()
        except DeviceError as error:
            rows.append((name, str(error)))
    return [*rows, ("simulator", "runs any gfx target with no GPU: use a device such as sim:gfx942")]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _software() -> Rows:
    yield "wavesmith", f"{_version('wavesmith')} on Python {platform.python_version()}, {platform.platform()}"
    yield "IREE runtime", _version("iree-base-runtime")
    missing = "not installed: bundles and cached kernels run; to compile, pip install 'iree-base-compiler==3.14.*'"
    yield "IREE compiler", iree.version() if iree.find_compiler() else missing
    yield "PyTorch", _version("torch")
    yield "cache", f"{cache.directory()} ({len(list(cache.directory().glob('*.wsb')))} entries)"


def _cpu() -> Rows:
    yield "cpu", f"{cpu_levels()[-1]}, {os.cpu_count()} cores"


def _rocm() -> Rows:
    library = hip_library()
    yield "ROCm", f"HIP {library.version()} from {library.path}"
    if not library.device_count():
        if not _KERNEL_DRIVER.exists():
            advice = f"{_KERNEL_DRIVER} is missing: load the amdgpu driver, or give the container /dev/kfd and /dev/dri"
        elif not os.access(_KERNEL_DRIVER, os.R_OK | os.W_OK):
            advice = f"you may not open {_KERNEL_DRIVER}: join the render and video groups, and log in again"
        else:
            advice = "check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, and that this ROCm supports the card"
        yield "hip", f"no AMD GPU was found; {advice}"
    yield from _gpus("hip", library.device_count(), tuple(map(int, library.version().split("."))))


def _cuda() -> Rows:
    library = cuda_library()
    yield "CUDA", f"driver {library.version()} from {library.path}"
    yield from _gpus("cuda", library.device_count(), ())


def _gpus(kind: str, count: int, version: tuple[int, ...]) -> Rows:
    for index in range(count):
        try:
            driver = Gpu(kind, index).driver
        except DeviceError as error:
            yield f"{kind}:{index}", str(error)
            continue
        needed = _FIRST_ROCM.get(driver.target.name, ())
        advice = f"; it needs ROCm {needed[0]}.{needed[1]} or later" if needed and version < needed else ""
        yield f"{kind}:{index}", f"{driver.product}, target {driver.target.name}{advice}"
