"""Write a graph's pointwise nodes as an elementwise expression."""

from collections.abc import Mapping
from functools import cache

from wavesmith.codegen.expression.promotion import as_stored, assign_types
from wavesmith.codegen.expression.syntax import MAX_CHARACTERS, parse
from wavesmith.dtypes import find_dtype
from wavesmith.errors import SpecError
from wavesmith.ops.inputs import Input
from wavesmith.provider.graph import NAMED_NUMBERS, Graph, Node, Number
from wavesmith.runtime.views import HOST

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floor_divide": "//", "remainder": "%",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "shift_left": "<<", "shift_right": ">>",
    "logical_and": "and", "logical_or": "or",
}  # fmt: skip
_PREFIX = {"neg": "-", "bitwise_not": "~", "logical_not": "not "}
# Each has code of its own that beats the general power, so it is written into the kernel.
FIXED_EXPONENTS = (0, 1, 2, 3, 0.5, -0.5, -1)


@cache
def _form(op: str, count: int) -> str | None:
    """With {} for each of `count` inputs."""
    if op in _INFIX:
        return f"({{}} {_INFIX[op]} {{}})" if count == 2 else None
    if op == "copy":
        return "{}" if count == 1 else None
    if op in _PREFIX:
        return f"({_PREFIX[op]}{{}})" if count == 1 else None
    if not (op.isidentifier() and op.isascii()):
        return None
    form = f"{op}({', '.join(['{}'] * count)})"
    try:
        return form if parse(form.format(*"x" * count)).results[0].op in (op, "minimum", "maximum") else None
    except SpecError:
        return None


def is_pointwise(node: Node) -> bool:
    return (node.op, len(node.inputs)) == ("cast", 1) or _form(node.op, len(node.inputs)) is not None


class Writer:
    """Names go by first use and numbers become scalars, so graphs that differ only in those share a kernel."""

    def __init__(self, graph: Graph, given: Mapping[str, str], *inputs: Input) -> None:
        """`given` has the texts of values that the kernel has already, such as a product, in terms of `inputs`."""
        self._graph, self._nodes = graph, {node.output: node for node in graph.nodes}
        self._texts, self.inputs = dict(given), list(inputs)
        self.arrays: dict[str, str] = {}  # the graph's name for each
        self.scalars: dict[str, Number] = {}

    def text(self, value: str | Number) -> str:
        if not isinstance(value, str) or value in NAMED_NUMBERS:
            number = NAMED_NUMBERS[value] if isinstance(value, str) else value
            self.scalars[name := f"s{len(self.scalars)}"] = number
            self.inputs.append(Input.given(name, number))
            return name
        if value not in self._texts:
            self._texts[value] = self._apply(self._nodes[value]) if value in self._nodes else self._array(value)
        return self._texts[value]

    def _array(self, value: str) -> str:
        self.arrays[name := f"x{len(self.arrays)}"] = value
        self.inputs.append(Input.given(name, self._graph.inputs[value].view(0, HOST)))
        return name

    def _operand(self, value: str | Number, is_cast: bool = False) -> str:
        """A value that is cast, or that is also an output, is first rounded to its own type."""
        text = self.text(value)
        if value not in self._nodes or not (is_cast or value in self._graph.outputs):
            return text
        (node,) = assign_types(parse(text), {each.name: (each.dtype, each.weight) for each in self.inputs}, "product")
        return text if as_stored(node) is node else f"stored({text})"

    def _apply(self, node: Node) -> str:
        if node.op == "cast":
            text = f"cast({self._operand(node.inputs[0], is_cast=True)}, '{find_dtype(node.dtype)}')"
        elif node.op == "pow" and node.inputs[1] in FIXED_EXPONENTS:
            text = f"pow({self._operand(node.inputs[0])}, {node.inputs[1]!r})"
        else:
            text = str(_form(node.op, len(node.inputs))).format(*map(self._operand, node.inputs))
        if len(text) > MAX_CHARACTERS:  # a value is written out for each use, so the length can double with each node
            raise SpecError("the chain is too long for one kernel")
        return text
