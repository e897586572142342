"""Bind an operation from the tables to its operands, in each encoding: plain, SDWA, DPP, packed and dual."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from wavesmith.isa.assembly import Instruction
from wavesmith.sim.arrays import Array, Lanes
from wavesmith.sim.decode import operands
from wavesmith.sim.decode.context import Context, Modifiers, operands_of
from wavesmith.sim.decode.dpp import Shuffle, decode_dpp
from wavesmith.sim.decode.modes import in_mode, variant_in
from wavesmith.sim.decode.operands import Field, Reader, Rest, Writer
from wavesmith.sim.faults import Unsupported
from wavesmith.sim.semantics import find_operation
from wavesmith.sim.semantics.evaluate import evaluate
from wavesmith.sim.semantics.fma import fma
from wavesmith.sim.semantics.table import TYPES, Operation, Poison, Slot
from wavesmith.sim.state.registers import Value
from wavesmith.sim.state.waves import Step, Waves

_SELECTS = {"DWORD": Field(0, 32)}
_SELECTS |= {f"WORD_{index}": Field(16 * index, 16) for index in range(2)}
_SELECTS |= {f"BYTE_{index}": Field(8 * index, 8) for index in range(4)}
_UNUSED: dict[str, Rest] = {"UNUSED_PAD": "zero", "UNUSED_SEXT": "sign", "UNUSED_PRESERVE": "keep"}
_OUTPUT_FACTORS = {("mul", "2"): 2.0, ("mul", "4"): 4.0, ("div", "2"): 0.5}
_MIX = re.compile(r"v_fma_mix(_f32|lo_f16|hi_f16)")


@dataclass(frozen=True)
class Bound:
    operation: Operation
    readers: list[Reader]
    writers: list[Writer]
    masked: bool = True  # by exec
    shuffle: Shuffle | None = None


@functools.cache
def plain_name(mnemonic: str) -> str:
    return re.sub(r"(_e32|_e64)?(_dpp|_sdwa)?$", "", mnemonic, count=1)


def decode(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step | None:
    name = plain_name(instruction.mnemonic)
    if name.startswith("v_pk_"):
        parts = _bind_packed(name, instruction, modifiers, context)
    elif _MIX.fullmatch(name):
        parts = [_bind_mixed(name, instruction, modifiers, context)]
    elif find_operation(name, len(instruction.operands), context.target.fp8):
        parts = [_bind(name, instruction, modifiers, context)]
        if instruction.paired:
            parts.append(_bind(instruction.paired.mnemonic, instruction.paired, modifiers, context))
    else:
        return None
    if "_class_" not in name:
        parts = [replace(part, operation=in_mode(part.operation, context.mode)) for part in parts]
    return _step(parts)


def _step(parts: list[Bound]) -> Step:
    def run(waves: Waves) -> None:
        writes: list[tuple[Writer, Value, Array | None]] = []
        for part in parts:
            where = waves.active if part.masked else None
            sources = [read(waves) for read in part.readers]
            if part.shuffle:
                sources[0], where = part.shuffle(waves, sources[0])
            for write, value in zip(part.writers, evaluate(part.operation, sources, where), strict=True):
                # A result can be a view of a register that an earlier write is about to change.
                writes.append((write, value.moved(np.ndarray.copy) if writes else value, where))
        for write, value, where in writes:
            write(waves, value, where)

    return run


def _find(name: str, instruction: Instruction, context: Context) -> Operation:
    operation = find_operation(name, len(instruction.operands), context.target.fp8, variant_in(context.mode, name))
    if operation is None:
        raise Unsupported(f"unknown instruction {instruction.mnemonic}")
    return operation


def _bind(name: str, instruction: Instruction, modifiers: Modifiers, context: Context) -> Bound:
    operation = _find(name, instruction, context)
    masked = name.startswith("v_") and not name.startswith("v_s_")
    texts = iter(instruction.operands)
    results = [_implied(slot, instruction, context) if slot.implied else next(texts) for slot in operation.results]
    sources = [_implied(slot, instruction, context) if slot.implied else next(texts) for slot in operation.sources]
    _check_register_files(operation, results, sources, masked)
    if instruction.mnemonic.endswith("_sdwa"):
        result_field, source_fields = _sdwa_fields(operation, modifiers)
    elif masked:
        result_field, source_fields = _half_fields(name, operation, modifiers, context)
    else:
        result_field, source_fields = None, {}

    readers = []
    for index, (text, slot) in enumerate(zip(sources, operation.sources, strict=True)):
        if slot.implied == "lane":
            readers.append(operands.fixed(np.arange(context.lanes), np.uint32))
        elif slot.implied == "bitop3":
            readers.append(operands.fixed(modifiers.number("bitop3"), np.uint8))
        elif slot.implied == "neg_lo":
            signs = modifiers.numbers("neg_lo")
            readers.append(operands.fixed(sum(sign << source for source, sign in enumerate(signs)), np.uint8))
        else:
            field = result_field if slot.implied == "dst" else source_fields.get(index)
            readers.append(operands.reader(text, slot.type, context, field))
    writers = [
        operands.writer(text, slot.type, context, None if index else result_field)
        for index, (text, slot) in enumerate(zip(results, operation.results, strict=True))
    ]
    shuffle = decode_dpp(modifiers, context) if instruction.mnemonic.endswith("_dpp") else None
    if shuffle:
        # Signs are applied after the shuffle, so that a lane that reads zero can read -0.
        first = operands.parse_source(sources[0])
        readers[0] = operands.reader(first.text, operation.sources[0].type, context, source_fields.get(0))
        shuffle = _signed_shuffle(shuffle, first, operation.sources[0])
    return Bound(_with_output_modifiers(operation, modifiers), readers, writers, masked, shuffle)


def _check_register_files(operation: Operation, results: list[str], sources: list[str], per_lane: bool) -> None:
    slots = (*operation.results, *operation.sources)
    for index, (text, slot) in enumerate(zip((*results, *sources), slots, strict=True)):
        register = operands.parse_register(operands.parse_source(text).text)
        needs_scalar = not per_lane or slot.type.name == "mask"
        if register and register.vector == needs_scalar and (needs_scalar or index < len(results)):
            raise Unsupported(f"operand {text} is not a {'scalar' if needs_scalar else 'vector'} register")


def _signed_shuffle(shuffle: Shuffle, source: operands.Source, slot: Slot) -> Shuffle:
    def signed(waves: Waves, value: Value) -> tuple[Value, Array | None]:
        moved, where = shuffle(waves, value)
        return operands.with_sign(lambda _: moved, slot.type, source.absolute, source.negate)(waves), where

    return signed


def _implied(slot: Slot, instruction: Instruction, context: Context) -> str:
    if slot.implied in ("dst", "second"):
        return instruction.operands[slot.implied == "second"]
    width = context.lanes if slot.type.name == "mask" else slot.type.width
    return f"{slot.implied}_lo" if width == 32 else slot.implied


def _sdwa_fields(operation: Operation, modifiers: Modifiers) -> tuple[Field | None, dict[int, Field]]:
    def select(name: str) -> Field:
        return _SELECTS[modifiers.choice(name, tuple(_SELECTS)) or "DWORD"]

    sources = {index: select(f"src{index}_sel") for index in range(min(2, len(operation.sources)))}
    unused = modifiers.choice("dst_unused", tuple(_UNUSED)) or "UNUSED_PRESERVE"
    result = select("dst_sel")
    return (None if result.width == 32 else replace(result, rest=_UNUSED[unused])), sources


def _half_fields(
    name: str, operation: Operation, modifiers: Modifiers, context: Context
) -> tuple[Field | None, dict[int, Field]]:
    """op_sel has a bit for each source and then one for the result."""
    slots = [slot for slot in operation.sources if not slot.implied]
    if slots and slots[0].type.width == 8:
        low, high, half, *_ = _flags(modifiers, "op_sel", 0) if name.startswith("v_cvt_scalef32") else (0, 0, 0)
        result = Field(16 * half, 16, "keep") if operation.results[0].type.width == 16 else None
        return result, {0: Field(8 * (modifiers.number("byte_sel") + low + 2 * high), 8)}
    chosen = modifiers.numbers("op_sel")
    if operation.results[0].type.width == 8 and "cvt" in name:
        low, high = [*chosen, 0, 0, 0, 0][2:4]
        return Field(8 * (low + 2 * high), 8, "keep"), {}
    high_sources = [index for index, high in enumerate(chosen[: len(slots)]) if high]
    high_result = len(chosen) > len(slots) and chosen[-1]
    result_width = operation.results[0].type.width
    if any(slots[index].type.width != 16 for index in high_sources) or (high_result and result_width != 16):
        raise Unsupported("unknown modifier op_sel on an operand that is not 16 bits wide")
    sources = {index: Field(16, 16) for index in high_sources}
    # gfx9 clears the other half, except in the instructions that have op_sel there.
    has_op_sel = len(operation.sources) > 2 or re.fullmatch(r"v_(add|sub)_i16|v_cvt_\w*pk_[bf][fp]8_\w+", name)
    keeps = context.major > 9 or (has_op_sel and not re.match(r"v_(mac|madak|madmk|mad_legacy)_", name))
    if result_width != 16:
        return None, sources
    return Field(16 if high_result else 0, 16, "keep" if keeps else "zero"), sources


def _with_output_modifiers(operation: Operation, modifiers: Modifiers) -> Operation:
    type = operation.results[0].type
    if operation.saturates and modifiers.flag("clamp"):
        limits = np.iinfo(type.dtype)
        exact = operation.function

        def saturated(*sources: Lanes) -> Lanes:
            return np.clip(exact(*(source.astype(np.int64) for source in sources)), limits.min, limits.max)

        return replace(operation, function=saturated, poison=Poison.ALL)
    if not type.is_float or len(operation.results) > 1:
        return operation
    for name, value in (("mul", modifiers.choice("mul", ("2", "4"))), ("div", modifiers.choice("div", ("2",)))):
        if value:
            operation = _then(operation, np.multiply, _OUTPUT_FACTORS[name, value])
    if modifiers.flag("clamp"):
        operation = _then(operation, lambda result, top: np.where(result > 0, np.minimum(result, top), 0), 1)
    return operation


def _then(operation: Operation, after: Callable[[Lanes, float], Lanes], argument: float) -> Operation:
    dtype = operation.results[0].type.dtype
    return replace(operation, function=lambda *sources: after(operation.function(*sources).astype(dtype), argument))


def _flags(modifiers: Modifiers, name: str, default: int) -> list[int]:
    return [*modifiers.numbers(name), default, default, default]


def _bind_packed(name: str, instruction: Instruction, modifiers: Modifiers, context: Context) -> list[Bound]:
    """The plain operation twice, for the low and the high half of the result."""
    moves = name == "v_pk_mov_b32"  # each half takes its own source
    plain = find_operation("v_mov_b32", 2, "") if moves else _find(name.replace("_pk_", "_"), instruction, context)
    if plain is None or len(plain.results) > 1 or plain.results[0].type.width not in (16, 32):
        raise Unsupported(f"unknown instruction {instruction.mnemonic}")
    operation = _with_output_modifiers(plain, modifiers)
    type = operation.results[0].type
    result, *texts = operands_of(instruction, 3) if moves else instruction.operands
    selects = [_flags(modifiers, "op_sel", 0), _flags(modifiers, "op_sel_hi", 1)]
    negations = [_flags(modifiers, "neg_lo", 0), _flags(modifiers, "neg_hi", 0)]
    parts = []
    for half in (0, 1):
        if moves:
            readers = [_half_reader(texts[half], operation.sources[0], selects[0][half], context)]
        else:
            readers = [
                _half_reader(result, slot, half, context)
                if slot.implied
                else _half_reader(texts[index], slot, selects[half][index], context)
                for index, slot in enumerate(operation.sources)
            ]
        readers = [
            operands.with_sign(read, type, False, bool(negate))
            for read, negate in zip(readers, negations[half], strict=False)
        ]
        if type.width == 32:
            write: Writer = operands.register(result, 2).word(half).write
        else:
            # The high half follows at once, so the low one need keep nothing.
            write = operands.writer(result, type, context, Field(16, 16, "keep") if half else None)
        parts.append(Bound(operation, readers, [write]))
    return parts


def _half_reader(text: str, slot: Slot, half: int, context: Context) -> Reader:
    if slot.type.width == 16:
        return operands.reader(text, slot.type, context, Field(16 * half, 16))
    if operands.parse_register(text):
        return operands.register(text, 2).word(half).read
    if half:  # a constant fills the low half only
        text = "-1" if re.fullmatch(r"-\d+", text) else "0"
    return operands.reader(text, slot.type, context)


def _bind_mixed(name: str, instruction: Instruction, modifiers: Modifiers, context: Context) -> Bound:
    """An f32 fma in which op_sel_hi marks the sources that are f16."""
    result, *texts = operands_of(instruction, 4)
    halves = _flags(modifiers, "op_sel", 0)
    types = [TYPES["f16" if narrow else "f32"] for narrow in _flags(modifiers, "op_sel_hi", 0)[:3]]
    readers = [
        operands.reader(text, type, context, Field(16 * half, 16) if type.width == 16 else None)
        for text, type, half in zip(texts, types, halves, strict=False)
    ]
    result_type = TYPES[name[-3:]]
    field = Field(16 * ("mixhi" in name), 16, "keep") if result_type.width == 16 else None
    operation = Operation(
        (Slot(result_type),),
        tuple(map(Slot, types)),
        lambda a, b, c: fma(a, b, c.astype(np.float32)),
        Poison.ALL,
        saturates=False,
    )
    return Bound(
        _with_output_modifiers(operation, modifiers), readers, [operands.writer(result, result_type, context, field)]
    )
