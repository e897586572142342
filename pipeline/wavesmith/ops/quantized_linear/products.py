"""Write one workgroup's part of a product with weights, by whichever kind of kernel its shape names."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix
from wavesmith.codegen.tiles.promises import loop_promises
from wavesmith.codegen.tiles.tile_program import TileProgram
from wavesmith.codegen.values import Value
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.quantized_linear.cpu import CpuProgram
from wavesmith.ops.quantized_linear.cpu_weights import PlainLines, QuantizedLines
from wavesmith.ops.quantized_linear.feed import DequantizingFeed
from wavesmith.ops.quantized_linear.few_rows.lanes import Lanes
from wavesmith.ops.quantized_linear.few_rows.program import FewRowsProgram
from wavesmith.ops.quantized_linear.shapes import CpuTask, FewRows, Shape, Site, Tiles
from wavesmith.ops.thread_programs import ThreadProgram
from wavesmith.ops.weights.reader import Weights, table_bytes


def describe(program: ThreadProgram, shape: Shape) -> None:
    """Give the program the shape's numbers, and say what its machine code must show."""
    program.resident, program.schedule = shape.resident, shape.numbers()
    program.remedy = "fragments, few_rows or waves" * isinstance(shape, FewRows)
    program.promises.append(partial(_broken_promises, program, shape))


def _broken_promises(program: ThreadProgram, shape: Shape, code: CodeSummary) -> Iterator[str]:
    if not shape.is_loose and not any(load.width >= CHUNK for load in code.loads):
        yield f"it has no {CHUNK}-byte load"
    is_streamed = isinstance(shape, FewRows) and shape.nontemporal
    if program.target.driver == "hip" and is_streamed and not any(load.nontemporal for load in code.loads):
        yield "its loads are not nontemporal"
    if isinstance(shape, Tiles):
        yield from loop_promises(code, shape.tiling, program.code)


def tile_program(program: ThreadProgram, shape: Tiles, site: Site) -> TileProgram:
    code, k = program.code, site.k >> 1 if shape.tiling.product.mx == "mxfp4" else site.k
    return TileProgram(
        code, shape.tiling, site.end_row, site.n, k, code.number(1), start=(site.first_row, site.first_column)
    )


def write_product(
    program: ThreadProgram, shape: Shape, site: Site, weights: Weights | Matrix, x: Matrix, epilogue: Epilogue
) -> None:
    code = program.code
    if isinstance(weights, Matrix):
        if isinstance(shape, Tiles):
            return tile_program(program, shape, site).write(x, weights, epilogue)
        assert isinstance(shape, CpuTask)
        lines = PlainLines(code, weights, site.first_column, site.n, site.k, shape.is_loose)
        return CpuProgram(code, shape, site, lines, x).write(epilogue)
    epilogue, weights = _with_global_scale(epilogue, weights), weights.from_column(site.first_column)
    if isinstance(shape, CpuTask):
        return CpuProgram(code, shape, site, QuantizedLines(weights, shape.is_loose), x).write(epilogue)
    if isinstance(shape, FewRows):
        pairs = program.table("pairs", weights.decoder.pair_table(x.dtype) if shape.table_bytes else None, "i32")
        return FewRowsProgram(Lanes(code, shape, site), weights, pairs, x).write(epilogue)
    tiles = tile_program(program, shape, site)
    if weights.decoder.scales_pairs(weights.scheme, code.target, x.dtype):  # no tile need then wait for a table
        weights = replace(weights, converts_scales=True)
    elif entries := weights.load_tables(tiles.thread, shape.threads):
        weights = weights.in_lds(code.allocate_lds(table_bytes(weights.scheme)), entries)
        code.barrier()
    feed = DequantizingFeed(tiles.share_of(x, is_b=True), weights, shape.tiling.images[1], x.dtype)
    return tiles.write_from([tiles.feed(x, is_b=False), feed], epilogue)


def _with_global_scale(epilogue: Epilogue, weights: Weights) -> Epilogue:
    def merge(sums: Sequence[Value], row: Value, column: Value) -> Value:
        scaled = [total * (1.0 / weights.global_scale(column + i)) for i, total in enumerate(sums)]
        return epilogue.merge(scaled, row, column) if epilogue.merge else scaled[0]

    return replace(epilogue, merge=merge) if "global_scale" in weights.arrays else epilogue
