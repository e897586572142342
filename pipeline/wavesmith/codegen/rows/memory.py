"""Find a team's row in an array, and move a vector of it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.bundle.conventions.rows import Sharing
from wavesmith.codegen.emitter import GLOBAL, Emitter, widen
from wavesmith.codegen.expression.conversions import storage_type
from wavesmith.codegen.interface import GLOBAL_MEMORY
from wavesmith.codegen.lanes import Value as Uniform
from wavesmith.codegen.rows.terms import COLUMN, Array
from wavesmith.codegen.rows.vectors import Vectors
from wavesmith.codegen.values import Value, where


class Hints(NamedTuple):
    access: Mapping[Array, Access]
    nontemporal_loads: bool
    nontemporal_stores: bool
    checks_indices: bool = False


def number_of(code: Emitter, value: Uniform, mlir_type: str = "i64") -> Value:
    if value.constant is not None:
        return code.number(value.constant, mlir_type)
    return Value(code, value.name, "index").to("index_cast", mlir_type)


def start_of(code: Emitter, memory: Uniform, element: str, size: int) -> Value:
    base, parts = f"memref<{element}, {GLOBAL_MEMORY}>", f"%parts_{len(code.lines)}"
    code.effect(f"{parts}:4 = memref.extract_strided_metadata {memory} : {memory.type} -> {base}, index, index, index")
    offset = Value(code, f"{parts}#1", "index").to("index_cast", "i64")
    return code.advance(code.pointer_to(Value(code, f"{parts}#0", base), GLOBAL), offset * size)


class Memory:
    def __init__(self, code: Emitter, sharing: Sharing, hints: Hints) -> None:
        self._code, self._sharing, self._hints = code, sharing, hints

    def row(self, array: Array, indices: Sequence[Value], lookups: Sequence[Value]) -> Value:
        """The address at these indices, the last of which is a column."""
        code, first = self._code, number_of(self._code, array.offset)
        for index, stride in zip(indices, array.strides, strict=True):
            first += widen(index) * number_of(code, stride)
        for found, (size, stride) in zip(lookups, array.lookups, strict=True):
            index = Value(code, found.name, "index").to("index_cast", "i64")
            if self._hints.checks_indices:
                is_outside = index.compare("uge", number_of(code, size))
                index = where(is_outside, 0, index)
                if code.target.driver != "cpu":  # there, the call has checked
                    code.when(is_outside, lambda: code.effect("llvm.intr.trap"))
            first += index * number_of(code, stride)
        return code.advance(start_of(code, array.memory, array.dtype.mlir, array.dtype.size), first * array.dtype.size)

    def _places(self, array: Array, row: Value, column: Value | None, lanes: int) -> tuple[list[Value], int, int]:
        """The address of each access, its elements and its alignment."""
        code, size, step = self._code, array.dtype.size, array.strides[COLUMN - self._sharing.across]
        first = (
            row
            if column is None
            else code.advance(row, widen(column) * (number_of(code, array.strides[COLUMN]) * size))
        )
        if lanes == 1 or step.constant == 0:
            return [first], 1, size
        if self._hints.access[array] in ("stream", "cached"):
            return [first], lanes, min(16, size * lanes) if code.target.needs_aligned_vectors else size
        return [code.advance(first, number_of(code, step) * (size * lane)) for lane in range(lanes)], 1, size

    def _attributes(self, array: Array, alignment: int, is_nontemporal: bool) -> str:
        hint = ", nontemporal" * (is_nontemporal and self._hints.access[array] == "stream")
        return f"<{{alignment = {alignment} : i64{hint}}}>"

    def load(self, array: Array, row: Value, column: Value | None, vectors: Vectors, is_last: bool = False) -> Value:
        """`is_last` says that the kernel will not read these elements again."""
        code, (places, count, alignment) = self._code, self._places(array, row, column, vectors.lanes)
        each = Vectors(code, count)
        attributes = self._attributes(array, alignment, is_last and count > 1 and self._hints.nontemporal_loads)
        spelled = each.spell(storage_type(array.dtype))
        loaded = [
            code.fresh(f'"llvm.load"({at.name}) {attributes} : ({GLOBAL}) -> {spelled}', spelled) for at in places
        ]
        value = vectors.join(loaded) if loaded[1:] else vectors.of(each.wrap(loaded[0]))
        return value if value.type == array.dtype.mlir else value.to("bitcast", array.dtype.mlir)

    def store(self, array: Array, row: Value, column: Value | None, value: Value, vectors: Vectors) -> None:
        places, count, alignment = self._places(array, row, column, vectors.lanes)
        attributes = self._attributes(array, alignment, count > 1 and self._hints.nontemporal_stores)
        stored = value if value.type == storage_type(array.dtype) else value.to("bitcast", storage_type(array.dtype))
        for each, at in zip([vectors.unwrap(stored)] if count > 1 else vectors.split(stored), places, strict=False):
            self._code.effect(f'"llvm.store"({each.name}, {at.name}) {attributes} : ({each.type}, {GLOBAL}) -> ()')
