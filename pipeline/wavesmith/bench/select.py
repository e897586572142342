"""The select family beside CUB, PyTorch and NumPy, and what a ticket costs."""

import ctypes
import itertools
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import wavesmith as ws
from wavesmith.bench import Row, Unavailable
from wavesmith.bench.timing import Work, gpu_times, gpu_torch, require, skip, wall_times
from wavesmith.dtypes import DTYPES, F32, DType
from wavesmith.errors import DeviceError
from wavesmith.ops.select.schedule import TILE_ORDERS
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.targets import Target

_ITEMS = 2**27
_TYPES = [DTYPES[name] for name in ("i8", "f32", "i64")]
_SHARES = (0.01, 0.5, 0.99)
_ORDERS = [{"tile_order": order} for order in TILE_ORDERS]
# (function, arguments, options). CUB's partition has the joined layout, so ours is given that too.
_OPS: dict[str, tuple[Any, tuple[str, ...], dict[str, Any]]] = {
    "select": (ws.select, ("x > 0",), {}),
    "partition": (ws.partition, ("x > 0",), {"layout": "joined"}),
    "unique": (ws.unique_consecutive, (), {}),
}


def precompile(target: Target) -> None:
    for dtype in _TYPES:
        x = empty_on_host(dtype, (1024,))
        for function, arguments, options in _OPS.values():
            function.precompile(target.name, x, *arguments, **options)
        for schedule in _ORDERS:
            ws.select.precompile(target.name, x, "x > 0", schedule=schedule)
    ws.cumsum.precompile(target.name, empty_on_host(F32, (1024,)))


def _build_cub(torch: Any) -> ctypes.CDLL:
    nvcc = shutil.which("nvcc")
    if torch.version.hip or not nvcc:
        raise Unavailable("CUB needs an NVIDIA GPU and nvcc")
    architecture = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
    with tempfile.TemporaryDirectory(prefix="wavesmith-") as folder:
        source, library = str(Path(__file__).with_name("select_cub.cu")), str(Path(folder, "cub.so"))
        command = [nvcc, "-O3", "-std=c++17", architecture, "-shared", "-Xcompiler=-fPIC", source, "-o", library]
        built = subprocess.run(command, capture_output=True, text=True, timeout=600)
        if built.returncode:
            raise Unavailable(f"nvcc could not build CUB: {built.stderr.strip()[:200]}")
        return ctypes.CDLL(library)


def _cub_call(torch: Any, function: Any, x: Any, out: Any, count: Any) -> Work:
    pointers = [ctypes.c_void_p(array.data_ptr()) for array in (x, out, count)]
    stream, needed = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_size_t()

    def call(scratch: Any) -> None:
        address = ctypes.c_void_p(None if scratch is None else scratch.data_ptr())
        if status := function(address, ctypes.byref(needed), *pointers, len(x), stream):
            raise DeviceError(f"CUB failed with CUDA error {status}")

    call(None)
    return partial(call, torch.empty(needed.value, dtype=torch.uint8, device="cuda"))


def _sample(torch: Any, op: str, dtype: DType, share: float) -> Any:
    """Items of which `op` keeps about this share, at random."""
    is_kept = torch.rand(_ITEMS, device="cuda") < share
    sizes = torch.randint(1, 100, (_ITEMS,), device="cuda", dtype=torch.int8)
    values = is_kept.cumsum(0) % 101 if op == "unique" else torch.where(is_kept, sizes, -sizes)
    return values.to(getattr(torch, dtype.long_name))


def _beside_cub(torch: Any, where: str) -> Iterator[Row]:
    cub, ratios = _build_cub(torch), []
    for (op, (function, arguments, options)), dtype, share in itertools.product(_OPS.items(), _TYPES, _SHARES):
        work, x = f"{op}, {dtype}, 2^27 items, {share:.0%} kept", _sample(torch, op, dtype, share)
        outs, counts = torch.zeros((2, _ITEMS), dtype=x.dtype, device="cuda"), torch.zeros(2).long().cuda()
        rivals: list[Work] = [
            partial(function, x, *arguments, **options, out=outs[0], count=counts[0]),
            _cub_call(torch, getattr(cub, f"{op}_{dtype}"), x, outs[1], counts[1]),
        ]
        for rival in rivals:
            rival()
        require(counts[0] == counts[1] and torch.equal(*outs), work)
        ours, theirs = gpu_times(rivals, calls=10, rounds=9)
        moved = x.nbytes + dtype.size * (_ITEMS if op == "partition" else int(counts[0]))
        ratios.append((ours, theirs))
        yield Row(work, where, ours, "CUB", theirs, note=f"{moved / ours / 1e12:.2f} TB/s")
    ours, theirs = map(statistics.geometric_mean, zip(*ratios, strict=True))
    worst = min(theirs / ours for ours, theirs in ratios)
    yield Row(f"geometric mean of those {len(ratios)}", where, ours, "CUB", theirs, note=f"the worst is {worst:.3f}x")


def _beside_torch(torch: Any, where: str) -> Iterator[Row]:
    work, x = "select, f32, 2^27 items, 50% kept, allocating and waiting", _sample(torch, "select", F32, 0.5)
    require(torch.equal(ws.select(x, "x > 0"), x[x > 0]), work)
    ours, theirs = wall_times([lambda: ws.select(x, "x > 0"), lambda: x[x > 0]], 10, wait=torch.cuda.synchronize)
    yield Row(work, where, ours, "PyTorch x[x > 0]", theirs)

    work, out = "cumsum, f32, 2^27 items", torch.empty_like(x)
    require(torch.allclose(ws.cumsum(x).double(), x.double().cumsum(0), 1e-6, 0), work)
    ours, theirs = gpu_times([lambda: ws.cumsum(x, out=out), lambda: torch.cumsum(x, 0, out=out)], 10, 9)
    yield Row(work, where, ours, "torch.cumsum", theirs)


def _on_streams(call: Callable[..., Any], streams: list[Any], outs: Any, counts: Any) -> None:
    for stream, out, count in zip(streams, outs, counts, strict=True):
        call(out=out, count=count, stream=stream)


def _tickets(torch: Any, where: str) -> Iterator[Row]:
    if torch.version.hip:
        skip("the ticket's cost", "block_id, which it is compared with, may hang an AMD GPU")
        return
    for dtype, share, stream_count in itertools.product(_TYPES, _SHARES, (1, 8)):
        work = f"select by ticket, {dtype}, 2^27 items, {share:.0%} kept, {stream_count} at once"
        x, streams = _sample(torch, "select", dtype, share), [torch.cuda.Stream() for _ in range(stream_count)]
        outs = [torch.empty_like(x) for _ in streams]
        counts = list(torch.empty(stream_count, dtype=torch.int64, device="cuda"))
        rivals = [
            partial(_on_streams, partial(ws.select, x, "x > 0", schedule=schedule), streams, outs, counts)
            for schedule in _ORDERS
        ]
        expected = x[x > 0]
        for rival in rivals:
            for out in outs:
                out.zero_()
            torch.cuda.synchronize()
            rival()
            torch.cuda.synchronize()
            require(all(torch.equal(out[:n], expected) for out, n in zip(outs, counts, strict=True)), work)
        times = wall_times(rivals, calls=24 // stream_count, rounds=7, wait=torch.cuda.synchronize)
        ours, theirs = (time / stream_count for time in times)
        yield Row(work, where, ours, "block_id", theirs, note=f"the ticket costs {ours / theirs - 1:+.1%}")


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    # CUB comes last, so that a machine without it still gets the other rows.
    for part in (_beside_torch, _tickets, _beside_cub):
        yield from part(torch, torch.cuda.get_device_name())


def _cpu_row(dtype: DType, share: float) -> Row:
    work = f"select, {dtype}, 2^25 items, {share:.0%} kept"
    x = np.where(np.random.default_rng(0).random(2**25) < share, np.int8(3), np.int8(-3)).astype(dtype.numpy)
    require(np.array_equal(ws.select(x, "x > 0"), x[x > 0]), work)
    ours, theirs = wall_times([lambda: ws.select(x, "x > 0"), lambda: x[x > 0]], rounds=7)
    return Row(work, "CPU", ours, "NumPy x[x > 0]", theirs)


def _on_cpu() -> Iterator[Row]:
    return itertools.starmap(_cpu_row, itertools.product(_TYPES, _SHARES))


SECTIONS = {"gpu": _on_gpu, "cpu": _on_cpu}
