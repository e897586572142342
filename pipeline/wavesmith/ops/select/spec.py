"""Which kernel: the op, its predicates, and the type and role of every input."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from wavesmith.bundle.formula import formula
from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.codegen.expression.nodes import Node, converted
from wavesmith.codegen.expression.promotion import as_stored, assign_types
from wavesmith.codegen.expression.scalars import Scalars
from wavesmith.codegen.expression.syntax import Expression, parse
from wavesmith.dtypes import BOOL, I64, U64, DType, Kind, find_dtype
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
)
from wavesmith.schedules.records import Values

OPS = ("select", "partition", "unique_consecutive", "nonzero", "cumsum")
LAYOUTS = ("separate", "joined")
_MAX_RANK = 6
_MAX_AXES = 16
CALL_OPTIONS = {"count", "out", "device", "stream", "launcher", "layout", "schedule", "transform"}


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry of kernels.toml."""

    where: str | list[str] = []  # the predicates; with none, select and partition take an array named flags
    columns: tuple[str, ...] = ("x",)
    dtype: str = ""  # of every array that `types` leaves out
    types: dict[str, str] = {}
    scalars: dict[str, ScalarKind] = {}
    broadcast: dict[str, Literal["item"]] = {}
    layout: str = "separate"
    axes: int = 0
    sum_dtype: str = ""


@dataclass(frozen=True)
class Spec(Inputs):
    op: str
    inputs: tuple[Input, ...]  # the columns come first
    columns: int = 1
    predicates: tuple[Expression, ...] = ()
    layout: str = "separate"
    axes: int = 0  # nonzero gives this many coordinates for each item; with 0, its flat index
    sum_dtype: DType | None = None

    def __post_init__(self) -> None:
        self._check_options()
        # The state takes one of a kernel's arrays.
        if (count := len(self.arrays) + len(self.output_dtypes) + bool(self.counts)) >= MAX_ARRAYS:
            raise SpecError(
                f"this {self.op} has {count} arrays, inputs, results and count together; the limit is {MAX_ARRAYS - 1}"
            )
        if self.max_rank < 1:
            raise SpecError(f"this {self.op} has too many arrays and scalars for one kernel; use fewer columns")

    def _check_options(self) -> None:
        allowed = {"select": (1,), "partition": (1, 2)}.get(self.op, (0,))
        if len(self.predicates) not in allowed:
            wanted = {(0,): "no predicate", (1,): "one predicate", (1, 2): "one predicate or two"}[allowed]
            raise SpecError(f"{self.op} takes {wanted}, but got {len(self.predicates)}")
        if self.layout not in LAYOUTS:
            raise SpecError(f"unknown layout {self.layout!r}; {suggest(str(self.layout), LAYOUTS)}")
        if self.layout == "joined" and (self.op, len(self.predicates)) != ("partition", 1):
            raise SpecError("the joined layout is for a partition in two")
        if self.columns < 1 or (self.columns > 1 and self.op in ("nonzero", "cumsum")):
            raise SpecError(f"{self.op} cannot take {self.columns} columns")
        if not 0 <= self.axes <= (_MAX_AXES if self.op == "nonzero" else 0):
            raise SpecError(f"axes is for nonzero, which takes up to {_MAX_AXES}; this {self.op} has {self.axes}")
        if self.sum_dtype and self.op != "cumsum":
            raise SpecError("sum_dtype is for cumsum")
        if self.op == "cumsum" and (self.summed_as is BOOL or self.summed_as.is_fp8):
            raise SpecError(f"cumsum cannot add in {self.summed_as}; name a wider type for the sums, such as f32")

    @cached_property
    def passed(self) -> Scalars:
        return self.passed_for(self.tests)

    @property
    def summed_as(self) -> DType:
        """As in PyTorch, integers add up in 64 bits unless a type is named."""
        given = self.inputs[0].dtype
        return self.sum_dtype or (given if given.kind == Kind.FLOAT or given is U64 else I64)

    @property
    def parts(self) -> int:
        return len(self.predicates) + 1 if self.op == "partition" and self.layout == "separate" else 1

    @property
    def counts(self) -> int:
        return 0 if self.op == "cumsum" else self.parts

    @property
    def is_whole(self) -> bool:
        """Whether each result is as long as the input."""
        return self.op == "cumsum" or self.layout == "joined"

    @property
    def output_dtypes(self) -> tuple[DType, ...]:
        """Each column of the first part, then each of the next."""
        if self.op in ("nonzero", "cumsum"):
            return (I64 if self.op == "nonzero" else self.summed_as,)
        return tuple(each.dtype for each in self.inputs[: self.columns]) * self.parts

    @property
    def max_rank(self) -> int:
        """The most dimensions whose sizes and strides fit among a kernel's constants, at two words each."""
        outputs = len(self.output_dtypes) * (3 if self.axes > 1 else 2) + self.parts + max(0, self.axes - 1)
        left = MAX_WORDS // 2 - len(self.passed) - outputs - bool(self.counts) - len(self.arrays)
        return min(_MAX_RANK, left // (len(self.arrays) + 1))

    @cached_property
    def tests(self) -> tuple[Node, ...]:
        """Each predicate as a typed tree that gives a bool. Any value but zero is true."""
        types = {each.name: (each.dtype, each.weight) for each in self.inputs}
        nodes = [assign_types(predicate, types)[0] for predicate in self.predicates]
        return tuple(converted(as_stored(node), BOOL) for node in nodes)

    @cached_property
    def signature(self) -> Kernel:
        shape, role = (formula("count(0)"), *[self.axes] * bool(self.axes)), "" if self.is_whole else "room"
        outputs = [Parameter(f"out{i}", each.name, shape=shape, role=role) for i, each in enumerate(self.output_dtypes)]  # type: ignore[arg-type]
        outputs += [Parameter("count", I64.name, shape=(self.counts,) * (self.counts > 1), role="count")] * bool(
            self.counts
        )
        requires = (formula("max(rank(0), 1) == axes", axes=self.axes),) * bool(self.axes)
        inputs = tuple(each.parameter for each in self.inputs)
        return Kernel("", "select", self.definition(), inputs, tuple(outputs), requires=requires)

    @cached_property
    def record_key(self) -> Values:
        where = "; ".join(as_recorded(predicate.text, self.inputs) for predicate in self.predicates)
        key: Values = {
            "op": self.op,
            "where": where,
            "types": recorded_types(self.inputs, self.output_dtypes),
            "axes": self.axes,
        }
        return {name: value for name, value in key.items() if value}

    def definition(self) -> dict[str, Any]:
        entry = {
            "op": self.op,
            "where": [predicate.text for predicate in self.predicates],
            "columns": [each.name for each in self.inputs[: self.columns]],
            **keys_of(self.inputs),
            "layout": self.layout if self.op == "partition" else "",
            "axes": self.axes,
            "sum_dtype": self.summed_as.name if self.op == "cumsum" else "",
        }
        return {key: value for key, value in entry.items() if value}


def parse_predicate(text: str) -> Expression:
    predicate = parse(text)
    if len(predicate.results) != 1:
        raise SpecError(f"a predicate has one result, and {predicate.text!r} has {len(predicate.results)}")
    return predicate


def input_names(columns: tuple[str, ...], predicates: tuple[Expression, ...]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([*columns, *(name for predicate in predicates for name in predicate.names)]))
    for name in CALL_OPTIONS.intersection(names):
        raise SpecError(f"{name!r} is an option of the call, so it cannot name an input")
    return names


def spec_from(op: str, entry: Mapping[str, Any]) -> Spec:
    definition = read_definition(entry, Definition)
    texts = [definition.where] if isinstance(definition.where, str) else definition.where
    by_flags = not texts and op in ("select", "partition")
    predicates = tuple(map(parse_predicate, ["flags"] if by_flags else texts))
    columns = definition.columns
    if len(set(columns)) != len(columns) or not all(name.isidentifier() for name in columns):
        raise SpecError(f"columns must be different names, not {list(columns)}")
    names = input_names(columns, predicates)
    for name in (*definition.types, *definition.scalars, *definition.broadcast):
        if name not in names:
            raise SpecError(f"{name!r} is neither a column nor in a predicate; {suggest(name, names)}")

    def describe(name: str) -> Input:
        if name in columns and (name in definition.scalars or name in definition.broadcast):
            raise SpecError(f"{name!r} is a column, so it must be a whole array")
        return Input.defined(name, definition, "bool" if by_flags and name == "flags" else definition.dtype)

    sum_dtype = find_dtype(definition.sum_dtype) if definition.sum_dtype else None
    inputs = tuple(map(describe, names))
    return Spec(op, inputs, len(columns), predicates, definition.layout, definition.axes, sum_dtype)
