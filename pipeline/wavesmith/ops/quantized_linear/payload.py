"""One variant of a linear layer: its formulas, its product, and any pass over x that must come first."""

from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from wavesmith.bundle import manifest
from wavesmith.bundle.conventions import arrays_of
from wavesmith.bundle.conventions.matrix import PackedFacts
from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import FunctionCall, Word
from wavesmith.codegen.emitter import divide, divide_up, widen
from wavesmith.codegen.tiles.product import Epilogue, Matrix
from wavesmith.codegen.tiles.tile_program import ask_for_workgroups, batch_number, tile_of_workgroup
from wavesmith.dtypes import I32
from wavesmith.ops.gemm.payload import apply_epilogue, scalar_words
from wavesmith.ops.quantized_linear.products import describe, write_product
from wavesmith.ops.quantized_linear.quantized_x import scheme_of_x, write_narrow_product
from wavesmith.ops.quantized_linear.reordering import reorder_octet
from wavesmith.ops.quantized_linear.shapes import Shape, Site, Tiles
from wavesmith.ops.quantized_linear.spec import Spec
from wavesmith.ops.thread_programs import MAX_THREADS, Scratch, ThreadProgram, call_of, strides_of
from wavesmith.ops.weights.octets import Octets
from wavesmith.ops.weights.quantizer import Quantizer
from wavesmith.ops.weights.reader import OCTET, Weights
from wavesmith.targets import Target

_PASS_THREADS = 256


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
    def _quantizes_x(self) -> bool:
        return isinstance(self.shape, Tiles) and self.shape.is_narrow

    @cached_property
    def stored(self) -> manifest.Variant:
        kernel, scheme = self.spec.signature, self.spec.weights
        plain = self.facts.variant(self.name, kernel, self.spec.passed.arguments(kernel), self.target)
        if not (scheme.order or self._quantizes_x):
            return plain
        (product,), arrays = plain.calls, {each.name: each for each in arrays_of(kernel.parameters)}
        x, scratch = arrays["x"], Scratch(len(kernel.parameters))
        sizes = {name: x.formula("size(x, axis)", axis=axis) for axis, name in enumerate(("batches", "m", "k"))}
        count, dropped = formula("batches * m * k", **sizes), ["x", "order", "order_offset"]
        words: dict[str, Formula]
        if scheme.order:
            copy = scratch.take(formula("count * size", count=count, size=x.dtype.size))
            words = {"x_offset": copy, "x_stride0": formula("m * k", **sizes), "x_stride1": sizes["k"], "x_stride2": 1}
            name, read, own = (
                "general_" * self.facts.is_general + "reorder_x",
                [x, arrays["order"]],
                {"copy_offset": copy},
            )
        else:
            data = scratch.take(formula("count * bits // 8", count=count, bits=scheme.bits))
            scales = scratch.take(formula("4 * count // block", count=count, block=scheme.block_size or sizes["k"]))
            words = {"x_data_offset": data, "x_absmax_offset": scales}
            name, read, own = "quantize_x", [x], {"data_offset": data, "absmax_offset": scales}
        first = call_of(name, [*read, scratch.memory], **sizes, **own, **strides_of(x, (-3, -2, -1)))
        kept = {key: each for key, each in product.arguments.items() if key not in dropped}
        arguments = {"scratch": scratch.memory, **kept, **{key: Word("i64", each) for key, each in words.items()}}
        fits = formula("m * max(k, threads) < most", **sizes, threads=_PASS_THREADS, most=MAX_THREADS)
        calls = structs.replace(first, times=formula("k > 0", **sizes)), FunctionCall(product.function, arguments)
        return structs.replace(plain, calls=calls, scratch=scratch.size, requires=(*plain.requires, fits))

    def programs(self) -> list[ThreadProgram]:
        *first, product = self.stored.calls
        return [*map(self._pass_over_x, first), self._product(product)]

    def _pass_over_x(self, call: FunctionCall) -> ThreadProgram:
        program, is_regular = (
            ThreadProgram(call, self.target, _PASS_THREADS, workload=("m", "k", "batches")),
            not self.facts.is_general,
        )
        code, dtype, (m, k, batches) = program.code, self.spec.x, program.words("m k batches")
        x = program.matrix("x", dtype, (None, None, 1 if is_regular else None))
        if isinstance(self.shape, Tiles) and self._quantizes_x:
            scheme, element = scheme_of_x(self.spec.weights), self.shape.tiling.product.a.dtype
            Quantizer(program, scheme, Octets(code, x, k, True), m, batches, batch_number(code), element).write()
        else:
            order = Octets(code, Matrix(program.start("order"), I32, 0, 1), k, False)
            copy = Octets(code, program.matrix("copy", dtype, (widen(m) * widen(k), k, 1)), k, is_regular)
            program.for_each_run(m, k, OCTET, lambda *place: reorder_octet(code, x, order, copy, *place), batches)
        return program

    def _product(self, call: FunctionCall) -> ThreadProgram:
        spec, shape, strides = self.spec, self.shape, self.facts.views(self.target).strides
        program = ThreadProgram(call, self.target, shape.threads, workload=("m", "n", "batches"))
        code, (m, n, k, batches) = program.code, program.words("m n k batches")
        describe(program, shape)
        rows, columns = divide_up(m, shape.rows), divide_up(n, shape.columns)
        if isinstance(shape, Tiles):
            ask_for_workgroups(code, rows * columns, batches)
            down, across = tile_of_workgroup(code, rows, columns, shape.tiling.schedule.group_m)
        else:  # passes over the same weights start together, so that all but one find them in the cache
            across, down = divide(program.workgroup_of(rows * columns, batches), rows)
        site = Site(down * shape.rows, m, across * shape.columns, n, k)

        operands = [
            program.matrix(f"in{i}", each.dtype, strides(each.spread or "item"))
            for i, each in enumerate(spec.epilogue.arrays)
        ]
        scalars = [program.word(name) for name, _ in scalar_words(spec.passed)]
        epilogue = Epilogue(
            operands,
            program.matrix("out", spec.out, strides("matrix")),
            lambda total, stored: apply_epilogue(spec.epilogue, spec.result, self.target, total, stored, scalars),
        )
        weights = Weights.of(program, spec.weights, n, k)
        if isinstance(shape, Tiles) and self._quantizes_x:
            write_narrow_product(program, shape, site, weights, epilogue)
        else:
            write_product(program, shape, site, weights, program.matrix("x", spec.x, strides("a")), epilogue)
        return program
