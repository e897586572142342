"""Tuning records: the numbers that won for one kernel on one chip, and how that is known. See docs/tuning.md."""

import bisect
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from wavesmith.errors import SpecError, suggest
from wavesmith.files import (
    FileKind,
    check_format,
    check_outputs,
    current_text,
    parse_toml,
    read_text,
    replacing,
    shipped,
)
from wavesmith.schedules import record_text as text
from wavesmith.targets import find_target

FORMAT = 1
VARIABLE = "WAVESMITH_RECORDS"
FAMILIES = tuple(sorted(path.stem for path in shipped("transforms").glob("*.toml")))  # those that have numbers
_EMPTY = f"# Written by `wavesmith tune`.\nformat = {FORMAT}\nrecords = []\n"
Values = dict[str, int | bool | str]


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    target: str
    family: str
    kernel: Values  # which kernels it is for
    schedule: Values  # empty where nothing beat the default
    figures: Literal["measured", "estimated"]
    name: str = ""
    work: str = ""  # the size that the figures are for
    microseconds: float | None = None
    default_microseconds: float | None = None
    noise_percent: float | None = None
    device: str = ""
    method: str = ""
    date: str = ""

    @property
    def subject(self) -> tuple[str, str, str]:
        return self.target, self.family, json.dumps(self.kernel, sort_keys=True)

    @property
    def instant(self) -> datetime:
        """In UTC unless the date says otherwise. With no date that can be read, it is the earliest."""
        found = datetime.min
        with suppress(ValueError):
            found = datetime.fromisoformat(self.date)
        return found.replace(tzinfo=found.tzinfo or UTC)


def merge(records: Iterable[Record]) -> list[Record]:
    """One for each kernel and target. A measurement beats an estimate; otherwise the later date, then place, wins."""
    ranked = sorted(records, key=lambda record: (record.figures == "measured", record.instant))
    return sorted({record.subject: record for record in ranked}.values(), key=lambda record: record.subject)


def from_document(document: Mapping[str, Any], path: Path) -> tuple[Record, ...]:
    if "format" not in document or not isinstance(document.get("records"), list):
        raise SpecError(f"{path} is not a file of tuning records, which has a format and [[records]]")
    check_format(document["format"], FORMAT, path)
    for key in document.keys() - {"format", "records"}:
        raise SpecError(f"{path}: unknown key {key!r}; a file of tuning records holds only [[records]]")
    records = []
    for number, table in enumerate(document["records"], 1):
        try:
            record = msgspec.convert(table, Record)
            if record.family not in (*FAMILIES, "program"):
                raise SpecError(f"unknown family {record.family!r}; {suggest(record.family, FAMILIES)}")
            records.append(msgspec.structs.replace(record, target=find_target(record.target).name))
        except (msgspec.ValidationError, SpecError) as error:
            raise SpecError(f"{path}: record {number}: {str(error).replace('`$.', '`')}") from None
    return tuple(records)


@lru_cache(maxsize=16)
def _parse(source: str, path: Path) -> tuple[Record, ...]:
    return from_document(parse_toml(source, path), path)


def read(path: Path) -> tuple[Record, ...]:
    return _parse(read_text(path), path)


def from_environment() -> list[Record]:
    records: list[Record] = []
    for name in filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)):
        try:
            records += _parse(current_text(name), Path(name))
        except OSError as error:
            raise SpecError(f"cannot read {name}, which {VARIABLE} names: {error.strerror}") from None
    return records


def existing(path: Path) -> tuple[Record, ...]:
    """Those of an output, which may be new or empty."""
    return read(path) if path.exists() and path.stat().st_size else ()


# For a file that is not one, `read` raises an error that says what is wrong with it.
RECORDS = FileKind("a file of tuning records", lambda path: read(path) is not None, is_added_to=True)


def write(path: Path, records: Iterable[Record]) -> None:
    """Add to the file, in a fixed order. Its own records stay as they are spelled, unless they give way."""
    check_outputs([(path, RECORDS)])
    with _alone_in(path.resolve().parent):
        source = (read_text(path) if path.exists() else "") or _EMPTY
        known, (start, *parts) = _parse(source, path), text.split(source.removesuffix("\n") + "\n")
        if not parts:  # they are an inline array, to which no heading can add
            start = f"{text.comments(start)}format = {FORMAT}\n"
            parts = [text.part(msgspec.to_builtins(record)) for record in known]
        listed = list(zip(known, parts, strict=True))
        winners = {record.subject: record for record in merge([*known, *records])}
        for number, (record, part) in enumerate(listed):
            if (winner := winners[record.subject]) != record and all(winner != each for each, _ in listed):
                listed[number] = winner, text.part(msgspec.to_builtins(winner), part)
        for subject in sorted(winners.keys() - {record.subject for record in known}):
            new = winners[subject], text.part(msgspec.to_builtins(winners[subject]))
            bisect.insort(listed, new, key=lambda each: each[0].subject)
        with replacing(path) as partial:
            partial.write_text(start + ("".join(part for _, part in listed) or "records = []\n"), encoding="utf-8")


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Runs on several GPUs may add to one file."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):  # not every system can lock a folder
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
