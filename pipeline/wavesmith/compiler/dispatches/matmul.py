"""Write the kernel of a dispatch that multiplies matrices, from what its linalg says. Ours and users' go this way."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from wavesmith.bundle.conventions.matrix import ANY_LAYOUT, REACH
from wavesmith.codegen import lanes
from wavesmith.codegen.emitter import GLOBAL, Emitter, both, divide, widen, words
from wavesmith.codegen.expression.conversions import storage_type
from wavesmith.codegen.interface import GLOBAL_MEMORY
from wavesmith.codegen.tiles import finish
from wavesmith.codegen.tiles.computed_feed import ComputedFeed, TransposingComputedFeed
from wavesmith.codegen.tiles.cpu_program import CpuProgram
from wavesmith.codegen.tiles.feeds import Feed
from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix, Product
from wavesmith.codegen.tiles.promises import tile_promises
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.codegen.tiles.tile_program import TileProgram, batch_number
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.codegen.tiles.wide_stores import TradingTileProgram
from wavesmith.codegen.values import Value
from wavesmith.compiler.dispatches.contraction import SUM, Array, Contraction, Factor
from wavesmith.compiler.dispatches.replay import Replay
from wavesmith.compiler.dispatches.source import LeftToIree, Window
from wavesmith.dtypes import DType
from wavesmith.isa.summary import CodeSummary
from wavesmith.targets import Target


def layout_of(product: Contraction) -> str:
    layout = _letter(product, product.a, product.m, "nt") + _letter(product, product.b, product.n, "tn")
    return ANY_LAYOUT if "?" in layout else layout


def _letter(product: Contraction, factor: Factor, outer: int, letters: str) -> str:
    """The first of `letters` if the factor's consecutive elements lie along K, and the second if along M or N."""
    along_k, along_outer = (factor.array.strides[loop].constant == 1 for loop in (product.k, outer))
    if factor.tensor is None:
        return letters[0] if along_k else letters[1] if along_outer else "?"
    per_chunk = CHUNK // factor.dtype.size
    if (product.k_size.constant or 1) % per_chunk:
        raise LeftToIree(f"it computes a factor as it goes, and K is not a fixed multiple of {per_chunk}")
    return letters[along_outer and not (product.sizes[outer].constant or 1) % per_chunk]


def number_of(code: Emitter, value: lanes.Value, mlir_type: str = "i64") -> Value | int:
    return Value(code, value.name, "index").to("index_cast", mlir_type) if value.constant is None else value.constant


def first_element(code: Emitter, window: Window, offset: Value | int) -> Value:
    """A pointer, `offset` elements into a window's memory."""
    base, parts, count = (
        f"memref<{window.dtype.mlir}, {GLOBAL_MEMORY}>",
        f"%parts_{len(code.lines)}",
        1 + 2 * window.rank,
    )
    types = f"{window.memory.type} -> {base}{', index' * count}"
    code.effect(f"{parts}:{1 + count} = memref.extract_strided_metadata {window.memory} : {types}")
    first = Value(code, f"{parts}#1", "index").to("index_cast", "i64") + offset
    return code.advance(code.pointer_to(Value(code, f"{parts}#0", base), GLOBAL), first * window.dtype.size)


class ProductKernel:
    """One of the `write` methods gives it its lines."""

    def __init__(self, product: Contraction, target: Target) -> None:
        self._product, self._promised = product, list[Tiling]()
        code = self.code = Emitter(target=target)
        self._batch, rest = {}, batch_number(code)
        for loop in reversed(product.batches):
            size = code.number(self._number(product.sizes[loop], "i32")).apply("arith.maxui", 1)
            rest, self._batch[loop] = divide(rest, size) if loop != product.batches[0] else (rest, rest)
        *self._operands, self._out = (
            self._matrix(each, product.m, product.n) for each in (*product.operands, product.out)
        )
        batches = product.prologue.block.product([product.sizes[loop] for loop in product.batches])
        sizes = product.sizes[product.m], product.sizes[product.n], product.k_size, batches
        self._sizes = [code.number(self._number(size, "i32")) for size in sizes]

    @property
    def lines(self) -> list[str]:
        return [*self._product.prologue.block.lines(), *self.code.lines]

    def broken_promises(self, code: CodeSummary) -> Iterator[str]:
        for tiling in self._promised:
            yield from tile_promises(code, tiling, self.code)

    def _epilogue(self, is_regular: bool) -> Epilogue:
        return Epilogue(self._operands, self._out, self._follow, is_regular, self._product.needs_place)

    def _factors(self, kind: Product) -> tuple[Matrix, Matrix, list[Matrix]]:
        product, sides = self._product, (self._product.m, self._product.n)
        pairs = zip((product.a, product.b), sides, (kind.a, kind.b), strict=True)
        a, b = (
            self._matrix(factor.array, side, product.k, None if factor.tensor else own.dtype)
            for factor, side, own in pairs
        )
        return (
            a,
            b,
            [self._matrix(scale, side, product.k_loops[0]) for scale, side in zip(product.scales, sides, strict=False)],
        )

    def write_tiles(self, tiling: Tiling, has_plain_results: bool) -> None:
        """For calls whose views are known to suit the tiling."""
        a, b, scales = self._factors(tiling.product)
        TileProgram(self.code, tiling, *self._sizes).write(a, b, self._epilogue(has_plain_results), scales)
        self._promised.append(tiling)

    def write_for_cpu(self, schedule: Schedule, kind: Product, has_plain_results: bool) -> None:
        a, b, scales = self._factors(kind)
        CpuProgram(self.code, schedule, kind, *self._sizes).write(a, b, self._epilogue(has_plain_results), scales)

    def write_sum_of_parts(self, has_plain_results: bool) -> None:
        product, (m, n, parts, batches) = self._product, self._sizes
        partial_sums = self._matrix(product.a.array, product.m, product.n)
        part_size = self.code.number(self._number(product.a.array.strides[product.k]), "i64")
        finish.write_finish(
            self.code, partial_sums, part_size, parts, (m, n, batches), self._epilogue(has_plain_results)
        )

    def write_for_any_call(self, tiling: Tiling, alignment: int) -> None:
        """Where the sizes of a call decide whether 16-byte loads will do, it holds both loops, in the same LDS."""
        product, (a, b, _) = self._product, self._factors(tiling.product)
        is_regular = not tiling.target.needs_aligned_vectors and self._out.column_stride == 1
        epilogue = self._epilogue(is_regular and all(each.column_stride in (0, 1) for each in self._operands))
        takes = partial(self._takes_wide_loads, tiling, alignment)
        is_wide = tiling.product.is_regular and both(takes(False), takes(True))
        wide = TradingTileProgram(self.code, tiling, *self._sizes)
        narrow = copy.copy(wide)
        narrow.tiling = replace(tiling, product=replace(tiling.product, is_regular=False))
        has_wide_loads = is_wide is not False and any(each.tensor is None for each in (product.a, product.b))
        self._promised.append(tiling if has_wide_loads else narrow.tiling)

        def write(each: TileProgram) -> None:
            each.write_from([self._feed(each, a, False), self._feed(each, b, True)], epilogue)

        self.code.when(is_wide, partial(write, wide), partial(write, narrow))

    def _number(self, value: lanes.Value, mlir_type: str = "i64") -> Value | int:
        return number_of(self.code, value, mlir_type)

    def _matrix(self, array: Array, rows: int, columns: int, dtype: DType | None = None) -> Matrix:
        """`dtype` is what the array's elements stand for, if they are only its bits."""
        window, first = array.window, self.code.number(self._number(array.offset), "i64")
        for loop, index in self._batch.items():
            first += widen(index) * self._number(array.strides[loop])
        pointer = first_element(self.code, window, first)
        return Matrix(
            pointer, dtype or window.dtype, self._number(array.strides[rows]), self._number(array.strides[columns])
        )

    def _feed(self, program: TileProgram, matrix: Matrix, is_b: bool) -> Feed:
        product, tiling = self._product, program.tiling
        factor, outer = (product.b, product.n) if is_b else (product.a, product.m)
        if factor.tensor is None:
            return program.feed(matrix, is_b)
        kind = TransposingComputedFeed if tiling.transposes_in_registers(tiling.factors[is_b]) else ComputedFeed
        share = program.share_of(matrix, is_b)
        return kind(share, tiling.factors[is_b], tiling.images[is_b], False, partial(self._chunk, factor, outer))

    def _chunk(self, factor: Factor, outer: int, first: Value, first_k: Value, along_k: bool) -> Value:
        """A copy of the ops that compute a factor, for 16 bytes of it."""
        product = self._product
        block = product.prologue.block.inner(CHUNK // factor.dtype.size)
        places = {**self._batch, outer: first, product.k: first_k}
        loops = dict(enumerate(product.loops))
        loops |= {loop: lanes.Value(index.to("index_castui", "index").name) for loop, index in places.items()}
        loops[product.k if along_k else outer] = block.ramp(loops[product.k if along_k else outer], True)
        k_indices = block.split(loops[product.k], [product.sizes[loop] for loop in product.k_loops])
        loops |= zip(product.k_loops, k_indices, strict=True)
        chunk = block.vector(Replay(product.prologue, block).element(factor.tensor, [loops[n] for n in factor.loops]))
        if chunk.type != factor.dtype.mlir:
            types = f"{block.vector_type(chunk.type)} to {block.vector_type(factor.dtype.mlir)}"
            chunk = block.write(f"arith.extf {chunk} : {types}", factor.dtype.mlir, [chunk], "each")
        text = f"vector.bitcast {chunk} : {block.vector_type(chunk.type)} to {words(CHUNK)}"
        bits = block.write(text, "i32", [chunk])
        self.code.lines += block.lines()
        return Value(self.code, bits.name, words(CHUNK))

    def _takes_wide_loads(self, tiling: Tiling, alignment: int, is_b: bool) -> Value | bool:
        product = self._product
        own, outer = (product.b, product.n) if is_b else (product.a, product.m)
        if own.tensor is not None:
            return True
        array = own.array
        factor, size = tiling.factors[is_b], array.window.dtype.size
        leading, lines = (outer, tiling.tile[is_b]) if factor.along_k else (product.k, tiling.depth)
        fits = both(array.window.alignment >= alignment, self._number(array.strides[leading]) < REACH // size // lines)
        multiples = [array.offset, *(array.strides[loop] for loop in (leading, *product.batches))]
        if not factor.along_k:  # the load at a ragged edge moves back, so there must be a whole one
            fits = both(fits, self._number(product.sizes[outer]) > CHUNK // size - 1)
            multiples.append(product.sizes[outer])
        for number in map(self._number, multiples if alignment > size else ()):
            rest = number & (alignment // size - 1)
            fits = both(fits, rest == 0 if isinstance(rest, int) else rest.equals(0))
        return fits

    def _follow(self, total: Value, elements: Sequence[Value]) -> Value:
        """A copy of the dispatch's own elementwise ops, for one sum."""
        code, product = self.code, self._product
        names = {SUM: total.name}
        for number, (array, stored) in enumerate(zip(product.operands, elements, strict=False)):
            names[f"%element{number}"] = _as(stored, array.window.dtype.mlir).name
        if product.needs_place:
            places = {**self._batch, product.m: elements[-2], product.n: elements[-1]}
            names |= {f"%loop{loop}": index.to("index_castui", "index").name for loop, index in places.items()}
        for step in product.steps:
            text = re.sub(r"%\w+", lambda found: names.get(found[0], found[0]), step.text)
            if not step.name:
                code.effect(text)
            else:
                names[step.name] = (code.fresh if step.is_load else code.emit)(text, step.type).name
        result = Value(code, names.get(product.result.name, product.result.name), product.result.type)
        return _as(result, storage_type(product.out.window.dtype))


def _as(value: Value, mlir_type: str) -> Value:
    return value if value.type == mlir_type else value.to("bitcast", mlir_type)
