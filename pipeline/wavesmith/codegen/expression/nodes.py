"""A typed expression."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from hashlib import sha256
from typing import Any, TypeVar

from wavesmith.dtypes import DType

Folded = TypeVar("Folded")
_LONGEST_REPR = 2000  # a value is written out for each use, so the length could double with each node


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
        def shown(node: Node, args: list[str]) -> str:
            text = f"{node.op}:{node.dtype}:{node.weight}({', '.join(args) or repr(node.value)})"
            return text if len(text) < _LONGEST_REPR else sha256(text.encode()).hexdigest()

        return self.fold(shown)

    def fold(self, visit: Callable[["Node", list[Folded]], Folded]) -> Folded:
        """From the leaves up, and once for a node with several users. A long sum is too deep for recursion."""
        done: dict[int, Folded] = {}
        waiting = [self]
        while waiting:
            node = waiting.pop()
            if missing := [arg for arg in reversed(node.args) if id(arg) not in done]:
                waiting += [node, *missing]
            elif id(node) not in done:
                done[id(node)] = visit(node, [done[id(arg)] for arg in node.args])
        return done[id(self)]

    def leaves(self) -> list["Node"]:
        found: list[Node] = []
        self.fold(lambda node, args: None if args else found.append(node))
        return found

    def names(self) -> set[str]:
        return {leaf.value for leaf in self.leaves() if leaf.op == "name"}


def converted(node: Node, dtype: DType, rounds: bool = False) -> Node:
    if node.dtype is dtype:
        return node
    # A scalar factor keeps f32's range and precision, even beside a 16-bit array.
    return Node("cast" if rounds or node.weight == Weight.ARRAY else "convert", dtype, node.weight, (node,))
