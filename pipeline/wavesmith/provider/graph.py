"""Op graphs as plain data. Their JSON is a stored format, which docs/provider.md describes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from wavesmith.dtypes import find_dtype
from wavesmith.errors import SpecError, suggest
from wavesmith.runtime.views import View, dense_strides

FORMAT = 1
# JSON has no numbers for these, so a node names them.
NAMED_NUMBERS = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}
REDUCTIONS = ("sum", "mean", "amax", "amin", "argmax", "argmin")
ATTENTIONS = ("attention", "causal_attention")

Number = bool | int | float
Shape = tuple[int, ...]


class Tensor(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Where an array lies in its buffer. Strides and the offset count elements; with no strides it is row-major."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    offset: int = 0

    def view(self, address: int, device: str) -> View:
        dtype, shape = find_dtype(self.dtype), self.shape
        return View(address + self.offset * dtype.size, dtype, shape, self.strides or dense_strides(shape), device)


class Node(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Its inputs are numbers, and names of the graph's inputs or of earlier nodes' outputs."""

    op: str
    inputs: tuple[str | bool | int | float, ...]
    output: str
    dtype: str = ""  # what a cast gives
    count: str = ""  # the output that takes a select's count
    format: str = ""  # of a quantized_linear's weights
    block_size: int = 0

    @property
    def sources(self) -> list[str]:
        return [each for each in self.inputs if isinstance(each, str) and each not in NAMED_NUMBERS]


class Graph(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    inputs: dict[str, Tensor]
    nodes: tuple[Node, ...]
    outputs: dict[str, Tensor]
    format: int = FORMAT

    def to_json(self) -> str:
        def named(each: str | Number) -> str | Number:
            return str(each) if isinstance(each, float) and not math.isfinite(each) else each

        nodes = tuple(msgspec.structs.replace(node, inputs=tuple(map(named, node.inputs))) for node in self.nodes)
        return msgspec.json.encode(msgspec.structs.replace(self, nodes=nodes)).decode()

    @staticmethod
    def read(source: "Graph | Mapping[str, Any] | str | bytes") -> "Graph":
        """From JSON, or the same as dicts and lists. Raises SpecError unless the graph makes sense."""
        try:
            if isinstance(source, str | bytes):
                text = source if isinstance(source, str) else source.decode()
                source = msgspec.json.decode(text.removeprefix("\ufeff"))
            plain = msgspec.to_builtins(source)
            found = plain.get("format", FORMAT) if isinstance(plain, dict) else FORMAT
            if isinstance(found, int) and not 1 <= found <= FORMAT:
                raise SpecError(f"the graph has format {found}, and this wavesmith reads up to {FORMAT}")
            graph = msgspec.convert(plain, Graph)
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError, RecursionError) as error:
            raise SpecError(f"this is not a graph: {str(error).replace('`$.', '`')}") from None
        graph._check()
        return graph

    def _check(self) -> None:
        for name, tensor in (*self.inputs.items(), *self.outputs.items()):
            find_dtype(tensor.dtype)
            if tensor.strides is not None and len(tensor.strides) != len(tensor.shape):
                raise SpecError(f"{name} has {len(tensor.shape)} sizes but {len(tensor.strides)} strides")
            if min(*tensor.shape, *(tensor.strides or ()), tensor.offset, 0) < 0:
                raise SpecError(f"{name} has a negative size, stride or offset")
            if tensor.view(0, "").span[1] >= 2**48 or math.prod(tensor.shape) >= 2**48:
                raise SpecError(f"{name} is larger than any memory")
        known = set(self.inputs)
        for node in self.nodes:
            for name in set(node.sources) - known:
                raise SpecError(f"{node.output} reads {name!r}, which nothing before it gives; {suggest(name, known)}")
            for name in filter(None, (node.output, node.count)):
                if name in known:
                    raise SpecError(f"{name!r} is given twice")
                known.add(name)
            if (node.op == "cast") != bool(node.dtype) or (node.op == "select") != bool(node.count):
                raise SpecError(f"{node.output}: a cast, and only a cast, has a dtype; likewise select and count")
            if {bool(node.format), bool(node.block_size)} != {node.op == "quantized_linear"}:
                raise SpecError(f"{node.output}: a quantized_linear, and nothing else, has a format and a block_size")
            if node.dtype:
                find_dtype(node.dtype)
        for name in known & NAMED_NUMBERS.keys():
            raise SpecError(f"{name!r} stands for a number, so it cannot name a tensor")
        for name in self.outputs.keys() - (known - self.inputs.keys()):
            raise SpecError(f"no node gives the output {name!r}")
        if not self.outputs:
            raise SpecError("the graph has no output")


def shapes_of(inputs: Mapping[str, Tensor], nodes: Iterable[Node]) -> dict[str, Shape]:
    """Of every value. A select's result has room for all its items, and a put's is that of the rows which it writes."""
    shapes = {name: tensor.shape for name, tensor in inputs.items()}
    for node in nodes:
        given = [shapes[name] for name in node.sources]
        try:
            shape = _result_shape(node.op, given)
        except (ValueError, TypeError, IndexError):
            raise SpecError(f"{node.output}: {node.op} cannot take shapes {', '.join(map(str, given))}") from None
        shapes |= {node.output: (math.prod(shape),), node.count: ()} if node.count else {node.output: shape}
    return shapes


def _result_shape(op: str, given: Sequence[Shape]) -> Shape:
    if op == "matmul":
        (*a_batch, rows, a_depth), (*b_batch, b_depth, columns) = given
        if a_depth != b_depth:
            raise ValueError
        return (*np.broadcast_shapes(a_batch, b_batch), rows, columns)
    if op == "quantized_linear":
        (*leading, depth), (columns, length), *_ = given
        if depth != 2 * length:
            raise ValueError
        return (*leading, columns)
    if op in ATTENTIONS:
        (batch, heads, queries, _), _, (_, _, _, size), *_ = given
        return batch, heads, queries, size
    if op in REDUCTIONS:
        ((*leading, _),) = given
        return (*leading, 1)
    if op in ("take", "put") and given[1][-1] != 1:
        raise ValueError
    return np.broadcast_shapes(given[0][1:], given[1]) if op == "take" else np.broadcast_shapes(*given)
