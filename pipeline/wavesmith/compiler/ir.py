"""Read MLIR with IREE's Python bindings. Importing them takes a quarter of a second, so it waits until needed."""

import re
from collections.abc import Iterator
from typing import Any

from wavesmith.compiler.iree import locate, require_compiler
from wavesmith.errors import CompileError

Operation = Any


def bindings() -> Any:
    require_compiler()
    from iree.compiler import ir

    return ir


def parse(text: str, label: str = "the compiler's output") -> Operation:
    """Hold on to the result while its parts are in use: they do not keep it alive."""
    ir = bindings()
    context = ir.Context()
    context.enable_multithreading(False)
    try:
        return ir.Operation.parse(text, source_name=label, context=context)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        place = re.search(r":(\d+):(\d+)\)$", str(first.location))
        line, column = map(int, place.groups()) if place else (0, 0)
        raise CompileError(locate((label, text), line, column, first.message)) from None


def children(operation: Operation) -> list[Operation]:
    return [child.operation for region in operation.regions for block in region.blocks for child in block.operations]


def walk(operation: Operation) -> Iterator[Operation]:
    """Everything inside an operation, parents first."""
    for child in children(operation):
        yield child
        yield from walk(child)


def symbol(operation: Operation) -> str:
    return str(operation.attributes["sym_name"].value)
