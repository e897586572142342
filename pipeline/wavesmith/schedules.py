"""Which numbers apply: the target's own, then the user's file, then single settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from wavesmith.bundle import manifest
from wavesmith.errors import SpecError, suggest
from wavesmith.files import read_text, read_toml, shipped
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.targets import TARGETS, Target, find_target

FORMAT = 1
FAMILIES = tuple(family for family in manifest.FAMILIES if family != "program")
_KINDS = {bool: "true or false", int: "a whole number", str: "a word"}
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
def shipped_script(family: str) -> Script:
    name = f"transforms/{family}.mlir"
    return Script(name, read_text(shipped(name)))


@dataclass(frozen=True)
class Overrides:
    """What a user changes. `tables` holds numbers by (target, family); an empty name stands for all."""

    tables: tuple[Mapping[tuple[str, str], Numbers], ...] = ()  # later ones win
    script: Script | None = None

    def with_numbers(self, numbers: Numbers, family: str = "") -> "Overrides":
        return Overrides((*self.tables, {("", family): dict(numbers)}), self.script)

    def with_file(self, path: Path) -> "Overrides":
        return Overrides((*self.tables, _read_schedule_file(path)), self.script)

    def with_script(self, path: Path) -> "Overrides":
        return Overrides(self.tables, Script.read(path))

    def then(self, later: "Overrides") -> "Overrides":
        return Overrides(self.tables + later.tables, later.script or self.script)

    def numbers(self, target: Target, family: str) -> dict[str, Any]:
        keys = (("", ""), ("", family), (target.name, family))
        # A number given with no family goes to the families that have it.
        others = {name for other in FAMILIES for name in _defaults(target.name, other)} - {
            *_defaults(target.name, family)
        }
        return {
            name: value
            for table in self.tables
            for key in keys
            for name, value in table.get(key, {}).items()
            if key[1] or name not in others
        }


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
    if type(found) is not int:
        raise SpecError(f"{path}: format must be a whole number with no quotes, not {found!r}")
    if not 1 <= found <= newest:
        raise SpecError(f"{path} has format {found!r}, and this wavesmith reads up to {newest}")


@cache
def _defaults(target_name: str, family: str) -> Numbers:
    return _read_schedule_file(shipped(f"transforms/targets/{target_name}.toml"))["", family]


def numbers_for(family: str, target: Target, overrides: Overrides) -> tuple[dict[str, Any], frozenset[str]]:
    """The numbers that apply, and the names of those that the user chose."""
    defaults, chosen = _defaults(target.name, family), overrides.numbers(target, family)
    for name, value in chosen.items():
        if name not in defaults:
            raise SpecError(f"unknown {family} schedule number {name!r}; {suggest(name, defaults)}")
        if type(value) is not type(defaults[name]):
            raise SpecError(f"{name} must be {_KINDS[type(defaults[name])]}, not {value!r}")
    return {**defaults, **chosen}, frozenset(chosen)


def elementwise_schedule(target: Target, overrides: Overrides) -> Schedule:
    numbers, chosen = numbers_for("elementwise", target, overrides)
    schedule = Schedule(**numbers, chosen=chosen)
    schedule.check(target)
    return schedule


def overrides_from(
    family: str, schedule: Numbers | str | PathLike[str] | None, transform: str | PathLike[str] | None
) -> Overrides:
    """From the `schedule=` and `transform=` arguments of the Python functions."""
    overrides = Overrides()
    if schedule is not None:
        overrides = (
            overrides.with_numbers(schedule, family)
            if isinstance(schedule, Mapping)
            else overrides.with_file(Path(schedule))
        )
    return overrides if transform is None else overrides.with_script(Path(transform))
