"""MFMA and WMMA. Both read and write every lane, whatever the exec mask says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from wavesmith.isa.assembly import Instruction
from wavesmith.sim.arrays import Array, first_true
from wavesmith.sim.decode import operands
from wavesmith.sim.decode.context import Context, Modifiers, operands_of
from wavesmith.sim.decode.operands import Field, Reader, Register
from wavesmith.sim.faults import Fault, Unsupported
from wavesmith.sim.semantics.matrix import FORMATS, SCALE_BLOCK, Format, Layout
from wavesmith.sim.semantics.table import TYPES
from wavesmith.sim.state.registers import Value
from wavesmith.sim.state.waves import Step, Waves

_MNEMONIC = re.compile(
    r"v_(?P<unit>mfma|wmma)(?P<scaled>_scale)?_(?P<sum>[fi]32)_(?P<size>16|32)x(?P=size)x(?P<depth>\d+)_?"
    r"(?P<formats>x?f32|f16|bf16|bf16_1k|iu?8|[bf][fp]8_[bf][fp]8|f8f6f4)(_e64)?"
)
_F8F6F4 = {0: "fp8", 1: "bf8", 4: "fp4"}  # by the value of cbsz for A, and of blgp for B
_RESULT_ROW_RUN = {9: 4, 11: 1, 12: 8}  # by major version
_POISON = np.uint32(0xFFFFFFFF)


@dataclass(frozen=True)
class Factor:
    """A or B."""

    name: str
    register: Register
    format: Format
    read_scale: Reader | None
    flushes: bool

    def read(self, waves: Waves, layout: Layout) -> Value:
        """Floats, as (waves, row or column, K). Poison marks whole rows or columns."""
        words = [self.register.read(waves, word) for word in range(self.register.count)]
        if layout.replicated:
            self._check_copies(waves, words)
        values = self.format.values(layout.operand([word.bits for word in words]))
        if self.flushes:
            values = values * (np.abs(values) >= float(ml_dtypes.finfo(self.format.dtype).tiny))
        if self.read_scale:
            words.append(scale := self.read_scale(waves))
            by_block = waves.spread(scale.bits).reshape(-1, layout.groups, layout.size).transpose(0, 2, 1)
            values = values * by_block.view(FORMATS["e8m0"].dtype).astype(np.float64).repeat(SCALE_BLOCK, axis=2)
        poisoned = [word for word in words if word.poison is not None]
        if not poisoned:
            return Value(values)
        lanes = np.any([waves.spread(word.poison) != 0 for word in poisoned], axis=0)
        return Value(values, lanes.reshape(-1, layout.groups, layout.size).any(axis=1), poisoned[0].origin)

    def _check_copies(self, waves: Waves, words: Sequence[Value]) -> None:
        for bits, poison, _ in words:
            different = bits[:, :16] ^ bits[:, 16:]
            if poison is not None:
                different &= ~(poison[:, :16] | poison[:, 16:])
            if different.any():
                row, lane = first_true(different)
                detail = f"lanes {lane} and {lane + 16} must hold the same part of {self.name}, but differ"
                raise Fault("matrix-operand", detail, int(waves.selected[row]), lane + 16)


def _poisoned_results(left: Value, right: Value, layout: Layout) -> Sequence[Array | None]:
    if left.poison is None and right.poison is None:
        return [None] * layout.result_words
    poison = np.zeros((len(left.bits), layout.size, layout.size), np.uint32)
    if left.poison is not None:
        poison[left.poison] = _POISON
    if right.poison is not None:
        poison.transpose(0, 2, 1)[right.poison] = _POISON
    return layout.result(poison)


def _add(product: Array, addend: Array, integer: bool, saturate: bool) -> Array:
    if not integer:
        total: Array = (product + addend.view(np.float32)).astype(np.float32, copy=False).view(np.uint32)
        return total
    total = product.astype(np.int64) + addend.view(np.int32)
    return (np.clip(total, -(2**31), 2**31 - 1) if saturate else total).astype(np.uint32)


def _step(
    layout: Layout, factors: Sequence[Factor], addends: Sequence[Reader], result: Register, integer: bool, clamp: bool
) -> Step:
    def flushed(bits: Array) -> Array:
        return np.where(bits & 0x7F800000, bits, bits & 0x80000000) if factors[0].flushes else bits

    def run(waves: Waves) -> None:
        left, right = (factor.read(waves, layout) for factor in factors)
        products = layout.result(left.bits @ right.bits.transpose(0, 2, 1))
        sums = []
        for read, product, poison in zip(addends, products, _poisoned_results(left, right, layout), strict=True):
            addend = read(waves)
            if addend.poison is not None:
                poison = (addend.poison != 0) * _POISON | (0 if poison is None else poison)
            origin = left.origin or right.origin or addend.origin
            total = _add(product, flushed(addend.bits), integer, clamp)
            sums.append(Value(flushed(total), poison, origin))
        for word, value in enumerate(sums):
            result.write(waves, value, None, word)

    return run


def _formats(text: str, modifiers: Modifiers, context: Context) -> list[Format]:
    if text == "f8f6f4":
        names = [_F8F6F4.get(modifiers.number(field), "with 6 bits") for field in ("cbsz", "blgp")]
    elif text == "iu8":
        names = ["i8" if signed else "u8" for signed in (modifiers.numbers("neg_lo") or [0, 0])[:2]]
    else:
        names = (text.removesuffix("_1k").split("_") * 2)[:2]
    formats = []
    for name in names:
        found = FORMATS.get(name) or FORMATS.get(f"{name}.{context.target.fp8}")
        if found is None:
            raise Unsupported(f"unknown number format {name} on {context.target.name}")
        formats.append(found)
    return formats


def _scale_readers(texts: Sequence[str], modifiers: Modifiers, context: Context) -> list[Reader | None]:
    if not texts:
        return [None, None]
    low, high = ([*modifiers.numbers(name), 0, 0] for name in ("op_sel", "op_sel_hi"))
    for text in texts:
        operands.register(text, 1)
    fields = [Field(8 * (low[index] + 2 * high[index]), 8) for index in range(2)]
    return [operands.reader(text, TYPES["b8"], context, field) for text, field in zip(texts, fields, strict=True)]


def _vector_register(text: str, words: int) -> Register:
    register = operands.register(text, words)
    if not register.vector:
        raise Unsupported(f"operand {text} is not a vector register")
    return register


def decode(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step | None:
    match = _MNEMONIC.fullmatch(instruction.mnemonic)
    if not match:
        return None
    if match["unit"].upper() != context.target.matrix or context.lanes != context.target.wave_size:
        raise Unsupported(f"unknown instruction {instruction.mnemonic} on {context.target.name} in wave{context.lanes}")
    size, depth = int(match["size"]), int(match["depth"])
    layout = Layout(size, depth, context.lanes, _RESULT_ROW_RUN[context.major], replicated=context.major == 11)
    result, a, b, c, *scales = operands_of(instruction, 6 if match["scaled"] else 4)
    # The forms that multiply several blocks at once have other register counts, and fail here.
    target = _vector_register(result, layout.result_words)
    formats = _formats(match["formats"], modifiers, context)
    flushes = context.target.flushes_in_matrix_units and formats[0].width == 16
    factors = [
        Factor(name, _vector_register(text, layout.operand_words(format)), format, read_scale, flushes)
        for name, text, format, read_scale in zip(
            "AB", (a, b), formats, _scale_readers(scales, modifiers, context), strict=True
        )
    ]
    addends: list[Reader] = [
        _vector_register(c, layout.result_words).word(word).read
        if operands.parse_register(c)
        else operands.reader(c, TYPES[match["sum"]], context)
        for word in range(layout.result_words)
    ]
    integer = match["sum"] == "i32"
    return _step(layout, factors, addends, target, integer, integer and modifiers.flag("clamp"))
