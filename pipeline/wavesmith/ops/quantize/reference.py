"""What the kernels must give, bit for bit, in plain NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.ops.quantize import tables
from wavesmith.ops.quantize.codes import SMALLEST_NORMAL
from wavesmith.ops.quantize.nesting import OVERFLOWS
from wavesmith.ops.quantize.spec import FORMATS, MEAN_FAN_IN, NESTED_BLOCK, Format, Spec

Array = NDArray[Any]
_DYNAMIC = tables.levels(FORMATS["int8"])
_FP4_BY_SIZE = np.argsort(tables.levels(FORMATS["fp4"])[:8])


def flushed(x: Array) -> Array:
    return np.where(np.abs(x) < SMALLEST_NORMAL, np.copysign(np.zeros_like(x), x), x)


def _in_rows(x: Array, length: int) -> Array:
    return np.pad(x, (0, -x.size % length)).reshape(-1, length)


def _largest(blocks: Array) -> Array:
    absmax = np.abs(blocks).max(axis=1)
    return np.where(np.isfinite(absmax), absmax, np.nan)


def _scaled(x: Array, absmax: Array) -> Array:
    shrink = np.where(absmax > 2.0**126, np.float32(0.25), np.float32(1))
    return np.asarray(x * shrink * np.where(absmax == 0, 0, 1 / (absmax * shrink)))


def _nearest(scaled: Array, table: Array) -> Array:
    below = np.searchsorted(table[1:-1], scaled)
    middle = (table[below] + table[below + 1]) / np.float32(2)
    is_nearer_above = np.where(below % 2, scaled >= middle, (scaled > middle) & (scaled > table[below]))
    return np.where(np.isnan(scaled), 0, below + is_nearer_above)


def _codes(scaled: Array, form: Format, table: Array | None) -> Array:
    if form.name == "int8":
        return _nearest(flushed(scaled), tables.levels(form) if table is None else table)
    if form.name == "nf4":
        return np.where(np.isnan(scaled), 0, np.searchsorted(tables.boundaries(form), scaled))
    if form.name == "fp4":
        rank = np.searchsorted(tables.boundaries(form), np.abs(np.nan_to_num(scaled)))
        return np.asarray(_FP4_BY_SIZE[rank] + 8 * (flushed(scaled) < 0))
    limit, element = np.float32(tables.largest_element(form)), tables.element_type(form)
    codes = np.clip(scaled if form.is_microscaled else scaled * limit, -limit, limit).astype(element).view(np.uint8)
    return np.where(np.isnan(scaled), 0 if form.is_microscaled else 0x80 if "fnuz" in form.fp8 else 0x7F, codes)


def _mean(scales: Array) -> Array:
    while True:
        count = max(1, -(-scales.size // MEAN_FAN_IN))
        sums = sum(_in_rows(np.where(np.isfinite(scales), scales, 0).astype(np.float64), count), np.zeros(count))
        scales = flushed(sums * count / max(scales.size, 1)).astype(np.float32)
        if count == 1:
            return scales.reshape(())


def _read_nested(codes: Array, outer: Array, offset: Array) -> Array:
    return flushed(flushed(_DYNAMIC[codes] * flushed(outer)) + flushed(offset))


def _nested(scales: Array) -> dict[str, Array]:
    offset = _mean(scales)
    blocks = np.pad(scales, (0, -scales.size % NESTED_BLOCK), constant_values=offset).reshape(-1, NESTED_BLOCK)
    outer, least = _largest(flushed(blocks - offset))[:, None], blocks.min(axis=1, keepdims=True)

    def nearest(values: Array, outer: Array) -> Array:
        return _nearest(flushed(_scaled(flushed(values - offset), outer)), _DYNAMIC)

    # A block's range widens until a level falls on its least scale, if that one is off by more than its own size.
    gap, codes = flushed(least - offset), nearest(least, outer)
    found = _read_nested(codes, outer, offset)
    wider = np.abs(gap / _DYNAMIC[np.where(gap < 0, codes + 1, codes - 1)])
    helps = ((found < 0) | (found > 2 * least)) & (wider > outer) & np.isfinite(wider)
    outer = np.where(helps, np.nextafter(wider, np.float32(0)), outer)

    codes = nearest(blocks, outer)
    found = _read_nested(codes, outer, offset)
    greatest = blocks.max(axis=1, keepdims=True)
    overflows = np.any([(greatest < limit) & (found >= limit) for limit in (np.inf, *OVERFLOWS)], axis=0)
    codes = (codes + (found < 0) - overflows).clip(0).astype(np.uint8)
    return {"absmax": codes.ravel()[: scales.size], "nested_absmax": outer.ravel(), "nested_offset": offset}


@np.errstate(all="ignore")
def quantize(x: Array, spec: Spec, table: Array | None = None) -> dict[str, Array]:
    form = spec.format
    blocks = flushed(_in_rows(x.astype(np.float32).ravel(), spec.block_size))
    if form.is_microscaled:
        largest = np.abs(blocks).max(axis=1)
        headroom = np.frexp(tables.largest_element(form))[1]
        exponent = np.where(largest > 0, np.maximum(np.frexp(largest)[1] - headroom, -127), -127)
        absmax = np.where(np.isfinite(largest), exponent + 127, 0xFF).astype(np.uint8)
        scaled = np.where(np.isfinite(largest)[:, None], np.ldexp(blocks, -exponent[:, None]), np.nan)
    else:
        absmax = np.where(np.isnan(blocks), 0, np.abs(blocks)).max(axis=1) if form.fp8 else _largest(blocks)
        scaled = _scaled(blocks, absmax[:, None])
    codes: Array = _codes(scaled.ravel(), form, table).astype(np.uint8)
    if form.bits == 4:
        first, second = codes[::2], codes[1::2]
        codes = first | second << 4 if form.is_microscaled else first << 4 | second
    _, shape = spec.parts(x.size)["data"]
    parts = {"data": codes[: shape[0]].reshape(shape), "absmax": absmax}
    return parts | _nested(absmax) if spec.nested else parts


def unpack(data: Array, form: Format) -> Array:
    """A code for each value, and one more after an odd number of 4-bit ones."""
    if form.bits == 8:
        return data.ravel()
    nibbles = [data.ravel() >> 4, data.ravel() & 15]
    return np.stack(nibbles[::-1] if form.is_microscaled else nibbles, axis=1).ravel()


@np.errstate(all="ignore")
def dequantize(parts: Mapping[str, Array], count: int, spec: Spec) -> Array:
    form, scales = spec.format, parts["absmax"].ravel()
    if spec.nested:
        outer = parts["nested_absmax"].repeat(NESTED_BLOCK)[: scales.size]
        scales = _read_nested(scales, outer, parts["nested_offset"])
    if form.is_microscaled:
        scales = np.where(scales == 0xFF, np.nan, np.ldexp(np.float32(1), scales.astype(np.int32) - 127))
    else:
        scales = flushed(scales)
    levels = parts.get("table", tables.levels(form))[unpack(parts["data"], form)[:count]]
    return flushed(levels * scales.repeat(spec.block_size)[:count]).astype(spec.dtype.numpy)
