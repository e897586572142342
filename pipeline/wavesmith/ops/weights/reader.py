"""Find and load the codes and scales of a quantized matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from wavesmith.codegen.emitter import Emitter, divide, divide_up, smaller, widen, words
from wavesmith.codegen.expression.conversions import from_storage, storage_type
from wavesmith.codegen.tiles.product import CHUNK, decode_scale
from wavesmith.codegen.values import Value, fma, where
from wavesmith.ops.quantize.spec import NESTED_BLOCK, TABLE_LENGTH
from wavesmith.ops.thread_programs import ThreadProgram
from wavesmith.ops.weights.decoders import Decoder, Scale, Table, decoder_for, e4m3_values
from wavesmith.ops.weights.schemes import MIDDLE_CODE, Scheme

OCTET = 8  # values that a lane gives one multiply, and that the slowest kernels load together


def run_of(scheme: Scheme) -> int:
    """The codes in a 16-byte load."""
    return 8 * CHUNK // scheme.bits


def table_bytes(scheme: Scheme) -> int:
    """Of LDS, for the levels of codes and of scales."""
    return 4 * ((1 << scheme.bits) + TABLE_LENGTH)


def alternating_row(column: Value, n: Value) -> Value:
    return (column >> 1) + (column & 1) * (n >> 1)


class Place(NamedTuple):
    """Counted in 32 bits from a Weights' pointers."""

    value: Value
    block: Value | None  # None if it follows from the value's


@dataclass(frozen=True)
class Weights:
    """One matrix of a stack. A column of the product is one of its rows."""

    code: Emitter
    scheme: Scheme
    n: Value
    k: Value
    arrays: Mapping[str, Value]  # pointers
    levels: Table
    scale_levels: Table
    nested_offset: Value | None = None  # the number itself
    matrix: Value | int = 0
    alternates: bool = False  # columns take turns between the first half of the rows and the second
    converts_scales: bool = False  # NVFP4's, which are otherwise looked up
    first_column: Value | int = 0
    first: tuple[Value | int, Value | int, Value | int] = (0, 0, 0)  # its value, its block, and its row in that block

    @staticmethod
    def of(program: ThreadProgram, scheme: Scheme, n: Value, k: Value) -> "Weights":
        """The program has the arrays under their own names."""
        arrays = {name: program.start(name) for name in scheme.parts() if name in program.call.arguments}
        offset = program.code.load(arrays["nested_offset"], "f32", 4) if scheme.nested else None
        lookups = program.table("levels", scheme.levels), program.table("nested_levels", scheme.scale_levels)
        return Weights(program.code, scheme, n, k, arrays, *lookups, offset)

    @cached_property
    def decoder(self) -> Decoder:
        return decoder_for(self.scheme, self.code.target)(self.code, self.scheme, self.levels)

    @property
    def _blocks_in_a_row(self) -> Value:
        return divide_up(self.k, self.scheme.block_size) if self.scheme.block_size else self.code.number(1)

    def _stacked(self, row: Value, rows: Value) -> Value:
        return widen(self.code.number(self.matrix)) * widen(rows) + widen(row)

    def row_of(self, column: Value) -> Value:
        return alternating_row(column, self.n) if self.alternates else column

    def from_column(self, column: Value) -> "Weights":
        """The pointers move to just before a workgroup's first row, so that its own arithmetic fits 32 bits."""
        code, scheme, row = self.code, self.scheme, column >> 1 if self.alternates else column
        values, size = self._stacked(row, self.n) * widen(self.k), scheme.scale_type.size
        if scheme.is_matrix:
            band, within = divide(row, scheme.block_rows)
            blocks = self._stacked(band, divide_up(self.n, scheme.block_rows)) * widen(self._blocks_in_a_row)
            pairs, odd = divide(blocks, 2)
            moves = {"data": divide(values, 8 // scheme.bits)[0], "absmax": pairs * (2 * size), "zeros": pairs}
            first: tuple[Value | int, ...] = 0, odd.to("trunci", "i32"), within
        else:
            units, rest = divide(values, scheme.block_size * NESTED_BLOCK)
            moves = {"data": units * (scheme.block_size * NESTED_BLOCK * scheme.bits // 8), "nested_absmax": units * 4}
            moves["absmax"], first = units * (NESTED_BLOCK * size), (rest.to("trunci", "i32"), 0, 0)
        arrays = {name: code.advance(pointer, moves.get(name, 0)) for name, pointer in self.arrays.items()}
        return replace(self, arrays=arrays, first_column=column, first=first)  # type: ignore[arg-type]

    def line(self, column: Value) -> Place:
        """`column` counts from the first. Those past the edge repeat the last, and their sums are never stored."""
        row, (value, block, within) = self.row_of(smaller(column, self.n - self.first_column - 1)), self.first
        if not self.scheme.is_matrix:
            return Place(row * self.k + value, None)
        return Place(row * self.k, divide(row + within, self.scheme.block_rows)[0] * self._blocks_in_a_row + block)

    def place(self, line: Place, k: Value, exists: Value | bool = True) -> Place:
        """Where it does not exist, all lanes have one place that does."""
        block = (
            line.block + divide(k, self.scheme.block_size)[0] if line.block and self.scheme.block_size else line.block
        )
        if isinstance(exists, bool):
            return Place(line.value + k, block)
        return Place(where(exists, line.value + k, self.first[0]), block and where(exists, block, self.first[1]))

    def _at(self, name: str, number: Value, share: int, size: int) -> Value:
        return self.code.advance(self.arrays[name], widen(divide(number, share)[0] * size))

    def codes_at(self, value: Value) -> Value:
        return self._at("data", value, 8 // self.scheme.bits, 1)

    def load(self, place: Place, count: int, nontemporal: bool = False) -> list[Value]:
        """For `count` values from a multiple of that. `read` makes sense of it, once the loads have landed."""
        codes = self._load_codes(self.codes_at(place.value), count * self.scheme.bits // 32, nontemporal)
        return [*codes, *self.load_scales(place, count)]

    def read(self, loaded: Sequence[Value], count: int) -> tuple[list[Value], list[Scale]]:
        """Words of codes, and the scale of each."""
        length = count * self.scheme.bits // 32
        scales = self.scales(loaded[length:])
        return list(loaded[:length]), [scales[word * len(scales) // length] for word in range(length)]

    def _load_codes(self, pointer: Value, count: int, nontemporal: bool) -> list[Value]:
        code, kind = self.code, words(4 * count)
        if code.target.driver != "cuda":
            hint = ", nontemporal" * nontemporal
            return code.elements(
                code.fresh(f"llvm.load {pointer.name} <alignment = 1{hint}> : {pointer.type} -> {kind}", kind)
            )
        # The rest of the line is for a neighbouring wave or the next step, so L2 fetches it too. Without .nc, ptxas
        # cannot move the load down past a barrier.
        form = f"{'.L1::no_allocate' * nontemporal}.L2::128B{f'.v{count}' * (count > 1)}"
        text = f"ld.global{form}.b32 {{{','.join(f'${i}' for i in range(count))}}}, [${count}];"
        return code.assembly(text, "=r," * count + "l", [pointer], ["i32"] * count)

    def load_scales(self, place: Place, count: int = 1) -> list[Value]:
        """As they are stored."""
        code, scheme, dtype = self.code, self.scheme, self.scheme.scale_type
        number, share = (place.block, 1) if place.block else (place.value, scheme.block_size)
        pointer = self._at("absmax", number, share, dtype.size)
        if scheme.format == "nvfp4":
            length = -(-count // scheme.block_size)
            return [code.load_constant(pointer, f"i{8 * length}", length if code.target.needs_aligned_vectors else 1)]
        stored = [code.load_constant(pointer, storage_type(dtype), dtype.size)]
        if scheme.nested:
            stored.append(code.load(self._at("nested_absmax", number, share * NESTED_BLOCK, 4), "f32", 4))
        if scheme.zeros:
            stored += [code.load(self._at("zeros", number, 2, 1), "i8", 1), (number & 1) * 4]
        return stored

    def scales(self, stored: Sequence[Value]) -> list[Scale]:
        scheme, (first, *rest) = self.scheme, stored
        if self.nested_offset:
            return [Scale(fma(self.scale_levels(first.to("extui", "i32") * 4), rest[0], self.nested_offset))]
        if scheme.format == "nvfp4" and self.converts_scales:
            return list(map(Scale, e4m3_values(self.code, first.to("extui", "i32"))[: first.bits // 8]))
        if scheme.format == "nvfp4":
            codes = [(first >> bit).to("trunci", "i8") if first.bits > 8 else first for bit in range(0, first.bits, 8)]
            return [Scale(self.scale_levels(each.to("extui", "i32") * 4)) for each in codes]
        if scheme.form.is_microscaled:
            return [Scale(decode_scale(first))]
        factor = from_storage(first, scheme.scale_type)
        if scheme.zeros:
            return [Scale(factor, ((rest[0].to("extui", "i32") >> rest[1]) & 15).to("uitofp", "f32"))]
        return [Scale(factor, factor.like(MIDDLE_CODE) if scheme.format == "int4" else None)]

    def global_scale(self, column: Value) -> Value:
        """What a column's sum is to be divided by. Here `column` counts from 0."""
        row = self._stacked(self.row_of(smaller(column, self.n - 1)), self.n)
        return self.code.load_constant(self.code.advance(self.arrays["global_scale"], row * 4), "f32", 4)

    def load_loose(self, line: Place, k: Value) -> list[Value]:
        """For the octet at `k`, wherever that lies in a byte or a block. Nothing past the row is read."""
        bits, is_flat = self.scheme.bits, not self.scheme.is_matrix
        ends = [self.place(line, smaller(k + more, self.k - 1)) for more in range(0, OCTET + (bits == 4), 8 // bits)]
        codes = [self.code.load(self.codes_at(each.value), "i8", 1) for each in ends]
        return [ends[0].value, *codes, *self.load_scales(ends[0]), *(self.load_scales(ends[-1]) if is_flat else ())]

    def loose(self, loaded: Sequence[Value]) -> list[tuple[Value, list[Scale]]]:
        """Each word of codes as `load` would give it, with a scale for each code."""
        code, scheme, length = self.code, self.scheme, 5 if self.scheme.bits == 4 else OCTET
        place, codes, stored = loaded[0], loaded[1 : 1 + length], loaded[1 + length :]
        first, last = (code.cast(code.vector(part), "i32") for part in (codes[:4], codes[-4:]))
        if scheme.is_matrix:
            scales = self.scales(stored) * OCTET
        else:
            (early,), (late,) = self.scales(stored[: len(stored) // 2]), self.scales(stored[len(stored) // 2 :])
            left = scheme.block_size - (place & (scheme.block_size - 1))
            scales = [Scale(where(left > more, early.factor, late.factor)) for more in range(OCTET)]
        if scheme.bits == 8:
            return [(first, scales[:4]), (last, scales[4:])]
        low, high = (last, first) if scheme.starts_in_high_nibble else (first, last)
        return [(where((place & 1).equals(0), first, ((high & 0x0F0F0F0F) << 4) | ((low >> 4) & 0x0F0F0F0F)), scales)]

    def _tables(self, has_pairs: bool) -> list[tuple[Table, int, int]]:
        """Those in use, each with its start in LDS and its length."""
        count = 2**self.scheme.bits
        own = [(self.levels, 0, count)] * (self.decoder.looks_up_levels and not has_pairs)
        return own + [(self.scale_levels, count, TABLE_LENGTH)] * (self.scheme.scale_levels is not None)

    def load_tables(self, thread: Value, threads: int, has_pairs: bool = False) -> list[tuple[Value, Value]]:
        """A thread's share of the entries, and their places in LDS. Threads beyond a table's end repeat the first."""
        return [
            (table(number * 4), number + start)
            for table, start, length in self._tables(has_pairs)
            for number in ((thread + more) & (length - 1) for more in range(0, length, threads))
        ]

    def in_lds(self, room: Value, entries: Sequence[tuple[Value, Value]]) -> "Weights":
        """Every lane looks up an entry of its own, so the tables move to where that is cheap. A barrier must follow."""
        code = self.code
        for entry, place in entries:
            code.store(entry, code.advance(room, place * 4), 4)

        def table(start: int) -> Table:
            return lambda offset: code.load(code.advance(code.advance(room, offset), 4 * start), "f32", 4)

        return replace(self, levels=table(0), scale_levels=table(2**self.scheme.bits))
