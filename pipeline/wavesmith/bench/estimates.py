"""Our gfx products in the cycle model, beside Triton's and published figures. Nothing here is timed on an AMD chip."""

import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import wavesmith as ws
from wavesmith.bench import Row, Unavailable
from wavesmith.compiler.iree import find_compiler
from wavesmith.dtypes import DTYPES
from wavesmith.isa.main_loop import find_main_loop
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.sim.timing.estimate import Estimate

CUBES = (4096, 8192)
_CHIPS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
# From ROCm/gfx950-gluon-tutorials: the percent of a well-scheduled f16 loop for which the matrix units are busy.
# With each is the pipeline that suits our loop for that tile.
_PUBLISHED_TILES = {
    (256, 256): (96, 2, "M R | M3 R M3 R L"),
    (256, 128): (83, 3, "M2 R M2 R M L"),
    (128, 128): (69, 4, "M2 R M2 R L"),
    (256, 64): (55, 4, "M R M R L"),
    (128, 64): (47, 4, "M R M R L"),
}
_TILES_ON_A_SIDE, _DEPTH = 16, 8192  # one workgroup for each of gfx950's CUs
_AITER_INSTRUCTIONS = {"bf16": 1.71, "mxfp4": 1.78}


def estimate_linear(target: str, kind: str, m: int, n: int, k: int, **options: Any) -> tuple[float, list[Estimate]]:
    """How long the estimate took, compiling aside, and what it says. `kind` is a type, or mxfp4."""
    dtype, device = DTYPES["u8" if kind == "mxfp4" else kind], ws.SimulatedDevice(target)
    if kind == "mxfp4":
        scale_a, scale_b = (empty_on_host(dtype, (rows, k // 32)) for rows in (m, n))
        options, k = options | {"format": kind, "scale_a": scale_a, "scale_b": scale_b}, k // 2
    factors = [empty_on_host(dtype, (rows, k)) for rows in (m, n)]
    work = partial(ws.linear, *factors, dtype="bf16" if dtype.size == 1 else None, **options)
    work.func.precompile(target, *work.args, **work.keywords)  # type: ignore[attr-defined]
    start = time.perf_counter()
    estimates = device.estimate(partial(work, device=device))
    return time.perf_counter() - start, estimates


def _main_loops() -> Iterator[Row]:
    for kind, theirs in _AITER_INSTRUCTIONS.items():
        _, (ran,) = estimate_linear("gfx950", kind, CUBES[0], CUBES[0], CUBES[0])
        loop = find_main_loop(ran.code.instructions, ran.code.labels)
        assert loop
        ratios = loop.instructions_per_matrix, "AITER", theirs
        yield Row(f"main loop, {kind}", "gfx950 code", *ratios, "instructions an MFMA", ran.kernel)


def _published_tiles() -> Iterator[Row]:
    for (m, n), (published, stages, order) in _PUBLISHED_TILES.items():
        schedule = {"tile_m": m, "tile_n": n, "tile_k": 64, "stages": stages, "order": order}
        _, (estimate,) = estimate_linear(
            "gfx950", "f16", m * _TILES_ON_A_SIDE, n * _TILES_ON_A_SIDE, _DEPTH, schedule=schedule
        )
        work, percent = f"matrix units busy, f16 {m}x{n}x64", 100 * (estimate.loop_efficiency or 0)
        yield Row(work, "gfx950, estimated", percent, unit="%", note=f"published: {published}%")


def _beside_triton() -> Iterator[Row]:
    if not (find_spec("triton") and find_spec("torch")):
        raise Unavailable("the comparison with Triton needs Triton and PyTorch")
    from wavesmith.bench import triton_product

    for target, size in product(_CHIPS, CUBES):
        taken, (ours,) = estimate_linear(target, "bf16", size, size, size)
        theirs, tile = min(triton_product.estimates(target, size))
        note = f"its tile is {tile}; ours took {taken:.1f} s to estimate"
        yield Row(f"linear, bf16 {size}^3", f"{target}, estimated", ours.seconds, "Triton's best", theirs, note=note)


def _estimated() -> Iterator[Row]:
    if not find_compiler():
        raise Unavailable("it needs the compiler")
    yield from _main_loops()
    yield from _published_tiles()
    yield from _beside_triton()


SECTIONS = {"simulator": _estimated}
