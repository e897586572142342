"""Benchmarks. Each suite is a module with `SECTIONS`, and with `precompile(target)` if it has GPU work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from wavesmith.errors import WavesmithError

SUITES = (
    "elementwise",
    "rowwise",
    "select",
    "quantize",
    "gemm",
    "quantized_linear",
    "weight_formats",
    "experts",
    "attention",
    "calls",
    "programs",
    "models",
    "tuning",
    "startup",
    "simulator",
    "estimates",
)


class Unavailable(WavesmithError):
    """This machine lacks what a section needs."""


@dataclass(frozen=True)
class Row:
    """Times are in seconds. Without `beside`, the row is one figure."""

    work: str
    where: str
    ours: float
    beside: str = ""
    theirs: float | None = None
    unit: str = "s"
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """Above 1, ours is the smaller."""
        return None if self.theirs is None else self.theirs / self.ours


Section = Callable[[], Iterator[Row]]
