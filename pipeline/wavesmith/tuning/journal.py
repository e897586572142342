"""What a run has found so far, on disk, so that the next one can go on from there."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from wavesmith.files import FileKind, head
from wavesmith.schedules.records import Record

_START = b'\n{"key":'
PROGRESS = FileKind("the notes of a tuning run", lambda path: _START.startswith(head(path, len(_START))), True)


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    key: str
    starts: int = 0  # of a candidate that has not finished
    seconds: float | None = None
    dropped: str = ""
    record: Record | None = None
    is_complete: bool = False


def key_of(*subject: object) -> str:
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:24]


class Journal:
    """A line of JSON for each note. With no path it is kept in memory."""

    def __init__(self, path: Path | None = None, like: Path | None = None) -> None:
        """Notes hold records, so a new file is as private as the file `like`."""
        self._mode = like.stat().st_mode & 0o666 if like and like.exists() else 0o666
        self._path, self._notes = path, dict[str, Note]()
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            with suppress(ValueError, RecursionError):  # a kill can cut a line short; that trial is run again
                note = msgspec.json.decode(line, type=Note)
                self._notes[note.key] = note

    def __getitem__(self, key: str) -> Note:
        return self._notes.get(key) or Note(key)

    def add(self, note: Note) -> None:
        self._notes[note.key] = note
        if self._path:
            with open(self._path, "ab", opener=lambda name, flags: os.open(name, flags, self._mode)) as file:
                file.write(b"\n" + msgspec.json.encode(note))

    def remove(self) -> None:
        if self._path:
            self._path.resolve().unlink(missing_ok=True)
