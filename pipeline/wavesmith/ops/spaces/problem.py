"""One thing to tune, and what the search needs from its op family."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Protocol, cast

from msgspec import Struct

from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler.iree import Options
from wavesmith.errors import SpecError
from wavesmith.ops import part_of
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.spaces.places import Place, Work
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import Overrides
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_REPEAT_PENALTY = 1.05
Kernel = Callable[..., Any]


class Untunable(SpecError):
    """A valid kernel that no record could serve."""


class Problem(Struct, frozen=True):
    name: str
    family: str
    kernel: Values  # as its record names it
    entry: dict[str, Any]  # what to compile. Problems with equal entries share their compiled candidates.
    sizes: dict[str, int]  # what to time it on
    fixed: dict[str, Any] = {}  # numbers that the user set
    weight: float = 1  # its share of the budget

    @property
    def work(self) -> str:
        return ", ".join(f"{name} = {size}" for name, size in self.sizes.items()) or "its fixed sizes"

    def overrides(self, numbers: Values) -> Overrides:
        return Overrides(reads_environment=False).with_numbers({**self.fixed, **numbers}, self.family)


class Candidate(Struct, frozen=True):
    numbers: Values  # empty for the default
    estimate: float  # seconds


@dataclass(frozen=True)
class Sizes:
    """What the user asked to time on."""

    items: int | None = None
    named: Mapping[str, int] = field(default_factory=dict)  # a program's dynamic sizes
    shapes: Sequence[tuple[int, int, int]] = ()

    def items_for(self, target: Target) -> int:
        """By default, enough that the arrays do not fit in any cache."""
        return self.items or (2**24 if target.driver == "cpu" else 2**26)


class Workload(ABC):
    """A problem's inputs on one device."""

    def __init__(self, problem: Problem, place: Place) -> None:
        self._problem, self._place = problem, place

    def open(self, bundle: Bundle) -> Kernel:
        (kernel,) = Kernels(bundle, self._place.device).values()
        return kernel

    @abstractmethod
    def check(self, kernel: Kernel, numbers: Values) -> None:
        """Raises Mismatch if its result differs from the reference."""

    @abstractmethod
    def bind(self, kernel: Kernel) -> Work:
        """The call to time."""


class Space(Protocol):
    """A family's `tuning` module."""

    def problems(self, entry: Entry, target: Target, sizes: Sizes) -> Iterable[Problem]: ...

    def default(self, problem: Problem, target: Target) -> Values:
        """The numbers that it gets with no tuning."""

    def candidates(self, problem: Problem, target: Target) -> Iterable[Values]:
        """Legal numbers. They may repeat."""

    def estimate(self, problem: Problem, numbers: Values, target: Target) -> float:
        """Seconds, by an analytical model."""

    def build(self, problem: Problem, numbers: Values, target: Target, options: Options) -> Bundle:
        """One kernel, with only the variant that is timed. Raises CompileError if it spills."""

    def workload(self, problem: Problem, place: Place) -> Workload: ...


def space_of(family: str) -> Space:
    try:
        return cast(Space, part_of(family, "tuning"))
    except ModuleNotFoundError:
        raise Untunable(f"{family} kernels have no tuning space") from None


def legal(problem: Problem, choices: Mapping[str, Iterable[Any]], fit: Callable[[Values], Values]) -> Iterator[Values]:
    """What `fit` makes of each combination of the choices, except those that it refuses with a SpecError."""
    free = {name: values for name, values in choices.items() if name not in problem.fixed}
    for values in product(*free.values()):
        try:
            yield fit({**dict(zip(free, values, strict=True)), **problem.fixed})
        except SpecError:
            continue


def _varied(candidates: Sequence[Candidate]) -> list[Candidate]:
    """By estimate, but each further schedule of one GEMM tile stands further back, as the tile may be wrong."""
    seen, keyed = Counter[object](), []
    for candidate in sorted(candidates, key=lambda each: each.estimate):
        tile = tuple(map(candidate.numbers.get, ("tile_m", "tile_n", "split_k")))
        keyed.append((candidate.estimate * _REPEAT_PENALTY ** seen[tile], candidate))
        seen[tile] += "tile_m" in candidate.numbers
    return [candidate for _, candidate in sorted(keyed, key=lambda pair: pair[0])]


def ranked(problem: Problem, target: Target) -> list[Candidate]:
    """The default, then every other legal schedule, with the model's best first."""
    space = space_of(problem.family)
    default = space.default(problem, target)
    others = {repr(sorted(each.items())): each for each in space.candidates(problem, target) if each != default}
    candidates = [Candidate(numbers, space.estimate(problem, numbers, target)) for numbers in others.values()]
    return [Candidate({}, space.estimate(problem, default, target)), *_varied(candidates)]


def show(numbers: Values, beside: Values) -> str:
    """Those that differ, as --set takes them."""
    differing = {name: value for name, value in numbers.items() if beside.get(name) != value}
    return (
        ",".join(
            f"{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in differing.items()
        )
        or "the default"
    )
