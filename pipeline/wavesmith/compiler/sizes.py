"""Find which of a function's dynamic sizes must be equal. IREE assumes that they are, and checks nothing."""

from collections.abc import Hashable, Sequence
from typing import Any

from msgspec import structs

from wavesmith.bundle.manifest import Parameter
from wavesmith.compiler import ir


class _Sizes:
    """Sets of sizes known to be equal. A member is an integer, an index value, or (tensor, axis)."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, size: Hashable) -> Hashable:
        while size in self._parents:
            size = self._parents[size]
        return size

    def equate(self, sizes: Sequence[Hashable]) -> None:
        roots = sorted(dict.fromkeys(map(self.find, sizes)), key=lambda root: not isinstance(root, int))
        self._parents.update({root: roots[0] for root in roots[1:] if not isinstance(root, int)})


def _axes(value: Any) -> list[Hashable]:
    if not str(value.type).startswith("tensor<"):
        return []
    return [(value, axis) if size < 0 else size for axis, size in enumerate(value.type.shape)]


def _learn(op: ir.Operation, sizes: _Sizes) -> None:
    from iree.compiler.dialects import linalg

    operands, results = list(op.operands), list(op.results)
    same_shape: list[Sequence[Any]] = []
    if op.name == "tensor.dim" and getattr(operands[1].owner, "name", "") == "arith.constant":
        sizes.equate([op.result, _axes(operands[0])[operands[1].owner.attributes["value"].value]])
    elif op.name == "tensor.empty":
        for axis, size in zip((axis for axis in _axes(op.result) if not isinstance(axis, int)), operands, strict=True):
            sizes.equate([axis, size])
    elif op.name.startswith(("arith.", "math.")) or op.name in ("tensor.cast", "flow.tensor.reshape"):
        tensors = [value for value in (*operands, *results) if _axes(value)]
        if op.name != "flow.tensor.reshape" or all(len(_axes(value)) == 1 for value in tensors):
            same_shape.append(tensors)
        if op.name == "flow.tensor.reshape" and same_shape and not isinstance(_axes(op.result)[0], int):
            sizes.equate([_axes(op.result)[0], operands[-1]])
    elif op.name.startswith("linalg.") and results and (maps := linalg.get_indexing_maps(op)) is not None:
        by_loop: dict[str, list[Hashable]] = {}
        for operand, indexing in zip(operands, maps, strict=True):
            for axis, expression in zip(_axes(operand), indexing.value.results, strict=False):
                if str(expression)[0] == "d" and str(expression)[1:].isdigit():
                    by_loop.setdefault(str(expression), []).append(axis)
        for equal in by_loop.values():
            sizes.equate(equal)
        same_shape += zip(operands[-len(results) :], results, strict=True)
    for values in same_shape:
        for axes in zip(*map(_axes, values), strict=True):
            sizes.equate(axes)


def with_shared_sizes(
    function: ir.Operation, inputs: Sequence[Parameter], outputs: Sequence[Parameter]
) -> tuple[tuple[Parameter, ...], tuple[Parameter, ...]]:
    """The signature, with one name for each set of equal sizes."""
    sizes = _Sizes()
    *body, ending = ir.children(function)
    for op in body:
        _learn(op, sizes)
    names: dict[Hashable, str] = {}

    def renamed(parameter: Parameter, value: Any) -> Parameter:
        if parameter.shape is None:
            return parameter
        roots = [sizes.find(axis) for axis in _axes(value)]
        shape = [root if isinstance(root, int) else names.setdefault(root, f"n{len(names)}") for root in roots]
        return structs.replace(parameter, shape=tuple(shape))

    arguments = function.regions[0].blocks[0].arguments
    return tuple(map(renamed, inputs, arguments)), tuple(map(renamed, outputs, ending.operands))
