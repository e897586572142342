"""How fast the simulator itself is. These are times on this CPU; they say nothing about a GPU."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np

import wavesmith as ws
from wavesmith.bench import Row, Unavailable
from wavesmith.bench.timing import wall_times
from wavesmith.compiler.iree import find_compiler
from wavesmith.ops.checking import Mismatch


def _simulate() -> Iterator[Row]:
    if not find_compiler():
        raise Unavailable("it needs the compiler")
    a, b, out = np.random.default_rng(0).standard_normal((3, 10 * 2**20), np.float32)
    adds = [partial(ws.add, a[:n], b[:n], out=out[:n], device="sim:gfx942") for n in (2**20, 10 * 2**20)]
    small, large = wall_times(adds, rounds=7)
    tracemalloc.start()
    adds[1]()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    if not np.array_equal(out, a + b):
        raise Mismatch("the simulated add gave a wrong result")
    yield Row("simulate an f32 add of 2^20 elements on gfx942", "CPU", small)
    yield Row(
        "the same, ten times the size", "CPU", large, note=f"{large / small:.1f}x the time, {peak / 1e6:.0f} MB at most"
    )


SECTIONS = {"cpu": _simulate}
