"""Follow a value through a program, to learn what it is used for."""

from collections.abc import Iterable, Iterator
from typing import Any

from wavesmith.bundle.manifest import Use
from wavesmith.compiler import ir

_ANGLES = {"math.sin", "math.cos", "math.tan", "math.sincos"}
_POWERS = {"math.powf", "math.fpowi"}
# By the operands for which only some values are defined.
_LIMITED = {
    **dict.fromkeys(("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui"), (1,)),
    **dict.fromkeys(("shli", "shrsi", "shrui", "ipowi", "fpowi", "gather", "scatter"), (1,)),
    **dict.fromkeys(("index_cast", "index_castui", "fptosi", "fptoui", "assert", "cond_br", "condition"), (0,)),
    "for": (0, 1, 2),
}


class Dataflow:
    def __init__(self, root: ir.Operation) -> None:
        self._functions = {ir.symbol(op): op for op in ir.children(root) if op.name in ("func.func", "util.func")}
        self._ops = list(ir.walk(root))

    def reached(self, values: Iterable[Any], past_comparisons: bool = True) -> set[tuple[ir.Operation, int]]:
        """Each op that reads something computed from `values`, with the operand's position."""
        seen, waiting, readers = set(), list(values), set()
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            for use in value.uses:
                readers.add((op := use.owner.operation, use.operand_number))
                if op.name != "tensor.dim" and (past_comparisons or op.name != "arith.cmpf"):
                    waiting += self._following(op, use.operand_number)
        return readers

    def _following(self, op: ir.Operation, position: int) -> Iterator[Any]:
        if op.name.startswith("linalg.") and op.regions and len(op.operands) == len(_arguments(op)):
            yield _arguments(op)[position]
        elif op.name in ("func.call", "util.call"):
            yield from _arguments(self._functions[op.attributes["callee"].value])[position : position + 1]
            yield from op.results
        elif op.name == "util.global.store":
            yield from self.loads_of(op.attributes["global"].value)
        elif op.results or op.name.endswith(".return"):
            yield from (*op.results, *_arguments(op))
        elif op.parent.name.startswith("linalg."):
            yield from op.parent.results
        else:  # a yield or a branch
            yield from (*op.parent.results, *_arguments(op.parent))

    def loads_of(self, name: str) -> list[Any]:
        return [
            op.result for op in self._ops if op.name == "util.global.load" and op.attributes["global"].value == name
        ]

    def uses(self, values: Iterable[Any]) -> tuple[Use, ...]:
        readers = self.reached(values, past_comparisons=False)
        names = {op.name for op, _ in readers}
        found: dict[Use, object] = {
            "index": any(position in _LIMITED.get(op.name.rpartition(".")[2], ()) for op, position in readers),
            "angle": names & _ANGLES,
            "power": names & _POWERS,
        }
        return tuple(use for use, holds in found.items() if holds)

    def constant_ops(self) -> list[ir.Operation]:
        """Those that no argument reaches. IREE may work them out as it compiles."""
        arguments = [each for function in self._functions.values() for each in _arguments(function)]
        varying = {op for op, _ in self.reached(arguments)}
        return [op for op in self._ops if op not in varying]


def _arguments(op: ir.Operation) -> list[Any]:
    return [each for region in op.regions for block in region.blocks for each in block.arguments]
