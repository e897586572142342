"""Tuning records: the numbers that won for one kernel on one chip, and how that is known. See docs/tuning.md."""

import json
import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from wavesmith.bundle.manifest import FAMILIES
from wavesmith.errors import SpecError, suggest
from wavesmith.files import check_format, read_toml, replacing
from wavesmith.targets import find_target

FORMAT = 1
VARIABLE = "WAVESMITH_RECORDS"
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


def merge(records: Iterable[Record]) -> list[Record]:
    """One for each kernel and target. A measurement beats an estimate; otherwise the later date, then place, wins."""
    ranked = sorted(records, key=lambda record: (record.figures == "measured", record.date))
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
            if record.family not in FAMILIES:
                raise SpecError(f"unknown family {record.family!r}; {suggest(record.family, FAMILIES)}")
            records.append(msgspec.structs.replace(record, target=find_target(record.target).name))
        except (msgspec.ValidationError, SpecError) as error:
            raise SpecError(f"{path}: record {number}: {str(error).replace('`$.', '`')}") from None
    return tuple(records)


def read(path: Path) -> tuple[Record, ...]:
    return from_document(read_toml(path), path)


@lru_cache(maxsize=16)
def _read_version(path: Path, *version: int) -> tuple[Record, ...]:
    return read(path)


def from_environment() -> list[Record]:
    records: list[Record] = []
    for path in map(Path, filter(None, os.environ.get(VARIABLE, "").split(os.pathsep))):
        try:
            status = path.stat()
            records += _read_version(path, status.st_ino, status.st_mtime_ns, status.st_size)
        except OSError as error:
            raise SpecError(f"cannot read {path}, which {VARIABLE} names: {error.strerror}") from None
    return records


def _toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{key if key.isidentifier() else _toml(key)} = {_toml(each)}" for key, each in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def write(path: Path, records: Iterable[Record]) -> None:
    """In a fixed order, and a line for each fact, so that a change reads well as a diff."""
    tables = [
        "\n[[records]]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in msgspec.to_builtins(record).items())
        for record in merge(records)
    ]
    with replacing(path) as partial:
        text = f"# Written by `wavesmith tune`.\nformat = {FORMAT}\n" + ("".join(tables) or "records = []\n")
        partial.write_text(text, encoding="utf-8")
