"""Ahead of time: list the kernels that a run needed, and later serve them from a bundle. See docs/runtime.md."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from wavesmith.bundle.manifest import Bundle
from wavesmith.errors import BundleError, SpecError
from wavesmith.files import FileKind, check_outputs, parse_toml, read_text, replacing, user_path
from wavesmith.jit import cache
from wavesmith.jit.recording import entries, named
from wavesmith.ops.kernel_list import FORMAT, read_entry
from wavesmith.runtime.loading import read_bundle
from wavesmith.schedules import NO_OVERRIDES
from wavesmith.targets import Target, find_target


def _text_of(kernels: dict[str, dict[str, Any]]) -> str:
    return tomli_w.dumps({"format": FORMAT, "kernels": kernels})


def _signed(text: str) -> str:
    checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"# Written by `wavesmith record`, which replaces it only if it is unedited ({checksum}).\n{text}"


def _is_unedited(path: Path) -> bool:
    """With no checksum, it must hold only what a recording can, spelled as a recording spells it."""
    with suppress(SpecError, KeyError, AttributeError, TypeError):
        text = read_text(path)
        if text == _signed(text.partition("\n")[2]):
            return True
        tables = parse_toml(text, path)["kernels"].values()
        return text == _text_of(named([each for each in tables if not {"schedule", "transform", "file"} & each.keys()]))
    return False


RECORDING = FileKind("a kernel list just as it was recorded", _is_unedited)


def record(path: str | os.PathLike[str]) -> int:
    """Write a kernel list of all that this process has needed so far, and say how many kernels that is."""
    check_outputs([(output := user_path(path), RECORDING)])
    if not (kernels := entries()):
        raise SpecError(f"no kernel has run, so there is nothing to write to {path}")
    with replacing(output) as partial:
        partial.write_text(_signed(_text_of(kernels)), encoding="utf-8")
    return len(kernels)


def precompile(target: Target) -> None:
    """Fill the disk cache for `target` with all that this process has needed."""
    for name, table in entries().items():
        entry = read_entry(name, table)
        for path in entry.cache_paths(target):
            known = cache.read(path)
            if not known or not set(table.get("views", ())) <= set(
                known.manifest.kernels[0].definition.get("views", ())
            ):
                cache.write(path, entry.build(target))


def serve(path: str | os.PathLike[str]) -> None:
    """From now on the Python functions, and all that is built on them, take this bundle's kernels first."""
    bundle, served, last_resorts = read_bundle(user_path(path)), dict[Path, Bundle](), dict[Path, Bundle]()
    for kernel in (each for each in bundle.manifest.kernels if each.family != "program"):
        try:
            entry, alone = read_entry(kernel.name, kernel.definition), bundle.only(kernel)
            for target in (find_target(name) for name in bundle.targets if bundle.on(name, kernel.variants)):
                served |= dict.fromkeys(entry.cache_paths(target), alone)
                last_resorts[entry.implementation.cache_path(entry.spec, target, NO_OVERRIDES, ())] = alone
        except SpecError as error:
            raise BundleError(f"{path}: this wavesmith cannot serve {kernel.name}: {error}") from None
    if not served:
        raise BundleError(f"{path} has no kernel that the Python functions would ask for; open it with load()")
    cache.serve(served, last_resorts)
