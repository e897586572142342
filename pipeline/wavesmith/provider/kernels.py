"""Find the one kernel that computes a graph. Each refusal is a SpecError or an ArgumentError that says why."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod
from typing import Any

import wavesmith as ws
from wavesmith.bundle.conventions.matrix import ANY_LAYOUT, Facts
from wavesmith.codegen.expression import nodes
from wavesmith.codegen.expression.syntax import MAX_OPERATIONS, parse
from wavesmith.codegen.tiles.instructions import instructions_for
from wavesmith.dtypes import I64, DType, find_dtype
from wavesmith.errors import SpecError
from wavesmith.ops.attention.functions import check_views
from wavesmith.ops.elementwise.spec import Spec
from wavesmith.ops.gemm import spec as gemm
from wavesmith.ops.inputs import Input
from wavesmith.ops.quantized_linear import spec as quantized_linear
from wavesmith.ops.rowwise import spec as rowwise
from wavesmith.ops.select import spec as select_spec
from wavesmith.ops.weights.schemes import flat_scheme
from wavesmith.provider.expressions import Origin, Writer, is_on_rows, is_pointwise
from wavesmith.provider.graph import ATTENTIONS, REDUCTIONS, Graph, Node, Shape, shapes_of
from wavesmith.runtime.arrays import Borrowed
from wavesmith.runtime.binding import Given
from wavesmith.runtime.folds.broadcast import broadcast_shape
from wavesmith.runtime.folds.matrix import Frame, packed_factor
from wavesmith.runtime.kernel import Holding
from wavesmith.runtime.signature import check_output
from wavesmith.runtime.views import HOST
from wavesmith.targets import Target

_elementwise = lru_cache(1024)(ws.elementwise)
_rowwise = lru_cache(1024)(ws.rowwise)
_INPUT_COUNTS = {"matmul": (2,), "select": (2,), "quantized_linear": (3, 5)}
_PRODUCT_TYPES = {"f16": "f16", "bf16": "bf16", "f32": "f32", "i8": "i32"}
Arrays = Mapping[str, Borrowed]


@dataclass(frozen=True)
class Kernel:
    description: str
    call: Callable[[Arrays, Holding], object]
    origins: Mapping[str, Origin]  # by the name of each scalar parameter
    in_place: bool = False  # whether the output may be an input, element for element
    max_rank: int = 64  # a product has no limit of its own


def kernel_for(graph: Graph, target: Target, by_rows: bool = False) -> Kernel:
    """With `by_rows`, a pointwise graph too gets a rowwise kernel."""
    if len(graph.nodes) > MAX_OPERATIONS:
        raise SpecError(f"the graph has {len(graph.nodes)} nodes; one kernel takes {MAX_OPERATIONS}")
    if any(node.op in ATTENTIONS for node in graph.nodes):
        return _attention(graph, target)
    others = [node for node in graph.nodes if not is_pointwise(node)]
    leading = [node for node in others if not is_on_rows(node)]
    for node in leading:
        if len(node.inputs) not in _INPUT_COUNTS.get(node.op, ()) or len(node.sources) != len(node.inputs):
            raise SpecError(f"there is no op {node.op!r} of {len(node.inputs)} inputs such as these")
    if leading and len(others) > 1:
        raise SpecError(f"{others[0].output} and {others[1].output} need a kernel each; split the graph")
    used = {*graph.outputs, *(name for node in graph.nodes for name in node.sources)}
    for name in {*graph.inputs, *(node.output for node in graph.nodes)} - used:
        raise SpecError(f"nothing uses {name}")
    shapes = shapes_of(graph.inputs, graph.nodes)
    for name in graph.outputs.keys() - {node.output for node in others if node.op == "put"}:
        check_output(name, graph.outputs[name].view(0, HOST), shapes[name])
    if not leading:
        return _rows(graph, shapes) if others or by_rows else _pointwise(graph, shapes)
    if leading[0].op == "select":
        return _select(graph, leading[0], shapes)
    if any(name not in graph.inputs for name in leading[0].sources):
        raise SpecError("a product's operands must be inputs of the graph; only what follows it is fused")
    if leading[0].op == "matmul":
        return _matmul(graph, leading[0], shapes, target)
    return _quantized_linear(graph, leading[0], shapes)


def _pointwise(graph: Graph, shapes: Mapping[str, Shape]) -> Kernel:
    if len({shapes[name] for name in graph.outputs}) > 1:
        raise SpecError("the outputs of one kernel must have one shape")
    writer = Writer(graph, {})
    text = ", ".join(map(writer.text, graph.outputs))
    spec = Spec(parse(text), tuple(writer.inputs))
    _check_types(graph, dict(zip(graph.outputs, (node.dtype for node in spec.results), strict=True)))
    return Kernel(
        text,
        partial(_call_on, _elementwise, text, graph, writer),
        writer.origins,
        len(graph.outputs) == 1,
        spec.max_rank,
    )


def _rows(graph: Graph, shapes: Mapping[str, Shape]) -> Kernel:
    _check_lookups(graph, shapes)
    tables = {node.sources[0] for node in graph.nodes if node.op == "take"}
    whole = broadcast_shape({name: tensor.shape[name in tables :] for name, tensor in graph.inputs.items()})
    for node in graph.nodes:
        if node.op in (*REDUCTIONS, "position") and shapes[node.sources[0]][-1:] != (whole[-1:] or (1,)):
            raise SpecError(f"{node.output}: the rows of its input are not as wide as those of the graph's inputs")
    writer = Writer(graph, {})
    text = ", ".join(map(writer.text, graph.outputs))
    parsed, views = parse(text, rowwise=True), {name: each.view(0, HOST) for name, each in graph.inputs.items()}
    given = _operands(writer, views)
    spec = rowwise.spec_of_call(parsed, [given[name] for name in parsed.names], ())
    _check_types(graph, dict(zip(graph.outputs, (node.dtype for node in spec.results), strict=True)))
    for name, is_per_row in zip(graph.outputs, spec.is_per_row, strict=True):
        if shapes[name] != (shape := (*whole[:-1], 1) if is_per_row else whole):
            raise SpecError(f"{name} has shape {shapes[name]}, but one kernel would give it the shape {shape}")
    return Kernel(text, partial(_call_on, _rowwise, text, graph, writer), writer.origins, max_rank=spec.max_rank + 1)


def _check_lookups(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    read = {name for node in graph.nodes for name in node.sources}
    for node in (each for each in graph.nodes if each.op in ("take", "put")):
        if not graph.inputs.keys() >= set(node.sources[node.op == "put" :]):
            raise SpecError(f"{node.output}: indices, and the table of a take, must be inputs of the graph")
        if node.op == "put" and node.output in read:
            raise SpecError(f"{node.output}: a put gives an output that no node reads")
        if node.op == "put":
            table, (*outer, width) = graph.outputs[node.output].view(0, HOST), shapes[node.output]
            entry = [1 if own == 1 else size for size, own in zip(outer, (*table.shape[1:], *outer), strict=False)]
            check_output(node.output, table, (*table.shape[:1], *entry, width))


def _call_on(function: Any, text: str, graph: Graph, writer: Writer, arrays: Arrays, device: Holding) -> object:
    return function(text)(**_operands(writer, arrays), out=[arrays[name] for name in graph.outputs], device=device)


class _Epilogue:
    """The nodes after a product, whose own type is `sums` and whose factors make `frame`."""

    def __init__(self, graph: Graph, node: Node, shapes: Mapping[str, Shape], sums: DType, frame: Frame) -> None:
        self._result, *others = graph.outputs
        if others or shapes[self._result] != shapes[node.output]:
            raise SpecError("a product's kernel has one output, of the product's shape")
        self.dtype = find_dtype(graph.outputs[self._result].dtype)
        # An epilogue types the product after the result, unless it is told otherwise.
        is_retyped = 2 in (self.dtype.size, sums.size) and self.dtype is not sums
        product = f"cast(product, '{sums}')" if is_retyped else "product"
        self._writer = writer = Writer(graph, {node.output: product}, Input("product", sums))
        self._text = text = writer.text(self._result)
        _check_types(graph, {self._result: Spec(parse(text), tuple(writer.inputs)).results[0].dtype})
        given: dict[str, Given] = {name: graph.inputs[source].view(0, HOST) for name, source in writer.arrays.items()}
        operands = [gemm.Operand.given(name, each, frame, False) for name, each in (given | writer.scalars).items()]
        self.spec = gemm.EpilogueSpec(tuple(operands), text=text)
        self.origins = writer.origins
        self.description = node.op if text == "product" else f"{node.op}, then {text}"

    def options(self, arrays: Arrays) -> dict[str, Any]:
        text = None if self._text == "product" else self._text
        return {"epilogue": text, "operands": _operands(self._writer, arrays), "out": arrays[self._result]}


def _matmul(graph: Graph, node: Node, shapes: Mapping[str, Shape], target: Target) -> Kernel:
    a, b = (graph.inputs[name].view(0, HOST) for name in node.sources)
    if not (a.dtype.is_fp8 and b.dtype.is_fp8) and (a.dtype is not b.dtype or a.dtype.name not in _PRODUCT_TYPES):
        known = ", ".join(_PRODUCT_TYPES)
        raise SpecError(f"a matmul takes two arrays of {known} or 8-bit floats, not {a.dtype} and {b.dtype}")
    sums = find_dtype(_PRODUCT_TYPES.get(a.dtype.name, "f32"))
    epilogue = _Epilogue(graph, node, shapes, sums, Frame({"a": a, "b": b}, "b"))
    spec = gemm.Spec("matmul", a.dtype, b.dtype, epilogue.spec, epilogue.dtype)
    if target.driver != "cpu":
        instructions_for(spec.product(Facts(ANY_LAYOUT)), target)  # refuses a type that the chip lacks

    def call(arrays: Arrays, device: Holding) -> object:
        return ws.matmul(*(arrays[name] for name in node.sources), **epilogue.options(arrays), device=device)

    return Kernel(epilogue.description, call, epilogue.origins)


def _quantized_linear(graph: Graph, node: Node, shapes: Mapping[str, Shape]) -> Kernel:
    x, *parts = (graph.inputs[name].view(0, HOST) for name in node.sources)
    shape = parts[0].shape[0], x.shape[-1]
    weights = flat_scheme(node.format, node.block_size, len(parts) > 2)
    epilogue = _Epilogue(graph, node, shapes, x.dtype, Frame({"x": x, "w": packed_factor(*shape)}, "w"))
    quantized_linear.Spec.of(weights, x.dtype, epilogue.spec, epilogue.dtype, *shape)
    for name, part, (dtype, sizes) in zip(node.sources[1:], parts, weights.parts(shape).values(), strict=True):
        if (part.dtype, part.size) != (dtype, prod(sizes)) or not part.is_contiguous:
            raise SpecError(f"{name} must be {prod(sizes):,} contiguous elements of {dtype}")

    def call(arrays: Arrays, device: Holding) -> object:
        rows, *held = (arrays[name] for name in node.sources)
        weight = ws.Quantized(node.format, node.block_size, shape, x.dtype.name, *held)
        return ws.linear(rows, weight, **epilogue.options(arrays), device=device)

    return Kernel(epilogue.description, call, epilogue.origins)


def _attention(graph: Graph, target: Target) -> Kernel:
    node, *others = graph.nodes
    if others or graph.outputs.keys() != {node.output} or graph.inputs.keys() != set(node.sources):
        raise SpecError("an attention is a graph of its own, which fuses nothing")
    if len(node.inputs) not in (4, 5) or node.sources != [*node.inputs[:3], *node.inputs[4:]]:
        raise SpecError("an attention takes q, k, v, a scale that is a number, and perhaps a mask")
    names = dict(zip(("q", "k", "v", "mask"), node.sources, strict=False))
    options: dict[str, Any] = {"causal": node.op == "causal_attention", "scale": node.inputs[3]}
    given = {own: graph.inputs[name].view(0, HOST) for own, name in names.items()}
    check_views(given, graph.outputs[node.output].view(0, HOST), target, **options)

    def call(arrays: Arrays, device: Holding) -> object:
        tensors = {own: arrays[name] for own, name in names.items()}
        return ws.attention(**tensors, **options, out=arrays[node.output], device=device)

    return Kernel(node.op, call, {})


def _select(graph: Graph, node: Node, shapes: Mapping[str, Shape]) -> Kernel:
    items, flags = node.sources
    if items not in graph.inputs:
        raise SpecError("a select's items must be an input of the graph; only its flags are fused")
    read = {name for each in graph.nodes for name in each.sources}
    if graph.outputs.keys() != {node.output, node.count} or read & graph.outputs.keys():
        raise SpecError("a select's kernel gives its items and their count, and nothing follows it")
    shape = shapes[items]
    if any(tensor.shape not in (shape, ()) for tensor in graph.inputs.values()):
        raise SpecError("a select's flags come from arrays of the items' shape; broadcast with strides of 0")
    column = replace(Input.given("x", graph.inputs[items].view(0, HOST)), weight=nodes.Weight.ARRAY)
    writer = Writer(graph, {items: "x"}, column)
    text = writer.text(flags)
    spec = select_spec.Spec("select", tuple(writer.inputs), predicates=(parse(text),))
    if len(shape) > spec.max_rank:
        raise SpecError(f"this select takes up to {spec.max_rank} dimensions")
    _check_types(graph, {node.output: column.dtype, node.count: I64})

    def call(arrays: Arrays, device: Holding) -> object:
        outputs = {"out": arrays[node.output], "count": arrays[node.count]}
        return ws.select(arrays[items], text, **_operands(writer, arrays), **outputs, device=device)

    return Kernel(f"select where {text}", call, writer.origins, max_rank=spec.max_rank)


def _operands(writer: Writer, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {**{name: arrays[source] for name, source in writer.arrays.items()}, **writer.scalars}


def _check_types(graph: Graph, computed: Mapping[str, DType]) -> None:
    for name, dtype in computed.items():
        if (declared := find_dtype(graph.outputs[name].dtype)) is not dtype:
            raise SpecError(f"the result is {dtype}, but its tensor is {declared}; end with a cast")
