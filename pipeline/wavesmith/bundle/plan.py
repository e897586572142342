"""A launch plan: what a vmfb function's host code does, as data. Its formulas count that function's arguments."""

from msgspec import Struct

from wavesmith.bundle.formula import Formula


class Place(Struct, frozen=True):
    """Bytes into a buffer. Buffers are numbered: the arguments, the plan's allocations, the module's weights."""

    buffer: int
    offset: Formula = 0


class Launch(Struct, frozen=True, tag="launch"):
    dispatch: str
    grid: tuple[Formula, Formula, Formula]
    bindings: tuple[Place, ...]
    constants: tuple[Formula, ...]  # each is passed as its low 32 bits


class Copy(Struct, frozen=True, tag="copy"):
    source: Place
    destination: Place
    length: Formula


class Weight(Struct, frozen=True, omit_defaults=True):
    """Memory that a module's plans share: a part of one of its constants, or of a named parameter."""

    length: int
    start: int = 0
    constant: int | None = None
    parameter: str = ""  # SCOPE::KEY

    @property
    def is_computed(self) -> bool:
        """By the module's setup."""
        return self.constant is None and not self.parameter


class Result(Struct, frozen=True):
    place: Place
    shape: tuple[Formula, ...]


class Plan(Struct, frozen=True):
    allocations: tuple[Formula, ...]  # in bytes: scratch, and results that the caller does not bring
    steps: tuple[Launch | Copy, ...]  # in order, on one stream
    results: tuple[Result, ...]
