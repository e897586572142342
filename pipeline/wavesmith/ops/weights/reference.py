"""What the kernels must give, in plain NumPy. It checks kernels; it never stands in for one."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from wavesmith.dtypes import DTYPES, F32, DType
from wavesmith.ops.quantize import reference as flat
from wavesmith.ops.quantize.reference import Array, flushed
from wavesmith.ops.weights.nibbles import packed, unpacked
from wavesmith.ops.weights.quantizer import LARGEST
from wavesmith.ops.weights.schemes import MIDDLE_CODE, Scheme

_E4M3 = DTYPES["f8e4m3fn"]


def _spread(blocks: Array, shape: Sequence[int], scheme: Scheme) -> Array:
    """From one for each block to one for each value."""
    *_, n, k = shape
    return blocks.repeat(scheme.block_rows, -2)[..., :n, :].repeat(scheme.block_size or k, -1)[..., :k]


@np.errstate(all="ignore")
def dequantize(parts: Mapping[str, Array], shape: Sequence[int], scheme: Scheme, dtype: DType = F32) -> Array:
    if not scheme.is_matrix:
        return flat.dequantize(parts, math.prod(shape), scheme.flat(dtype)).reshape(shape)
    parts = {name: parts[name].reshape(sizes) for name, (_, sizes) in scheme.parts(shape).items()}
    levels, scales = scheme.levels[unpacked(parts["data"]) if scheme.bits == 4 else parts["data"]], parts["absmax"]
    if scheme.format == "nvfp4":
        scales = scales.view(_E4M3.numpy).astype(np.float32) / parts["global_scale"][..., None]
    if scheme.zeros:
        levels -= _spread(unpacked(parts["zeros"])[: scales.size].reshape(scales.shape), shape, scheme)
    elif scheme.format == "int4":
        levels -= MIDDLE_CODE
    values = flushed(levels * _spread(flushed(scales.astype(np.float32)), shape, scheme)).astype(dtype.numpy)
    return np.take_along_axis(values, parts["order"].argsort()[..., None, :], -1) if scheme.order else values


@np.errstate(all="ignore")
def quantize(x: Array, scheme: Scheme, fp8: DType = _E4M3) -> dict[str, Array]:
    """For int4 and fp8_block."""
    (*stack, n, k), x, limit = x.shape, x.astype(np.float32), LARGEST["int4" if scheme.bits == 4 else fp8.name]
    (rows, columns), height, width = scheme.parts(x.shape)["absmax"][1][-2:], scheme.block_rows, scheme.block_size or k
    padded = np.pad(np.abs(x), [*[(0, 0)] * len(stack), (0, rows * height - n), (0, columns * width - k)])
    largest = padded.reshape(*stack, rows, height, columns, width).max(axis=(-3, -1), initial=0)
    stored = np.where(np.isfinite(largest), flushed(largest / np.float32(limit)), np.nan).astype(
        scheme.scale_type.numpy
    )
    scales = _spread(stored.astype(np.float32), x.shape, scheme)
    scaled = np.where(scales > 0, flushed(x) * (1 / scales), 0).clip(-limit, 7 if scheme.bits == 4 else limit)
    if scheme.bits == 4:
        return {"data": packed((np.rint(scaled) + MIDDLE_CODE).astype(np.uint8)), "absmax": stored}
    return {"data": scaled.astype(fp8.numpy).view(np.uint8), "absmax": stored}
