"""Float modes. Only one can vary: whether f32 arithmetic flushes subnormals, which IREE's attention asks for."""

import re
from dataclasses import replace

from wavesmith.isa.assembly import GfxKernel, Instruction
from wavesmith.sim.arrays import Lanes
from wavesmith.sim.decode import control
from wavesmith.sim.faults import SimulationError
from wavesmith.sim.semantics.floating import flushed
from wavesmith.sim.semantics.table import Operation

_KNOWN = {
    "float_round_mode_32": ("0",),
    "float_round_mode_16_64": ("0",),
    "float_denorm_mode_32": ("0", "3"),
    "float_denorm_mode_16_64": ("3",),
    "fp16_overflow": ("0",),
}
# Whether subnormals are flushed after each.
_SWITCHES = {
    "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 0": True,
    "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 3": False,
    "s_denorm_mode 12": True,
    "s_denorm_mode 15": False,
}
_ROUND_TO_NEAREST = re.compile(r"s_setreg_imm32_b32 hwreg\(HW_REG_MODE, [02], 2\), 0")


def _words(instruction: Instruction) -> str:
    return " ".join(instruction.text.split())


def sets_mode(instruction: Instruction) -> bool:
    return _words(instruction) in _SWITCHES or bool(_ROUND_TO_NEAREST.fullmatch(_words(instruction)))


def flushing(kernel: GfxKernel) -> list[bool]:
    """For each instruction. LLVM switches the mode around a division and back, with no branch between."""
    for mode, values in _KNOWN.items():
        if kernel.descriptor.get(mode, values[0]) not in values:
            raise SimulationError("unsupported", f"unknown mode {mode} {kernel.descriptor[mode]}", kernel.name)
    usual = current = kernel.descriptor.get("float_denorm_mode_32") == "0"
    flushes, labels = [], set(kernel.labels.values())
    for position, line in enumerate(kernel.instructions):
        if current != usual and (position in labels or control.ends_block(line)):
            raise SimulationError(
                "unsupported", "a change of mode that outlasts a block", kernel.name, instruction=line
            )
        flushes.append(current := _SWITCHES.get(_words(line), current))
    return flushes


def with_flushing(operation: Operation) -> Operation:
    def function(*sources: Lanes) -> Lanes:
        pairs = zip(sources, operation.sources, strict=True)
        results = operation.function(*(flushed(bits) if slot.type.name == "f32" else bits for bits, slot in pairs))
        first = operation.results[0].type
        if first.name != "f32":
            return results
        if len(operation.results) > 1:
            return flushed(results[0].astype(first.dtype)), *results[1:]
        return flushed(results.astype(first.dtype))

    return replace(operation, function=function)
