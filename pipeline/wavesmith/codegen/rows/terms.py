"""What a dispatch computes for one row, apart from how threads share it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from wavesmith.codegen.lanes import Value as Uniform
from wavesmith.dtypes import DType

COLUMN = -1
# Each combiner's identity, given the bits of its type.
IDENTITIES: dict[str, Callable[[int], float]] = {
    **dict.fromkeys(("addf", "addi", "ori", "xori", "maxui"), lambda bits: 0),
    **dict.fromkeys(("mulf", "muli"), lambda bits: 1),
    **dict.fromkeys(("andi", "minui"), lambda bits: -1),
    **dict.fromkeys(("maxnumf", "minnumf"), lambda bits: math.nan),
    "maximumf": lambda bits: -math.inf,
    "minimumf": lambda bits: math.inf,
    "maxsi": lambda bits: -(2 ** (bits - 1)),
    "minsi": lambda bits: 2 ** (bits - 1) - 1,
}


class Array(NamedTuple):
    """Offsets and strides count elements."""

    memory: Uniform
    dtype: DType
    offset: Uniform
    strides: tuple[Uniform, ...]  # for each axis of rows, and then along a row
    alignment: int  # of the memory, in bytes
    lookups: tuple[tuple[Uniform, Uniform], ...] = ()  # the size and stride of each axis that a value indexes


@dataclass(frozen=True, eq=False)
class Term:
    """One value. Equal terms are the same object.

    kind      detail                                args
    uniform   its name in the kernel's prologue
    index     an axis of rows, or COLUMN
    op        its name and attributes               its operands
    row       an Array; it is the row's address     an index for each lookup
    load                                            a row
    reduce    a key of IDENTITIES                   what it reduces
    """

    kind: Literal["uniform", "index", "op", "row", "load", "reduce"]
    type: str
    detail: Any
    args: tuple["Term", ...]
    is_wide: bool  # it changes along a row
    number: int  # above those of its args

    def is_op(self, name: str) -> bool:
        return self.kind == "op" and self.detail[0] == name


class Store(NamedTuple):
    row: Term
    value: Term

    @property
    def is_wide(self) -> bool:
        return bool(self.row.detail.strides[COLUMN].constant != 0)


def behind(roots: Iterable[Term], known: Iterable[Term] = ()) -> list[Term]:
    """The roots and all that they need, in order, short of what is known."""
    seen, waiting, found = set(known), list(roots), []
    while waiting:
        if (term := waiting.pop()) not in seen:
            seen.add(term)
            found.append(term)
            waiting += term.args
    return sorted(found, key=lambda term: term.number)


class Online(NamedTuple):
    """A sum of exp(v - shift) that is kept beside the running maximum of v, so that the two take one pass."""

    maximum: Term
    power: Term
    shift: Term


@dataclass(frozen=True)
class RowWork:
    sizes: tuple[Uniform, ...]  # of the axes of rows
    width: Uniform
    stores: tuple[Store, ...]

    @property
    def terms(self) -> list[Term]:
        return behind(term for store in self.stores for term in store)

    def rounds(self, goes_online: bool) -> tuple[list[list[Term]], dict[Term, Online]]:
        """The reductions of each pass over a row."""
        after: dict[Term, int] = {}  # how many passes come before it is known
        rounds: list[list[Term]] = []
        online: dict[Term, Online] = {}
        terms = self.terms
        for term in terms:
            after[term] = max((after[arg] for arg in term.args), default=0)
            if term.kind != "reduce":
                continue
            found = _online(term, terms[: terms.index(term)]) if goes_online else None
            if found and after[found.shift] == after[found.maximum]:
                online[term] = found
            else:
                after[term] += 1
            rounds += [[]] * (after[term] > len(rounds))
            rounds[after[term] - 1].append(term)
        return rounds, online


def _online(total: Term, earlier: list[Term]) -> Online | None:
    (power,) = total.args
    if total.detail != "addf" or not power.is_op("math.exp") or not power.args[0].is_op("arith.subf"):
        return None
    value, shift = power.args[0].args
    maxima = (each for each in earlier if each.detail in ("maximumf", "maxnumf") and each.args == (value,))
    return None if shift.is_wide else next((Online(each, power, shift) for each in maxima), None)
