"""How long a new process waits: for the import, for a compile, and for a kernel from the disk cache."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from wavesmith.bench import Row, Unavailable
from wavesmith.compiler.iree import find_compiler

_PROGRAM = """
from time import perf_counter
start = perf_counter()
import wavesmith, numpy
imported = perf_counter()
x = numpy.ones(1000, "float32")
assert wavesmith.elementwise("a * x + y")(2.0, x, x)[-1] == 3
print(imported - start, perf_counter() - imported)
"""


def _time_process(cache: str) -> list[float]:
    environment = {**os.environ, "WAVESMITH_CACHE": cache}
    printed = subprocess.check_output([sys.executable, "-c", _PROGRAM], env=environment, timeout=300)
    return [float(word) for word in printed.split()]


def _startup() -> Iterator[Row]:
    if not find_compiler():
        raise Unavailable("it needs the compiler")
    rounds = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([*_time_process(cache), _time_process(cache)[1]])
    works = ("import wavesmith", "a new kernel's first call", "the same, from the disk cache")
    for work, times in zip(works, zip(*rounds, strict=True), strict=True):
        yield Row(work, "CPU", statistics.median(times))


SECTIONS = {"cpu": _startup}
