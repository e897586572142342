"""The loops of a gfx or PTX function."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from wavesmith.isa.assembly import Instruction

_JUMP = re.compile(r"s_c?branch\w*|s_setpc_b64|s_endpgm|bra(\.uni)?|ret|exit")
_LONG_BRANCH_SPAN = 4  # it names its target a few instructions before it jumps


def _successors(block: Sequence[Instruction], end: int, labels: Mapping[str, int]) -> list[int]:
    last = block[-1]
    if not _JUMP.fullmatch(last.mnemonic):
        return [end]
    naming = block[-_LONG_BRANCH_SPAN:] if last.mnemonic == "s_setpc_b64" else [last]
    names = (text.removeprefix("(").partition("-")[0] for line in naming for text in line.operands)
    targets = [labels[name] for name in names if name in labels]
    conditional = last.mnemonic.startswith("s_cbranch") or last.modifiers
    return [end, *targets] if conditional else targets


def _back_edges(successors: Mapping[int, list[int]]) -> list[tuple[int, int]]:
    edges, seen = [], {0}
    path = {0: iter(successors.get(0, ()))}
    while path:
        block = next(reversed(path))
        successor = next(path[block], None)
        if successor is None:
            del path[block]
        elif successor in path:
            edges.append((block, successor))
        elif successor not in seen:
            seen.add(successor)
            path[successor] = iter(successors.get(successor, ()))
    return edges


def find_loops(instructions: Sequence[Instruction], labels: Mapping[str, int]) -> list[list[int]]:
    """The positions of each loop's instructions, from its head on. A loop includes those inside it."""
    after_jumps = (position + 1 for position, line in enumerate(instructions) if _JUMP.fullmatch(line.mnemonic))
    ends = dict(pairwise(sorted({0, len(instructions), *labels.values(), *after_jumps})))
    successors = {start: _successors(instructions[start:end], end, labels) for start, end in ends.items()}
    predecessors = defaultdict(list)
    for start, targets in successors.items():
        for target in targets:
            predecessors[target].append(start)
    bodies: dict[int, set[int]] = {}
    for tail, head in _back_edges(successors):
        body, waiting = bodies.setdefault(head, {head}), [tail]
        while waiting:
            if (block := waiting.pop()) not in body:
                body.add(block)
                waiting += predecessors[block]
    return [
        [position for start in sorted(body, key=lambda at: (at < head, at)) for position in range(start, ends[start])]
        for head, body in bodies.items()
    ]
