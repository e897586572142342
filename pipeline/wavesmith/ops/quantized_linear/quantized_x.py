"""A product on the chip's 8 or 4-bit matrix instruction, for checkpoints that quantize activations too."""

from collections.abc import Sequence
from dataclasses import replace

from wavesmith.codegen.emitter import divide, divide_up, smaller, widen, words
from wavesmith.codegen.tiles.feeds import DenseFeed, Feed
from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix
from wavesmith.codegen.values import Value
from wavesmith.dtypes import F32, U8
from wavesmith.ops.quantized_linear.products import tile_program
from wavesmith.ops.quantized_linear.shapes import Site, Tiles
from wavesmith.ops.thread_programs import ThreadProgram
from wavesmith.ops.weights.reader import Weights
from wavesmith.ops.weights.schemes import Scheme

_LOW_BITS, _SIGNS = 0x7F7F7F7F, 0x80808080


def scheme_of_x(weights: Scheme) -> Scheme:
    """A scale for each token, or for each block of a token that the weights have one for."""
    if weights.form.is_microscaled:
        return weights
    return Scheme(format=weights.format, block_size=weights.block_size, block_rows=1, scale_dtype=F32.name)


class _FnuzFeed(DenseFeed):
    """Read as FNUZ, an OCP code is worth half. But OCP's -0 would be NaN, and its NaN a number."""

    def place(self, transfer: int, fetched: list[Value], stage: Value) -> None:
        code = self.share.code

        def mended(word: Value) -> Value:
            magnitudes = word & _LOW_BITS
            nans = (magnitudes + 0x01010101) & _SIGNS
            is_not_zero = (magnitudes + _LOW_BITS) | _LOW_BITS
            return ((word & is_not_zero) | nans) ^ (nans - nans.apply("arith.shrui", 7))

        (chunk,) = fetched
        assert chunk.type == words(CHUNK)
        super().place(transfer, [code.vector(list(map(mended, code.elements(chunk))))], stage)


def write_narrow_product(
    program: ThreadProgram, shape: Tiles, site: Site, weights: Weights, epilogue: Epilogue
) -> None:
    """The program has `x_data` and `x_absmax`, as the quantizer wrote them."""
    code, scheme, tiles, product = (
        program.code,
        weights.scheme,
        tile_program(program, shape, site),
        shape.tiling.product,
    )
    blocks = divide_up(site.k, scheme.block_size) if scheme.block_size else code.number(1)
    x = program.matrix("x_data", product.a.dtype, (widen(site.end_row) * widen(tiles.k), tiles.k, 1))
    x_scales = program.matrix(
        "x_absmax", scheme_of_x(scheme).scale_type, (widen(site.end_row) * widen(blocks), blocks, 1)
    )
    codes = Matrix(weights.arrays["data"], product.b.dtype, widen(tiles.k), 1)
    if product.mx:
        return tiles.write(x, codes, epilogue, [x_scales, Matrix(weights.arrays["absmax"], U8, widen(blocks), 1)])

    is_fnuz, weights = program.target.fp8 == "fnuz", weights.from_column(site.first_column)
    feeds: list[Feed] = [tiles.feed(x, False), tiles.feed(codes, True, _FnuzFeed if is_fnuz else DenseFeed)]

    def scale(row: Value, column: Value, k: Value) -> Value:
        (own,) = weights.scales(weights.load_scales(weights.place(weights.line(column - site.first_column), k)))
        block = divide(k, scheme.block_size)[0] if scheme.block_size else 0
        return (
            own.factor
            * (1.0 + is_fnuz)
            * code.load_constant(x_scales.at(code, smaller(row, site.end_row - 1), block), "f32", 4)
        )

    def merge(sums: Sequence[Value], row: Value, column: Value) -> Value:
        return sums[0] * scale(row, column, code.number(0))

    if scheme.block_size:
        return tiles.write_from(
            feeds, epilogue, lambda slab, row: scale(row, site.first_column, slab * scheme.block_size)
        )
    return tiles.write_from(feeds, replace(epilogue, merge=merge))
