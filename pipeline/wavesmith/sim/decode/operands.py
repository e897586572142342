"""Operand text as functions that read and write registers."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from wavesmith.sim.arrays import Array, Lanes
from wavesmith.sim.decode.context import Context
from wavesmith.sim.faults import Unsupported
from wavesmith.sim.semantics.bits import join
from wavesmith.sim.semantics.table import TYPES, Type
from wavesmith.sim.state.access import PRIVATE_BASE, SHARED_BASE
from wavesmith.sim.state.registers import ACCUMULATORS, EXEC, FLAT_SCRATCH, M0, SCC, TTMP, VCC, Value, combined
from wavesmith.sim.state.waves import Waves, pack_lanes, unpack_lanes

Reader = Callable[[Waves], Value]
Writer = Callable[[Waves, Value, Array | None], None]  # to the lanes given, or to all
Rest = Literal["zero", "sign", "keep"]  # what a write puts in the rest of a register

_FILES = {"v": (0, 256), "a": (ACCUMULATORS, 256), "s": (0, VCC), "ttmp": (TTMP, 16)}  # first and count
_PAIRS = {"vcc": VCC, "exec": EXEC, "flat_scratch": FLAT_SCRATCH}
_NAMED = {"m0": (M0, 1), "scc": (SCC, 1), "src_scc": (SCC, 1)} | {
    name + suffix: (first + offset, count)
    for name, first in _PAIRS.items()
    for suffix, offset, count in (("", 0, 2), ("_lo", 0, 1), ("_hi", 1, 1))
}
_NAMED_CONSTANTS = {"null": 0, "src_shared_base": SHARED_BASE, "src_private_base": PRIVATE_BASE}


@dataclass(frozen=True)
class Field:
    """The part of a 32-bit register that an operand means."""

    shift: int
    width: int
    rest: Rest = "zero"


@dataclass(frozen=True)
class Register:
    vector: bool
    first: int
    count: int
    half: int | None = None  # v1.l and v1.h

    def read(self, waves: Waves, word: int = 0) -> Value:
        return (waves.vector if self.vector else waves.scalar).read(self.first + word, waves.rows)

    def write(self, waves: Waves, value: Value, where: Array | None, word: int = 0) -> None:
        index = self.first + word
        if self.vector:
            waves.vector.write(index, waves.rows, value, where)
        elif index in (EXEC, EXEC + 1):
            waves.scalar.write(index, waves.rows, Value(waves.defined(value, "the exec mask")))
            waves.reread_exec()
        else:
            waves.scalar.write(index, waves.rows, value)

    def word(self, word: int) -> "Register":
        return Register(self.vector, self.first + word, 1)


@functools.cache
def parse_register(text: str) -> Register | None:
    if text in _NAMED:
        return Register(False, *_NAMED[text])
    match = re.fullmatch(r"(v|a|s|ttmp)(?:(\d+)(?:\.([lh]))?|\[(\d+):(\d+)\])", text)
    if not match:
        return None
    file, single, half, low, high = match.groups()
    first, last = int(single or low), int(single or high)
    base, size = _FILES[file]
    if not first <= last < size:
        return None
    return Register(file in "va", base + first, last - first + 1, "lh".index(half) if half else None)


def register(text: str, words: int) -> Register:
    found = parse_register(text)
    if found is None or found.count != words:
        raise Unsupported(f"operand {text} is not a register of {32 * words} bits")
    return found


@dataclass(frozen=True)
class Source:
    """A source operand without its decorations."""

    text: str
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False


@functools.lru_cache(4096)
def parse_source(text: str) -> Source:
    negated = re.fullmatch(r"neg\((.*)\)|-([^\d].*)", text)
    text = (negated[1] or negated[2]) if negated else text
    absolute = re.fullmatch(r"abs\((.*)\)|\|(.*)\|", text)
    text = (absolute[1] or absolute[2]) if absolute else text
    wrapped = re.fullmatch(r"(sext|lit)\((.*)\)", text)
    return Source(wrapped[2] if wrapped else text, bool(negated), bool(absolute), text.startswith("sext("))


def constant(text: str, type: Type, context: Context) -> int:
    """The bits of a constant: 64 for a type that wide, otherwise 32."""
    if re.fullmatch(r"-?\d+\.\d+", text):
        as_float = TYPES[f"f{type.width}" if type.is_float or type.width == 64 else "f32"]
        return int(np.array(float(text), as_float.dtype).view(as_float.unsigned))
    if re.fullmatch(r"0x[0-9a-fA-F]+", text):
        value = int(text, 16)
        # A literal has 32 bits. They are the top of an f64, and an i64 takes their sign.
        if value < 2**32 and type.name == "f64":
            value <<= 32
        elif value < 2**32 and type.name == "i64":
            value -= (value & 2**31) * 2
    elif re.fullmatch(r"-?\d+", text):
        value = int(text)
    elif text in _NAMED_CONSTANTS:
        value = _NAMED_CONSTANTS[text]
    elif (resolved := context.resolve(text)) is not None:
        value = resolved
    else:
        raise Unsupported(f"unknown operand {text}")
    return value % (1 << max(type.width, 32))


def fixed(bits: int | Array, dtype: Lanes) -> Reader:
    value = Value(np.array(bits, dtype, ndmin=2))
    return lambda waves: value


def reader(text: str, type: Type, context: Context, field: Field | None = None) -> Reader:
    source = parse_source(text)
    if type.name == "mask":
        read_mask = reader(text, TYPES[f"b{context.lanes}"], context)
        return lambda waves: read_mask(waves).moved(unpack_lanes)
    found = parse_register(source.text)
    if found is None:
        read = fixed(constant(source.text, type, context), np.uint64 if type.width == 64 else np.uint32)
    elif type.width == 64:
        read = _pair_reader(register(source.text, 2))
    else:
        read = register(source.text, 1).read
    if found and found.half is not None:
        field = Field(16 * found.half, 16)
    if field or type.width < 32:
        read = _field_reader(read, field or Field(0, 32), source.sign_extend, type)
    return with_sign(read, type, source.absolute, source.negate)


def _pair_reader(pair: Register) -> Reader:
    return lambda waves: combined(join, pair.read(waves, 1), pair.read(waves, 0))


def _field_reader(read: Reader, field: Field, sign_extend: bool, type: Type) -> Reader:
    def extract(bits: Lanes) -> Lanes:
        if field.shift:
            bits = bits >> field.shift
        if field.width < type.width:
            bits = bits.astype(f"{'i' if sign_extend else 'u'}{field.width // 8}")
        return bits.astype(type.unsigned, copy=False)

    return lambda waves: read(waves).moved(extract)


def with_sign(read: Reader, type: Type, absolute: bool, negate: bool) -> Reader:
    if not absolute and not negate:
        return read
    sign = type.unsigned.type(1 << type.width - 1)

    def read_signed(waves: Waves) -> Value:
        bits, poison, origin = read(waves)
        if absolute:
            bits = bits & ~sign
        return Value(bits ^ sign if negate else bits, poison, origin)

    return read_signed


def writer(text: str, type: Type, context: Context, field: Field | None = None) -> Writer:
    if text == "null":
        return lambda waves, value, where: None
    if type.name == "mask":
        return _mask_writer(writer(text, TYPES[f"b{context.lanes}"], context))
    target = register(text, 2 if type.width == 64 else 1)
    if type.width == 64:
        return _pair_writer(target)
    if target.half is not None:
        field = Field(16 * target.half, 16, "keep")
    if field is None and type.width == 32:
        return target.write
    return field_writer(target, field or Field(0, 32))


def _mask_writer(write: Writer) -> Writer:
    def write_mask(waves: Waves, value: Value, where: Array | None) -> None:
        # Inactive lanes get a zero.
        write(waves, value.moved(lambda bits: pack_lanes(waves.spread(bits if where is None else bits & where))), None)

    return write_mask


def _pair_writer(pair: Register) -> Writer:
    def write_pair(waves: Waves, value: Value, where: Array | None) -> None:
        pair.write(waves, value.moved(lambda bits: bits.astype(np.uint32)), where)
        pair.write(waves, value.moved(lambda bits: (bits >> 32).astype(np.uint32)), where, 1)

    return write_pair


def field_writer(target: Register, field: Field) -> Writer:
    narrow = np.dtype(f"{'i' if field.rest == 'sign' else 'u'}{field.width // 8}")
    others = ~np.uint32((1 << field.width) - 1 << field.shift)

    def place(bits: Lanes) -> Lanes:
        bits = bits.astype(narrow, copy=False).astype(np.uint32, copy=False)
        return bits << field.shift if field.shift else bits

    def write_field(waves: Waves, value: Value, where: Array | None) -> None:
        value = value.moved(place)
        if field.rest == "keep":
            value = combined(lambda new, old: new | old & others, value, target.read(waves))
        target.write(waves, value, where)

    return write_field
