"""What each instruction asks of a CU, as far as its text says."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from wavesmith.isa.accesses import transfer_of
from wavesmith.isa.assembly import Instruction
from wavesmith.isa.main_loop import matrix_instructions
from wavesmith.sim.decode.context import Modifiers
from wavesmith.sim.effects import effects_of, vector_numbers
from wavesmith.sim.program import Program, class_of
from wavesmith.sim.timing.machine import Machine
from wavesmith.sim.wait_counters import counted_by, limits_of

Kind = Literal["idle", "scalar", "vector", "matrix", "lds", "memory", "scalar_memory", "wait", "barrier"]
_TRANSCENDENTAL = re.compile(r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos)_.*")
_WIDE = re.compile(r"v_(mul_(lo|hi)_[iu]32|\w+_[biu]64).*")
_RDNA_SLOW, _RDNA_F64 = 4, 32  # times a plain instruction's cycles
_F32_MFMA = 32


class Cost(NamedTuple):
    kind: Kind
    issue: int  # cycles until the wave's next instruction
    busy: float = 0  # of the pipe that runs it; for an LDS access, of the bus that carries it
    port: int = 0  # for a matrix instruction, the cycles in which no vector instruction issues
    needs_matrix_idle: bool = False
    producer: int = 0  # how many instructions back the nearest vector one lies whose result it reads
    counter: str = ""
    limits: tuple[tuple[str, int], ...] = ()
    signals: bool = False
    awaits: bool = False


def _matrix(instruction: Instruction, machine: Machine) -> Cost:
    name, constants = instruction.mnemonic, machine.constants
    cycles = constants.byte_matrix if re.search(r"(i|iu|fp|bf)8", name) else constants.matrix
    if "f8f6f4" in name:
        modifiers = Modifiers(instruction.modifiers)
        cycles *= 1 + (min(modifiers.number("cbsz"), modifiers.number("blgp")) < 2)  # formats 0 and 1 have 8 bits
    cycles = (_F32_MFMA if re.search(r"x\d+_?f32", name) else cycles) * (1 + ("32x32" in name))
    if machine.target.matrix == "WMMA":
        return Cost("matrix", constants.issue, cycles, port=cycles)
    # Scales are loaded by an instruction of their own, which is printed as a part of this one.
    issue = constants.issue * (1 + ("_scale_" in name))
    return Cost("matrix", issue, cycles, port=max(issue, constants.issue * (1 + ("32x32" in name))))


def _crowds_a_bank(reads: int) -> bool:
    """Whether it needs more than the two registers that one of RDNA's four banks gives in a cycle."""
    registers = vector_numbers(reads)
    return any(sum(number % 4 == bank for number in registers) > 2 for bank in range(4))


def _vector(program: Program, position: int, machine: Machine) -> Cost:
    instructions, constants = program.kernel.instructions, machine.constants
    name = instructions[position].mnemonic
    cycles = constants.issue * (program.lanes // machine.target.wave_size)
    if _TRANSCENDENTAL.fullmatch(name):
        cycles = constants.transcendental
    elif machine.target.major > 9:
        cycles *= _RDNA_F64 if "f64" in name else _RDNA_SLOW if _WIDE.fullmatch(name) else 1
    reads, earlier = effects_of(instructions[position]).reads, range(1, min(constants.vector_latency, position + 1))
    cycles += machine.target.major > 9 and _crowds_a_bank(reads)
    producers = (
        back
        for back in earlier
        if (line := instructions[position - back]).mnemonic.startswith("v_") and effects_of(line).writes & reads
    )
    is_packed_f32 = name.startswith("v_pk_") and name.endswith("_f32")
    return Cost("vector", cycles, cycles, needs_matrix_idle=is_packed_f32, producer=next(producers, 0))


def _cost(program: Program, position: int, machine: Machine) -> Cost:
    instruction, target, issue = program.kernel.instructions[position], machine.target, machine.constants.issue
    name, counters, transfer = instruction.mnemonic, counted_by(instruction, target.major), transfer_of(instruction)
    counter, kind = counters[0].counter if counters else "", class_of(name)
    if matrix_instructions([instruction]):
        return _matrix(instruction, machine)
    if kind == "valu":
        return _vector(program, position, machine)
    if kind == "lds":
        width = transfer.width * (1 + bool(re.search(r"(read|write)2|2addr", name))) if transfer else 4
        width += 4 * (not transfer or transfer.direction == "LDS write")  # addresses share the way there with data
        # Each pair of SIMDs has a bus to LDS, which on RDNA is a CU's whole width.
        return Cost(
            "lds", issue, width * program.lanes * 2 / machine.unit_size / target.lds_bank_bytes, counter=counter
        )
    if counter:
        return Cost("memory" if kind == "vmem" else "scalar_memory", issue, counter=counter)
    if kind == "barrier":
        return Cost("barrier", issue, signals=name != "s_barrier_wait", awaits=name != "s_barrier_signal")
    if name != "s_endpgm" and (limits := limits_of(instruction, target.major)):
        return Cost("wait", issue, limits=tuple(limits.items()))
    if name in ("s_nop", "s_sleep"):
        count = int(instruction.operands[0], 0)
        return Cost("idle", issue * (count + 1) if name == "s_nop" else 64 * count)
    return Cost("idle", issue * (name != "s_delay_alu")) if kind == "wait" else Cost("scalar", issue, issue)


def costs_of(program: Program, positions: Sequence[int], machine: Machine) -> dict[int, Cost]:
    return {position: _cost(program, position, machine) for position in positions}
