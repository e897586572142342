"""A typed expression."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

from wavesmith.dtypes import DType

Folded = TypeVar("Folded")


class Weight(IntEnum):
    """A lighter operand changes the result's type only if it is of a higher kind."""

    SCALAR = 0
    ZERO_DIM = 1
    ARRAY = 2


@dataclass(frozen=True, repr=False)
class Node:
    """Its value is held in `dtype.compute`. A `cast` rounds to `dtype`; a `convert` only to `dtype.compute`.

    The leaves are `name`, `constant`, and `host`, whose `value` is a formula that the host works out.
    """

    op: str
    dtype: DType
    weight: Weight
    args: tuple["Node", ...] = ()
    value: Any = ""

    def __repr__(self) -> str:
        return self.fold(
            lambda node, args: f"{node.op}:{node.dtype}:{node.weight}({', '.join(args) or repr(node.value)})"
        )

    def fold(self, visit: Callable[["Node", list[Folded]], Folded]) -> Folded:
        """From the leaves up. A long sum is too deep for recursion."""
        order, waiting = [], [self]
        while waiting:
            order.append(waiting.pop())
            waiting += order[-1].args
        done: list[Folded] = []
        for node in reversed(order):
            first = len(done) - len(node.args)
            done[first:] = [visit(node, done[first:])]
        return done[0]

    def leaves(self) -> list["Node"]:
        return self.fold(lambda node, args: [leaf for arg in args for leaf in arg] or [node])

    def names(self) -> set[str]:
        return {leaf.value for leaf in self.leaves() if leaf.op == "name"}


def converted(node: Node, dtype: DType, rounds: bool = False) -> Node:
    if node.dtype is dtype:
        return node
    # A scalar factor keeps f32's range and precision, even beside a 16-bit array.
    return Node("cast" if rounds or node.weight == Weight.ARRAY else "convert", dtype, node.weight, (node,))
