"""How a kernel of the select family is called. The payload and the runtime both go by this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wavesmith.bundle.manifest import FactGuard


@dataclass(frozen=True)
class Form:
    """A function takes its inputs, each part's columns and the counts, as bytes; then scalars; then words."""

    columns: int
    parts: int
    counts: int
    is_whole: bool  # each result is as long as the input
    axes: int

    @staticmethod
    def of(definition: Mapping[str, Any]) -> "Form":
        is_sum, layout = definition["op"] == "cumsum", definition.get("layout")
        parts = len(definition["where"]) + 1 if layout == "separate" else 1
        is_whole = is_sum or layout == "joined"
        return Form(len(definition["columns"]), parts, 0 if is_sum else parts, is_whole, definition.get("axes", 0))

    def output_rank(self, rank: int) -> int:
        return min(rank, 1) * (2 if self.axes > 1 else 1)

    def word_names(self, inputs: int, rank: int) -> list[str]:
        """64-bit integers. Offsets and strides are in bytes, and a contiguous variant, of rank 0, has no strides."""
        names = ["n", *(f"size{axis}" for axis in range(1, rank))]
        for stem, count, axes in (("in", inputs, rank), ("out", self.columns * self.parts, self.output_rank(rank))):
            for number in range(count):
                names += [f"{stem}{number}_offset", *(f"{stem}{number}_stride{axis}" for axis in range(axes))]
        names += [f"room{part}" for part in range(self.parts)]
        names += [f"extent{axis}" for axis in range(1, self.axes)]
        return [*names, "count_offset"] if self.counts else names


@dataclass(frozen=True)
class Views:
    """The views that a variant takes, or that a call has."""

    rank: int  # of the inputs, once dimensions are merged; 0 if inputs and results are all contiguous
    alignment: int = 1  # each contiguous input starts at a multiple of this many items

    @staticmethod
    def of(guard: FactGuard) -> "Views":
        return Views(int(guard.facts["rank"]), int(guard.facts["alignment"]))

    @property
    def guard(self) -> FactGuard:
        return FactGuard({"rank": self.rank, "alignment": self.alignment})

    @property
    def name(self) -> str:
        return f"strided_{self.rank}d" if self.rank else "contiguous"

    def takes(self, call: "Views") -> bool:
        return call.rank <= self.rank and call.alignment % self.alignment == 0
