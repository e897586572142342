"""Instructions whose meaning depends on a scalar register: the float mode, or an index that picks their registers."""

import re
from collections.abc import Callable
from dataclasses import replace

from wavesmith.isa.assembly import Instruction
from wavesmith.sim.decode import operands
from wavesmith.sim.decode.context import Context, Modifiers, operands_of
from wavesmith.sim.faults import Fault, Unsupported
from wavesmith.sim.semantics.table import TYPES
from wavesmith.sim.state.registers import GPR_INDEX, M0
from wavesmith.sim.state.waves import Step, Waves

Decoder = Callable[[Instruction], Step]
_OPERANDS = ("DST", "SRC0", "SRC1", "SRC2")
_RELATIVE_MOVE = re.compile(r"([sv])_movrel(sd?|d)_(b32|b64)(_e32|_e64)?")


def for_each_value(register: int, step_for: Callable[[int], Step], usual: int) -> Step:
    """The instruction is decoded again for each value of that register with which a wave meets it."""
    steps = {usual: step_for(usual)}

    def run(waves: Waves) -> None:
        selected = waves.selected
        values = waves.defined(waves.scalar.read(register, waves.rows), "the register index")[:, 0].copy()
        distinct = set(values.tolist())
        for value in distinct:
            if len(distinct) > 1:
                waves.select(selected[values == value])
            try:
                step = steps.get(value) or steps.setdefault(value, step_for(value))
            except Unsupported as error:
                kind = "out-of-bounds" if register in (M0, GPR_INDEX) else "unsupported"
                raise Fault(kind, str(error), int(waves.selected[0])) from None  # type: ignore[arg-type]
            step(waves)
        if len(distinct) > 1:
            waves.select(selected)

    return run


def _indexed(instruction: Instruction, register: int, moved: list[int], decoder: Decoder) -> Step:
    """The operands at the positions `moved` are some registers further on."""

    def step_for(index: int) -> Step:
        texts = list(instruction.operands)
        for position in moved:
            if re.search(rf"\b{instruction.mnemonic[0]}[\d[]", texts[position]):
                texts[position] = re.sub(r"\d+", lambda number: str(int(number[0]) + index), texts[position])
                if not operands.parse_register(operands.parse_source(texts[position]).text):
                    raise Unsupported(f"register index {index} is too large")
        return decoder(replace(instruction, operands=tuple(texts)))

    return for_each_value(register, step_for, 0)


def under_index_mode(instruction: Instruction, mode: str, decoder: Decoder) -> Step:
    """A vector instruction between gfx9's s_set_gpr_idx_on and s_set_gpr_idx_off."""
    moved = [position for position, name in enumerate(_OPERANDS[: len(instruction.operands)]) if name in mode]
    return _indexed(instruction, GPR_INDEX, moved, decoder)


def relative_move(instruction: Instruction, decoder: Decoder) -> Step | None:
    if not (match := _RELATIVE_MOVE.fullmatch(instruction.mnemonic)):
        return None
    moved = [position for position, side in enumerate("ds") if side in match[2]]
    return _indexed(replace(instruction, mnemonic=f"{match[1]}_mov_{match[3]}"), M0, moved, decoder)


def decode(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step | None:
    if instruction.mnemonic != "s_set_gpr_idx_on":
        return None
    read = operands.reader(operands_of(instruction, 2)[0], TYPES["b32"], context)
    return lambda waves: waves.scalar.write(GPR_INDEX, waves.rows, read(waves).moved(lambda bits: bits & 0xFF))
