"""Exported programs under our schedules, beside the same programs under stock IREE, and PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from wavesmith.bench import Row
from wavesmith.bench.timing import gpu_times, gpu_torch, require, wall_times
from wavesmith.codegen.templates import render
from wavesmith.compiler import iree
from wavesmith.compiler.build import Source
from wavesmith.jit import cache
from wavesmith.ops.program.family import FAMILY, SCHEDULED, STOCK
from wavesmith.runtime.devices import find_device
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import NO_OVERRIDES
from wavesmith.targets import Target

# The function, what it is, its arguments' shapes, and the same in PyTorch.
_CASES: list[tuple[str, str, list[tuple[int, ...]], Callable[..., Any]]] = [
    ("bias_relu", "relu(x + bias), 49152x1536", [(49152, 1536), (1536,)], lambda x, bias: (x + bias).relu()),
    ("halves", "a row's two halves multiplied, 49152x3072", [(49152, 3072)], lambda x: x[:, :1536] * x[:, 1536:]),
    ("transpose_add", "x.T + y, 8192x8192", [(8192, 8192)] * 2, lambda x, y: y + x.T),
    (
        "mlp",
        "MLP 1536-3072-1536, 2048 tokens",
        [(2048, 1536), (3072, 1536), (1536, 3072)],
        lambda x, a, b: (x @ a.T).relu() @ b.T,
    ),
]


def _layers(target: Target, scheduled: bool) -> Kernels:
    source = Source("the benchmark's layers", render("program/benchmark.mlir").encode())
    build = partial(
        FAMILY.build, "layers", source, target, NO_OVERRIDES, iree.Options(), [SCHEDULED if scheduled else STOCK]
    )
    return Kernels(cache.obtain(cache.path_for(target, source, scheduled), build, source.label))


def precompile(target: Target) -> None:
    for scheduled in (True, False):
        _layers(target, scheduled)


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    where, target = torch.cuda.get_device_name(), find_device(torch.device("cuda")).target
    compiled = [_layers(target, scheduled) for scheduled in (True, False)]
    for name, what, shapes, eager in _CASES:
        work, arrays = f"exported {what}, bf16", [torch.randn(shape, device="cuda").bfloat16() for shape in shapes]
        rivals = [partial(function, *arrays) for function in (*(each[f"layers.{name}"] for each in compiled), eager)]
        wanted = rivals[2]().float()
        for rival in rivals[:2]:
            require((rival().float() - wanted).norm() <= 0.01 * wanted.norm(), work)
        ours, stock, theirs = gpu_times(rivals, calls=5, rounds=9)
        yield Row(work, where, ours, "stock IREE", stock)
        yield Row(work, where, ours, "PyTorch eager", theirs)
    small = [torch.ones(shape, device="cuda").bfloat16() for shape in ((1, 1536), (1536,))]
    (call,) = wall_times([partial(compiled[0]["layers.bias_relu"], *small)], 200, wait=torch.cuda.synchronize)
    yield Row("a call of an exported program of one dispatch", where, call)


SECTIONS = {"gpu": _on_gpu}
