"""How each fold's pieces reach a function: the tests on them and the arguments, as formulas. No family owns these."""

from collections.abc import Sequence
from typing import NamedTuple

from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import Memory, Parameter
from wavesmith.dtypes import DTYPES, DType


class Array(NamedTuple):
    name: str  # in the function
    position: int  # among the kernel's parameters
    dtype: DType

    def formula(self, text: str, /, **names: Formula) -> Formula:
        """In `text`, x is this array and `item` the bytes of one element."""
        return formula(text, x=self.position, item=self.dtype.size, **names)  # type: ignore[no-any-return]

    @property
    def memory(self) -> Memory:
        """All that the piece reaches of it. Its first element is `offset(x)` elements in."""
        return Memory(self.position, self.dtype.carrier, (self.formula("span(x)"),), self.formula("-item * offset(x)"))


def arrays_of(parameters: Sequence[Parameter], names: Sequence[str] = ()) -> list[Array]:
    """Those that are not scalars, under their own names unless others are given."""
    found = [(position, each) for position, each in enumerate(parameters) if not each.is_scalar]
    names = names or [each.name for _, each in found]
    return [Array(name, position, DTYPES[each.dtype]) for name, (position, each) in zip(names, found, strict=True)]


def numbered(inputs: Sequence[Parameter], outputs: Sequence[Parameter]) -> list[Array]:
    """As in0, in1, out0 and so on, so that no name of the user's reaches the MLIR."""
    names = [f"in{n}" for n in range(sum(not each.is_scalar for each in inputs))]
    names += ["count" if each.role == "count" else f"out{n}" for n, each in enumerate(outputs)]
    return arrays_of([*inputs, *outputs], names)


def tests(*formulas: Formula) -> tuple[Formula, ...]:
    """Without those that always hold."""
    return tuple(each for each in formulas if each != 1)
