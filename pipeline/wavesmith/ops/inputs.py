"""What the families share in reading their inputs, from a kernel list or from a call."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from wavesmith.bundle.manifest import Parameter
from wavesmith.codegen.expression.nodes import Node, Weight
from wavesmith.codegen.expression.scalars import Scalars
from wavesmith.dtypes import BOOL, F64, I64, U64, DType, find_dtype
from wavesmith.errors import ArgumentError, SpecError
from wavesmith.runtime.arrays import kind_of
from wavesmith.runtime.binding import Given
from wavesmith.runtime.views import View

# IREE's GPU drivers refuse a kernel with more pointers, or more 32-bit constants, than these.
MAX_ARRAYS = 16
MAX_WORDS = 64

# A bigint has any size, and reaches a kernel only through what the host works out from it.
SCALAR_TYPES = {"float": F64, "int": I64, "bigint": U64, "bool": BOOL}
SCALAR_KINDS: dict[DType, Any] = {dtype: kind for kind, dtype in SCALAR_TYPES.items()}
ScalarKind = Literal["float", "int", "bigint", "bool"]
Definition = TypeVar("Definition")


def read_definition(entry: Mapping[str, Any], kind: type[Definition]) -> Definition:
    try:
        return msgspec.convert(entry, kind)
    except msgspec.ValidationError as error:
        raise SpecError(str(error).replace("`$.", "`")) from None


@dataclass(frozen=True)
class Input:
    name: str
    dtype: DType
    weight: Weight = Weight.ARRAY
    broadcast: str | None = None

    @staticmethod
    def given(name: str, given: Given) -> "Input":
        if isinstance(given, View):
            return Input(name, given.dtype, Weight.ARRAY if given.shape else Weight.ZERO_DIM)
        return Input(name, SCALAR_TYPES[kind_of(given).__name__], Weight.SCALAR)

    @staticmethod
    def defined(name: str, definition: Any, usual_type: str) -> "Input":
        """By an entry's `types`, `scalars` and `broadcast`."""
        if name in definition.scalars:
            if name in definition.types or name in definition.broadcast:
                raise SpecError(f"{name!r} is given both as a scalar and as an array")
            return Input(name, SCALAR_TYPES[definition.scalars[name]], Weight.SCALAR)
        if not (dtype := definition.types.get(name, usual_type)):
            raise SpecError(f"{name!r} has no type; give a dtype, or name it as a scalar")
        broadcast = definition.broadcast.get(name)
        return Input(name, find_dtype(dtype), Weight.ZERO_DIM if broadcast == "item" else Weight.ARRAY, broadcast)

    @property
    def parameter(self) -> Parameter:
        return Parameter(
            self.name, self.dtype.name, self.weight == Weight.SCALAR, () if self.weight == Weight.ZERO_DIM else None
        )


class Inputs:
    """What every spec of expressions says about its inputs."""

    inputs: tuple[Input, ...]

    @property
    def arrays(self) -> tuple[Input, ...]:
        return tuple(each for each in self.inputs if each.weight > Weight.SCALAR)

    @property
    def scalars(self) -> tuple[Input, ...]:
        return tuple(each for each in self.inputs if each.weight == Weight.SCALAR)

    def passed_for(self, nodes: Sequence[Node]) -> Scalars:
        return Scalars.of(nodes, {each.name: each.dtype for each in self.scalars})


def stored_as(results: Sequence[Node], out: tuple[DType, ...]) -> tuple[DType, ...]:
    """The types of out=, if they are not those of the results."""
    dtypes = tuple(node.dtype for node in results)
    for found, wanted in zip(dtypes, out, strict=False):
        if wanted.kind < found.kind:
            raise ArgumentError(f"the result is {found}, and out= of {wanted} would lose it; cast it explicitly")
    return out if len(out) == len(dtypes) and out != dtypes else ()


def with_casts(text: str, results: Sequence[Node], dtypes: Sequence[DType]) -> str:
    """A kernel list has no out=, so its types become casts."""
    tree = ast.parse(text, mode="eval").body
    trees = tree.elts if isinstance(tree, ast.Tuple) else [tree]
    for number, (node, dtype) in enumerate(zip(results, dtypes, strict=True)):
        place, at = (trees[number].args, 0) if node.op == "put" else (trees, number)  # type: ignore[attr-defined]
        if node.dtype is not dtype:
            place[at] = ast.Call(ast.Name("cast"), [place[at], ast.Constant(dtype.name)], [])
    return ", ".join(map(ast.unparse, trees))


def keys_of(inputs: Sequence[Input]) -> dict[str, dict[str, Any]]:
    """The `types`, `scalars` and `broadcast` of an entry."""
    broadcast = {each.name: "item" if each.weight == Weight.ZERO_DIM else each.broadcast for each in inputs}
    return {
        "types": {each.name: each.dtype.name for each in inputs if each.weight > Weight.SCALAR},
        "scalars": {each.name: SCALAR_KINDS[each.dtype] for each in inputs if each.weight == Weight.SCALAR},
        "broadcast": {name: kind for name, kind in broadcast.items() if kind},
    }


def as_recorded(text: str, inputs: Sequence[Input]) -> str:
    """An expression in a tuning record. What the inputs are called does not matter, so they are numbered."""
    tree, numbers = ast.parse(text, mode="eval"), {each.name: f"x{i}" for i, each in enumerate(inputs)}
    functions = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node not in functions:
            node.id = numbers.get(node.id, node.id)
    return ast.unparse(tree)


def recorded_types(inputs: Sequence[Input], outputs: Iterable[DType]) -> str:
    given = [SCALAR_KINDS[each.dtype] if each.weight == Weight.SCALAR else each.dtype.name for each in inputs]
    return f"{', '.join(given)} -> {', '.join(map(str, outputs))}"
