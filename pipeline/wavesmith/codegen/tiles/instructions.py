"""Matrix instructions: how a wave reads a fragment from LDS, multiplies two, and finds its sums afterwards.

On AMD chips B is the first operand and A the second, so that a lane's sums are neighbours in a row of the result.
Where both factors agree on it, the order of K inside a step is free; so a lane always reads 16 bytes at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from wavesmith.codegen.emitter import SHARED, Emitter, divide, vector_of, words
from wavesmith.codegen.expression.conversions import from_storage
from wavesmith.codegen.tiles.lds import Swizzle, spread_rows
from wavesmith.codegen.tiles.product import CHUNK, Product
from wavesmith.codegen.values import Value, fma, where
from wavesmith.errors import SpecError
from wavesmith.targets import Target

# The address of (a lane's outer index and byte of K, and constants to add to each) in one step of one fragment.
Locate = Callable[[Value, Value, int, int], Value]
Registers = list[Value]
Row = list[list[Value]]  # a lane's sums in one row of the result, in pieces of consecutive columns


@dataclass(frozen=True)
class Instruction:
    """A fragment of the result is `m` by `n`, and one step covers `step_bytes` of K."""

    product: Product
    target: Target
    m: int = 16
    n: int = 16

    piece: ClassVar[int] = 4  # consecutive columns that a lane holds
    lane_rows: ClassVar[tuple[int, ...]] = (0,)  # the rows of a fragment that it holds, counted from its first

    @property
    def step_bytes(self) -> int:
        return 2 * CHUNK

    @property
    def pitch(self) -> int:
        """Columns from one of a lane's pieces to the next."""
        return 16

    @property
    def sums_per_lane(self) -> int:
        return self.m * self.n // self.target.wave_size

    @property
    def fragment_registers(self) -> tuple[int, int]:
        """For one step of A and of B."""
        count = self.m * self.step_bytes // self.target.wave_size // 4
        return count, count

    @property
    def reads_far_rows(self) -> bool:
        """Whether lanes that share a pass through LDS's banks read rows 8 or more apart."""
        return False

    def transposed_swizzle(self, width: int) -> Swizzle | None:
        """For a tile whose rows run along M or N. None if such a tile cannot be read."""
        return None

    def zero(self, code: Emitter) -> Registers:
        return [code.zeros(vector_of(self.sums_per_lane, self.product.sums.mlir))]

    def read(self, code: Emitter, locate: Locate, lane: Value, is_b: bool, along_k: bool) -> Registers:
        raise NotImplementedError

    def multiply(self, code: Emitter, a: Registers, b: Registers, sums: Registers) -> Registers:
        raise NotImplementedError

    def settle(self, code: Emitter, sums: Registers) -> Registers:
        """A fragment's sums, once the main loop has ended."""
        return sums

    def first_sum(self, lane: Value) -> tuple[Value, Value]:
        """The row and column in a fragment where a lane's first piece starts."""
        group, row = divide(lane, self.m)
        return row, group * self.piece

    def row(self, code: Emitter, sums: Registers, lane: Value, row: int) -> Row:
        """A lane's sums in one of its `lane_rows` of a fragment."""
        values = [value for register in sums for value in code.elements(register)]
        return [values[i : i + self.piece] for i in range(0, len(values), self.piece)]


def _chunk(code: Emitter, pointer: Value) -> Value:
    return code.load(pointer, words(CHUNK), CHUNK)


def _split(code: Emitter, chunk: Value, byte_count: int, mlir_type: str) -> Registers:
    parts, per_part = code.elements(chunk), byte_count // 4
    return [code.cast(code.vector(parts[i : i + per_part]), mlir_type) for i in range(0, len(parts), per_part)]


def _fp8_pair(product: Product) -> tuple[str, str]:
    """AMD's names for B's and A's formats."""
    first, second = ("bf8" if "e5m2" in factor.dtype.name else "fp8" for factor in (product.b, product.a))
    return first, second


# By chip and type: the bytes of K that a lane gives one instruction, their type, and the end of the op's name.
_CDNA1 = {"f16": (8, "vector<4xf16>", "f16"), "bf16": (4, "vector<2xi16>", "bf16"), "f32": (4, "f32", "f32"),
          "i8": (4, "i32", "i8")}  # fmt: skip
_CDNA2 = _CDNA1 | {"bf16": (8, "vector<4xi16>", "bf16.1k")}
_CDNA3 = _CDNA2 | {"i8": (8, "i64", ".i8"), "fp8": (8, "i64", ".{}.{}")}
_CDNA4 = _CDNA3 | {"f16": (16, "vector<8xf16>", ".f16"), "bf16": (16, "vector<8xbf16>", ".bf16"),
                   "i8": (16, "vector<4xi32>", ".i8")}  # fmt: skip
_MFMA_FORMS = {"CDNA 1": _CDNA1, "CDNA 2": _CDNA2, "CDNA 3": _CDNA3, "CDNA 4": _CDNA4}


class Mfma(Instruction):
    @property
    def groups(self) -> int:
        return self.target.wave_size // self.m

    @property
    def step_bytes(self) -> int:
        return self.groups * CHUNK

    @property
    def pitch(self) -> int:
        return self.groups * self.piece

    @property
    def reads_far_rows(self) -> bool:
        return self.m == 32 and not self.target.transposes_in_lds

    def transposed_swizzle(self, width: int) -> Swizzle | None:
        if not self.target.transposes_in_lds or self.product.a.dtype.size != 2:
            return None
        # Half a wave reads rows 0-3 and 8-11, or twice as much of rows 0-3.
        return {32: ((3, 1, 3),), 64: ((3, 1, 1),)}.get(width, ((1, 1, 2), (3, 1, 1)))

    def read(self, code: Emitter, locate: Locate, lane: Value, is_b: bool, along_k: bool) -> Registers:
        group, outer = divide(lane, self.m)
        if along_k:
            reach = self.groups * CHUNK
            return [_chunk(code, locate(outer, group * CHUNK, 0, more)) for more in range(0, self.step_bytes, reach)]
        # Sixteen lanes name four rows of 16 elements, and each receives a column.
        outer, byte = (outer & 16) + (lane & 3) * 4, group * CHUNK + ((lane >> 2) & 3) * 2
        low, high = (
            code.fresh(
                f"rocdl.ds.read.tr16.b64 {locate(outer, byte, 0, more).name} : {SHARED} -> vector<4xi16>",
                "vector<4xi16>",
            )
            for more in (0, 8)
        )
        return [code.cast(code.shuffle(low, high, range(8)), words(CHUNK))]

    def multiply(self, code: Emitter, a: Registers, b: Registers, sums: Registers) -> Registers:
        dtype, (total,) = self.product.a.dtype, sums
        byte_count, operand, ending = _MFMA_FORMS[self.target.generation]["fp8" if dtype.is_fp8 else dtype.name]
        shape = f"{self.m}x{self.n}x{self.groups * byte_count // dtype.size}"
        op = f"rocdl.mfma.{self.product.sums.mlir}.{shape}{ending.format(*_fp8_pair(self.product))}"
        for pair in zip(_split(code, b[0], byte_count, operand), _split(code, a[0], byte_count, operand), strict=True):
            total = code.call(op, [*pair, total], total.type, ", 0, 0, none")
        return [total]

    def settle(self, code: Emitter, sums: Registers) -> Registers:
        """On CDNA 1, LLVM crashes on sums that stay in accumulator registers through an epilogue's branches."""
        return [code.opaque(sums[0], "v", is_fixed=True)] if self.target.generation == "CDNA 1" else sums


class ScaledMfma(Mfma):
    """CDNA 4's instruction for 8 and 4-bit floats. With MX scales, a fragment's last register holds its scale."""

    @property
    def step_bytes(self) -> int:
        return self.groups * 32 // self.product.values_per_element

    def multiply(self, code: Emitter, a: Registers, b: Registers, sums: Registers) -> Registers:
        (total,), operands, scales, formats = sums, [], [], []
        for factor, registers in ((self.product.b, b), (self.product.a, a)):
            *chunks, scale = registers if self.product.mx else (*registers, code.number(0))
            operands.append(code.vector([word for chunk in chunks for word in code.elements(chunk)]))
            scales.append(f"0, {scale.name}")
            formats.append({"f8e4m3fn": "fp8_e4m3", "f8e5m2": "fp8_e5m2", "u8": "fp4_e2m1"}[factor.dtype.name])
        op = f"rocdl.mfma.scale.f32.{self.m}x{self.n}x{self.groups * 32}.f8f6f4"
        arguments = ", ".join([*(each.name for each in (*operands, total)), *formats, *scales])
        signature = f"({operands[0].type}, {operands[1].type}, {total.type}, i32, i32) -> {total.type}"
        return [code.emit(f"{op} {arguments} : {signature}", total.type)]


class Wmma(Instruction):
    """On RDNA 4 each half of a wave holds half of K. On RDNA 3 both hold all of it."""

    piece = 8

    @property
    def _is_doubled(self) -> bool:
        return self.target.major == 11

    @property
    def fragment_registers(self) -> tuple[int, int]:
        return (8, 8) if self._is_doubled else (4, 4)

    @property
    def reads_far_rows(self) -> bool:
        return self._is_doubled

    def read(self, code: Emitter, locate: Locate, lane: Value, is_b: bool, along_k: bool) -> Registers:
        half, outer = divide(lane, 16)
        if not self._is_doubled:
            return [_chunk(code, locate(outer, half * CHUNK, 0, 0))]
        if is_b:  # a lane gets every other sum, so B's rows are dealt out to match
            outer = (outer & 1) * 8 + (outer >> 1)
        return [_chunk(code, locate(outer, lane.like(0), 0, more)) for more in (0, CHUNK)]

    def multiply(self, code: Emitter, a: Registers, b: Registers, sums: Registers) -> Registers:
        dtype, (total,) = self.product.a.dtype, sums
        count = 16 if self._is_doubled else 8
        byte_count = count * dtype.size
        operand = words(byte_count) if dtype.size == 1 else vector_of(count, "f16" if dtype.name == "f16" else "i16")
        ending = "_".join(_fp8_pair(self.product)) if dtype.is_fp8 else "iu8" if dtype.size == 1 else dtype.name
        signs = " <signA = true, signB = true>" if ending == "iu8" else ""
        first, second = (
            _split(code, code.vector([word for chunk in side for word in code.elements(chunk)]), byte_count, operand)
            for side in (b, a)
        )
        for pair in zip(first, second, strict=True):
            total = code.call(
                f"rocdl.wmma.{self.product.sums.mlir}.16x16x16.{ending}", [*pair, total], total.type, signs
            )
        return [total]


class MmaSync(Instruction):
    """Two of NVIDIA's m16n8 instructions side by side."""

    lane_rows = (0, 8)

    def transposed_swizzle(self, width: int) -> Swizzle | None:
        return spread_rows(width, self.target.lds_bank_bytes) if self.product.a.dtype.size == 2 else None

    def zero(self, code: Emitter) -> Registers:
        return [code.zeros(self.product.sums.mlir)] * 8

    def read(self, code: Emitter, locate: Locate, lane: Value, is_b: bool, along_k: bool) -> Registers:
        # Each eight lanes name the rows of one quarter of the fragment.
        row, low, high = lane & 7, (lane >> 3) & 1, lane >> 4
        outer, byte = (high * 8, low * CHUNK) if is_b else (low * 8, high * CHUNK)
        pointer = locate(outer + row, byte, 0, 0) if along_k else locate(outer, byte + row * 2, 0, 0)
        text = f"ldmatrix.sync.aligned.m8n8.x4{'' if along_k else '.trans'}.shared.b16 {{$0,$1,$2,$3}}, [$4];"
        return code.assembly(text, "=r,=r,=r,=r,r", [code.address(pointer)], ["i32"] * 4)

    def multiply(self, code: Emitter, a: Registers, b: Registers, sums: Registers) -> Registers:
        name = self.product.a.dtype.name
        form, kind = ("k32.row.col.s32.s8.s8.s32", "r") if name == "i8" else (f"k16.row.col.f32.{name}.{name}.f32", "f")
        text = f"mma.sync.aligned.m16n8{form} {{$0,$1,$2,$3}}, {{$4,$5,$6,$7}}, {{$8,$9}}, {{$0,$1,$2,$3}};"
        constraints = ",".join([f"={kind}"] * 4 + ["r"] * 6 + list("0123"))
        halves = ([*a, *b[2 * i : 2 * i + 2], *sums[4 * i : 4 * i + 4]] for i in (0, 1))
        return [value for half in halves for value in code.assembly(text, constraints, half, [sums[0].type] * 4)]

    def first_sum(self, lane: Value) -> tuple[Value, Value]:
        return lane >> 2, (lane & 1) * 8 + (lane & 2) * 2

    def row(self, code: Emitter, sums: Registers, lane: Value, row: int) -> Row:
        """A lane has two columns of each half. It trades with its neighbour, to have four of one half."""
        is_odd = (lane & 1).equals(1)

        def trade(value: Value) -> Value:
            operands = [code.number(-1), value, code.number(1), code.number(31)]
            return code.intrinsic(f"nvvm.shfl.sync.bfly.{value.type}", operands, value.type)

        left, right = (sums[half + row // 4 :][:2] for half in (0, 4))
        got = [trade(where(is_odd, one, other)) for one, other in zip(left, right, strict=True)]
        return [[where(is_odd, *pair) for pair in zip((*got, *right), (*left, *got), strict=True)]]


class Fma(Instruction):
    """A register tile, for chips and types with no matrix instruction: a lane has one row by four columns."""

    @property
    def step_bytes(self) -> int:
        return CHUNK

    @property
    def fragment_registers(self) -> tuple[int, int]:
        return 4, 4 * self.piece

    @property
    def reads_far_rows(self) -> bool:
        return self.target.driver == "hip"

    def zero(self, code: Emitter) -> Registers:
        return [code.zeros(self.product.sums.mlir)] * self.piece

    def read(self, code: Emitter, locate: Locate, lane: Value, is_b: bool, along_k: bool) -> Registers:
        row, column = self.first_sum(lane)
        outer, count = (column, self.piece) if is_b else (row, 1)
        return [_chunk(code, locate(outer, lane.like(0), more, 0)) for more in range(count)]

    def multiply(self, code: Emitter, a: Registers, b: Registers, sums: Registers) -> Registers:
        sums = list(sums)
        for word, left in enumerate(code.elements(a[0])):
            for column, chunk in enumerate(b):
                sums[column] = self._add_word(code, left, code.elements(chunk)[word], sums[column])
        return sums

    def _add_word(self, code: Emitter, left: Value, right: Value, total: Value) -> Value:
        dtype = self.product.a.dtype
        if dtype.name == "f32":
            return fma(left.reinterpret(), right.reinterpret(), total)
        if dtype.name == "bf16":
            for pair in zip(*(code.elements(code.cast(word, "vector<2xi16>")) for word in (left, right)), strict=True):
                total = fma(from_storage(pair[0], dtype), from_storage(pair[1], dtype), total)
            return total
        op, operand = ("fdot2", "vector<2xf16>") if dtype.name == "f16" else ("sdot4", "i32")
        return code.call(f"rocdl.{op}", [code.cast(left, operand), code.cast(right, operand), total], total.type)


def instructions_for(product: Product, target: Target) -> dict[str, Instruction]:
    """By the names that a schedule uses."""
    dtype = product.a.dtype
    if product.mx and not target.has_mx:
        raise SpecError(f"{target.name} has no instruction for {product.mx}; gfx950 has, and the CPU can check it")
    for factor in (product.a, product.b):
        if factor.dtype.is_fp8 and ("fnuz" if factor.dtype.name.endswith("fnuz") else "ocp") != target.fp8:
            own = {"fnuz": "f8e4m3fnuz and f8e5m2fnuz", "ocp": "f8e4m3fn and f8e5m2", "": "none"}[target.fp8]
            raise SpecError(f"{target.name} cannot multiply {factor.dtype}; its 8-bit floats are {own}")
    if target.matrix == "MFMA":
        kind = ScaledMfma if target.has_mx and (product.mx or dtype.is_fp8) else Mfma
        return {f"mfma_{size}x{size}": kind(product, target, size, size) for size in (16, 32)}
    if dtype.name == "f32" or (not target.matrix and target.driver == "hip"):
        return {"fma": Fma(product, target, 8, 16)}
    return {"wmma_16x16": Wmma(product, target)} if target.matrix else {"mma_16x8": MmaSync(product, target)}
