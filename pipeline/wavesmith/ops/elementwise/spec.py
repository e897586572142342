"""Which kernel: an expression, and the type and role of everything that it names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

import msgspec
from msgspec import structs

from wavesmith.bundle.conventions.broadcast import Way
from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.codegen.expression.nodes import Node
from wavesmith.codegen.expression.promotion import assign_types
from wavesmith.codegen.expression.scalars import Scalars
from wavesmith.codegen.expression.syntax import Expression, parse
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
from wavesmith.schedules.records import Values

Broadcast = Literal["row", "column", "item"]
# The accesses that inputs may have, best first, and that of the results.
IN_TILES: tuple[tuple[Way, ...], Way] = ("stream", "cached", "splat", "transposed", "strided"), "stream"
IN_SHORT_ROWS: tuple[tuple[Way, ...], Way] = ("dense", "row", "splat", "strided"), "dense"
_COMPANY = {"transposed": IN_TILES, "dense": IN_SHORT_ROWS, "row": IN_SHORT_ROWS}


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """An elementwise entry of kernels.toml."""

    expr: str
    dtype: str = ""  # of every array that `types` leaves out
    types: dict[str, str] = {}
    scalars: dict[str, ScalarKind] = {}
    broadcast: dict[str, Broadcast] = {}
    views: list[str] = []


@dataclass(frozen=True)
class Spec(Inputs):
    expression: Expression
    inputs: tuple[Input, ...]
    stored_as: tuple[DType, ...] = ()  # set when out= has other types than the results
    views: tuple[tuple[int, tuple[Way, ...]], ...] = ()  # ranks and accesses that a bundle has variants for

    def __post_init__(self) -> None:
        count = len(self.arrays) + len(self.expression.results)
        if not self.arrays:
            raise SpecError(f"at least one input of {self.expression.text!r} must be an array")
        if count > MAX_ARRAYS:
            raise SpecError(
                f"the expression has {count} arrays, inputs and results together; the limit is {MAX_ARRAYS}"
            )
        if self.max_rank < 2:
            limit = (MAX_WORDS - 2 - 3 * count) // 2
            raise SpecError(f"the expression has {len(self.passed)} scalars; with {count} arrays the limit is {limit}")

    @cached_property
    def passed(self) -> Scalars:
        return self.passed_for(self.results)

    @property
    def max_rank(self) -> int:
        """The most dimensions whose sizes and strides fit among a kernel's constants."""
        count = len(self.arrays) + len(self.expression.results)
        return min(6, (MAX_WORDS - count - 2 * len(self.passed)) // (count + 1))

    @cached_property
    def results(self) -> tuple[Node, ...]:
        nodes = assign_types(self.expression, {each.name: (each.dtype, each.weight) for each in self.inputs})
        return tuple(
            node if dtype in (None, node.dtype) else Node("cast", dtype, node.weight, (node,))
            for node, dtype in zip(nodes, self.stored_as or [node.dtype for node in nodes], strict=True)
        )

    @property
    def array_dtypes(self) -> tuple[DType, ...]:
        return (*(each.dtype for each in self.arrays), *(node.dtype for node in self.results))

    @cached_property
    def signature(self) -> Kernel:
        # With several results, one that is not computed from an input may be stored before that input is loaded.
        inputs = [
            structs.replace(each.parameter, role="flat" if each.parameter.shape == () else "") for each in self.inputs
        ]
        reads = [node.names() if self.results[1:] else self.expression.names for node in self.results]
        outputs = [
            Parameter(f"out{i}", node.dtype.name, reads=tuple(sorted(reads[i]))) for i, node in enumerate(self.results)
        ]
        return Kernel("", "elementwise", self.definition(), tuple(inputs), tuple(outputs), fold="broadcast")

    @cached_property
    def record_key(self) -> Values:
        types = recorded_types(self.inputs, [node.dtype for node in self.results])
        return {"expr": as_recorded(self.expression.text, self.inputs), "types": types}

    def definition(self) -> dict[str, Any]:
        views = {"views": [f"{rank}d: {' '.join(access)}" for rank, access in self.views]} if self.views else {}
        return {"expr": self.expression.text, **keys_of(self.inputs), **views}


def spec_of_call(expression: Expression, given: Sequence[Given], out: tuple[DType, ...]) -> Spec:
    spec = Spec(expression, tuple(map(Input.given, expression.names, given)))
    return replace(spec, stored_as=stored_as(spec.results, out))


def spec_from(entry: Mapping[str, Any]) -> Spec:
    definition = read_definition(entry, Definition)
    expression = parse(definition.expr)
    for name in (*definition.types, *definition.scalars, *definition.broadcast):
        if name not in expression.names:
            raise SpecError(f"{name!r} is not in {expression.text!r}; {suggest(name, expression.names)}")
    spec = Spec(expression, tuple(Input.defined(name, definition, definition.dtype) for name in expression.names))
    return replace(spec, views=tuple(_read_views(text, spec) for text in definition.views))


def _read_views(text: str, spec: Spec) -> tuple[int, tuple[Way, ...]]:
    """Such as "2d: stream splat stream"."""
    match = re.fullmatch(r"\s*(\d)d:([a-z\s]*)", text)
    words: Any = tuple(match[2].split()) if match else ()
    inputs, outputs = words[: len(spec.arrays)], words[len(spec.arrays) :]
    is_known = set(inputs) <= set(get_args(Way)) and set(outputs) <= {"stream", "strided", "dense"}
    if not (match and is_known and len(words) == len(spec.array_dtypes) and 1 <= int(match[1]) <= spec.max_rank):
        raise SpecError(
            f"each of views is a rank from 1d to {spec.max_rank}d, a colon, and then for each of the"
            f" {len(spec.array_dtypes)} arrays one of {', '.join(get_args(Way))}; {text!r:.60} is not"
        )
    for word, (taken, stored) in _COMPANY.items():
        if word in words and not (int(match[1]) > 1 and set(inputs) <= set(taken) and set(outputs) == {stored}):
            raise SpecError(
                f"views with {word} have a rank from 2d, inputs among {', '.join(taken)}, and {stored} results;"
                f" {text!r:.60} does not"
            )
    return int(match[1]), words
