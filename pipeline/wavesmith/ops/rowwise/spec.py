"""Which kernel: an expression over rows, and the type and role of everything that it names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, get_args

import msgspec
from msgspec import structs

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.bundle.formula import formula
from wavesmith.bundle.manifest import Kernel, Parameter, Role
from wavesmith.codegen.expression.nodes import Node, Weight
from wavesmith.codegen.expression.promotion import assign_types
from wavesmith.codegen.expression.scalars import Scalars
from wavesmith.codegen.expression.syntax import REDUCTIONS, Expression, parse
from wavesmith.dtypes import DType
from wavesmith.errors import SpecError, suggest
from wavesmith.ops.inputs import (
    MAX_ARRAYS,
    MAX_WORDS,
    Input,
    Inputs,
    ScalarKind,
    as_recorded,
    keys_of,
    read_definition,
    recorded_types,
    stored_as,
)
from wavesmith.runtime.binding import Given
from wavesmith.runtime.views import View
from wavesmith.schedules.records import Values

MAX_REDUCTIONS = 16
POSITION_BITS = 32  # of argmax and argmin


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row-wise entry of kernels.toml."""

    expr: str
    dtype: str = ""  # of every array that `types` leaves out
    types: dict[str, str] = {}
    scalars: dict[str, ScalarKind] = {}
    broadcast: dict[str, Literal["row", "column", "item"]] = {}
    widths: list[int] = []
    views: list[str] = []


class Layout(NamedTuple):
    """A kind of call, in terms that hold on any target."""

    rank: int  # axes of rows
    width: int
    access: tuple[Access, ...]
    across: int = 0  # if neighbouring rows are consecutive in memory, about how many there are

    def __str__(self) -> str:
        across = f", across {self.across}" * bool(self.across)
        return f"{self.rank + 1}d, {self.width} wide{across}: {' '.join(self.access)}"


@dataclass(frozen=True)
class Spec(Inputs):
    expression: Expression
    inputs: tuple[Input, ...]
    stored_as: tuple[DType, ...] = ()  # set when out= has other types than the results
    widths: tuple[int, ...] = ()  # that a bundle is to be fast for; with none, all
    views: tuple[Layout, ...] = ()

    def __post_init__(self) -> None:
        if not self.arrays:
            raise SpecError(f"at least one input of {self.expression.text!r} must be an array")
        if (count := len(self.array_dtypes)) >= MAX_ARRAYS:  # scratch memory takes one
            raise SpecError(
                f"the expression has {count} arrays, inputs and results together; the limit is {MAX_ARRAYS - 1}"
            )
        if self.max_rank < 1:
            raise SpecError(f"the expression has too many scalars for its {count} arrays")
        if len(self.reductions) > MAX_REDUCTIONS:
            raise SpecError(f"the expression has {len(self.reductions)} reductions; the limit is {MAX_REDUCTIONS}")
        for node in (node for node in self._nodes if node.op in ("take", "put")):
            if not self._is_one_a_row(node.args[1]):
                raise SpecError(
                    f"the ids of {node.op} are one for each row, so {node.args[1].value} needs a last size of 1"
                )
        for node in (node for node in self._nodes if node.op != "take"):
            for table in {arg.value for arg in node.args if arg.op == "name"} & self.tables.keys():
                raise SpecError(f"{table} is a table, so only take can read it")

    @cached_property
    def results(self) -> tuple[Node, ...]:
        nodes = assign_types(self.expression, {each.name: (each.dtype, each.weight) for each in self.inputs})

        def stored(node: Node, dtype: DType) -> Node:
            if node.op == "put":
                return replace(node, dtype=dtype, args=(stored(node.args[0], dtype), node.args[1]))
            return node if dtype is node.dtype else Node("cast", dtype, node.weight, (node,))

        return tuple(map(stored, nodes, self.stored_as or [node.dtype for node in nodes]))

    @cached_property
    def _whole(self) -> Node:
        return Node("results", self.results[0].dtype, Weight.ARRAY, self.results)

    @cached_property
    def math(self) -> str:
        return repr(self._whole)

    @cached_property
    def _nodes(self) -> list[Node]:
        found: list[Node] = []
        self._whole.fold(lambda node, _: found.append(node))
        return found

    @cached_property
    def reductions(self) -> set[str]:
        return {repr(node) for node in self._nodes if node.op in REDUCTIONS}

    @cached_property
    def tables(self) -> dict[str, tuple[str, ...]]:
        """The names of the ids that index each, by the name of an input or a result."""
        found: dict[str, tuple[str, ...]] = {}
        for table, ids in (node.args for node in self._nodes if node.op == "take"):
            found[table.value] = tuple(sorted({*found.get(table.value, ()), ids.value}))
        return found | {f"out[{n}]": (node.args[1].value,) for n, node in enumerate(self.results) if node.op == "put"}

    def _is_one_a_row(self, node: Node) -> bool:
        columns = {each.name for each in self.inputs if each.broadcast == "column" or each.weight < Weight.ARRAY}

        def visit(each: Node, args: list[bool]) -> bool:
            if each.op == "name":
                return each.value in columns
            return each.op in REDUCTIONS or (each.op not in ("position", "put") and all(args))

        return node.fold(visit)

    @cached_property
    def is_per_row(self) -> tuple[bool, ...]:
        return tuple(map(self._is_one_a_row, self.results))

    @cached_property
    def passed(self) -> Scalars:
        return self.passed_for(self.results)

    @property
    def array_dtypes(self) -> tuple[DType, ...]:
        return (*(each.dtype for each in self.arrays), *(node.dtype for node in self.results))

    @cached_property
    def roles(self) -> tuple[Role, ...]:
        """Of each array."""
        return tuple(each.role for each in self.signature.parameters if not each.is_scalar)

    @property
    def max_rank(self) -> int:
        """The most axes of rows whose sizes and strides fit among a kernel's constants."""
        count = len(self.array_dtypes)
        fixed = 7 + 2 * (count + len(self.passed) + len(self.tables))
        return min(5, (MAX_WORDS - fixed) // (count + 1))

    @cached_property
    def signature(self) -> Kernel:
        def of_input(each: Input) -> Parameter:
            is_column = each.broadcast == "column" or each.weight == Weight.ZERO_DIM
            role: Role = "table" if each.name in self.tables else "column" if is_column else ""
            return structs.replace(each.parameter, role=role, looks_up=self.tables.get(each.name, ()))

        def of_result(number: int, node: Node) -> Parameter:
            role: Role = "table" if node.op == "put" else "column" if self.is_per_row[number] else ""
            # An input that it reads only through a reduction could be overwritten before it is loaded.
            reads = node.fold(
                lambda each, args: (
                    set()
                    if each.op in (*REDUCTIONS, "take")
                    else {each.value}
                    if each.op == "name"
                    else set().union(*args)
                )
            )
            ids = self.tables.get(f"out[{number}]", ())
            return Parameter(
                f"out{number}", node.dtype.name, reads=() if role else tuple(sorted(reads)), role=role, looks_up=ids
            )

        inputs, outputs = (
            tuple(map(of_input, self.inputs)),
            tuple(map(of_result, range(len(self.results)), self.results)),
        )
        has_positions = any(node.op.startswith("arg") for node in self._nodes)
        requires = tuple(
            formula("size(x, -1) > 0 and size(x, -1) <= most", x=n, most=2**POSITION_BITS)
            for n, each in enumerate(inputs)
            if has_positions and not each.is_scalar
        )
        return Kernel("", "rowwise", self.definition(), inputs, outputs, requires=requires, fold="rows")

    @cached_property
    def record_key(self) -> Values:
        types = recorded_types(self.inputs, [node.dtype for node in self.results])
        return {"expr": as_recorded(self.expression.text, self.inputs), "types": types}

    def definition(self) -> dict[str, Any]:
        lists = {"widths": list(self.widths), "views": list(map(str, self.views))}
        return {
            "op": "rowwise",
            "expr": self.expression.text,
            **keys_of(self.inputs),
            **{k: v for k, v in lists.items() if v},
        }


def input_of(name: str, given: Given) -> Input:
    is_column = isinstance(given, View) and given.shape[-1:] == (1,)
    return replace(Input.given(name, given), broadcast="column" if is_column else None)


def spec_of_call(expression: Expression, given: Sequence[Given], out: tuple[DType, ...]) -> Spec:
    return _spec_of_types(expression, tuple(map(input_of, expression.names, given)), out)


@lru_cache(1024)
def _spec_of_types(expression: Expression, inputs: tuple[Input, ...], out: tuple[DType, ...]) -> Spec:
    spec = Spec(expression, inputs)
    return replace(spec, stored_as=stored_as(spec.results, out))


def spec_from(entry: Mapping[str, Any]) -> Spec:
    definition = read_definition(entry, Definition)
    expression = parse(definition.expr, rowwise=True)
    for name in (*definition.types, *definition.scalars, *definition.broadcast):
        if name not in expression.names:
            raise SpecError(f"{name!r} is not in {expression.text!r}; {suggest(name, expression.names)}")
    if not all(0 < width < 2**48 for width in definition.widths):
        raise SpecError("each of widths must be a positive number of elements")
    spec = Spec(expression, tuple(Input.defined(name, definition, definition.dtype) for name in expression.names))
    return replace(
        spec, widths=tuple(definition.widths), views=tuple(_read_layout(each, spec) for each in definition.views)
    )


def _read_layout(text: str, spec: Spec) -> Layout:
    match = re.fullmatch(r"\s*(\d)d, (\d{1,15}) wide(?:, across (\d{1,15}))?:([a-z\s]*)", text)
    words: Any = tuple(match[4].split()) if match else ()
    is_known = set(words) <= set(get_args(Access)) and len(words) == len(spec.roles)
    if not (match and is_known and 2 <= int(match[1]) <= spec.max_rank + 1):
        raise SpecError(
            f"each of views is a rank from 2d to {spec.max_rank + 1}d, a width, and then for each of the"
            f" {len(spec.roles)} arrays one of {', '.join(get_args(Access))},"
            f" as in '2d, 4096 wide: stream stream'; {text!r:.60} is not"
        )
    return Layout(int(match[1]) - 1, int(match[2]), words, int(match[3] or 0))
