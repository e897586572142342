"""The problems in what a user brings: kernel lists, MLIR files and logs."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import structs

from wavesmith.errors import SpecError
from wavesmith.kernel_list import Entry
from wavesmith.targets import Target
from wavesmith.tuning.journal import key_of
from wavesmith.tuning.problem import Problem, Sizes, space_of

Say = Callable[[str], None]


def of_entries(entries: Iterable[Entry], target: Target, sizes: Sizes, warn: Say) -> Iterator[Problem]:
    for entry in entries:
        try:
            if entry.overrides.script:
                raise SpecError("it brings a transform script of its own")
            yield from space_of(entry.family).problems(entry, target, sizes)
        except SpecError as error:
            warn(f"left out {entry.name}: {error}")


def distinct(problems: Iterable[Problem]) -> list[Problem]:
    """Those that one record would serve are one problem."""
    found: dict[str, Problem] = {}
    for problem in problems:
        key = key_of(problem.family, problem.kernel)
        first = found.get(key)
        found[key] = structs.replace(first, weight=first.weight + problem.weight) if first else problem
    return list(found.values())
