"""How a wave's lanes share out weights and rows of x, when both go straight from memory to a multiply.

A lane has a run of K from one weight row, or from two on CUDA. Lanes with the same rows and different runs are in
different groups. The other operand has slots, each for a row of x. A lane's sums are those of its own weight rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.codegen.emitter import Emitter, divide, vector_of
from wavesmith.codegen.expression.conversions import from_storage, storage_type
from wavesmith.codegen.tiles.instructions import Mfma, Registers, Wmma
from wavesmith.codegen.tiles.product import Factor, Product
from wavesmith.codegen.values import Value, fma
from wavesmith.dtypes import BF16, F16, F32, DType
from wavesmith.targets import Target


@dataclass(frozen=True)
class Fragment:
    """Multiply-adds, for chips and types with no matrix instruction. Each group has a slot, and all take one row."""

    target: Target
    dtype: DType
    groups: int = 4
    slots: int = 4
    abreast: int = 8  # lanes in a group, and so weight rows in one load
    loads: int = 1
    octets: int = 1  # of weights that a lane gives one multiply
    sums: int = 1
    is_matrix: bool = False
    takes_pairs: bool = False  # of 16-bit weights, where multiply-adds take f32

    @property
    def columns(self) -> int:
        return self.abreast * self.loads

    def place_of(self, lane: Value) -> tuple[Value, Value]:
        """A lane's weight row, which is also the slot that it fills, and its group."""
        return divide(lane, self.groups)

    def lane_in(self, lane: Value, group: Value) -> Value:
        """The lane of another group that has the same weight row."""
        return (lane & -self.groups) | group

    def sum_places(self, lane: Value) -> list[tuple[int, Value]]:
        """The load and the slot of each of a lane's sums."""
        return [(0, self.place_of(lane)[1])]

    def multiply(self, code: Emitter, weights: Sequence[Registers], x: Registers, sums: Registers) -> Registers:
        """`weights` has each load's values, and `x` is in words. Here weights are f32; elsewhere they are as x."""
        (total,), kind = sums, vector_of(len(x) * 4 // self.dtype.size, storage_type(self.dtype))
        for weight, stored in zip(weights[0], code.elements(code.cast(code.vector(x), kind)), strict=True):
            total = fma(weight.reinterpret(), from_storage(stored, self.dtype), total)
        return [total]


class _Dots(Fragment):
    def multiply(self, code: Emitter, weights: Sequence[Registers], x: Registers, sums: Registers) -> Registers:
        (total,), name = sums, "amdgcn.fdot2" + ".f32.bf16" * (self.dtype is BF16)
        for pair in zip(weights[0], x, strict=True):
            operands = [code.cast(each, vector_of(2, self.dtype.mlir)) for each in pair]
            total = code.intrinsic(name, [*operands, total, code.number(0, "i1")], "f32")
        return [total]


class _MmaSync(Fragment):
    def sum_places(self, lane: Value) -> list[tuple[int, Value]]:
        return [(load, self.place_of(lane)[1] * 2 + more) for load in (0, 1) for more in (0, 1)]

    def multiply(self, code: Emitter, weights: Sequence[Registers], x: Registers, sums: Registers) -> Registers:
        form = f"m16n8k16.row.col.f32.{self.dtype}.{self.dtype}.f32"
        text = f"mma.sync.aligned.{form} {{$0,$1,$2,$3}}, {{$4,$5,$6,$7}}, {{$8,$9}}, {{$0,$1,$2,$3}};"
        for i in (0, 2):
            operands = [*(load[i + more] for more in (0, 1) for load in weights), *x[i : i + 2], *sums]
            sums = code.assembly(text, "=f,=f,=f,=f,r,r,r,r,r,r,0,1,2,3", operands, ["f32"] * 4)
        return sums


class _AmdMatrix(Fragment):
    def place_of(self, lane: Value) -> tuple[Value, Value]:
        return lane & 15, (lane >> 4) & (self.groups - 1)

    def lane_in(self, lane: Value, group: Value) -> Value:
        return (lane & 15) | (group << 4)

    def sum_places(self, lane: Value) -> list[tuple[int, Value]]:
        if self.groups == 1:  # RDNA 3: both halves of a wave hold the same operands, and every other sum
            return [(0, (lane >> 4) + 2 * i) for i in range(self.sums)]
        return [(0, (lane >> 4) * self.sums + i) for i in range(self.sums)]

    def multiply(self, code: Emitter, weights: Sequence[Registers], x: Registers, sums: Registers) -> Registers:
        factor = Factor(self.dtype, along_k=True)
        instruction = (Mfma if self.target.matrix == "MFMA" else Wmma)(Product(factor, factor), self.target)
        a, b = ([code.vector(side[i : i + 4]) for i in range(0, len(side), 4)] for side in (weights[0], x))
        return code.elements(instruction.multiply(code, a, b, [code.vector(sums)])[0])


def dots_for(target: Target, dtype: DType) -> Fragment | None:
    """RDNA's dot products of pairs. For one row they beat WMMA, which runs on the same unit."""
    has_them = target.major > 9 and (dtype is F16 or (dtype is BF16 and target.major > 10))
    return _Dots(target, dtype, abreast=target.wave_size // 4, takes_pairs=True) if has_them else None


def fragment_for(target: Target, dtype: DType) -> Fragment:
    if dtype is F32 or (target.generation and not target.matrix):
        return dots_for(target, dtype) or Fragment(target, dtype, abreast=target.wave_size // 4)
    if not target.generation:
        return _MmaSync(target, dtype, slots=8, loads=2, sums=4, is_matrix=True, takes_pairs=True)
    groups = {9: 4, 11: 1, 12: 2}[target.major]
    sums = 256 // target.wave_size
    return _AmdMatrix(
        target, dtype, groups, 16, 16, octets=2 if groups == 1 else 1, sums=sums, is_matrix=True, takes_pairs=True
    )
