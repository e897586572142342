"""Which numbers apply: the target's own, then tuning records, then the user's file, then single settings."""

import os
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from wavesmith.errors import SpecError, suggest
from wavesmith.files import check_format, current_text, parse_toml, read_text, read_toml, shipped
from wavesmith.schedules import records
from wavesmith.schedules.records import FAMILIES, Record, Values
from wavesmith.targets import Target, all_targets, find_target

FORMAT = 1
_KINDS = {bool: "true or false", int: "a whole number", str: "a word", list: "a list of tables"}
Numbers = Mapping[str, Any]
ScheduleOption = Numbers | str | PathLike[str] | None
TransformOption = str | PathLike[str] | None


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


@dataclass(frozen=True, eq=False)
class Overrides:
    """What a user changes. `tables` holds numbers by (target, family); an empty name stands for all."""

    tables: tuple[Mapping[tuple[str, str], Numbers], ...] = ()  # later ones win
    scripts: tuple[tuple[str, Script], ...] = ()  # each for the dispatch of that label, or with none for all
    records: tuple[Record, ...] = ()
    reads_environment: bool = True  # for more records
    dispatch: Values | None = None  # the dispatch of a program that is being scheduled, as its record names it

    @cached_property
    def _key(self) -> Hashable:
        """The tables and records hold dicts, so they go by their text."""
        return repr((self.tables, self.records, self.reads_environment, self.dispatch)), self.scripts

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Overrides) and self._key == other._key

    @property
    def script(self) -> Script | None:
        return dict(self.scripts).get("")

    @property
    def named_script(self) -> Script | None:
        """Of a dispatch's own overrides: the last script that was given for it alone."""
        return next((script for label, script in reversed(self.scripts) if label), None)

    def with_numbers(self, numbers: Numbers, family: str = "") -> "Overrides":
        return replace(self, tables=(*self.tables, {("", family): dict(numbers)}))

    def with_file(self, path: Path, text: str | None = None) -> "Overrides":
        """A file of numbers, or of tuning records."""
        document = read_toml(path) if text is None else parse_toml(text, path)
        if "records" in document:
            return replace(self, records=self.records + records.from_document(document, path))
        return replace(self, tables=(*self.tables, _tables_of(document, path)))

    def with_records(self, path: Path) -> "Overrides":
        return replace(self, records=self.records + records.read(path))

    def with_script(self, path: Path, label: str = "") -> "Overrides":
        return replace(self, scripts=(*self.scripts, (label, Script.read(path))))

    def then(self, later: "Overrides") -> "Overrides":
        reads_environment = self.reads_environment and later.reads_environment
        return Overrides(
            self.tables + later.tables, self.scripts + later.scripts, self.records + later.records, reads_environment
        )

    @property
    def dispatch_labels(self) -> set[str]:
        """A number for one dispatch of a program is named LABEL:NUMBER."""
        names = [name for table in self.tables for numbers in table.values() for name in numbers]
        return {name.rpartition(":")[0] for name in names if ":" in name} | {
            label for label, _ in self.scripts if label
        }

    def for_dispatch(self, program: str, dispatch: str, labels: Collection[str] = ()) -> "Overrides":
        """What applies to one dispatch, which goes by its name or by any of `labels`. Its own numbers win."""

        def labelled(numbers: Numbers, wanted: Collection[str]) -> Numbers:
            parts = [(*name.rpartition(":"), value) for name, value in numbers.items()]
            return {number: value for label, _, number, value in parts if label in wanted}

        tables = tuple(
            {key: labelled(numbers, wanted) for key, numbers in table.items()}
            for wanted in ([""], [dispatch, *labels])
            for table in self.tables
        )
        scripts = tuple(each for each in self.scripts if each[0] in ("", dispatch, *labels))
        return replace(self, tables=tables, scripts=scripts, dispatch={"program": program, "dispatch": dispatch})

    def recorded(self, target: Target, family: str) -> list[Record]:
        """The records in force, one for each kernel. Those that were passed come before the environment's."""
        passed = records.merge(self.records)
        ambient = records.merge(records.from_environment()) if self.reads_environment else []
        found = {record.subject: record for record in (*ambient, *passed)}.values()
        return [record for record in found if (record.target, record.family) == (target.name, family)]

    def numbers(self, target: Target, family: str) -> dict[str, Any]:
        keys = (("", ""), ("", family), (target.name, family))
        # A number given with no family goes to the families that have it.
        others = {name for other in FAMILIES for name in defaults_for(target, other)} - {*defaults_for(target, family)}
        return {
            name: value
            for table in self.tables
            for key in keys
            for name, value in table.get(key, {}).items()
            if key[1] or name not in others
        }


def _tables_of(document: dict[str, Any], path: Path) -> dict[tuple[str, str], Numbers]:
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
            raise SpecError(
                f"{path}: unknown heading {heading!r}; {suggest(heading, [*FAMILIES, *all_targets()])}"
            ) from None
        for family, numbers in table.items():
            if family not in FAMILIES or not isinstance(numbers, dict):
                raise SpecError(f"{path}: {family!r} under {heading} is not an op family; {suggest(family, FAMILIES)}")
            tables[target.name, family] = numbers
    return tables


@cache
def _family_file(family: str) -> Mapping[str, Any]:
    return read_toml(shipped(f"transforms/{family}.toml"))


def defaults_for(target: Target, family: str) -> Numbers:
    """The family's own numbers, as each file that the chip is like changes them. "$name" stands for that fact."""
    own, kind = _family_file(family), "cpu" if target.driver == "cpu" else "gpu"
    tables = [
        own,
        own.get(kind, {}),
        *(each for name, file in target.files.items() for each in (own.get(name, {}), file)),
    ]
    found: dict[str, Any] = {}
    for table in tables:
        numbers = table.get(family, {})
        if not target.is_shipped and table is target.files[target.name]:
            check_names(family, numbers, found, f" in {target.name}.toml")
        found |= {name: getattr(target, n[1:]) if str(n).startswith("$") else n for name, n in numbers.items()}
    return found


def check_names(family: str, numbers: Numbers, defaults: Numbers, source: str = "") -> None:
    for name, value in numbers.items():
        if name not in defaults:
            raise SpecError(f"unknown {family} schedule number {name!r}{source}; {suggest(name, defaults)}")
        if type(value) is not type(defaults[name]):
            raise SpecError(f"{name}{source} must be {_KINDS[type(defaults[name])]}, not {value!r}")


def tuned_numbers(family: str, target: Target, overrides: Overrides, kernel: Values | None) -> Values:
    kind, kernel = ("program", overrides.dispatch) if overrides.dispatch else (family, kernel)
    return next((each.schedule for each in overrides.recorded(target, kind) if each.kernel == kernel), {})


def numbers_for(
    family: str, target: Target, overrides: Overrides, kernel: Values | None = None
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The numbers that apply, and the names of those that the user chose. `kernel` is as a record would name it."""
    defaults, chosen = defaults_for(target, family), overrides.numbers(target, family)
    tuned = tuned_numbers(family, target, overrides, kernel)
    check_names(family, tuned, defaults, " in a tuning record")
    check_names(family, chosen, defaults)
    return {**defaults, **tuned, **chosen}, tuple(sorted(chosen))


NO_OVERRIDES = Overrides()


def overrides_from(family: str, schedule: ScheduleOption, transform: TransformOption) -> Overrides:
    """From the `schedule=` and `transform=` arguments of the Python functions."""
    if schedule is None and transform is None:
        return NO_OVERRIDES
    if not (schedule is None or isinstance(schedule, Mapping | str | PathLike)):
        raise SpecError(f"schedule= takes a dict of numbers or a file's path, not {schedule!r:.40}")
    script = (os.fspath(transform), current_text(transform)) if transform else None
    if schedule is None or isinstance(schedule, Mapping):
        overrides = _from_files(None, script)
        return overrides if schedule is None else overrides.with_numbers(schedule, family)
    return _from_files((os.fspath(schedule), current_text(schedule)), script)


@lru_cache(maxsize=256)
def _from_files(numbers: tuple[str, str] | None, script: tuple[str, str] | None) -> Overrides:
    """Each is a file's name and text, so that a call parses nothing and an edit is still noticed."""
    overrides = Overrides().with_file(Path(numbers[0]), numbers[1]) if numbers else Overrides()
    return replace(overrides, scripts=(("", Script(*script)),) if script else ())
