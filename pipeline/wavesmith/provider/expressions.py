"""Write a graph's nodes as an elementwise or a rowwise expression."""

from collections import Counter
from collections.abc import Mapping
from functools import cache

from wavesmith.codegen.expression.syntax import parse
from wavesmith.dtypes import BF16, F16, find_dtype
from wavesmith.errors import SpecError
from wavesmith.ops.inputs import Input
from wavesmith.provider.graph import NAMED_NUMBERS, REDUCTIONS, Graph, Node, Number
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
Origin = tuple[str, int]  # of a number: the node that has it, and its position among that node's inputs
_ON_ROWS = {**dict.fromkeys((*REDUCTIONS, "position"), 1), "take": 2, "put": 2}  # by their numbers of inputs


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


def is_on_rows(node: Node) -> bool:
    return _ON_ROWS.get(node.op) == len(node.inputs) == len(node.sources)


def _maybe_narrow(graph: Graph) -> set[str]:
    """The values that may be 16-bit floats."""
    found = {name for name, tensor in graph.inputs.items() if find_dtype(tensor.dtype) in (F16, BF16)}
    for node in graph.nodes:
        if find_dtype(node.dtype) in (F16, BF16) if node.dtype else found.intersection(node.sources):
            found.add(node.output)
    return found


class Writer:
    """Names go by first use and numbers become scalars, so graphs that differ only in those share a kernel.

    Ask for texts in the order that they will be written: a value that is used again is named where it first appears.
    """

    def __init__(self, graph: Graph, given: Mapping[str, str], *inputs: Input) -> None:
        """`given` has the texts of values that the kernel has already, such as a product, in terms of `inputs`."""
        self._graph, self._nodes = graph, {node.output: node for node in graph.nodes}
        self._texts, self.inputs, self._named = dict(given), list(inputs), 0
        self._uses = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.sources)])
        self._narrow = _maybe_narrow(graph)
        self.arrays: dict[str, str] = {}  # the graph's name for each
        self.scalars: dict[str, Number] = {}
        self.origins: dict[str, Origin] = {}  # of each scalar

    def text(self, value: str) -> str:
        if value in self._texts:
            return self._texts[value]
        if value not in self._nodes:
            return self._texts.setdefault(value, self._array(value))
        text = self._apply(self._nodes[value])
        if self._uses[value] == 1 or text.isidentifier():
            return text
        self._texts[value], self._named = f"v{self._named}", self._named + 1
        return f"({self._texts[value]} := {text})"

    def _array(self, value: str) -> str:
        self.arrays[name := f"x{len(self.arrays)}"] = value
        self.inputs.append(Input.given(name, self._graph.inputs[value].view(0, HOST)))
        return name

    def _operand(self, user: Node, position: int) -> str:
        """A value that is cast, or that is also an output, is first rounded to its own type."""
        value, is_cast = user.inputs[position], user.op == "cast"
        if not isinstance(value, str) or value in NAMED_NUMBERS:
            number = NAMED_NUMBERS[value] if isinstance(value, str) else value
            self.scalars[name := f"s{len(self.scalars)}"] = number
            self.origins[name] = user.output, position
            self.inputs.append(Input.given(name, number))
            return name
        text, node = self.text(value), self._nodes.get(value)
        may_have_more_digits = value in self._narrow and node and node.op not in ("cast", "stored", "take")
        return f"stored({text})" if may_have_more_digits and (is_cast or value in self._graph.outputs) else text

    def _apply(self, node: Node) -> str:
        if node.op == "cast":
            return f"cast({self._operand(node, 0)}, '{find_dtype(node.dtype)}')"
        if node.op == "pow" and node.inputs[1] in FIXED_EXPONENTS:
            return f"pow({self._operand(node, 0)}, {node.inputs[1]!r})"
        operands = [self._operand(node, position) for position in range(len(node.inputs))]
        if node.op in _ON_ROWS:
            return f"{node.op}({', '.join(operands)})"
        return str(_form(node.op, len(node.inputs))).format(*operands)
