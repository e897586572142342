"""Read MLIR with IREE's Python bindings. Importing them takes a quarter of a second, so it waits until needed."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from wavesmith.compiler.iree import locate, require_compiler
from wavesmith.errors import CompileError

Operation = Any
DYNAMIC = -(2**63)  # in a list of sizes or offsets


def bindings() -> Any:
    require_compiler()
    from iree.compiler import ir

    return ir


def parse(text: str | bytes, label: str = "the compiler's output") -> Operation:
    """Hold on to the result while its parts are in use: they do not keep it alive."""
    ir = bindings()
    context = ir.Context()
    context.enable_multithreading(False)
    try:
        if isinstance(text, bytes):
            return ir.Module.parse(text, context).operation
        return ir.Operation.parse(text, source_name=label, context=context)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        place = re.search(r":(\d+):(\d+)\)$", str(first.location))
        line, column = map(int, place.groups()) if place else (0, 0)
        raise CompileError(
            locate((label, text if isinstance(text, str) else ""), line, column, first.message)
        ) from None


def children(operation: Operation) -> list[Operation]:
    return [child.operation for region in operation.regions for block in region.blocks for child in block.operations]


def walk(operation: Operation) -> Iterator[Operation]:
    """Everything inside an operation, parents first."""
    for child in children(operation):
        yield child
        yield from walk(child)


def symbol(operation: Operation) -> str:
    return str(operation.attributes["sym_name"].value)


def segments(operation: Operation) -> list[list[Any]]:
    """The operands, in the groups that the op declares."""
    rest = iter(operation.operands)
    return [list(islice(rest, count)) for count in operation.attributes["operandSegmentSizes"]]


def _maps(operation: Operation) -> list[Any] | None:
    from iree.compiler.dialects import linalg

    is_linalg = operation.name.startswith("linalg.")
    maps = linalg.get_indexing_maps(operation) if is_linalg else operation.attributes.get("indexing_maps")
    return [each.value for each in maps] if maps is not None and len(maps) == len(operation.operands) else None


def loops_of(operation: Operation) -> list[list[int | str]] | None:
    """For each axis of each operand, the loop that indexes it, or else the text of the expression that does."""
    maps = _maps(operation)
    texts = [list(map(str, each.results)) for each in maps or ()]
    return [[int(t[1:]) if re.fullmatch(r"d\d+", t) else t for t in each] for each in texts] if maps else None


def loop_count(operation: Operation) -> int:
    return max((int(each.n_dims) for each in _maps(operation) or ()), default=0)


def reduces(operation: Operation) -> bool:
    loops = loops_of(operation) if operation.name.startswith("linalg.") else None
    return loops is not None and len(loops[-1]) < loop_count(operation)


def element_of(value: Any) -> str:
    return str(getattr(value.type, "element_type", value.type))


def kept_axes(sizes: Sequence[int], shape: Sequence[int]) -> list[int]:
    """A slice of these sizes may drop axes of size 1. These are the ones left in a result of this shape."""
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        if len(kept) < len(shape) and (size != 1 or shape[len(kept)] == 1 or len(shape) == len(sizes)):
            kept.append(axis)
    return kept


def bound_type(binding: Any) -> Any:
    """The tensor type inside a `!iree_tensor_ext.dispatch.tensor<access:...>`, which has no binding of its own."""
    return bindings().Type.parse(str(binding.type).partition(":")[2][:-1], binding.context)


def functions_in(text: str) -> tuple[Operation, dict[str, Operation]]:
    """The functions with a body among several ops, by name, and the module that keeps them alive."""
    root = parse(f"module {{\n{text}\n}}")
    found = [op for op in walk(root) if op.name == "func.func" and op.regions[0].blocks]
    return root, {symbol(op): op for op in reversed(found)}  # a dispatch comes before a launcher of its name


def computation(value: Any) -> Any:
    """How a value follows from its block's arguments, as nested tuples that are equal where the math is."""
    op = value.owner
    if not hasattr(op, "operands"):
        return value.arg_number
    attributes = tuple(sorted((name, str(op.attributes[name])) for name in op.attributes))
    return op.name, attributes, str(value.type), *map(computation, op.operands)
