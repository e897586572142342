"""A linear layer as Triton's users write it, and the tiles among which they let its autotuner choose."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
import triton
import triton.language as tl

from wavesmith.triton import simulate

_TILES = ((256, 256), (256, 128), (128, 256), (128, 128), (128, 64))
_DEPTHS, _WARPS = (32, 64), (4, 8)
_BAND = 4  # rows of tiles that neighbouring workgroups walk together


@triton.jit  # type: ignore[untyped-decorator]
def _linear(  # type: ignore[no-untyped-def]
    x, w, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr
):
    """It takes only whole tiles, so it pays for no masks."""
    band, within = tl.program_id(0) // (n // COLUMNS * BAND), tl.program_id(0) % (n // COLUMNS * BAND)
    rows = (band * BAND + within % BAND) * ROWS + tl.arange(0, ROWS)
    columns = within // BAND * COLUMNS + tl.arange(0, COLUMNS)
    left, right = x + rows[:, None] * k + tl.arange(0, DEPTH), w + columns * k + tl.arange(0, DEPTH)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(k // DEPTH):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += DEPTH
        right += DEPTH
    tl.store(out + rows[:, None] * n + columns, total)


def estimates(target: str, size: int) -> Iterator[tuple[float, str]]:
    """Seconds for a bf16 cube with each tile that fits the chip."""
    arrays = [torch.zeros(size, size, dtype=torch.bfloat16) for _ in range(3)]
    options: dict[str, Any] = {"num_stages": 2, "matrix_instr_nonkdim": 16}
    for (rows, columns), depth, warps in product(_TILES, _DEPTHS, _WARPS):
        kernel = _linear[(size // rows * (size // columns),)]
        launch = partial(kernel, *arrays, size, size, size, rows, columns, depth, _BAND, num_warps=warps, **options)
        with simulate(target) as device, suppress(triton.OutOfResources):
            yield device.estimate(launch)[0].seconds, f"{rows}x{columns}x{depth}, {warps} warps"
