"""Read a matrix of 4-bit weights. Its codes and blocks run on from one row into the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from wavesmith.codegen.emitter import Emitter, divide, smaller, vector_of, widen, words
from wavesmith.codegen.values import Value, fma, is_nan, where
from wavesmith.dtypes import F16, F32, DType
from wavesmith.ops.quantize.spec import NESTED_BLOCK, TABLE_LENGTH

LEVELS = 16
WORD = 8  # codes in 32 bits
RUN = 32  # codes in a 16-byte load
SCALING_BYTES = 4 * (LEVELS + TABLE_LENGTH)

Table = Callable[[Value], Value]  # from a number to its entry


@dataclass(frozen=True)
class Weights:
    """A place is an i32 count of values from these pointers."""

    code: Emitter
    block_size: int
    n: Value
    k: Value
    data: Value
    absmax: Value
    nested_absmax: Value | None
    nested_offset: Value | None  # the number itself
    levels: Table
    nested_levels: Table
    first_row: Value | int = 0
    first_place: Value | int = 0

    def from_row(self, row: Value) -> "Weights":
        """The pointers move to just before a workgroup's first row, so that its own arithmetic fits 32 bits."""
        code, block = self.code, self.block_size
        units, rest = divide(widen(row) * widen(self.k), block * NESTED_BLOCK)
        return replace(
            self,
            data=code.advance(self.data, units * (block * NESTED_BLOCK // 2)),
            absmax=code.advance(self.absmax, units * (NESTED_BLOCK * (1 if self.nested_absmax else 4))),
            nested_absmax=self.nested_absmax and code.advance(self.nested_absmax, units * 4),
            first_row=row,
            first_place=rest.to("trunci", "i32"),
        )

    def row_start(self, row: Value) -> Value:
        """`row` counts from the first. Rows past the edge repeat the last, and their sums are never stored."""
        return smaller(row, self.n - self.first_row - 1) * self.k + self.first_place

    def _at(self, pointer: Value, place: Value, values_each: int, size: int) -> Value:
        return self.code.advance(pointer, widen(divide(place, values_each)[0] * size))

    def codes_at(self, place: Value) -> Value:
        return self._at(self.data, place, 2, 1)

    def load_codes(self, place: Value, count: int, nontemporal: bool = False) -> list[Value]:
        """In words. `place` is a multiple of `count`."""
        code, pointer, kind = self.code, self.codes_at(place), words(count // 2)
        if code.target.driver == "hip":
            hint = ", nontemporal" * nontemporal
            return code.elements(
                code.fresh(f"llvm.load {pointer.name} <alignment = 1{hint}> : {pointer.type} -> {kind}", kind)
            )
        # The rest of the line is for a neighbouring wave or the next step, so L2 fetches it too. Without .nc, ptxas
        # cannot move the load down past a barrier.
        registers = range(count // WORD)
        form = f"{'.L1::no_allocate' * nontemporal}.L2::128B{f'.v{len(registers)}' * (count > WORD)}"
        text = f"ld.global{form}.b32 {{{','.join(f'${i}' for i in registers)}}}, [${len(registers)}];"
        return code.assembly(text, "=r," * len(registers) + "l", [pointer], ["i32"] * len(registers))

    def load_scale(self, place: Value) -> list[Value]:
        """As it is stored. `scale` reads that, once the loads have landed."""
        code, block = self.code, self.block_size
        if not self.nested_absmax:
            return [code.load(self._at(self.absmax, place, block, 4), "f32", 4)]
        outer = self._at(self.nested_absmax, place, block * NESTED_BLOCK, 4)
        return [code.load(self._at(self.absmax, place, block, 1), "i8", 1), code.load(outer, "f32", 4)]

    def scale(self, stored: Sequence[Value]) -> Value:
        if not self.nested_offset:
            return stored[0]
        return fma(self.nested_levels(stored[0].to("extui", "i32")), stored[1], self.nested_offset)

    def load_loose(self, start: Value, k: Value) -> list[Value]:
        """For the eight values from `k` in the row at `start`, wherever that is. Nothing past the row is read."""
        code, last = self.code, start + self.k - 1
        place = smaller(start + k, last)
        ends = [smaller(place + more, last) for more in range(0, WORD + 1, 2)]
        codes = [code.load(self.codes_at(each), "i8", 1) for each in ends]
        return [place, *codes, *self.load_scale(place), *self.load_scale(ends[-1])]

    def loose(self, loaded: Sequence[Value]) -> tuple[Value, list[Value]]:
        """A word of codes as `load_codes` would give it, and a scale for each."""
        place, codes, stored = loaded[0], loaded[1:6], loaded[6:]
        word, later = (self.code.cast(self.code.vector(part), "i32") for part in (codes[:4], codes[1:]))
        word = where((place & 1).equals(0), word, ((word & 0x0F0F0F0F) << 4) | ((later >> 4) & 0x0F0F0F0F))
        first, second = self.scale(stored[: len(stored) // 2]), self.scale(stored[len(stored) // 2 :])
        within = place & (self.block_size - 1)
        return word, [where(within < self.block_size - more, first, second) for more in range(WORD)]

    def decode(self, word: Value) -> list[Value]:
        """A byte's first code is its high nibble."""
        return [self.levels(word.apply("arith.shrui", 4 * (place ^ 1)) & (LEVELS - 1)) for place in range(WORD)]

    def dequantize(self, word: Value, scales: Sequence[Value], dtype: DType) -> list[Value]:
        """Eight values of `dtype`, in words."""
        values = [level * _plain_nan(scale) for level, scale in zip(self.decode(word), scales, strict=True)]
        if dtype is F32:
            return [value.reinterpret() for value in values]
        return [_rounded_pair(self.code, values[i : i + 2], dtype) for i in range(0, WORD, 2)]

    def load_tables(self, thread: Value, threads: int) -> list[tuple[Value, Value]]:
        """A thread's share of the entries, and their places in LDS. Threads beyond a table's end repeat the first."""
        level = thread & (LEVELS - 1)
        nested = [
            (thread + more) & (TABLE_LENGTH - 1) for more in range(0, TABLE_LENGTH, threads) if self.nested_absmax
        ]
        return [(self.levels(level), level), *((self.nested_levels(each), each + LEVELS) for each in nested)]

    def in_lds(self, room: Value, entries: Sequence[tuple[Value, Value]]) -> "Weights":
        """Every lane looks up an entry of its own, so the tables move to where that is cheap. A barrier must follow."""
        code = self.code
        for entry, place in entries:
            code.store(entry, code.advance(room, place * 4), 4)

        def table(start: int) -> Table:
            return lambda number: code.load(code.advance(code.advance(room, number * 4), 4 * start), "f32", 4)

        return replace(self, levels=table(0), nested_levels=table(LEVELS))


def _plain_nan(scale: Value) -> Value:
    """A NaN whose bits are all set would carry out of the rounding below."""
    return where(is_nan(scale), 0x7FC00000, scale.reinterpret()).reinterpret()


def _rounded_pair(code: Emitter, values: Sequence[Value], dtype: DType) -> Value:
    if dtype is F16 or code.target.driver == "cuda" or code.target.has_mx:
        pair, narrow = code.vector(values), vector_of(2, dtype.mlir)
        return code.cast(code.emit(f"llvm.fptrunc {pair.name} : {pair.type} to {narrow}", narrow), "i32")
    # Before CDNA 4 no instruction rounds to bf16. Taking ties away from zero needs one addition, not four steps.
    low, high = (value.reinterpret() + 0x8000 for value in values)
    return low.apply("arith.shrui", 16) | (high & 0xFFFF0000)
