"""Find the one kernel that computes a graph. Each refusal is a SpecError or an ArgumentError that says why."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import wavesmith as ws
from wavesmith.codegen.expression import nodes
from wavesmith.codegen.expression.syntax import MAX_OPERATIONS, parse
from wavesmith.dtypes import I64, DType, find_dtype
from wavesmith.errors import SpecError
from wavesmith.ops.elementwise.spec import Spec
from wavesmith.ops.gemm import spec as gemm
from wavesmith.ops.inputs import Input
from wavesmith.ops.select import spec as select_spec
from wavesmith.provider.expressions import Writer, is_pointwise
from wavesmith.provider.graph import Graph, Node, Shape, shapes_of
from wavesmith.runtime.arrays import Borrowed
from wavesmith.runtime.binding import Given
from wavesmith.runtime.folds.matrix import Frame
from wavesmith.runtime.kernel import Holding
from wavesmith.runtime.signature import check_output
from wavesmith.runtime.views import HOST

_elementwise = lru_cache(1024)(ws.elementwise)
_PRODUCT_TYPES = {"f16": "f16", "bf16": "bf16", "f32": "f32", "i8": "i32"}
Arrays = Mapping[str, Borrowed]


@dataclass(frozen=True)
class Kernel:
    description: str
    call: Callable[[Arrays, Holding], object]
    in_place: bool = False  # whether the output may be an input, element for element


def kernel_for(graph: Graph) -> Kernel:
    if len(graph.nodes) > MAX_OPERATIONS:
        raise SpecError(f"the graph has {len(graph.nodes)} nodes; one kernel takes {MAX_OPERATIONS}")
    others = [node for node in graph.nodes if not is_pointwise(node)]
    for node in others:
        if node.op not in ("matmul", "select") or len(node.inputs) != 2 or len(node.sources) != 2:
            raise SpecError(f"there is no op {node.op!r} of {len(node.inputs)} inputs such as these")
    if len(others) > 1:
        raise SpecError(f"{others[0].output} and {others[1].output} need a kernel each; split the graph")
    used = {*graph.outputs, *(name for node in graph.nodes for name in node.sources)}
    for name in {*graph.inputs, *(node.output for node in graph.nodes)} - used:
        raise SpecError(f"nothing uses {name}")
    shapes = shapes_of(graph.inputs, graph.nodes)
    for name, tensor in graph.outputs.items():
        check_output(name, tensor.view(0, HOST), shapes[name])
    if not others:
        return _pointwise(graph, shapes)
    return (_matmul if others[0].op == "matmul" else _select)(graph, others[0], shapes)


def _pointwise(graph: Graph, shapes: Mapping[str, Shape]) -> Kernel:
    if len({shapes[name] for name in graph.outputs}) > 1:
        raise SpecError("the outputs of one kernel must have one shape")
    writer = Writer(graph, {})
    text = ", ".join(map(writer.text, graph.outputs))
    spec = Spec(parse(text), tuple(writer.inputs))
    _check_types(graph, dict(zip(graph.outputs, (node.dtype for node in spec.results), strict=True)))

    def call(arrays: Arrays, device: Holding) -> object:
        out = [arrays[name] for name in graph.outputs]
        return _elementwise(text)(**_operands(writer, arrays), out=out, device=device)

    return Kernel(text, call, in_place=len(graph.outputs) == 1)


def _matmul(graph: Graph, node: Node, shapes: Mapping[str, Shape]) -> Kernel:
    a, b = node.sources
    if a not in graph.inputs or b not in graph.inputs:
        raise SpecError("a matmul's operands must be inputs of the graph; only what follows it is fused")
    types = [find_dtype(graph.inputs[name].dtype).name for name in (a, b)]
    if types[0] != types[1] or types[0] not in _PRODUCT_TYPES:
        raise SpecError(f"a matmul takes two arrays of {', '.join(_PRODUCT_TYPES)}, not {' and '.join(types)}")
    result, *others = graph.outputs
    if others or shapes[result] != shapes[node.output]:
        raise SpecError("a matmul's kernel has one output, of the product's shape")
    product, dtype = Input("product", find_dtype(_PRODUCT_TYPES[types[0]])), find_dtype(graph.outputs[result].dtype)
    # An epilogue types the product after the result, unless it is told otherwise.
    is_retyped = 2 in (dtype.size, product.dtype.size) and dtype is not product.dtype
    writer = Writer(graph, {node.output: f"cast(product, '{product.dtype}')" if is_retyped else "product"}, product)
    text = writer.text(result)
    _check_types(graph, {result: Spec(parse(text), tuple(writer.inputs)).results[0].dtype})
    views = {name: tensor.view(0, HOST) for name, tensor in graph.inputs.items()}
    frame = Frame({a: views[a], b + "'" * (a == b): views[b]}, "b")
    given: dict[str, Given] = {name: views[source] for name, source in writer.arrays.items()}
    given |= writer.scalars
    operands = tuple(gemm.Operand.given(name, each, frame, sums_are_floats=False) for name, each in given.items())
    gemm.Spec("matmul", views[a].dtype, views[b].dtype, gemm.EpilogueSpec(operands, text=text), dtype)

    def call(arrays: Arrays, device: Holding) -> object:
        epilogue, named = None if text == "product" else text, _operands(writer, arrays)
        return ws.matmul(arrays[a], arrays[b], epilogue=epilogue, operands=named, out=arrays[result], device=device)

    return Kernel("matmul" if text == "product" else f"matmul, then {text}", call)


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

    return Kernel(f"select where {text}", call)


def _operands(writer: Writer, arrays: Arrays) -> dict[str, Any]:
    return {**{name: arrays[source] for name, source in writer.arrays.items()}, **writer.scalars}


def _check_types(graph: Graph, computed: Mapping[str, DType]) -> None:
    for name, dtype in computed.items():
        if (declared := find_dtype(graph.outputs[name].dtype)) is not dtype:
            raise SpecError(f"the result is {dtype}, but its tensor is {declared}; end with a cast")
