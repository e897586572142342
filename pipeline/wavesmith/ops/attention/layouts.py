"""Which scores a lane holds after the first product, and how they become a factor of the second without LDS."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from wavesmith.codegen.emitter import Emitter, divide
from wavesmith.codegen.tiles.instructions import Fma, Instruction, Mfma, MmaSync, Registers, Wmma
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.codegen.values import Value, where
from wavesmith.ops.weights.decoders import rounded_pair

Number = TypeVar("Number", int, Value)


@dataclass(frozen=True)
class Layout:
    """A lane has one row, and runs of neighbouring keys. Its values count along a wave's fragments of that row."""

    instruction: Instruction

    @property
    def _item(self) -> int:
        return self.instruction.product.a.dtype.size

    @property
    def _groups(self) -> int:
        return self.instruction.target.wave_size // self.instruction.m

    @property
    def run(self) -> int:
        return CHUNK // self._item

    @property
    def step_keys(self) -> int:
        return self.instruction.step_bytes // self._item

    @property
    def partners(self) -> list[int]:
        """The bits in which the numbers of lanes that share a row differ."""
        return [self.instruction.m << bit for bit in range(self._groups.bit_length() - 1)]

    def first(self, lane: Value) -> tuple[Value, Value]:
        """The row and the key of its first value."""
        group, row = divide(lane, self.instruction.m)
        return row, group * self.run

    def place(self, value: int) -> tuple[int, int]:
        """Which of the lane's rows a value is in, and how far its key is from the first."""
        return 0, value // self.run * self.run * self._groups + value % self.run

    def key_of(self, column: Number) -> Number:
        """The key to give the first product in a column, for its sum to land in the right lane. It moves bits."""
        return column

    def values_in(self, step: int) -> range:
        """Those that one step of the second product needs."""
        return range(step * self.run, (step + 1) * self.run)

    def _words(self, code: Emitter, weights: Sequence[Value]) -> list[Value]:
        if self._item == 4:
            return [each.reinterpret() for each in weights]
        dtype = self.instruction.product.a.dtype
        return [rounded_pair(code, weights[i : i + 2], dtype) for i in range(0, len(weights), 2)]

    def factor(self, code: Emitter, weights: Sequence[Value], lane: Value, step: int) -> Registers:
        return [code.vector(self._words(code, weights))]


class _Mfma(Layout):
    """Sums come in runs of four, and 16-bit factors go in runs of eight."""

    def key_of(self, column: Number) -> Number:
        if self.run == self.instruction.piece:
            return column
        groups, half = 4 * (self._groups - 1), 4 * self._groups
        return column & ~(groups | half) | (column & groups) << 1 | (column & half) >> self._groups.bit_length() - 1


class _DoubledWmma(Layout):
    """Both halves of a wave need all of a step."""

    def factor(self, code: Emitter, weights: Sequence[Value], lane: Value, step: int) -> Registers:
        pairs = [(own, code.from_lane(own, "xor", 16)) for own in self._words(code, weights)]
        return [code.vector([where(lane < 16, *pair[::order]) for pair in pairs]) for order in (1, -1)]


class _MmaSync(Layout):
    """A lane has pairs of keys, in two rows."""

    @property
    def partners(self) -> list[int]:
        return [1, 2]

    def first(self, lane: Value) -> tuple[Value, Value]:
        return lane >> 2, (lane & 3) * 2

    def place(self, value: int) -> tuple[int, int]:
        return value // 2 % 2, value // 4 * 8 + value % 2

    def factor(self, code: Emitter, weights: Sequence[Value], lane: Value, step: int) -> Registers:
        return self._words(code, weights)


class _Fma(Layout):
    """Every lane of a row needs all of a step, which one or two of them hold."""

    @property
    def run(self) -> int:
        return self.instruction.piece

    def values_in(self, step: int) -> range:
        return super().values_in(step * self.step_keys // self.instruction.n)

    def factor(self, code: Emitter, weights: Sequence[Value], lane: Value, step: int) -> Registers:
        first, rows = step * self.step_keys % self.instruction.n // self.run, self.instruction.m
        holders = [(lane & rows - 1) + group * rows for group in range(first, first + self.step_keys // self.run)]
        own = self._words(code, weights)
        return [code.vector([code.from_lane(word, "idx", holder) for holder in holders for word in own])]


def layout_of(instruction: Instruction) -> Layout:
    if isinstance(instruction, Wmma):
        return (_DoubledWmma if instruction.target.major == 11 else Layout)(instruction)
    return {Mfma: _Mfma, MmaSync: _MmaSync, Fma: _Fma}[type(instruction)](instruction)
