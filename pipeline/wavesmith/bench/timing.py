"""Time rivals fairly: warmed up, taking turns, and by the median."""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from wavesmith.bench import Unavailable
from wavesmith.ops.checking import Mismatch

Work = Callable[[], object]
_UNCACHED_BYTES = 2**29  # twice the largest GPU cache


def require(agrees: Any, work: str) -> None:
    if not agrees:
        raise Mismatch(f"{work} gave a wrong result, so it was not timed")


def skip(what: str, reason: object) -> None:
    """For part of a section. To skip the rest of one, raise Unavailable."""
    print(f"  skipped {what}: {reason}", file=sys.stderr)


def any_torch() -> Any:
    if not importlib.util.find_spec("torch"):
        raise Unavailable("it needs PyTorch")
    return importlib.import_module("torch")


def gpu_torch() -> Any:
    torch = any_torch()
    if not torch.cuda.is_available():
        raise Unavailable("PyTorch finds no GPU; an AMD GPU needs PyTorch's ROCm build")
    return torch


def _take_turns(rivals: Sequence[Work], measure: Callable[[Work], float], rounds: int) -> list[float]:
    for work in rivals:
        measure(work)
    times = [[measure(work) for work in rivals] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def wall_times(rivals: Sequence[Work], calls: int = 1, rounds: int = 15, wait: Work = lambda: None) -> list[float]:
    """Seconds a call, on the host's clock."""

    def measure(work: Work) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    return _take_turns(rivals, measure, rounds)


def gpu_times(rivals: Sequence[Work], calls: int = 20, rounds: int = 15) -> list[float]:
    """Seconds a call, between two events on PyTorch's current stream."""
    cuda = gpu_torch().cuda

    def measure(work: Work) -> float:
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        work()  # keeps the GPU busy while the first timed call is queued
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / calls

    return _take_turns(rivals, measure, rounds)


def graph_times(rivals: Sequence[Work], calls: int = 10) -> list[float]:
    """Seconds a call in a GPU graph of several, so that the host's time does not count."""
    cuda = gpu_torch().cuda

    def captured(work: Work) -> Work:
        work()
        with cuda.graph(graph := cuda.CUDAGraph()):
            for _ in range(calls):
                work()
        return graph.replay  # type: ignore[no-any-return]

    return [each / calls for each in gpu_times(list(map(captured, rivals)), calls=3, rounds=9)]


def copies_of(arrays: Sequence[Any]) -> list[list[Any]]:
    """Enough that a GPU's cache holds none by the time that its turn comes again."""
    count = -(-_UNCACHED_BYTES // sum(each.nbytes for each in arrays))
    return [[each.clone() for each in arrays] for _ in range(count)]


def cold_times(rivals: Sequence[tuple[Callable[[Any], object], Sequence[Any]]]) -> list[float]:
    """Seconds a call, in a GPU graph that calls a function on each of its arguments in turn."""
    graphs = graph_times([partial(lambda work, own: [work(each) for each in own], *rival) for rival in rivals], calls=1)
    return [time / len(own) for time, (_, own) in zip(graphs, rivals, strict=True)]


def copy_bandwidth() -> float:
    """Bytes read and written each second."""
    source, destination = (gpu_torch().empty(_UNCACHED_BYTES // 4, device="cuda") for _ in range(2))
    return 2 * _UNCACHED_BYTES / gpu_times([partial(destination.copy_, source)])[0]
