"""The quantize_matrix family. A thread takes eight neighbouring values of a row at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from wavesmith.bundle.conventions import arrays_of, tests
from wavesmith.bundle.formula import formula
from wavesmith.bundle.manifest import FunctionCall, Kernel, Variant
from wavesmith.codegen.emitter import widen
from wavesmith.codegen.expression.conversions import to_storage
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.codegen.tiles.tile_program import batch_number
from wavesmith.codegen.values import Value
from wavesmith.compiler.build import Unit
from wavesmith.dtypes import I32
from wavesmith.errors import SpecError
from wavesmith.jit.family import Family, Job
from wavesmith.ops.quantize.codes import flushed
from wavesmith.ops.quantize_matrix.spec import DEQUANTIZE, QUANTIZE, Definition, Spec
from wavesmith.ops.thread_programs import ThreadProgram, call_of, strides_of, unit_of
from wavesmith.ops.weights.decoders import Scale
from wavesmith.ops.weights.octets import Octets
from wavesmith.ops.weights.quantizer import Quantizer
from wavesmith.ops.weights.reader import OCTET, Weights
from wavesmith.runtime.choice import choose
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import Overrides, numbers_for
from wavesmith.targets import Target


class Design(NamedTuple):
    is_regular: bool
    threads: int


def _stored(spec: Spec, is_regular: bool, target: Target) -> Variant:
    arrays, sizes, name = arrays_of(spec.signature.parameters), spec.sizes, "vectors" if is_regular else "general"
    x, data = (next(each for each in arrays if each.name == wanted) for wanted in ("x", "data"))
    requires = [each.formula("dense(x)") for each in arrays if each is not x]
    if is_regular:
        alignment = CHUNK if target.needs_aligned_vectors else 1
        requires += [formula("k % octet == 0", **sizes, octet=OCTET), x.formula("stride(x, -1) == 1")]
        requires += [each.formula("misalignment(x) % alignment == 0", alignment=alignment) for each in (x, data)]
        requires += [x.formula(f"stride(x, {axis}) * item % {alignment} == 0") for axis in (-3, -2)]
    call = call_of(name, arrays, **sizes, **strides_of(x, (-3, -2, -1)))
    times = formula("matrices * n * k > 0", **sizes)
    guard = {"type": "facts", "facts": {"regular": is_regular}}
    return Variant(name, (FunctionCall(name, call.arguments, times),), tests(*requires), guard=guard)


def _dequantize(program: ThreadProgram, spec: Spec, x: Octets, row: Value, column: Value) -> None:
    code, matrix = program.code, batch_number(program.code)
    whole = replace(Weights.of(program, spec.scheme, *program.words("n k")), matrix=matrix)
    weights = whole.from_column(row)
    line = weights.line(code.number(0))
    if x.is_regular:
        words, scales = weights.read(weights.load(weights.place(line, column), OCTET), OCTET)
        parts = [(word, [scale] * (OCTET // len(words))) for word, scale in zip(words, scales, strict=True)]
    else:
        parts = weights.loose(weights.load_loose(line, column))

    def completed(scale: Scale) -> Scale:
        factor = scale.factor / whole.global_scale(row) if "global_scale" in whole.arrays else scale.factor
        return scale._replace(factor=flushed(factor))

    # Flushing also keeps AMD's mixed-precision multiply from rounding straight to f16.
    values = [each for word, scales in parts for each in weights.decoder.weights(word, list(map(completed, scales)))]
    stored = [to_storage(flushed(value), spec.dtype) for value in values]
    if not spec.scheme.order:
        return x.store(stored, row, column)
    order = Octets(code, program.matrix("order", I32, (widen(x.width), 0, 1)), x.width, False)
    for more, (value, place) in enumerate(zip(stored, order.load(row, column), strict=True)):
        pointer = x.matrix.at(code, row, place.apply("arith.minui", x.width - 1))
        code.when(column + more < x.width, partial(code.store, value, pointer, spec.dtype.size))
    return None


def _program(spec: Spec, design: Design, call: FunctionCall, target: Target) -> ThreadProgram:
    written = len(spec.signature.outputs)
    program = ThreadProgram(call, target, design.threads, written, ("matrices", "n", "k"), remedy="threads")
    program.schedule = {"threads": program.threads}
    matrices, n, k = program.words("matrices n k")
    x = Octets(
        program.code,
        program.matrix("x", spec.dtype, (None, None, 1 if design.is_regular else None)),
        k,
        design.is_regular,
    )
    if spec.op == QUANTIZE:
        Quantizer(program, spec.scheme, x, n, matrices, batch_number(program.code)).write()
    else:
        program.for_each_run(n, k, OCTET, partial(_dequantize, program, spec, x), matrices)
    return program


class QuantizeMatrix(Family[Spec, Design]):
    name, ops, keys = QUANTIZE, (QUANTIZE, DEQUANTIZE), Definition.__struct_fields__

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        return Spec.from_entry(op, entry)

    def signature(self, spec: Spec) -> Kernel:
        return spec.signature

    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> list[Design]:
        threads = numbers_for(self.name, target, overrides)[0]["threads"]
        least, most = (1, 1) if target.driver == "cpu" else (target.wave_size, 256)
        if not least <= threads <= most or threads.bit_count() != 1:
            raise SpecError(f"threads = {threads} must be a power of two from {least} to {most} on {target.name}")
        return [Design(is_regular, threads) for is_regular in (True, False)]

    def variants_for(self, spec: Spec, piece: Piece, target: Target, overrides: Overrides) -> tuple[Spec, list[Design]]:
        return spec, [self.variants(spec, target, overrides)[not choose([_stored(spec, True, target)], piece)]]

    def write(self, spec: Spec, variants: Sequence[Design], job: Job) -> list[Unit]:
        stored = [_stored(spec, each.is_regular, job.target) for each in variants]
        programs = [_program(spec, each, own.calls[0], job.target) for each, own in zip(variants, stored, strict=True)]
        return [unit_of(job, stored, programs)]


FAMILY = QuantizeMatrix()
