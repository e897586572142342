"""Matrices on a CPU task's stack, and their product in vector registers."""

import math
from dataclasses import dataclass

from wavesmith.codegen.emitter import Emitter, Groups, divide_up, vector_of
from wavesmith.codegen.values import Value, fma
from wavesmith.targets import cpu_levels

# Lanes of a vector, and vectors across a block of sums. A block takes three quarters of the registers.
_VECTORS = {"x86-64-v3": (8, 2), "x86-64-v4": (16, 4), "aarch64": (4, 4)}
BLOCK_ROWS, MOST_LANES, WIDEST_BLOCK = 6, 16, 64
STACK_BYTES = 32 * 1024  # IREE's limit for a task
_POINTER = "!llvm.ptr"


@dataclass(frozen=True)
class Buffer:
    """Rows of 4-byte values on the stack."""

    code: Emitter
    pointer: Value
    pitch: int

    def at(self, row: Value | int, column: Value | int) -> Value:
        down = self.code.advance(self.pointer, self.code.number(row).to("extui", "i64") * (4 * self.pitch))
        return self.code.advance(down, self.code.number(column).to("extui", "i64") * 4)


@dataclass
class Blocks:
    code: Emitter
    scalar: str  # the type of the sums

    def __post_init__(self) -> None:
        self.lanes, self._across = _VECTORS[self.code.target.cpu_level or cpu_levels()[-1]]
        self._vector = vector_of(self.lanes, self.scalar)

    def zeros(self, rows: int, columns: int) -> Buffer:
        """Past a ragged edge, sums are computed from zeros or from older values, and dropped."""
        code = self.code
        size = code.number(4 * rows * columns)
        pointer = code.fresh(f"llvm.alloca {size.name} x i8 {{alignment = 64}} : (i32) -> {_POINTER}", _POINTER)
        code.effect(
            f'"llvm.intr.memset"({pointer.name}, {code.number(0, "i8").name}, {size.name}) <{{isVolatile = false}}>'
            f" : ({_POINTER}, i8, i32) -> ()"
        )
        return Buffer(code, pointer, columns)

    def transpose(self, strip: Buffer, right: Buffer, first: Value, column: Value) -> None:
        """A square of vectors. Interleaving its two halves, once for each bit of a lane's number, turns it over."""
        code, lanes, half = self.code, self.lanes, self.lanes // 2
        vectors = [code.load(strip.at(row, first), self._vector, 4 * lanes) for row in range(lanes)]
        orders = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
        for _ in range(int(math.log2(lanes))):
            vectors = [code.shuffle(vectors[i], vectors[i + half], order) for i in range(half) for order in orders]
        for row, vector in enumerate(vectors):
            code.store(vector, code.advance(right.at(first, column), 4 * row * right.pitch), 4 * lanes)

    def multiply(
        self, left: Buffer, right: Buffer, sums: Buffer, sizes: tuple[Value, Value, Value], left_along_k: bool = True
    ) -> None:
        """Add to the sums. `sizes` are M, N and K, of which the first two are rounded up to whole blocks."""
        height, width, depth = sizes
        code, size, span = self.code, 4 * self.lanes, self.lanes * self._across

        def block(row: Value, column: Value) -> None:
            def step(k: Value, totals: Groups) -> Groups:
                across = [
                    code.load(code.advance(right.at(k, column), j * size), self._vector, size)
                    for j in range(self._across)
                ]
                first, stride = (left.at(row, k), left.pitch) if left_along_k else (left.at(k, row), 1)
                down = (code.load(code.advance(first, 4 * i * stride), self.scalar, 4) for i in range(BLOCK_ROWS))
                spread = (
                    code.emit(f"vector.broadcast {x.name} : {x.type} to {self._vector}", self._vector) for x in down
                )
                return [
                    [self._add_product(x, y, total) for y, total in zip(across, line, strict=True)]
                    for x, line in zip(spread, totals, strict=True)
                ]

            places = [
                [code.advance(sums.at(row, column), 4 * i * sums.pitch + j * size) for j in range(self._across)]
                for i in range(BLOCK_ROWS)
            ]
            totals = code.loop(
                depth, step, [[code.load(place, self._vector, size) for place in line] for line in places]
            )
            for line, line_totals in zip(places, totals, strict=True):
                for place, total in zip(line, line_totals, strict=True):
                    code.store(total, place, size)

        def blocks(j: Value, _: Groups) -> None:
            code.loop(divide_up(height, BLOCK_ROWS), lambda i, _: block(i * BLOCK_ROWS, j * span))

        code.loop(divide_up(width, span), blocks)

    def _add_product(self, x: Value, y: Value, total: Value) -> Value:
        return fma(x, y, total) if self.scalar == "f32" else total.apply("arith.addi", x.apply("arith.muli", y))
