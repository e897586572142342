"""Turn a dispatch's memrefs into the pointers, strides and sizes that a tile program takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.dtypes import DType
from wavesmith.ops.expression.values import Value
from wavesmith.ops.gemm.emitter import GLOBAL, Emitter, widen
from wavesmith.ops.gemm.product import Matrix


@dataclass
class MemoryView:
    """`dimensions` names the memref's axes. It broadcasts along any name that it lacks."""

    code: Emitter
    memory: Value
    dtype: DType
    dimensions: Sequence[str]
    known_strides: Sequence[int | None]

    def __post_init__(self) -> None:
        memory, count = self.memory, 1 + 2 * len(self.dimensions)
        self._name = f"%layout_{len(self.code.lines)}"
        shape, *_, space = memory.type.split(", ")
        self._base = Value(self.code, f"{self._name}#0", f"memref<{shape.split('x')[-1]}, {space}")
        self.code.effect(
            f"{self._name}:{count + 1} = memref.extract_strided_metadata {memory.name}"
            f" : {memory.type} -> {self._base.type}{', index' * count}"
        )

    def _field(self, number: int, mlir_type: str) -> Value:
        return Value(self.code, f"{self._name}#{number}", "index").to("index_cast", mlir_type)

    def size(self, dimension: str) -> Value:
        return self._field(2 + self.dimensions.index(dimension), "i32")

    def stride(self, dimension: str) -> Value | int:
        if dimension not in self.dimensions:
            return 0
        axis = self.dimensions.index(dimension)
        known = self.known_strides[axis]
        return self._field(2 + len(self.dimensions) + axis, "i64") if known is None else known

    def matrix(self, batch: Value, batches: str, rows: str, columns: str) -> Matrix:
        first = self._field(1, "i64") + widen(batch) * self.stride(batches)
        pointer = self.code.advance(self.code.pointer_to(self._base, GLOBAL), first * self.dtype.size)
        return Matrix(pointer, self.dtype, self.stride(rows), self.stride(columns))
