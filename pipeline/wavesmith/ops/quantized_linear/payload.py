"""Fill mlir/quantized_linear/ in for one variant, and say what its machine code must show."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from wavesmith.bundle import manifest
from wavesmith.bundle.conventions.matrix import PackedFacts
from wavesmith.codegen.emitter import GLOBAL, Emitter, divide_up, widen
from wavesmith.codegen.interface import Binding, words_of
from wavesmith.codegen.templates import render
from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix
from wavesmith.codegen.tiles.promises import loop_promises
from wavesmith.codegen.tiles.tile_program import TileProgram, ask_for_workgroups, batch_number
from wavesmith.codegen.values import Value
from wavesmith.compiler.build import Spills
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.gemm.payload import apply_epilogue, scalar_words
from wavesmith.ops.quantize import tables
from wavesmith.ops.quantize.spec import FORMATS
from wavesmith.ops.quantized_linear.cpu import CpuProgram
from wavesmith.ops.quantized_linear.feed import DequantizingFeed
from wavesmith.ops.quantized_linear.few_rows import FewRowsProgram
from wavesmith.ops.quantized_linear.shapes import CpuTask, FewRows, Numbers, Shape, Tiles
from wavesmith.ops.quantized_linear.spec import Spec
from wavesmith.ops.quantized_linear.weights import SCALING_BYTES, Table, Weights
from wavesmith.targets import Target


@dataclass(frozen=True)
class _Array(Binding):
    strides: tuple[int | None, ...] = ()  # of batch, row and column; None is passed at the call

    def start(self, code: Emitter) -> Value:
        memory = code.pointer_to(Value(code, f"%{self.name}_memory", self.memory), GLOBAL)
        return code.advance(memory, Value(code, f"%{self.name}_offset", "i64") * self.dtype.size)

    def matrix(self, code: Emitter) -> Matrix:
        batch, row, column = (
            Value(code, f"%{self.name}_stride{axis}", "i64") if known is None else known
            for axis, known in enumerate(self.strides)
        )
        number = widen(batch_number(code))
        return Matrix(code.advance(self.start(code), number * batch * self.dtype.size), self.dtype, row, column)


@dataclass(frozen=True)
class Variant:
    spec: Spec
    facts: PackedFacts
    shape: Shape
    target: Target

    @property
    def name(self) -> str:
        return "general_" * self.facts.is_general + self.shape.name

    @property
    def _arrays(self) -> list[_Array]:
        spec, strides = self.spec, self.facts.views(self.target).strides
        parts = [_Array(name, dtype) for name, (dtype, _) in spec.weights.parts(0).items()]
        operands = [
            _Array(f"in{i}", each.dtype, strides(each.spread or "item")) for i, each in enumerate(spec.epilogue.arrays)
        ]
        return [_Array("x", spec.x, strides("a")), *parts, *operands, _Array("out", spec.out, strides("matrix"))]

    @cached_property
    def stored(self) -> manifest.Variant:
        kernel = self.spec.signature
        return self.facts.variant(self.name, kernel, self.spec.passed.arguments(kernel), self.target)

    def text(self) -> str:
        return self._written[0]

    @cached_property
    def _written(self) -> tuple[str, Emitter]:
        spec, code, arrays = self.spec, Emitter(target=self.target), self._arrays
        constants: dict[str, NDArray[Any]] = {}

        def table(name: str, entries: NDArray[Any], kind: str = "f32") -> Table:
            symbol, memory = f"{self.name}_{name}", f"memref<{len(entries)}xi32>"

            def look_up(number: Value) -> Value:
                constants[symbol] = entries.view(np.int32)
                start = code.pointer_to(code.emit(f"memref.get_global @{symbol} : {memory}", memory), GLOBAL)
                return code.load(code.advance(start, widen(number * 4)), kind, 4)

            return look_up

        m, n, k, batches = (Value(code, f"%{name}", "i32") for name in ("m", "n", "k", "batches"))
        x, *operands, out = (array.matrix(code) for array in arrays if array.strides)
        data, absmax, *nested = (array.start(code) for array in arrays if not array.strides)
        outer, offset = (nested[0], code.load(nested[1], "f32", 4)) if nested else (None, None)
        levels = tables.levels(spec.weights.format)
        lookups = table("levels", levels), table("nested_levels", tables.levels(FORMATS["int8"]))
        weights = Weights(code, spec.weights.block_size, n, k, data, absmax, outer, offset, *lookups)
        scalars = [Value(code, f"%{name}", kind) for name, kind in scalar_words(spec.passed)]
        epilogue = Epilogue(
            operands,
            out,
            lambda total, stored: apply_epilogue(spec.epilogue, spec.result, self.target, total, stored, scalars),
        )
        if not isinstance(self.shape, Tiles):
            ask_for_workgroups(code, divide_up(m, self.shape.rows) * divide_up(n, self.shape.columns), batches)
        if isinstance(self.shape, CpuTask):
            CpuProgram(code, self.shape, weights, levels, x, m).write(epilogue)
        elif isinstance(self.shape, FewRows):
            pairs = np.stack([levels.repeat(len(levels)), np.tile(levels, len(levels))], axis=1).astype(spec.x.numpy)
            FewRowsProgram(code, self.shape, weights, table("pairs", pairs, "i32"), x, m).write(epilogue)
        else:
            _write_tiles(TileProgram(code, self.shape.tiling, m, n, k, batches), weights, x, epilogue)
        return render(
            "quantized_linear/kernel.mlir",
            name=self.name,
            arrays=arrays,
            words=[
                (name + "_word" * (name in ("%m", "%n", "%batches")), kind)
                for name, kind in words_of(self.stored.calls[0])
            ],
            tables={symbol: entries.ravel().tolist() for symbol, entries in constants.items()},
            lines=code.lines,
        ), code

    def numbers(self) -> Numbers:
        return self.shape.numbers()

    def script_parameters(self, target: Target) -> dict[str, str]:
        return {"THREADS": str(self.shape.threads), "RESIDENT": str(self.shape.resident)}

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        if code.threads not in (None, self.shape.threads):
            yield f"a workgroup has {code.threads} threads, not {self.shape.threads}"
        if code.wave_size not in (None, target.wave_size):
            yield f"a wave has {code.wave_size} lanes, not {target.wave_size}"
        if not self.facts.is_general and not any(load.width >= CHUNK for load in code.loads):
            yield f"it has no {CHUNK}-byte load"
        is_streamed = isinstance(self.shape, FewRows) and self.shape.nontemporal
        if target.driver == "hip" and is_streamed and not any(load.nontemporal for load in code.loads):
            yield "its loads are not nontemporal"
        if isinstance(self.shape, Tiles):
            yield from loop_promises(code, self.shape.tiling, self._written[1])

    def lighter(self) -> NoReturn:
        raise Spills(self.name, "fragments, few_rows or waves" if isinstance(self.shape, FewRows) else "")


def _write_tiles(program: TileProgram, weights: Weights, x: Matrix, epilogue: Epilogue) -> None:
    code, share = program.code, program.share_of(x, is_b=True)
    entries = weights.load_tables(program.thread, share.threads)
    weights = weights.from_row(share.first).in_lds(code.allocate_lds(SCALING_BYTES), entries)
    code.barrier()
    feed = DequantizingFeed(share, weights, program.tiling.images[1], x.dtype)
    program.write_from([program.feed(x, is_b=False), feed], epilogue)
