"""Which registers an instruction reads and writes, as bit sets with a bit for each 16-bit half."""

import functools
import re
from typing import NamedTuple

from wavesmith.isa.accesses import transfer_of
from wavesmith.isa.assembly import Instruction
from wavesmith.sim.decode.arithmetic import plain_name
from wavesmith.sim.decode.context import Modifiers
from wavesmith.sim.decode.operands import parse_register, parse_source
from wavesmith.sim.semantics import find_operation
from wavesmith.sim.state.registers import scalar_name, vector_name

_FIRST_VECTOR = 256
_NO_RESULT = re.compile(r"[a-z]+_(store|write)(?!lane)\w*|s_(c?branch|set|sendmsg|wait|barrier|denorm|round)\w*")
_ATOMIC = re.compile(r"\w+_atomic_\w+|ds_(?!read|load|write|store|swizzle|b?permute)\w+")


class Effects(NamedTuple):
    reads: int
    writes: int


@functools.lru_cache(1 << 16)
def halves_of(text: str, half: int | None = None) -> int:
    """A constant has none."""
    register = parse_register(parse_source(text).text)
    if register is None:
        return 0
    half = register.half if half is None else half
    bits = (1 << 2 * register.count) - 1 if half is None else 1 << half
    return bits << 2 * (register.first + _FIRST_VECTOR * register.vector)


def first_name(halves: int) -> str:
    index = ((halves & -halves).bit_length() - 1) // 2
    return scalar_name(index) if index < _FIRST_VECTOR else vector_name(index - _FIRST_VECTOR)


def vector_numbers(halves: int) -> set[int]:
    found, halves = set(), halves >> 2 * _FIRST_VECTOR
    while halves:
        found.add((halves.bit_length() - 1) // 2)
        halves ^= 1 << halves.bit_length() - 1
    return found


def _result_count(instruction: Instruction) -> int:
    name = instruction.mnemonic
    if _ATOMIC.fullmatch(name):
        return "_rtn" in name or any(word in ("glc", "sc0") or "_RETURN" in word for word in instruction.modifiers)
    transfer = transfer_of(instruction)
    if _NO_RESULT.fullmatch(name) or (transfer and transfer.direction == "direct load"):
        return 0
    return 2 if "_swap_" in name else 1


def _narrow_operands(instruction: Instruction) -> dict[int, int]:
    """Those that name a whole register but use one half, which a compiler may have loaded apart."""
    name, transfer = instruction.mnemonic, transfer_of(instruction)
    if name.startswith("v_fma_mix"):
        modifiers = Modifiers(instruction.modifiers)
        halves, is_narrow = ([*modifiers.numbers(each), 0, 0, 0] for each in ("op_sel", "op_sel_hi"))
        return {1 + n: halves[n] for n in range(3) if is_narrow[n]} | ({0: "mixhi" in name} if "f16" in name else {})
    is_store = transfer and transfer.direction in ("global store", "LDS write") and transfer.width <= 2
    if is_store or "_d16" in name:
        return {int(bool(is_store) and not name.startswith("buffer")): "_hi" in name}
    return {}


def effects_of(instruction: Instruction) -> Effects:
    name, texts, narrow = instruction.mnemonic, instruction.operands, _narrow_operands(instruction)
    named = [halves_of(text, narrow.get(position)) for position, text in enumerate(texts)]
    reads, writes = effects_of(instruction.paired) if instruction.paired else (0, 0)
    if operation := find_operation(plain_name(name), len(texts), "ocp"):
        count = sum(not slot.implied for slot in operation.results)
        for slot in operation.results:
            writes |= halves_of(slot.implied)
        for slot in operation.sources:
            reads |= named[slot.implied == "second"] if slot.implied in ("dst", "second") else halves_of(slot.implied)
    else:
        count = _result_count(instruction)
    if condition := re.match(r"s_cbranch_(scc|vcc|exec)", name):
        reads |= halves_of(condition[1])
    for position, halves in enumerate(named):
        writes |= halves * (position < count)
        reads |= halves * (position >= count)
    return Effects(reads, writes)
