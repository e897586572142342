"""The MODE register, and how its float modes change an operation."""

import functools
import re
from dataclasses import replace

import numpy as np

from wavesmith.isa.assembly import GfxKernel, Instruction
from wavesmith.sim.arrays import Lanes
from wavesmith.sim.decode import operands
from wavesmith.sim.decode.context import Context, Modifiers, operands_of
from wavesmith.sim.faults import Unsupported
from wavesmith.sim.semantics.floating import flushed
from wavesmith.sim.semantics.table import TYPES, Operation
from wavesmith.sim.state.registers import MODE, Value
from wavesmith.sim.state.waves import Step, Waves

# By the descriptor's name: the first bit, how many, and the assembler's default, which is also the one assumed here.
_FIELDS = {
    "float_round_mode_32": (0, 2, 0),
    "float_round_mode_16_64": (2, 2, 0),
    "float_denorm_mode_32": (4, 2, 3),
    "float_denorm_mode_16_64": (6, 2, 3),
    "fp16_overflow": (23, 1, 0),
}
_TOWARDS_ZERO = 3
_OWN_INSTRUCTIONS = {"s_round_mode": (0, 4), "s_denorm_mode": (4, 4)}
_REGISTER = re.compile(r"hwreg\(\s*(?:HW_REG_(?:WAVE_)?MODE|1)\s*(?:,\s*(\d+)\s*,\s*(\d+)\s*)?\)")
_ROUNDS = re.compile(r"v_(add|sub|subrev|mul|fma\w*|ma[cd]\w*|ldexp|div_fmas|cvt(?:_pk)?)_(f\d+)(_[fiu]\d+)?")


def initial_mode(kernel: GfxKernel) -> int:
    return sum(int(kernel.descriptor.get(name, usual)) << first for name, (first, _, usual) in _FIELDS.items())


def _field(mode: int, name: str) -> int:
    first, count, _ = _FIELDS[name]
    return mode >> first & (1 << count) - 1


def _bits_of(instruction: Instruction) -> tuple[int, int] | None:
    """The first and the count of the mode's bits that it reads or writes."""
    name = instruction.mnemonic
    if name in ("s_setreg_b32", "s_setreg_imm32_b32", "s_getreg_b32") and len(instruction.operands) == 2:
        match = _REGISTER.fullmatch(instruction.operands[name == "s_getreg_b32"])
        return (int(match[1] or 0), int(match[2] or 32)) if match else None
    return _OWN_INSTRUCTIONS.get(name)


def sets_mode(instruction: Instruction) -> bool:
    return _bits_of(instruction) is not None and instruction.mnemonic != "s_getreg_b32"


def decode(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step | None:
    if not (bits := _bits_of(instruction)):
        return None
    first, mask = bits[0], np.uint32((1 << bits[1]) - 1 << bits[0] & 0xFFFFFFFF)
    if not sets_mode(instruction):
        write = operands.writer(operands_of(instruction, 2)[0], TYPES["b32"], context)
        return lambda waves: write(
            waves, waves.scalar.read(MODE, waves.rows).moved(lambda m: (m & mask) >> first), None
        )
    read = operands.reader(instruction.operands[-1], TYPES["b32"], context)

    def run(waves: Waves) -> None:
        new, old = waves.defined(read(waves), "the mode"), waves.scalar.read(MODE, waves.rows).bits
        waves.scalar.write(MODE, waves.rows, Value(old & ~mask | new << first & mask))

    return run


@functools.cache
def variant_in(mode: int, name: str) -> str:
    """The ending under which the tables have this mode's form of a conversion."""
    rounding = _ROUNDS.fullmatch(name)
    if rounding and rounding[3] != "_f16" and not re.fullmatch(r"v_cvt_f64_.32", name):  # those are exact
        field = "float_round_mode_32" if rounding[2] == "f32" else "float_round_mode_16_64"
        if _field(mode, field) == _TOWARDS_ZERO and name.endswith("_f16_f32"):
            return "towards_zero"
        if _field(mode, field):
            raise Unsupported(f"unknown mode {field} {_field(mode, field)} for {name}")
    return "saturating" * _field(mode, "fp16_overflow")


def in_mode(operation: Operation, mode: int) -> Operation:
    types = {slot.type.name for slot in (*operation.results, *operation.sources)}
    for field, known, own in (("32", (0, 3), {"f32"}), ("16_64", (3,), {"f16", "f64"})):
        if types & own and (value := _field(mode, f"float_denorm_mode_{field}")) not in known:
            raise Unsupported(f"unknown mode float_denorm_mode_{field} {value}")
    if _field(mode, "fp16_overflow") and operation.results[0].type.name == "f16":
        operation = _saturating(operation)
    return _flushing(operation) if "f32" in types and not _field(mode, "float_denorm_mode_32") else operation


def _saturating(operation: Operation) -> Operation:
    """An overflow gives the largest f16. An infinite source still gives an infinity."""

    def function(*sources: Lanes) -> Lanes:
        result, largest = operation.function(*sources).astype(np.float16), np.finfo(np.float16).max
        return np.where(sum(map(np.isinf, sources)), result, np.clip(result, -largest, largest))

    return replace(operation, function=function)


def _flushing(operation: Operation) -> Operation:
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
