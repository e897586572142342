"""Quantize a matrix block by block, by rounding to nearest. It serves weights, and activations before a product."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from wavesmith.codegen.emitter import both, divide, divide_up, smaller, widen
from wavesmith.codegen.expression.conversions import fp8_code, from_storage, to_storage
from wavesmith.codegen.tiles.product import Matrix
from wavesmith.codegen.values import Value, where
from wavesmith.dtypes import DTYPES, U8, DType
from wavesmith.ops.quantize import codes
from wavesmith.ops.thread_programs import ThreadProgram
from wavesmith.ops.weights.octets import Octets
from wavesmith.ops.weights.reader import OCTET
from wavesmith.ops.weights.schemes import MIDDLE_CODE, Scheme

LARGEST = {"int4": 7.5, "f8e4m3fn": 448.0, "f8e4m3fnuz": 240.0}  # what a block's largest magnitude is scaled to
_SHUFFLED, _UNROLLED = 32, 8
_CPU_OCTETS = 8192  # in one task
Encode = Callable[[Value], Value]


@dataclass
class Quantizer:
    """The program has `data` and `absmax`, dense, with each batch's after the last's."""

    program: ThreadProgram
    scheme: Scheme
    x: Octets
    rows: Value
    batches: Value
    batch: Value
    fp8: DType = DTYPES["f8e4m3fn"]

    def __post_init__(self) -> None:
        scheme, threads = self.scheme, self.program.threads
        self._block_rows = scheme.block_rows or 1
        self._octets = self._block_rows * scheme.block_size // OCTET  # 0 if the length of a row decides
        is_small = 0 < self._octets <= _SHUFFLED
        self._team = min(threads, 1 << (self._octets - 1).bit_length()) if is_small else threads

    def write(self) -> None:
        program, size, k = self.program, self.scheme.block_size, self.x.width
        self._across = divide_up(k, size) if size else program.code.number(1)
        self._blocks = divide_up(self.rows, self._block_rows) * self._across
        # Whole workgroups take part, because their lanes wait for one another.
        count = divide_up(self._blocks * self._team, program.threads) * program.threads
        program.for_each(count, self._write_block, self.batches, max(1, _CPU_OCTETS // (self._octets or 512)))

    def _write_block(self, item: Value) -> None:
        code, scheme, k = self.program.code, self.scheme, self.x.width
        block, member = divide(item, self._team)
        band, across = divide(block, self._across)
        in_row = code.number(scheme.block_size // OCTET) if scheme.block_size else divide_up(k, OCTET)
        last_column = (k - 1) & -OCTET

        def octet(turn: Value) -> tuple[list[Value], Value, Value, Value | bool]:
            down, along = divide(turn * self._team + member, in_row)
            row, column = band * self._block_rows + down, across * scheme.block_size + along * OCTET
            stored = self.x.load(smaller(row, self.rows - 1), smaller(column, last_column))
            exists = both(down < self._block_rows, (row < self.rows) & (column < k))
            return [from_storage(each, self.x.matrix.dtype) for each in stored], row, column, exists

        def largest(turn: Value, so_far: Value) -> Value:
            values, _, _, exists = octet(turn)
            assert isinstance(exists, Value)
            return _larger(so_far, where(exists, reduce(_larger, (each.reinterpret() << 1 for each in values)), 0))

        def store(turn: Value, unused: Value) -> Value:
            values, row, column, exists = octet(turn)
            code.when(exists, lambda: self._store_codes(list(map(encode, values)), row, column))
            return unused

        turns = -(-self._octets // self._team) or divide_up(in_row * self._block_rows, self._team)
        scale, encode = self._scale(self.program.across_team(self._repeat(turns, largest), _larger, self._team)[1])
        size = scheme.scale_type.size
        place = code.advance(
            self.program.start("absmax"), (widen(self.batch) * widen(self._blocks) + widen(block)) * size
        )
        code.when(member.equals(0) & (block < self._blocks), partial(code.store, scale, place, size))
        self._repeat(turns, store)

    def _repeat(self, turns: Value | int, step: Callable[[Value, Value], Value]) -> Value:
        """A few turns are written out, so that the second pass finds its values in registers."""
        code, zero = self.program.code, self.program.code.number(0)
        if isinstance(turns, int) and turns <= (1 if code.target.driver == "cpu" else _UNROLLED):
            return reduce(lambda held, turn: step(code.number(turn), held), range(turns), zero)
        return code.loop(turns, lambda turn, held: [[step(turn, held[0][0])]], [[zero]])[0][0]

    def _scale(self, key: Value) -> tuple[Value, Encode]:
        """From the doubled bits of the largest magnitude. A block that is not finite gets a scale of NaN."""
        scheme = self.scheme
        if scheme.form.is_microscaled:
            stored, shrink, factor = codes.block_scale(key, scheme.flat())
            return stored, partial(codes.encode, shrink=shrink, factor=factor, spec=scheme.flat())
        limit = LARGEST["int4" if scheme.format == "int4" else self.fp8.name]
        absmax = key.apply("arith.shrui", 1).reinterpret()
        stored = to_storage(where(absmax < math.inf, codes.flushed(absmax / limit), math.nan), scheme.scale_type)
        scale = from_storage(stored, scheme.scale_type)

        def encode(value: Value) -> Value:
            scaled = where(scale > 0.0, codes.flushed(value) * (1.0 / scale), 0.0)
            if scheme.format == "int4":
                inside = scaled.apply("arith.maxnumf", -limit).apply("arith.minnumf", 7.0)
                return (inside + (codes.ROUNDER + MIDDLE_CODE)).reinterpret() & 15
            return fp8_code(abs(scaled).apply("arith.minnumf", limit), scaled, self.fp8)

        return stored, encode

    def _store_codes(self, numbers: Sequence[Value], row: Value, column: Value) -> None:
        code, per_byte = self.program.code, 8 // self.scheme.bits
        if per_byte == 2:
            numbers = [low | (high << 4) for low, high in zip(numbers[::2], numbers[1::2], strict=True)]
        width = divide(self.x.width, per_byte)[0]
        first = code.advance(self.program.start("data"), widen(self.batch) * widen(self.rows) * widen(width))
        data = Octets(code, Matrix(first, U8, widen(width), 1), width, self.x.is_regular)
        data.store([each.to("trunci", "i8") for each in numbers], row, divide(column, per_byte)[0])


def _larger(first: Value, second: Value) -> Value:
    return first.apply("arith.maxui", second)
