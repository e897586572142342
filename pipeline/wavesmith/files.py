"""Find the files that ship with wavesmith, and read and write users' files."""

import errno
import hashlib
import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from wavesmith.errors import SpecError

PACKAGE = Path(__file__).parent
_MOST_LEVELS = 32  # of tables and arrays
_CLOCK_TICK = 2 * 10**9  # nanoseconds; the coarsest that a file system keeps
_SUMS = ".wavesmith-sums"
_texts: dict[str, tuple[object, str]] = {}


def shipped(name: str) -> Path:
    """A file or folder under mlir/, transforms/ or launcher/, in an installed wheel or in a checkout."""
    installed = PACKAGE / "_data"
    return (installed if installed.is_dir() else PACKAGE.parents[1]) / name


def user_path(name: str | os.PathLike[str]) -> Path:
    """A path as a user wrote it, which no shell may have seen."""
    if "\0" in os.fspath(name):
        raise SpecError(f"{os.fspath(name)!r} cannot name a file")
    return Path(os.path.expanduser(name))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SpecError(f"{path} is not UTF-8 text") from None


def current_text(path: str | os.PathLike[str]) -> str:
    """For the price of a stat. While the file is unchanged this is one object, so it is a quick key to a cache."""
    name = os.fspath(path)
    status = os.stat(user_path(name) if name.startswith("~") else name)
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    known, text = _texts.get(name, (None, ""))
    if known != version:
        # A second edit within one tick would leave the version as it is.
        is_settled = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) > _CLOCK_TICK
        text = text if (found := read_text(user_path(name))) == text else found
        if len(_texts) >= 256:
            _texts.clear()
        _texts[name] = version if is_settled else None, text
    return text


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    with suppress(RecursionError):
        try:
            document = tomllib.loads(text)
        except ValueError as error:
            # Quoted, so that a character that cannot be seen shows.
            place = re.search(r"at line (\d+)", str(error))
            line = f": {text.split(chr(10))[int(place[1]) - 1][:80]!r}" if place else ""
            raise SpecError(f"{path}: {error}{line}") from None
        # Dotted keys nest without the parser's recursion, and would overflow the stack of whatever came next.
        level: list[Any] = [document]
        for _ in range(_MOST_LEVELS):
            if any(isinstance(value, int) and value.bit_length() > 64 for value in level):
                raise SpecError(f"{path} has a whole number of more than 64 bits")
            lists = [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]
            if not (level := [value for values in lists for value in values]):
                return document
    raise SpecError(f"{path} is nested more than {_MOST_LEVELS} deep")


def check_format(found: object, newest: int, path: Path) -> None:
    if type(found) is not int:
        raise SpecError(f"{path}: format must be a whole number with no quotes, not {found!r}")
    if not 1 <= found <= newest:
        raise SpecError(f"{path} has format {found!r}, and this wavesmith reads up to {newest}")


class FileKind(NamedTuple):
    """What an output holds. It may take the place only of a file that `recognizes` accepts, or of an empty one."""

    name: str
    recognizes: Callable[[Path], bool]
    is_added_to: bool = False  # what it holds stays, so it may be an input too, but not a stream
    makes_folder: bool = False


def head(path: Path, length: int) -> bytes:
    with path.open("rb") as file:
        return file.read(length)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _descriptor(path: Path) -> int | None:
    """The one that a name such as /dev/stdout or /dev/fd/3 stands for. The shell may have opened a file on it."""
    for number in (1, 2, *([int(path.name)] if path.name.isdecimal() else [])) if path.is_symlink() else ():
        with suppress(OSError, OverflowError):
            if os.path.samestat(path.stat(), os.fstat(number)):
                return number
    return None


def is_stream(path: Path) -> bool:
    """Whether it is written to and never replaced, as a pipe, /dev/null and /dev/stdout are."""
    return path.is_fifo() or path.is_char_device() or _descriptor(path) is not None


def _is_read_only(path: Path, status: os.stat_result) -> bool:
    return not (status.st_mode & 0o222 and os.access(path, os.W_OK))  # root may write anything, but should not


def check_outputs(outputs: Iterable[tuple[Path, FileKind]], inputs: Iterable[Path] = ()) -> None:
    """Refuse outputs that could not be written, or whose writing would lose something. Call it before the work."""

    def identity(path: Path) -> object:
        status = _status(path)
        return (status.st_dev, status.st_ino) if status else Path(os.path.realpath(path))

    read = {identity(path): path for path in inputs if os.path.exists(path)}
    written: dict[object, Path] = {}
    for path, kind in outputs:
        status, real, key = _status(path), Path(os.path.realpath(path)), identity(path)
        is_filled = bool(status and status.st_size)
        if key in read and not (kind.is_added_to and is_filled):
            raise SpecError(f"cannot write {path}: it is the input {read[key]}; name another output")
        if is_stream(path):
            if kind.is_added_to:
                raise SpecError(f"cannot write {path}: it is read back, so it must be a plain file")
            continue
        for other in filter(written.__contains__, (key, *real.parents)):
            raise SpecError(f"cannot write both {written[other]} and {path}: they need the same name")
        written[key] = path
        folder = next(each for each in real.parents if each.exists()) if kind.makes_folder else real.parent
        if status and not stat.S_ISREG(status.st_mode):
            raise SpecError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a file'}")
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise SpecError(
                f"cannot write {path}: its folder {'is read-only' if folder.is_dir() else 'does not exist'}"
            )
        if status and _is_read_only(path, status):
            raise SpecError(f"cannot write {path}: it is read-only")
        if is_filled and not kind.recognizes(path):
            raise SpecError(f"{path} exists and is not {kind.name}; name another output, or move it away")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file to write. Once whole, it takes the place of `path`, or of its target, with that file's mode."""
    to_stream, real = is_stream(path), Path(os.path.realpath(path))
    partial = (Path(tempfile.gettempdir()) if to_stream else real.parent) / f".{secrets.token_hex(8)}.partial"
    try:
        if earlier := _status(path):
            if not to_stream and _is_read_only(path, earlier):
                raise PermissionError(errno.EACCES, "it is read-only")
            partial.touch(0o600, exist_ok=False)
        yield partial
        if to_stream:
            _send(partial, path)
            return
        with partial.open("rb+") as written:
            if earlier := _status(real):
                _copy_permissions(real, earlier, partial)
            os.fsync(written.fileno())
        partial.replace(real)
    except OSError as error:
        if error.filename and str(error.filename) != str(partial):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _send(source: Path, stream: Path) -> None:
    descriptor = _descriptor(stream)
    sys.stdout.flush()
    with source.open("rb") as file, open(stream if descriptor is None else os.dup(descriptor), "wb") as destination:
        shutil.copyfileobj(file, destination)


def _copy_permissions(source: Path, status: os.stat_result, destination: Path) -> None:
    for owners in ((-1, status.st_gid), (status.st_uid, -1)) if sys.platform != "win32" else ():
        with suppress(OSError):
            os.chown(destination, *owners)
    with suppress(OSError):  # some file systems have no modes
        if destination.stat().st_gid == status.st_gid:
            shutil.copystat(source, destination)  # access lists too
            os.utime(destination)
        else:  # what one group could do, another must not
            destination.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


class Generated:
    """A folder of files that people may edit. It keeps their checksums, which tell an edited one from ours."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._sums = folder, folder / _SUMS
        self._lines = set(read_text(self._sums).splitlines()) if self._sums.is_file() else set()

    @staticmethod
    def _line(name: str, data: bytes) -> str:
        return f"{hashlib.sha256(data).hexdigest()}  {name}"

    def output(self, name: str, data: bytes | None = None) -> tuple[Path, FileKind]:
        """For `check_outputs`. `data` is what will be written, if that is known."""

        def recognizes(path: Path) -> bool:
            return (found := path.read_bytes()) == data or self._line(name, found) in self._lines

        return self._folder / name, FileKind("as wavesmith wrote it", recognizes, makes_folder=True)

    def write(self, name: str, data: bytes) -> None:
        check_outputs([self.output(name, data)])
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        # Noted first and only ever added to, so that neither a kill nor a second writer makes a file look edited.
        if (line := self._line(name, data)) not in self._lines:
            with self._sums.open("a", encoding="utf-8") as sums:
                sums.write(line + "\n")
        with replacing(self._folder / name) as partial:
            partial.write_bytes(data)
