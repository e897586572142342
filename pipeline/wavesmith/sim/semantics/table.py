"""How an arithmetic instruction is described: a signature, a NumPy function and a rule for undefined bits."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from wavesmith.sim.arrays import Lanes

Function = Callable[..., Lanes]


@dataclass(frozen=True)
class Type:
    name: str
    width: int
    dtype: np.dtype[Any]
    unsigned: np.dtype[Any]

    @property
    def ones(self) -> Lanes:
        return self.unsigned.type((1 << self.width) - 1)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"


TYPES = {
    f"{letter}{width}": Type(f"{letter}{width}", width, np.dtype(f"{kind}{width // 8}"), np.dtype(f"u{width // 8}"))
    for letter, kind in zip("buif", "uuif", strict=True)
    for width in (8, 16, 32, 64)
    if (letter, width) != ("f", 8)
}
# A mask is a scalar register with a bit for each lane; a bit is scc.
TYPES |= {name: Type(name, 1, np.dtype(np.bool_), np.dtype(np.uint8)) for name in ("mask", "bit")}


class Poison(Enum):
    """Which bits of a result are undefined when some bits of a source are."""

    ALL = auto()
    BITS = auto()  # those that change with them: logic, shifts, selects
    UPWARD = auto()  # those, and every bit above: integer sums and products
    COUNT = auto()  # all, if any changes with them: a search for a bit may end before it meets them
    PAIR = auto()  # the half that the source fills: two conversions packed together


@dataclass(frozen=True)
class Slot:
    type: Type
    implied: str = ""  # a register that the text does not name, "dst" for the first operand, or "lane"


@dataclass(frozen=True)
class Operation:
    results: tuple[Slot, ...]
    sources: tuple[Slot, ...]
    function: Function  # of one array for each source; gives a tuple if there are several results
    poison: Poison
    saturates: bool  # an integer operation that takes `clamp`

    @property
    def operand_count(self) -> int:
        return sum(not slot.implied for slot in (*self.results, *self.sources))


def _slots(text: str) -> tuple[Slot, ...]:
    return tuple(Slot(TYPES[name], implied) for name, _, implied in (word.partition("@") for word in text.split()))


class Table:
    """Operations by mnemonic and number of operands."""

    def __init__(self) -> None:
        self.operations: dict[tuple[str, int], Operation] = {}

    def add(
        self,
        signature: str,
        functions: dict[str, Function],
        poison: Poison = Poison.ALL,
        types: str = "",
        saturates: bool = False,
    ) -> None:
        """`signature` reads "results = sources". In it and in the names, T stands for each of `types`."""
        for name in types.split() or ["T"]:
            results, _, sources = signature.replace("T", name).partition("=")
            for mnemonic, function in functions.items():
                operation = Operation(_slots(results), _slots(sources), function, poison, saturates)
                self.operations[mnemonic.replace("T", name), operation.operand_count] = operation
