"""Which numbers apply: the target's own, then the user's file, then single settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from wavesmith.errors import SpecError, suggest
from wavesmith.files import read_text, read_toml, shipped
from wavesmith.ops.elementwise.schedule import SCRIPT, Schedule
from wavesmith.targets import TARGETS, Target, find_target

FORMAT = 1
FAMILIES = ("elementwise",)
Numbers = Mapping[str, Any]


@dataclass(frozen=True)
class Script:
    """A transform script. `label` is for messages; only `name` is stored."""

    label: str
    text: str

    @property
    def name(self) -> str:
        return Path(self.label).name

    @staticmethod
    def read(path: Path) -> "Script":
        return Script(str(path), read_text(path))


@cache
def shipped_script() -> Script:
    return Script(SCRIPT, read_text(shipped(SCRIPT)))


@dataclass(frozen=True)
class Overrides:
    """What a user changes. `tables` holds numbers by (target, family); an empty name stands for all."""

    tables: tuple[Mapping[tuple[str, str], Numbers], ...] = ()  # later ones win
    script: Script | None = None

    def with_numbers(self, numbers: Numbers) -> "Overrides":
        return Overrides((*self.tables, {("", ""): dict(numbers)}), self.script)

    def with_file(self, path: Path) -> "Overrides":
        return Overrides((*self.tables, _read_schedule_file(path)), self.script)

    def with_script(self, path: Path) -> "Overrides":
        return Overrides(self.tables, Script.read(path))

    def then(self, later: "Overrides") -> "Overrides":
        return Overrides(self.tables + later.tables, later.script or self.script)

    def numbers(self, target: Target, family: str) -> dict[str, Any]:
        keys = (("", ""), ("", family), (target.name, family))
        return {name: value for table in self.tables for key in keys for name, value in table.get(key, {}).items()}


def _read_schedule_file(path: Path) -> dict[tuple[str, str], Numbers]:
    document = read_toml(path)
    check_format(document.pop("format", FORMAT), FORMAT, path)
    tables: dict[tuple[str, str], Numbers] = {}
    for heading, table in document.items():
        if not isinstance(table, dict):
            raise SpecError(f"{path}: {heading!r} must stand under a heading such as [elementwise]")
        if heading in FAMILIES:
            tables["", heading] = table
            continue
        try:
            target = find_target(heading)
        except SpecError:
            raise SpecError(f"{path}: unknown heading {heading!r}; {suggest(heading, [*FAMILIES, *TARGETS])}") from None
        for family, numbers in table.items():
            if family not in FAMILIES or not isinstance(numbers, dict):
                raise SpecError(f"{path}: {family!r} under {heading} is not an op family; {suggest(family, FAMILIES)}")
            tables[target.name, family] = numbers
    return tables


def check_format(found: object, newest: int, path: Path) -> None:
    if type(found) is not int or not 1 <= found <= newest:
        raise SpecError(f"{path} has format {found!r}, and this wavesmith reads up to {newest}")


@cache
def _defaults(target_name: str, family: str) -> Numbers:
    return _read_schedule_file(shipped(f"transforms/targets/{target_name}.toml"))["", family]


def elementwise_schedule(target: Target, overrides: Overrides) -> Schedule:
    defaults, chosen = _defaults(target.name, "elementwise"), overrides.numbers(target, "elementwise")
    for name, value in chosen.items():
        if name not in defaults:
            raise SpecError(f"unknown schedule number {name!r}; {suggest(name, defaults)}")
        if type(value) is not type(defaults[name]):
            expected = "true or false" if isinstance(defaults[name], bool) else "a whole number"
            raise SpecError(f"{name} must be {expected}, not {value!r}")
    schedule = Schedule(**{**defaults, **chosen}, chosen=frozenset(chosen))
    schedule.check(target)
    return schedule
