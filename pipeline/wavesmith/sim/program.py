"""A kernel decoded into basic blocks of steps."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from wavesmith.isa.accesses import direct_load_width
from wavesmith.isa.assembly import GfxKernel, Instruction
from wavesmith.isa.main_loop import busiest_loops
from wavesmith.sim.decode import arithmetic, atomics, control, lanes, matrix, modes, staging, transfers
from wavesmith.sim.decode.context import Context, Modifiers
from wavesmith.sim.faults import SimulationError, Unsupported
from wavesmith.sim.state.waves import Step
from wavesmith.targets import Target

_FAMILIES = (control, staging, transfers, lanes, atomics, matrix, arithmetic)
_CLASSES = (  # the first that matches
    ("wait", control.WAITS),
    ("barrier", re.compile(r"s_barrier.*")),
    ("branch", re.compile(r"s_(c?branch|setpc|endpgm).*")),
    ("smem", re.compile(r"s_(load|dcache).*")),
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
        steps = _decode_all(Context(target, kernel, self.lanes, self.constants.ctypes.data))
        self.direct_loads = any(map(direct_load_width, kernel.instructions))
        if self.direct_loads:
            steps = list(map(staging.with_waits, kernel.instructions, steps))
        self.main_loop = {position for loop in busiest_loops(kernel.instructions, kernel.labels) for position in loop}
        ends = {position + 1 for position, line in enumerate(kernel.instructions) if control.ends_block(line)}
        starts = sorted({0, len(steps), *kernel.labels.values(), *ends})
        self.blocks = {start: _block(kernel, steps, start, end) for start, end in pairwise(starts)}
        # Waves in the block of lowest rank run first, so that those ahead wait where paths join.
        self.rank = np.zeros(len(steps) + 1, np.int64)
        order = self._reverse_postorder()
        self.rank[order] = np.arange(len(order))

    def _successors(self, start: int) -> list[int]:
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
        path = [(0, self._successors(0))]
        while path:
            start, successors = path[-1]
            if not successors:
                finished.append(start)
                path.pop()
            elif (successor := successors.pop()) not in seen:
                seen.add(successor)
                path.append((successor, self._successors(successor)))
        return finished[::-1]


def _block(kernel: GfxKernel, steps: list[Step], start: int, end: int) -> Block:
    lines = kernel.instructions[start:end]
    classes = Counter(next(name for name, pattern in _CLASSES if pattern.fullmatch(line.mnemonic)) for line in lines)
    working = [(line, step) for line, step in zip(lines, steps[start:end], strict=True) if step is not control.nothing]
    return Block(start, end, working, classes, lines[-1].mnemonic.startswith(("s_barrier", "s_endpgm")))


def _decode_all(context: Context) -> list[Step]:
    steps: list[Step] = []
    index_mode, has_trapped = None, False
    flushing = modes.flushing(context.kernel)
    for position, instruction in enumerate(context.kernel.instructions):
        here = replace(context, position=position, flushes=flushing[position])
        # After RDNA 3's s_trap comes code for a wave that is already in the trap handler, which none here is.
        has_trapped &= position not in context.kernel.labels.values()
        try:
            if has_trapped or modes.sets_mode(instruction):
                steps.append(control.nothing)
            elif index_mode and instruction.mnemonic.startswith("v_"):
                steps.append(lanes.decode_indexed(instruction, index_mode, here))
            else:
                steps.append(decode(instruction, here))
        except Unsupported as error:
            raise SimulationError("unsupported", str(error), context.kernel.name, instruction=instruction) from None
        has_trapped |= instruction.mnemonic == "s_trap"
        if instruction.mnemonic.startswith("s_set_gpr_idx_"):
            index_mode = instruction.operands[1] if instruction.operands else None
    return steps


def decode(instruction: Instruction, context: Context) -> Step:
    if instruction.paired and not instruction.mnemonic.startswith("v_dual_"):
        raise Unsupported(f"unknown instruction {instruction.mnemonic} in a dual issue")
    modifiers = Modifiers(instruction.modifiers + (instruction.paired.modifiers if instruction.paired else ()))
    for family in _FAMILIES:
        step: Step | None = family.decode(instruction, modifiers, context)
        if step:
            modifiers.check_all_taken()
            return step
    raise Unsupported(f"unknown instruction {instruction.mnemonic} with {len(instruction.operands)} operands")
