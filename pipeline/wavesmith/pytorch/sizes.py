"""Sizes, strides and offsets. Each is an int, or a SymPy expression in the sizes that a graph leaves open."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.utils._sympy.printers import PythonPrinter

Size = Any
NAMESPACE = {"math": math, "torch": torch}  # what `source` may name besides the symbols
_TYPICAL_SIZE = 1009  # stands for one that depends on data


def size_of(number: Any) -> Size:
    """From an int or a SymInt. Each symbol's name ends in the value that it was traced with."""
    if isinstance(number, int):
        return number
    expression, sizes = number.node.expr, number.node.shape_env
    traced = sizes.backed_var_to_val if hasattr(sizes, "backed_var_to_val") else sizes.var_to_val
    renamed = {
        each: sympy.Symbol(f"{each}_{abs(int(traced.get(each, _TYPICAL_SIZE)))}", **each.assumptions0)
        for each in expression.free_symbols
    }
    return tidy(expression.xreplace(renamed))


def tidy(size: Size) -> Size:
    """Sizes that are the same polynomial then compare equal."""
    return size if type(size) is int else _expanded(size)


@lru_cache(4096)
def _expanded(size: Size) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def volume(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


def symbols_in(sizes: Iterable[Size]) -> list[Any]:
    return sorted({symbol for size in sizes if type(size) is not int for symbol in size.free_symbols}, key=str)


@lru_cache(4096)
def typical(size: Size) -> int:
    """Its traced value. That guides choices, but nothing that must hold for other sizes may rest on it."""
    return evaluated(size, {str(each): int(str(each).rpartition("_")[2]) for each in symbols_in([size])})


@lru_cache(4096)
def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless the division is exact for all values of the symbols."""
    if type(dividend) is int and type(divisor) is int:
        return None if dividend % divisor else dividend // divisor
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(sympy.sympify(dividend) / divisor)))
    return tidy(numerator) if denominator == 1 else None


def is_at_most(size: Size, limit: Size) -> bool:
    """For all values of the symbols."""
    if type(room := tidy(limit - size)) is int:
        return room >= 0
    from_zero = {
        each: sympy.Dummy(integer=True, nonnegative=True) + 1 for each in room.free_symbols if each.is_positive
    }
    return bool(sympy.expand(room.xreplace(from_zero)).is_nonnegative)


@lru_cache(4096)
def source(size: Size) -> str:
    return str(size) if type(size) is int else f"({PythonPrinter().doprint(size)})"


@lru_cache(4096)
def _compiled(size: Size) -> Any:
    return compile(source(size), "<a size>", "eval")


def evaluated(size: Size, symbols: Mapping[str, int]) -> int:
    return size if type(size) is int else int(eval(_compiled(size), NAMESPACE, symbols))
