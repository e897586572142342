"""Compiled kernels on disk. An entry is a whole bundle under the hash of everything that went into it."""

import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import platformdirs

from wavesmith import forks
from wavesmith.bundle import archive
from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler import iree
from wavesmith.errors import BundleError, CompileError
from wavesmith.files import PACKAGE, replacing, shipped, user_path
from wavesmith.targets import Target, cpu_level


def directory() -> Path:
    return user_path(os.environ.get("WAVESMITH_CACHE") or platformdirs.user_cache_path("wavesmith"))


@cache
def _fingerprint() -> str:
    """Of all that shapes a kernel. It needs no compiler, so a copied cache can be read without one."""
    from iree.runtime import version

    digest = hashlib.sha256(version.VERSION.encode())
    paths = [PACKAGE / "dtypes.py", PACKAGE / "targets.py"]
    for part in ("mlir", "transforms"):
        paths += sorted(shipped(part).rglob("*.mlir"), key=Path.as_posix)
    for part in ("bundle", "codegen", "compiler", "ops"):
        paths += sorted((PACKAGE / part).rglob("*.py"), key=Path.as_posix)
    for path in paths:
        digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()


def path_for(target: Target, *ingredients: object) -> Path:
    """Each ingredient's repr must be the same in every process."""
    chip = replace(target, cpu_level=cpu_level(target))
    key = hashlib.sha256(repr((_fingerprint(), chip, ingredients)).encode()).hexdigest()
    return directory() / f"{target.name}-{key[:40]}.wsb"


def read(path: Path) -> Bundle | None:
    """A damaged entry counts as none."""
    try:
        with path.open("rb") as file:
            return archive.unpack(file, str(path))
    except (OSError, BundleError):
        return None


def write(path: Path, bundle: Bundle) -> None:
    """No lock is needed: writers of one entry write the same bytes, and each puts a whole file in place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(archive.pack(bundle))


_in_memory: dict[Path, Bundle] = {}
_served: dict[Path, Bundle] = {}
_last_resorts: dict[Path, Bundle] = {}
_building: dict[Path, threading.Lock] = {}


def serve(bundles: Mapping[Path, Bundle], last_resorts: Mapping[Path, Bundle]) -> None:
    """Each stands for the entry of all a kernel's variants. `last_resorts` are for when nothing can compile."""
    _served.update(bundles)
    _last_resorts.update(last_resorts)


def obtain(
    path: Path,
    build: Callable[[], Bundle],
    label: str,
    whole: Callable[[], Path] | None = None,
    alike: Path | None = None,
) -> Bundle:
    """An entry, compiled if need be. A served bundle of the `whole` list of variants comes first.

    Where there is no compiler, that list in the cache will do, or a served kernel that computes `alike`.
    """
    if path not in _in_memory:
        with _building.setdefault(path, forks.new_lock()):
            if path not in _in_memory:
                served = _served.get(whole()) if whole and _served else None
                _in_memory[path] = served or read(path) or _build(path, build, label, whole, alike)
    return _in_memory[path]


def _build(
    path: Path, build: Callable[[], Bundle], label: str, whole: Callable[[], Path] | None, alike: Path | None
) -> Bundle:
    if not iree.find_compiler():
        if whole and (bundle := read(whole()) or _last_resorts.get(alike or path)):
            return bundle
        places = f"{'a served bundle or ' * bool(_served)}the cache at {path.parent}"
        raise CompileError(f"{label} is not in {places}, and iree-base-compiler is not installed")
    bundle = build()
    try:
        write(path, bundle)
    except OSError as error:
        warnings.warn(f"cannot keep kernels in {path.parent} ({error.strerror}); set WAVESMITH_CACHE", stacklevel=2)
    return bundle
