"""Where a conversion may write. It replaces only what wavesmith wrote, and a new folder appears whole or not at all."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.storage.folders import RECORD, Model, read_json
from wavesmith.ops.quantize.storage.tensor_files import FORMAT_KEY, SUFFIX, held_by


def check_destination(model: Model, output: Path) -> None:
    destination = Path(os.path.realpath(output))
    if destination.exists():
        files = {path.resolve() for path in (model.path, *model.files)}
        if any(map(destination.samefile, files.union(*(path.parents for path in files)))):
            raise ArgumentError(f"writing {output} would replace the input; choose another place")
    if not destination.parent.is_dir():
        raise ArgumentError(f"cannot write {output}: its folder does not exist")
    if not model.path.is_dir():
        if output.is_dir() or output.suffix.lower() != SUFFIX:
            raise ArgumentError(f"the input is one file, so {output} must be a file that ends in {SUFFIX}")
        tensors, metadata = held_by(output)
        if tensors and FORMAT_KEY not in metadata:
            raise ArgumentError(f"{output} holds tensors that wavesmith did not write, and they would be lost")
    elif output.suffix.lower() == SUFFIX or (output.exists() and not output.is_dir()):
        raise ArgumentError(f"the input is a folder, so {output} must be one too")
    else:
        _check_untouched(output)


def _entries(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path != folder / RECORD}


def _digest(path: Path) -> str:
    if path.is_symlink() or not path.is_file():
        return "link" if path.is_symlink() else "folder"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_untouched(folder: Path) -> None:
    record = read_json((folder / RECORD).read_bytes(), folder / RECORD) if (folder / RECORD).exists() else {}
    if folder.exists() and not folder.stat().st_mode & 0o222:
        raise ArgumentError(f"cannot write {folder}: it is read-only")
    for name, path in _entries(folder).items():
        if name not in record:
            raise ArgumentError(f"{folder} holds {name}, which is not part of an earlier output and would be lost")
        if record[name] != _digest(path):
            raise ArgumentError(f"{path} has changed since wavesmith wrote it, and the change would be lost")


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """An empty folder beside `path`, which takes its place and its modes once it is whole."""
    path = Path(os.path.realpath(path))
    stem = f".{path.name}.{secrets.token_hex(4)}"
    partial, earlier = path.with_name(f"{stem}.partial"), path.with_name(f"{stem}.earlier")
    try:
        partial.mkdir(0o700 if path.exists() else 0o777)
        yield partial
        written = _entries(partial)
        record = {name: _digest(each) for name, each in written.items()}
        (partial / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        if path.exists():
            _check_untouched(path)  # again, for a conversion can take long
            for name in (*reversed(written), RECORD, "."):
                if (path / name).exists():
                    shutil.copymode(path / name, partial / name)
            path.rename(earlier)
        partial.rename(path)
    finally:
        if earlier.exists() and not path.exists():
            earlier.rename(path)
        for leftover in (partial, earlier):
            shutil.rmtree(leftover, ignore_errors=True)
