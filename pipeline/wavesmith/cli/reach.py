"""A number of the user's that reaches no kernel is an error: the user would think that it had been tried."""

import argparse
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from wavesmith.bundle.manifest import Bundle
from wavesmith.cli.text import assignments, literal
from wavesmith.errors import SpecError, suggest
from wavesmith.schedules import Overrides, numbers_for
from wavesmith.targets import TARGETS, Target

# These choose among schedules, so no dispatch records them.
_CHOOSING = {
    "attention": {"few_rows", "split_tile_n", "waves_per_cu"},
    "experts": {"tiles", "waves_per_cu"},
    "gemm": {"tiles", "shapes"},
    "quantized_linear": {"tiles", "narrow_tiles", "few_rows", "waves_per_cu"},
}
# A number by which a dispatch of a program shows its family.
_MARKS = {"slack": "attention", "task_rows": "attention", "tile_m": "gemm"}


class Taker(NamedTuple):
    target: str
    family: str
    numbers: set[str]


def takers_in(bundles: Iterable[Bundle]) -> Iterator[Taker]:
    for bundle in bundles:
        family = bundle.manifest.kernels[0].family
        for module in bundle.manifest.modules:
            for dispatch in module.dispatches:
                marked = (kind for number, kind in _MARKS.items() if number in dispatch.schedule)
                kind = family if family != "program" else next(marked, "elementwise")
                known = family_taker(TARGETS[module.target], kind).numbers
                yield Taker(module.target, kind, known & {*dispatch.schedule, *_CHOOSING.get(kind, ())})


def family_taker(target: Target, family: str) -> Taker:
    return Taker(target.name, family, set(numbers_for(family, target, Overrides(reads_environment=False))[0]))


def check_reach(source: str, overrides: Overrides, takers: Iterable[Taker], is_shared: bool = False) -> None:
    """A shared file may hold numbers for other targets and families, if some are for these."""
    takers, reaches = list(takers), dict[str, bool]()
    for (target, family), numbers in (item for table in overrides.tables for item in table.items()):
        here = [each for each in takers if target in ("", each.target)]
        for name in (name for name in numbers if ":" not in name and (here or not target)):
            reaches[name] = reaches.get(name) or any(family in ("", t.family) and name in t.numbers for t in here)
    missed = [name for name, is_reached in reaches.items() if not is_reached]
    if missed and not (is_shared and any(reaches.values())):
        taken = sorted({name for each in takers for name in each.numbers})
        others = suggest(missed[0], taken) if taken else "every dispatch keeps IREE's schedule"
        raise SpecError(f"{source}: none of these kernels takes {missed[0]}; {others}")


def set_numbers(options: argparse.Namespace) -> Overrides:
    return Overrides().with_numbers({name: literal(text) for name, text in assignments(options.set, "--set").items()})


def check_numbers(options: argparse.Namespace, takers: list[Taker]) -> None:
    check_reach("--set", set_numbers(options), takers)
    if options.schedule:
        check_reach(str(options.schedule), Overrides().with_file(options.schedule), takers, is_shared=True)
