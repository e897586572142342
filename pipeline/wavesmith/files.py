"""Find the files that ship with wavesmith, and read and write users' files."""

import os
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wavesmith.errors import SpecError

PACKAGE = Path(__file__).parent


def shipped(name: str) -> Path:
    """A file or folder under mlir/ or transforms/, in an installed wheel or in a checkout."""
    installed = PACKAGE / "_data"
    return (installed if installed.is_dir() else PACKAGE.parents[1]) / name


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SpecError(f"{path} is not UTF-8 text") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SpecError(f"{path}: {error}") from None


def check_format(found: object, newest: int, path: Path) -> None:
    if type(found) is not int:
        raise SpecError(f"{path}: format must be a whole number with no quotes, not {found!r}")
    if not 1 <= found <= newest:
        raise SpecError(f"{path} has format {found!r}, and this wavesmith reads up to {newest}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`. It takes that file's place only once it is whole."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
