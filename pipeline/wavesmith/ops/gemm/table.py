"""A target's table of GEMM schedules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wavesmith.bundle.conventions.matrix import LAYOUTS
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.errors import SpecError, suggest
from wavesmith.schedules import Overrides, check_names, numbers_for, tuned_numbers
from wavesmith.targets import Target

TYPE_NAMES = ("f16", "bf16", "f32", "i8", "fp8", "mxfp8", "mxfp4")
MATCHING_KEYS = ("types", "layout", "m", "n", "k")
_SHAPING = frozenset({"instruction", "tile_m", "tile_n", "tile_k", "waves_m", "waves_n", "split_k"})


@dataclass(frozen=True)
class GemmTable:
    """A target's [gemm] numbers. An entry of `tiles` or `shapes` says what it is for, and what differs from `usual`."""

    usual: Mapping[str, Any]
    tiles: Sequence[Mapping[str, Any]]
    shapes: Sequence[Mapping[str, Any]]
    chosen: Mapping[str, Any]  # the user's, which win over every entry
    recorded: Sequence[Mapping[str, Any]] = ()  # more shapes, from tuning records, which come first

    def _schedule(self, entry: Mapping[str, Any]) -> Schedule:
        return Schedule(**{**self.usual, **{k: v for k, v in entry.items() if k not in MATCHING_KEYS}, **self.chosen})

    @staticmethod
    def _applies(entry: Mapping[str, Any], type_name: str, layout: str) -> bool:
        return type_name in entry.get("types", [type_name]) and entry.get("layout", layout) == layout

    def all_tiles(self, type_name: str, layout: str) -> list[Schedule]:
        """Largest first."""
        return [self._schedule(entry) for entry in self.tiles if self._applies(entry, type_name, layout)] or [
            self._schedule({})
        ]

    @property
    def is_shaped_by_user(self) -> bool:
        return bool(_SHAPING & {*self.chosen})

    def general(self, type_name: str, layout: str) -> list[Schedule]:
        """A user who sets the tile gets that one alone."""
        return self.all_tiles(type_name, layout)[: 1 if self.is_shaped_by_user else None]

    def exact(self, type_name: str, layout: str) -> dict[tuple[int, int, int], Schedule]:
        """By M, N and K. An M of 0 stands for any. The first entry for a shape wins."""
        entries = [entry for entry in [*self.recorded, *self.shapes][::-1] if self._applies(entry, type_name, layout)]
        found = {(entry.get("m", 0), entry["n"], entry["k"]): self._schedule(entry) for entry in entries}
        return dict(sorted(found.items(), key=lambda item: item[0][0] == 0))


def check_gemm_entry(where: str, entry: object) -> None:
    """Its MATCHING_KEYS. `where` is "tiles" or "shapes"."""
    if not isinstance(entry, Mapping):
        raise SpecError(f"each of {where} must be a table of numbers, not {entry!r:.40}")
    if not isinstance(types := entry.get("types", []), list):
        raise SpecError(f'types in {where} must be a list, such as ["f16", "bf16"]')
    for name, value, known in [
        *(("type", each, TYPE_NAMES) for each in types),
        ("layout", entry.get("layout", "nn"), LAYOUTS),
    ]:
        if value not in known:
            raise SpecError(f"unknown {name} {value!r} in {where}; {suggest(str(value), known)}")
    sizes = {name: entry[name] for name in "mnk" if name in entry}
    if where == "tiles" and sizes:
        raise SpecError("an entry with m, n or k belongs in shapes, not in tiles")
    if where == "shapes" and not (
        {"n", "k"} <= sizes.keys() and all(type(size) is int and size > 0 for size in sizes.values())
    ):
        raise SpecError("each of shapes needs n and k, and may have m; all are whole numbers above 0")


def table_for(target: Target, overrides: Overrides) -> GemmTable:
    """A user's `tiles` replace the target's. A user's `shapes` do too, so that an entry can be taken away."""
    numbers, chosen = numbers_for("gemm", target, overrides)
    tiles, shapes = numbers.pop("tiles"), numbers.pop("shapes")
    recorded = [
        {**{key: value for key, value in each.kernel.items() if key != "type"}, **each.schedule}
        | {"types": [each.kernel.get("type")]}
        for each in overrides.recorded(target, "gemm")
        if each.schedule
    ]
    for kind, place, entries in (("tiles", "", tiles), ("shapes", "", shapes), ("shapes", "a tuning record", recorded)):
        for entry in entries:
            check_gemm_entry(kind, entry)
            own = {name: value for name, value in entry.items() if name not in MATCHING_KEYS}
            check_names("gemm", own, numbers, f" in {place or kind}")
    # A record for one dispatch of a program must win over the tiles, as the user's numbers do.
    named = [*chosen, *tuned_numbers("gemm", target, overrides, None)]
    return GemmTable(numbers, tiles, shapes, {name: numbers[name] for name in named if name in numbers}, recorded)
