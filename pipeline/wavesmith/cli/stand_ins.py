"""Inputs of zeros for a bundle's kernel, on which `inspect --time` estimates it."""

from collections.abc import Iterator, Sequence
from typing import Any

from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.cli.array_files import zeros
from wavesmith.cli.filling import product_size
from wavesmith.codegen.tiles.product import MX_BLOCK, values_per_element
from wavesmith.dtypes import DTYPES, Kind
from wavesmith.errors import ArgumentError

_SIDE, _SHAPE = 4096, (8192, 4096)
Case = tuple[str, dict[str, Any]]  # a label, and the inputs


def _zeros(parameter: Parameter, shape: Sequence[Any], is_transposed: bool = False) -> Any:
    dtype = DTYPES[parameter.dtype]
    if parameter.is_scalar:
        return {Kind.FLOAT: 1.0, Kind.INT: 1, Kind.BOOL: True}[dtype.kind]
    array = zeros(dtype, tuple(shape[::-1] if is_transposed else shape))
    return array.T if is_transposed else array


def _products(kernel: Kernel, sizes: Sequence[int] | None) -> Iterator[Case]:
    stated = kernel.definition
    m, n, k, batches = product_size(sizes or [stated.get(side) or _SIDE for side in "mnk"])
    for layout in stated["layouts"]:
        inputs = {}
        for position, each in enumerate(kernel.passed):
            depth = k // (MX_BLOCK if position > 1 else values_per_element(stated.get("format", "")))
            factors = {"a": (batches * m, depth), "b": (depth, n), "w": (n, depth)}
            shapes = factors | {"row": (n,), "column": (batches * m, 1), "item": (), "matrix": (batches * m, n)}
            flips = {"a": layout[0] == "t", "b": layout[1] == "t", "w": layout[1] == "n"}
            inputs[each.name] = _zeros(each, shapes.get(each.role, ()), flips.get(each.role, False))
        yield f"{batches * m}x{n}x{k} {layout}", inputs


def stand_ins(kernel: Kernel, sizes: Sequence[int] | None) -> list[Case]:
    """Raises ArgumentError if its signature does not say what shapes they have."""
    if kernel.family == "gemm":
        return list(_products(kernel, sizes))
    whole, stated = tuple(sizes or _SHAPE), kernel.definition
    whole = whole if sizes or not stated.get("widths") else (whole[0], stated["widths"][0])
    shapes = {"row": whole[-1:], "column": (*whole[:-1], 1)}
    inputs = {}
    for each in kernel.passed:
        if each.role == "table" or each.is_size or not all(isinstance(size, int) for size in each.shape or ()):
            raise ArgumentError("its inputs' shapes depend on each other; give some to `wavesmith run --time`")
        spread = each.role or stated.get("broadcast", {}).get(each.name)
        inputs[each.name] = _zeros(each, shapes.get(spread, whole) if each.shape is None else each.shape)
    return [("x".join(map(str, whole)) if kernel.family != "program" else "its fixed sizes", inputs)]
