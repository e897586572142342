"""Flash attention as Triton's users write it, and the tiles among which they let its autotuner choose."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from wavesmith.targets import find_target
from wavesmith.triton import simulate

# Rows, keys, warps and stages, by wave size.
_TILES = {
    64: ((256, 64, 8, 2), (128, 64, 4, 2), (128, 32, 4, 2), (128, 64, 4, 1)),
    32: ((128, 64, 8, 1), (128, 32, 8, 2), (64, 32, 4, 1), (128, 32, 4, 1)),
}
_MOST_SUMS = 64  # for a lane; with more, it spills


@triton.jit  # type: ignore[untyped-decorator]
def _visit(  # type: ignore[no-untyped-def]
    queries, k, v, top, total, sums, rows, start, end, to_bits, KEYS: tl.constexpr, IS_EDGE: tl.constexpr
):
    size: tl.constexpr = queries.shape[1]
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        scores = tl.dot(queries, tl.load(k + keys * size + tl.arange(0, size)[:, None]))
        if IS_EDGE:
            scores = tl.where(keys <= rows[:, None], scores, -float("inf"))
        moved = tl.maximum(top, tl.max(scores, 1) * to_bits)
        weights, kept = tl.exp2(scores * to_bits - moved[:, None]), tl.exp2(top - moved)
        values = tl.load(v + keys[:, None] * size + tl.arange(0, size))
        sums = tl.dot(weights.to(values.dtype), values, sums * kept[:, None])
        top, total = moved, total * kept + tl.sum(weights, 1)
    return top, total, sums


@triton.jit  # type: ignore[untyped-decorator]
def _attention(  # type: ignore[no-untyped-def]
    q,
    k,
    v,
    out,
    length,
    group,
    to_bits,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
):
    """It takes only whole tiles of dense arrays, so it pays for no other masks."""
    head, first = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    rows, shared = first + tl.arange(0, ROWS), head // group * length * SIZE
    places = (head * length + rows[:, None]) * SIZE + tl.arange(0, SIZE)
    queries, k, v = tl.load(q + places), k + shared, v + shared
    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    sums, end = tl.zeros((ROWS, SIZE), tl.float32), first if CAUSAL else length
    top, total, sums = _visit(queries, k, v, top, total, sums, rows, 0, end, to_bits, KEYS, False)
    if CAUSAL:
        top, total, sums = _visit(queries, k, v, top, total, sums, rows, first, first + ROWS, to_bits, KEYS, True)
    tl.store(out + places, sums / total[:, None])


def launch(q: Any, k: Any, v: Any, out: Any, causal: bool, rows: int, keys: int, **options: Any) -> None:
    batches, heads, length, size = q.shape
    numbers = length, heads // k.shape[1], 1 / math.sqrt(size) / math.log(2), size, rows, keys, causal
    _attention[length // rows, batches * heads](q, k, v, out, *numbers, **options)


def estimates(target: str, shapes: list[tuple[int, ...]], causal: bool) -> Iterator[tuple[float, str]]:
    """Seconds in bf16 with each tile that fits the chip. `shapes` are those of q, k and v."""
    q, k, v, out = (torch.zeros(shape, dtype=torch.bfloat16) for shape in (*shapes, shapes[0]))
    wave = find_target(target).wave_size
    for rows, keys, warps, stages in (
        tile for tile in _TILES[wave] if tile[0] * v.shape[3] <= _MOST_SUMS * tile[2] * wave
    ):
        work = partial(launch, q, k, v, out, causal, rows, keys, num_warps=warps, num_stages=stages)
        with simulate(target) as device, suppress(triton.OutOfResources):
            yield device.estimate(work)[0].seconds, f"{rows}x{keys}, {warps} warps, {stages} stages"
