"""A kernel decoded into basic blocks of steps."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import numpy as np

from wavesmith.isa.assembly import GfxKernel, Instruction
from wavesmith.isa.main_loop import busiest_loops
from wavesmith.sim.decode import arithmetic, atomics, control, indexing, lanes, matrix, modes, staging, transfers
from wavesmith.sim.decode.context import Context, Modifiers
from wavesmith.sim.faults import SimulationError, Unsupported
from wavesmith.sim.state.registers import MODE
from wavesmith.sim.state.waves import Step
from wavesmith.sim.waits import Waits
from wavesmith.targets import Target

_FAMILIES = (control, modes, staging, transfers, lanes, indexing, atomics, matrix, arithmetic)
_ON_FLOATS = re.compile(r"\b[sv]_\w+_b?f(16|32|64)")
_CLASSES = (  # the first that matches
    ("wait", control.WAITS),
    ("barrier", re.compile(r"s_barrier.*")),
    ("branch", re.compile(r"s_(c?branch|setpc|endpgm).*")),
    ("smem", re.compile(r"s_(load|buffer_load|store|atomic|dcache).*")),
    ("salu", re.compile(r"s_.*")),
    ("valu", re.compile(r"v_.*")),
    ("lds", re.compile(r"ds_.*")),
    ("vmem", re.compile(r".*")),
)


@dataclass(frozen=True)
class Block:
    start: int
    end: int
    steps: list[tuple[Instruction, Step]]
    classes: Counter[str]
    synchronizes: bool  # its end may hold or release waves


class Program:
    """Every instruction is decoded at once, so that an unknown one is an error even where no wave goes."""

    def __init__(self, kernel: GfxKernel, target: Target) -> None:
        self.kernel = kernel
        self.lanes = 32 if kernel.descriptor.get("wavefront_size32") == "1" else 64
        self.constants = np.frombuffer(bytes(kernel.constants.data), np.uint8).copy()
        self.mode = modes.initial_mode(kernel)
        self.steps = steps = _decode_all(Context(target, kernel, self.lanes, self.constants.ctypes.data, self.mode))
        self.waits = Waits(kernel, target.major)
        self.follows_lds_waits = staging.needs_following(kernel, target.major)
        if self.follows_lds_waits:
            steps = [staging.with_waits(*each, target.major) for each in zip(kernel.instructions, steps, strict=True)]
        self.main_loop = {position for loop in busiest_loops(kernel.instructions, kernel.labels) for position in loop}
        ends = {position + 1 for position, line in enumerate(kernel.instructions) if control.ends_block(line)}
        starts = sorted({0, len(steps), *kernel.labels.values(), *ends})
        self.blocks = {start: _block(kernel, steps, start, end) for start, end in pairwise(starts)}
        # Waves in the block of lowest rank run first, so that those ahead wait where paths join.
        self.rank = np.zeros(len(steps) + 1, np.int64)
        order = self._reverse_postorder()
        self.rank[order] = np.arange(len(order))

    def successors(self, start: int) -> list[int]:
        if start not in self.blocks:
            return []
        block = self.blocks[start]
        lines = self.kernel.instructions[max(block.start, block.end - 4) : block.end]
        # A long branch names its target a few instructions before it jumps.
        names = (name for line in lines for text in line.operands for name in re.findall(r"^\(?([^-]+)", text))
        targets = [self.kernel.labels[name] for name in names if name in self.kernel.labels]
        return [block.end, *targets] if control.falls_through(lines[-1]) else targets

    def _reverse_postorder(self) -> list[int]:
        finished, seen = [], {0}
        path = [(0, self.successors(0))]
        while path:
            start, successors = path[-1]
            if not successors:
                finished.append(start)
                path.pop()
            elif (successor := successors.pop()) not in seen:
                seen.add(successor)
                path.append((successor, self.successors(successor)))
        return finished[::-1]


@cache
def class_of(mnemonic: str) -> str:
    return next(name for name, pattern in _CLASSES if pattern.fullmatch(mnemonic))


def _block(kernel: GfxKernel, steps: list[Step], start: int, end: int) -> Block:
    lines = kernel.instructions[start:end]
    classes = Counter(class_of(line.mnemonic) for line in lines)
    working = [(line, step) for line, step in zip(lines, steps[start:end], strict=True) if step is not control.nothing]
    return Block(start, end, working, classes, lines[-1].mnemonic.startswith(("s_barrier", "s_endpgm")))


def _decode_all(context: Context) -> list[Step]:
    kernel, steps, missing = context.kernel, list[Step](), dict[str, Instruction]()
    index_mode, has_trapped = None, False
    changes_mode, labelled = any(map(modes.sets_mode, kernel.instructions)), set(kernel.labels.values())
    for position, instruction in enumerate(kernel.instructions):
        here = replace(context, position=position)
        # After RDNA 3's s_trap comes code for a wave that is already in the trap handler, which none here is.
        has_trapped &= position not in labelled
        try:
            if has_trapped:
                steps.append(control.nothing)
            elif index_mode and instruction.mnemonic.startswith("v_"):
                steps.append(indexing.under_index_mode(instruction, index_mode, partial(decode, context=here)))
            elif changes_mode and _ON_FLOATS.search(instruction.text):
                steps.append(indexing.for_each_value(MODE, partial(_decode_in_mode, instruction, here), context.mode))
            else:
                steps.append(decode(instruction, here))
        except Unsupported as error:
            missing.setdefault(str(error), instruction)
        has_trapped |= instruction.mnemonic == "s_trap"
        if instruction.mnemonic.startswith("s_set_gpr_idx_"):
            index_mode = instruction.operands[1] if instruction.operands else None
    if missing:
        (reason, first), *others = missing.items()
        detail = "; ".join([reason, *(f"{each} at {instruction.place}" for each, instruction in others)])
        raise SimulationError("unsupported", detail, kernel.name, instruction=first)
    return steps


def _decode_in_mode(instruction: Instruction, context: Context, mode: int) -> Step:
    return decode(instruction, replace(context, mode=mode))


def decode(instruction: Instruction, context: Context) -> Step:
    if instruction.paired and not instruction.mnemonic.startswith("v_dual_"):
        raise Unsupported(f"unknown instruction {instruction.mnemonic} in a dual issue")
    if move := indexing.relative_move(instruction, partial(decode, context=context)):
        return move
    modifiers = Modifiers(instruction.modifiers + (instruction.paired.modifiers if instruction.paired else ()))
    for family in _FAMILIES:
        step: Step | None = family.decode(instruction, modifiers, context)
        if step:
            modifiers.check_all_taken()
            return step
    raise Unsupported(f"unknown instruction {instruction.mnemonic} with {len(instruction.operands)} operands")
