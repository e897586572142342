"""Read kernels.toml."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler.iree import Options
from wavesmith.errors import SpecError, suggest
from wavesmith.files import check_format, read_toml, user_path
from wavesmith.jit.family import Family
from wavesmith.ops import FAMILIES, part_of
from wavesmith.schedules import NO_OVERRIDES, Overrides
from wavesmith.targets import Target

FORMAT = 1
_SHARED_KEYS = ("op", "schedule", "transform")


@dataclass(frozen=True)
class Entry:
    name: str
    family: str
    spec: Any
    overrides: Overrides
    table: Mapping[str, Any]  # its own keys, and its op
    folder: Path
    files: tuple[Path, ...]  # that it names

    @property
    def implementation(self) -> Family[Any, Any]:
        return part_of(self.family, "family").FAMILY  # type: ignore[no-any-return]

    def build(self, target: Target, later: Overrides = NO_OVERRIDES, options: Options = Options()) -> Bundle:  # noqa: B008
        return self.implementation.build(self.name, self.spec, target, self.overrides.then(later), options)

    def cache_paths(self, target: Target, later: Overrides = NO_OVERRIDES) -> list[Path]:
        return self.implementation.cache_paths(self.spec, target, self.overrides.then(later))


def read_kernel_list(path: Path) -> list[Entry]:
    document = read_toml(path)
    check_format(document.pop("format", FORMAT), FORMAT, path)
    kernels, records = document.pop("kernels", {}), document.pop("records", "")
    if isinstance(records, list) and not kernels:
        raise SpecError(f"{path} holds tuning records, not kernels; give it to compile as --records, or to tune as -o")
    if not isinstance(records, str):
        raise SpecError(f"{path}: records in a kernel list is the path of a file of tuning records")
    for key in document:
        raise SpecError(f"{path}: unknown key {key!r}; each kernel goes under a heading such as [kernels.my_add]")
    if not isinstance(kernels, dict) or not kernels:
        raise SpecError(f"{path} lists no kernel; each goes under a heading such as [kernels.my_add]")
    entries = []
    for name, table in kernels.items():
        try:
            entries.append(read_entry(name, table, path.parent))
        except SpecError as error:
            raise SpecError(f"{path}: [kernels.{name}]: {error}") from None
    tuned = Overrides().with_records(path.parent / user_path(records)) if records else Overrides()
    return [replace(entry, overrides=tuned.then(entry.overrides)) for entry in entries]


def read_entry(name: str, table: Mapping[str, Any], folder: Path = Path()) -> Entry:
    if not re.fullmatch(r"\w[\w-]{0,99}", name):
        raise SpecError(f"the name {name!r} must be at most 100 letters, digits, _ and -")
    if not isinstance(table, Mapping):
        raise SpecError("it must be a table of keys, such as expr and dtype")
    by_op = {op: each for each in (part_of(name, "family").FAMILY for name in FAMILIES) for op in each.ops}
    op = table.get("op", "program" if "file" in table else "elementwise")
    if not isinstance(op, str) or op not in by_op:
        raise SpecError(f"unknown op {op!r}; {suggest(str(op), by_op)}")
    family = by_op[op]
    for key in table:
        if key not in (*family.keys, *_SHARED_KEYS):
            everything = [*family.keys, *_SHARED_KEYS, *(["file"] if "expr" not in table and "op" not in table else [])]
            raise SpecError(f"unknown key {key!r}; {suggest(key, everything)}")
    overrides, schedule, transform = Overrides(), table.get("schedule", {}), table.get("transform", "")
    scripts = transform if isinstance(transform, dict) else {"": transform}
    if not isinstance(schedule, dict | str) or not all(isinstance(each, str) for each in scripts.values()):
        raise SpecError(
            "schedule must be a table of numbers or a file's path, and transform a file's path or a table of them"
        )
    if scripts.keys() - {""} and op != "program":
        raise SpecError("only a program's dispatches take scripts of their own")
    own = {key: value for key, value in table.items() if key not in _SHARED_KEYS}
    named = [key for key in ("file", "schedule") if isinstance(table.get(key), str) and table[key]]
    files = {key: folder / user_path(table[key]) for key in named}
    if "file" in files:
        own["file"] = str(user_path(own["file"]))
    if "schedule" in files:
        overrides = overrides.with_file(files["schedule"])
    else:
        overrides = overrides.with_numbers(schedule if isinstance(schedule, dict) else {})
    for label, script in filter(itemgetter(1), scripts.items()):
        files[f"transform {label}"] = folder / user_path(script)
        overrides = overrides.with_script(files[f"transform {label}"], label)
    spec = family.from_entry(op, own, folder)
    family.signature(spec)  # refuses a type error before anything compiles
    return Entry(name, family.name, spec, overrides, {"op": op, **own}, folder, tuple(files.values()))
