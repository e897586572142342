"""Linear layers with NF4 weights, beside bitsandbytes and beside the same layers in plain floats."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import wavesmith as ws
from wavesmith.bench import Row, Unavailable
from wavesmith.bench.timing import cold_times, copies_of, gpu_torch, require, skip, wall_times
from wavesmith.dtypes import BF16
from wavesmith.ops.quantize import tables
from wavesmith.ops.quantize.spec import FORMATS, Spec
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.targets import Target

# (N, K, nested): the counts of rows. The nested ones are Llama 8B's layers as bitsandbytes stores them.
_GPU_CASES = {
    (14336, 4096, False): (1, 4, 16, 32, 128, 2048),
    **{(n, k, True): (1, 8) for n, k in ((14336, 4096), (4096, 14336), (4096, 4096), (1024, 4096))},
}
_CPU_CASES = {(1536, 576, True): (1, 64), (4096, 4096, True): (1, 64)}


def _zeros(n: int, k: int, nested: bool) -> ws.Quantized:
    parts = Spec.of("quantize", "nf4", BF16, 64, nested, False).parts(n * k)
    return ws.Quantized("nf4", 64, (n, k), "bf16", **{name: empty_on_host(*kind) for name, kind in parts.items()})


def precompile(target: Target) -> None:
    for n, k, nested in _GPU_CASES:
        q, x = _zeros(n, k, nested), empty_on_host(BF16, (1, k))
        ws.quantize.precompile(target.name, x, "nf4", 64, nested=nested)
        ws.dequantize.precompile(target.name, q)
        ws.linear.precompile(target.name, x, q)


def _their_linear(torch: Any, device: str) -> Callable[[Any, ws.Quantized], Any] | None:
    """The op behind bitsandbytes' Linear4bit, on the same arrays."""
    if not importlib.util.find_spec("bitsandbytes"):
        skip("the rows beside bitsandbytes", "it is not installed")
        return None
    from wavesmith import bitsandbytes

    importlib.import_module("bitsandbytes")
    bitsandbytes.disable()
    gemm, levels = torch.ops.bitsandbytes.gemm_4bit.default, torch.tensor(tables.levels(FORMATS["int8"]), device=device)

    def linear(x: Any, q: ws.Quantized) -> Any:
        if not q.nested:
            return gemm(x, q.data, q.shape, q.absmax, q.block_size, q.format)
        return gemm(
            x, q.data, q.shape, q.nested_absmax, q.block_size, q.format, None, q.absmax, levels, q.nested_offset
        )

    return linear


def _check(x: Any, q: ws.Quantized, plain: Any, work: str) -> None:
    expected = x.float() @ plain.float().T
    require((ws.linear(x, q).float() - expected).norm() < 0.01 * expected.norm(), work)


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    where, theirs = torch.cuda.get_device_name(), _their_linear(torch, "cuda")
    random, library = (
        partial(torch.randn, device="cuda", dtype=torch.bfloat16),
        "hipBLAS" if torch.version.hip else "cuBLAS",
    )
    for (n, k, nested), counts in _GPU_CASES.items():
        q = ws.quantize(random(n, k), "nf4", 64, nested=nested)
        plain = ws.dequantize(q)
        copies = [ws.Quantized.unchecked(q.layout, q.shape, q.dtype, each) for each in copies_of([*q.arrays.values()])]
        rivals = {
            "": (ws.linear, copies),
            f"{library} in bf16": (torch.nn.functional.linear, [each for (each,) in copies_of([plain])]),
        }
        rivals |= {"bitsandbytes": (theirs, copies)} if theirs else {}
        for m in counts:
            x, work = random(m, k), f"{'nested ' * nested}nf4 {n}x{k}, bf16, {m} row{'s' * (m > 1)}"
            _check(x, q, plain, work)
            ours, *others = cold_times([(partial(linear, x), weights) for linear, weights in rivals.values()])
            moved = sum(array.nbytes for array in q.arrays.values())
            note = f"{moved / ours / 1e12:.2f} TB/s" if m <= 16 else f"{2 * m * n * k / ours / 1e12:.0f} TFLOP/s"
            yield from (
                Row(work, where, ours, name, time, note=note) for name, time in zip([*rivals][1:], others, strict=True)
            )
    if theirs:
        calls = [partial(each, x[:1], q) for each in (ws.linear, theirs)]
        ours, time = wall_times(calls, calls=500, rounds=5, wait=torch.cuda.synchronize)
        yield Row(f"a call from Python, nested nf4 {n}x{k}", where, ours, "bitsandbytes", time)


def _timed_on_cpu() -> Iterator[Row]:
    if not importlib.util.find_spec("torch"):
        raise Unavailable("it needs PyTorch")
    torch = importlib.import_module("torch")
    theirs = _their_linear(torch, "cpu")
    for (n, k, nested), counts in _CPU_CASES.items():
        q = ws.quantize(torch.randn(n, k), "nf4", 64, nested=nested)
        plain = ws.dequantize(q)
        for m in counts:
            x, work = torch.randn(m, k), f"nested nf4 {n}x{k}, f32, {m} row{'s' * (m > 1)}"
            _check(x, q, plain, work)
            rivals = {"PyTorch in f32": partial(torch.nn.functional.linear, x, plain)}
            rivals |= {"bitsandbytes": partial(theirs, x, q)} if theirs else {}
            # One at a time: each library's idle threads spin for a while, and would slow the next.
            ours, *others = (wall_times([each], rounds=9)[0] for each in (partial(ws.linear, x, q), *rivals.values()))
            yield from (Row(work, "CPU", ours, name, time) for name, time in zip(rivals, others, strict=True))


def _counted() -> Iterator[Row]:
    """Every workgroup does the same, so the first gives the figure for all."""
    n, k = 14336, 4096
    q, x = _zeros(n, k, False), np.ones((16, k), BF16.numpy)
    for array in q.arrays.values():
        array[...] = np.random.default_rng(0).integers(256, size=array.shape, dtype=np.uint8)
    for chip in ("gfx942", "gfx950", "gfx1100", "gfx1201"):
        device = ws.SimulatedDevice(chip, workgroups=(0,))
        for m in (1, 16):
            out = ws.linear(x[:m], q, out=np.full((m, n), np.nan, np.float32), device=device)
            columns, counters = int(np.isfinite(out[0]).sum()), device.launches[0][1]
            first = replace(
                q, shape=(columns, k), data=q.data[: columns * k // 2], absmax=q.absmax[: columns * k // 64]
            )
            sums = ws.dequantize(first, dtype="f32").sum(axis=1)
            work = f"nf4 {n}x{k}, bf16, {m} row{'s' * (m > 1)}"
            require(np.linalg.norm(out[0, :columns] - sums) < 0.01 * np.linalg.norm(sums), work)
            lanes = (counters.total_instructions - counters.instructions["wait"]) * device.target.wave_size
            yield Row(work, device.name, lanes / (columns * k), unit="lane instructions a weight")


def _on_cpu() -> Iterator[Row]:
    yield from _counted()
    yield from _timed_on_cpu()


SECTIONS = {"gpu": _on_gpu, "cpu": _on_cpu}
