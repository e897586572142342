"""Select, partition, unique_consecutive, nonzero and cumsum. docs/select.md is their manual."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from wavesmith.codegen.expression.nodes import Weight
from wavesmith.dtypes import DType, dtype_from
from wavesmith.errors import ArgumentError, SpecError, suggest
from wavesmith.jit import Compiling, precompilable
from wavesmith.ops.inputs import Input
from wavesmith.ops.select.family import FAMILY
from wavesmith.ops.select.spec import CALL_OPTIONS, Spec, input_names, parse_predicate
from wavesmith.runtime.binding import Given
from wavesmith.runtime.kernel import Runnable
from wavesmith.runtime.views import View
from wavesmith.schedules import Overrides, overrides_from


@precompilable
def select(x: Any, predicate: str | None = None, /, **named: Any) -> Any:
    """The items for which `predicate` holds, or whose `flags=` are not zero, in order.

    `x` is an array, named x in the predicate, or a tuple of columns, named x0, x1 and so on. The predicate's other
    arrays and scalars are keywords. With `out=`, the call does not wait, and returns (out, count).
    Every function here also takes count=, device=, stream=, launcher=, schedule= and transform=.
    """
    predicates = _predicates_or_flags("select", () if predicate is None else (predicate,), named)
    return _run(_Request("select", predicates), _columns(x), _is_several(x), named)


@precompilable
def partition(x: Any, /, *predicates: str, layout: str = "separate", **named: Any) -> Any:
    """(selected, rejected), or with two predicates (first, second, rest). Each part keeps its order.

    `layout="joined"` gives rocPRIM's form: (array, count), with the selected items and then the rejected reversed.
    """
    request = _Request("partition", _predicates_or_flags("partition", predicates, named), str(layout))
    return _run(request, _columns(x), _is_several(x), named)


@precompilable
def unique_consecutive(x: Any, /, *, values: Any = None, **named: Any) -> Any:
    """The first item of each run of equal ones. With `values=`, an array or a tuple of them, (keys, *values)."""
    others = () if values is None else tuple(values) if _is_several(values) else (values,)
    columns = {"x": x} | {f"values{i}" if len(others) > 1 else "values": each for i, each in enumerate(others)}
    return _run(_Request("unique_consecutive"), columns, values is not None, named)


@precompilable
def nonzero(x: Any, /, *, flat: bool = False, **named: Any) -> Any:
    """The coordinates of the items that are not zero, a row for each, as in PyTorch. Or their `flat` indices."""
    return _run(_Request("nonzero", gives_coordinates=not flat), {"x": x}, False, named)


@precompilable
def cumsum(x: Any, /, *, dtype: Any = None, **named: Any) -> Any:
    """The running sum of the items in row-major order. Integers add up in 64 bits unless `dtype` says otherwise."""
    sum_dtype = None if dtype is None else dtype_from(dtype)
    return _run(_Request("cumsum", sum_dtype=sum_dtype), {"x": x}, False, named)


class _Request(NamedTuple):
    """What a call asks for, apart from its arrays."""

    op: str
    predicates: tuple[str, ...] = ()
    layout: str = "separate"
    gives_coordinates: bool = False
    sum_dtype: DType | None = None


def _spec(request: _Request, columns: int, names: Sequence[str], given: Sequence[Given], out: object) -> Spec:
    inputs = list(map(Input.given, names, given))
    for name, each in zip(names[:columns], given, strict=False):
        if not isinstance(each, View):
            raise ArgumentError(f"{name} must be an array, not {type(each).__name__}")
    inputs[:columns] = [replace(each, weight=Weight.ARRAY) for each in inputs[:columns]]
    axes = max(1, len(given[0].shape)) if request.gives_coordinates and isinstance(given[0], View) else 0
    predicates = tuple(map(parse_predicate, request.predicates))
    return Spec(request.op, tuple(inputs), columns, predicates, request.layout, axes, request.sum_dtype)


def _is_several(x: Any) -> bool:
    return isinstance(x, tuple | list)


def _columns(x: Any) -> dict[str, Any]:
    return {f"x{number}": column for number, column in enumerate(x)} if _is_several(x) else {"x": x}


def _predicates_or_flags(op: str, predicates: tuple[str, ...], named: dict[str, Any]) -> tuple[str, ...]:
    if named.get("flags") is None:
        named.pop("flags", None)
    for predicate in predicates:
        if not isinstance(predicate, str):
            raise SpecError(f"a predicate is a string, not {type(predicate).__name__}; pass a mask as flags=")
    if not predicates and "flags" not in named:
        raise ArgumentError(f'{op} needs a predicate such as "x > 0", or flags=')
    if "flags" in named and predicates and not any("flags" in predicate for predicate in predicates):
        raise ArgumentError(f"{op} takes a predicate or flags=, not both")
    return predicates or ("flags",)


@lru_cache(1024)
def _kernel(request: _Request, columns: tuple[str, ...], keywords: tuple[str, ...], overrides: Overrides) -> Runnable:
    if not columns:
        raise ArgumentError(f"{request.op} needs at least one column")
    names = input_names(columns, tuple(map(parse_predicate, request.predicates)))
    others, op = names[len(columns) :], request.op
    for name in keywords:
        if name in columns or (name == "count" and op == "cumsum"):
            raise ArgumentError(f"{op} got {name!r} twice" if name in columns else f"{op} has no count")
        if name not in (*others, *CALL_OPTIONS):
            raise ArgumentError(
                f"{op} has no input or option {name!r}; {suggest(name, (*others, *sorted(CALL_OPTIONS)))}"
            )
    if missing := [name for name in others if name not in keywords]:
        raise ArgumentError(f"{op} is missing {', '.join(missing)}; its data is named {', '.join(columns)}")
    from_call = partial(_spec, request, len(columns), names)
    return Runnable(Compiling(FAMILY, op, names, from_call, overrides, has_count=op != "cumsum"))


def _run(request: _Request, columns: dict[str, Any], is_nested: bool, named: dict[str, Any]) -> Any:
    """`is_nested` says that each part is a tuple of columns, in out= and in the result."""
    overrides = overrides_from(FAMILY.name, named.pop("schedule", None), named.pop("transform", None))
    out = named.pop("out", None)
    if named.get("count") is None:
        named.pop("count", None)
    kernel = _kernel(request, tuple(columns), tuple(named), overrides)
    returned = kernel(*columns.values(), **named, out=_flattened(out) if _is_several(out) else out)
    if out is not None and returned is not None:
        return (out, returned[1]) if kernel.source.has_count else out
    if not is_nested or returned is None:
        return returned
    flat, width = returned if isinstance(returned, tuple) else (returned,), len(columns)
    whole = len(flat) - (request.layout == "joined")
    parts = [*(flat[start : start + width] for start in range(0, whole, width)), *flat[whole:]]
    return tuple(parts) if len(parts) > 1 else parts[0]


def _flattened(out: Any) -> Sequence[Any]:
    return [array for each in out for array in _flattened(each)] if _is_several(out) else [out]
