"""Fill mlir/rowwise/ in. No text of the user's reaches the MLIR: inputs go by number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from wavesmith.bundle.conventions.rows import RowViews
from wavesmith.bundle.manifest import FunctionCall, Memory
from wavesmith.codegen.expression.conversions import from_storage, to_storage
from wavesmith.codegen.expression.lowering import lower
from wavesmith.codegen.expression.nodes import Node, Weight
from wavesmith.codegen.expression.syntax import REDUCTIONS
from wavesmith.codegen.interface import Binding, Strided, words_of
from wavesmith.codegen.rows.terms import IDENTITIES
from wavesmith.codegen.templates import render
from wavesmith.codegen.values import Body, Value, is_nan, where
from wavesmith.dtypes import BOOL, I64, U8, DType, Kind
from wavesmith.ops.rowwise.spec import POSITION_BITS, Spec
from wavesmith.targets import Target

_LAST_POSITION = 2**POSITION_BITS - 1


class _Op(NamedTuple):
    """One linalg.generic. With a combiner, it reduces its last loop."""

    out: Strided
    operands: list[Strided]
    loops: tuple[str, ...]
    lines: list[str]
    value: str
    combiner: str = ""
    identity: str = ""


def _combiner(op: str, dtype: DType) -> str:
    if op == "sum":
        return "addf" if dtype.kind == Kind.FLOAT else "addi"
    return op[-3:] + ("imumf" if dtype.kind == Kind.FLOAT else "si" if dtype.is_signed else "ui")


def _ranked(value: Value, node: Node, position: Value) -> Value:
    """A word that is largest for the first of the best values. As in PyTorch, NaN is best of all."""
    if value.is_float:
        bits = (value + 0.0).reinterpret()  # which makes -0 equal to 0
        order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    else:
        sign = "si" if node.args[0].dtype.is_signed else "ui"
        order = value.to(f"ext{sign}", "i32") if value.bits < 32 else value if sign == "si" else value ^ 2**31
    order = order if node.op == "argmax" else ~order
    order = where(is_nan(value), 2**31 - 1, order) if value.is_float else order
    return (order.to("extsi", "i64") << POSITION_BITS) | (~position.to("trunci", "i32")).to("extui", "i64")


@dataclass
class Part:
    """One expression of a dispatch. Its names start with `prefix`."""

    spec: Spec
    guard: RowViews
    call: FunctionCall
    target: Target
    prefix: str = ""

    def __post_init__(self) -> None:
        rank, p = self.guard.rank, f"%{self.prefix}"
        self.words = [(p + name[1:], kind) for name, kind in words_of(self.call)]
        self.extents = self.words[len(self.spec.passed) :]
        loops, sizes = (*(f"row{n}" for n in range(rank)), "column"), [f"size{n}" for n in range(rank)]
        self.frame = Strided(
            f"{self.prefix}frame", U8, loops, tuple(f"{p}{each}_index" for each in (*sizes, "width")), ()
        )
        names = [name for name, each in self.call.arguments.items() if isinstance(each, Memory)]
        self.views = list(map(self._view, names, self.spec.array_dtypes, self.guard.access, self.spec.roles))
        self.inputs = self.views[: len(self.spec.arrays)]
        self.outputs = [
            *self.views[len(self.inputs) :],
            *(Binding(self.prefix + n, U8) for n in names[len(self.views) :]),
        ]
        self._sources: dict[Any, Strided] = {
            each.name: view for each, view in zip(self.spec.arrays, self.inputs, strict=True)
        }
        self.ops: list[_Op] = []
        for node, view in zip(self.spec.results, self.views[len(self.inputs) :], strict=True):
            self._add_result(node.fold(self._without_reductions), view)

    def _view(self, name: str, dtype: DType, access: Any, role: str) -> Strided:
        strides, a = self.guard.strides_of(access, role), f"%{self.prefix}{name}"
        front = [("entry", f"{a}_size0_index", f"{a}_stride0_index")] * (role == "table")
        rest = [
            (self.frame.dimensions[n], self.frame.sizes[n], known or f"{a}_stride{-n}_index")
            for n, known in strides.items()
        ]
        return Strided(a[1:], dtype, *zip(*front, *rest, strict=True))

    def _without_reductions(self, node: Node, args: list[Node]) -> Node:
        """Each becomes an op of its own, and here the name of that op's result."""
        node = replace(node, op="plain_exp" if node.op == "exp" else node.op, args=tuple(args))
        if node.op not in REDUCTIONS:
            return node
        is_position = node.op.startswith("arg")
        dtype = U8 if node.dtype is BOOL else node.dtype.compute
        if (key := (repr(node),)) not in self._sources:
            body, operands, (value,) = self._body(node.args)
            if is_position:
                value = _ranked(value, node, self._position(body))
            value, combiner = (
                to_storage(value, node.dtype.compute),
                "maxsi" if is_position else _combiner(node.op, node.dtype),
            )
            out = Strided(
                f"{self.prefix}{node.op}{len(self.ops)}", dtype, self.frame.dimensions[:-1], self.frame.sizes[:-1], ()
            )
            (constant := Body()).constant(IDENTITIES[combiner](1 if node.dtype is BOOL else value.bits), value.type)
            identity = constant.lines[0].partition(" = ")[2]
            self.ops.append(
                _Op(out, [*operands, self.frame], self.frame.dimensions, body.lines, value.name, combiner, identity)
            )
            self._sources[key] = out
        result = Node("name", dtype, Weight.ARRAY, value=key)
        if is_position:
            mask = Node("constant", I64, Weight.SCALAR, value=_LAST_POSITION)
            return Node("and", I64, Weight.ARRAY, (Node("invert", I64, Weight.ARRAY, (result,)), mask))
        return Node("convert", node.dtype, Weight.ARRAY, (result,))

    def _position(self, body: Body) -> Value:
        return body.emit(f"linalg.index {self.guard.rank} : index", "index").to("index_cast", "i64")

    def _entry(self, table: Strided, ids: Value, dtype: DType) -> str:
        """The indices of an element of a table."""
        first = ids.to("index_cast" if dtype.is_signed else "index_castui", "index")
        rest = [
            ids.body.emit(f"linalg.index {self.frame.dimensions.index(each)} : index", "index")
            for each in table.dimensions[1:]
        ]
        return ", ".join(each.name for each in (first, *rest))

    def _body(self, nodes: Sequence[Node]) -> tuple[Body, list[Strided], list[Value]]:
        body, operands = Body(), list[Strided]()
        passed = self.spec.passed.inputs([Value(body, *word) for word in self.words[: len(self.spec.passed)]])
        inputs: dict[Any, Value] = dict(passed)

        def as_input(node: Node, args: list[Node]) -> Node:
            key = node.value if node.op == "name" else (node.op, *(arg.value for arg in args if node.op == "take"))
            if node.op == "name" and key not in inputs and key not in self.spec.tables:
                operands.append(source := self._sources[key])
                inputs[key] = from_storage(Value(body, f"%{source.name}_element", source.storage), source.dtype)
            elif node.op == "take":
                table = self._sources[args[0].value]
                place = self._entry(table, inputs[args[1].value], args[1].dtype)
                inputs[key] = from_storage(
                    body.emit(f"tensor.extract %{table.name}[{place}] : {table.tensor}", table.storage), table.dtype
                )
            elif node.op in ("position", "width"):
                inputs[key] = (
                    self._position(body) if node.op == "position" else Value(body, f"%{self.prefix}width", "i64")
                )
            else:
                return replace(node, args=tuple(args))
            return Node("name", node.dtype, node.weight, value=key)

        return body, operands, [lower(node.fold(as_input), inputs, body, self.target) for node in nodes]

    def _add_result(self, node: Node, view: Strided) -> None:
        body, operands, (value, *ids) = self._body(node.args if node.op == "put" else [node])
        stored = to_storage(value, node.dtype).name
        if ids:  # linalg has no words for a result whose place depends on a value
            place = self._entry(view, ids[0], node.args[1].dtype)
            body.lines.append(f"memref.store {stored}, %{view.name}_view[{place}] : {view.view}")
            view = replace(self.frame, name=f"{view.name}_put", dtype=view.dtype)
        self.ops.append(_Op(view, operands, view.dimensions, body.lines, stored))


def write_dispatch(name: str, parts: Sequence[Part]) -> str:
    inputs, outputs = ([each for part in parts for each in getattr(part, side)] for side in ("inputs", "outputs"))
    words = [word for part in parts for word in part.words]
    return render("rowwise/kernel.mlir", name=name, parts=parts, inputs=inputs, outputs=outputs, words=words)
