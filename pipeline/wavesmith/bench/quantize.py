"""Quantization beside a device copy and bitsandbytes."""

import importlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import wavesmith as ws
from wavesmith.bench import Row, Unavailable
from wavesmith.bench.bitsandbytes_rocm import quantize_nf4
from wavesmith.bench.timing import gpu_times, gpu_torch, skip, wall_times
from wavesmith.dtypes import BF16, F32
from wavesmith.ops.checking import Mismatch
from wavesmith.ops.quantize import reference
from wavesmith.ops.quantize.spec import FORMATS, Spec
from wavesmith.runtime.arrays import as_numpy, empty_on_host
from wavesmith.sim import Counters
from wavesmith.targets import Target

# (format, block size, nested)
_CASES = [
    ("nf4", 64, False), ("fp4", 64, False), ("int8", 256, False), ("int8", 4096, False), ("nf4", 64, True),
    *((name, form.default_block, False) for name, form in FORMATS.items() if form.fp8 or form.is_microscaled),
]  # fmt: skip
_CHECKED = 2**20  # values at each end


def precompile(target: Target) -> None:
    x = empty_on_host(BF16, (0,))
    for name, block, nested in _CASES:
        ws.quantize.precompile(target.name, x, name, block, nested=nested)
        parts = reference.quantize(x, Spec.of("quantize", name, BF16, block, nested, False))
        ws.dequantize.precompile(target.name, ws.Quantized(name, block, x.shape, BF16.name, **parts))


def _bitsandbytes() -> Any:
    if not importlib.util.find_spec("bitsandbytes"):
        raise Unavailable("it needs bitsandbytes")
    return importlib.import_module("bitsandbytes.functional")


def _check(x: Any, q: ws.Quantized, restored: Any) -> None:
    """Both ends of PyTorch tensors, against the reference."""
    for end in (slice(_CHECKED), slice(-_CHECKED, None)):
        values, found = x[end].cpu(), restored[end].cpu()
        spec = Spec.of("quantize", q.format, q.spec.dtype, q.block_size, False, False)
        expected = reference.dequantize(reference.quantize(as_numpy(values), spec), _CHECKED, spec).astype("f4")
        # The reference cannot know the mean that nested scales are stored around.
        if not np.allclose(as_numpy(found).astype("f4"), expected, rtol=0.03 * q.nested, atol=0):
            raise Mismatch(f"{q!r} came back wrong, so it was not timed")


def _their_pair(x: Any, name: str, block: int, nested: bool) -> list[Any]:
    """bitsandbytes' quantize and dequantize, if it has the format."""
    functional = _bitsandbytes()
    if name == "int8":
        quantize, dequantize = partial(functional.quantize_blockwise, x), functional.dequantize_blockwise
    elif name in ("nf4", "fp4"):
        quantize = partial(functional.quantize_4bit, x, quant_type=name, compress_statistics=nested)
        dequantize = functional.dequantize_4bit
    else:
        return []
    return [partial(quantize, blocksize=block), partial(dequantize, *quantize(blocksize=block))]


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    where, x = torch.cuda.get_device_name(), torch.randn(2**27, device="cuda", dtype=torch.bfloat16)
    copy = partial(torch.empty_like(x).copy_, x)
    if not importlib.util.find_spec("bitsandbytes"):
        skip("the rows beside bitsandbytes", "it is not installed")
    for name, block, nested in _CASES:
        q = ws.quantize(x, name, block, nested=nested)
        _check(x, q, ws.dequantize(q))
        moved = x.nbytes + sum(array.nbytes for array in q.arrays.values())
        theirs = _their_pair(x, name, block, nested) if importlib.util.find_spec("bitsandbytes") else []
        ours = [partial(ws.quantize, x, name, block, nested=nested), partial(ws.dequantize, q)]
        for step, op in enumerate(("quantize", "dequantize")):
            work = f"{op}, {'nested ' * nested}{name}/{block}, 2^27 bf16"
            time, copy_time, *their_time = gpu_times([ours[step], copy, *theirs[step : step + 1]], rounds=7)
            as_many_bytes = copy_time * moved / (2 * x.nbytes)
            note = f"{moved / time / 1e12:.2f} TB/s"
            yield Row(work, where, time, "a copy of as many bytes", as_many_bytes, note=note)
            yield from (Row(work, where, time, "bitsandbytes", each) for each in their_time)


def _work_done(counters: Counters) -> int:
    return counters.total_instructions - counters.instructions["wait"]


def _counted() -> Iterator[Row]:
    """Every full workgroup does the same, so a small array gives the figure for any."""
    x = np.random.default_rng(0).standard_normal(2**16).astype(BF16.numpy)
    for chip in ("gfx1201", "gfx942"):
        device = ws.SimulatedDevice(chip)
        q = ws.quantize(x, "nf4", 64, device=device)
        data, absmax, counters = quantize_nf4(x, 64, device.target)
        if not (np.array_equal(q.data.ravel(), data) and np.array_equal(q.absmax, absmax)):
            raise Mismatch(f"on {chip} our NF4 bytes differ from bitsandbytes'")
        ours, theirs = (_work_done(each) / x.size for each in (device.launches[0][1], counters))
        yield Row("quantize, nf4/64, bf16", device.name, ours, "bitsandbytes", theirs, "wave instructions a value")


def _timed_on_cpu() -> Iterator[Row]:
    _bitsandbytes()
    torch = importlib.import_module("torch")
    for dtype in (BF16, F32):
        x = torch.randn(4096, 4096).to(getattr(torch, dtype.long_name))
        q = ws.quantize(x, "nf4", 64)
        _check(x.ravel(), q, ws.dequantize(q).ravel())
        ours = [partial(ws.quantize, x, "nf4", 64), partial(ws.dequantize, q)]
        for op, *rivals in zip(("quantize", "dequantize"), ours, _their_pair(x, "nf4", 64, False), strict=True):
            time, theirs = wall_times(rivals, rounds=7)
            yield Row(f"{op}, nf4/64, 2^24 {dtype}", "CPU", time, "bitsandbytes", theirs)


def _on_cpu() -> Iterator[Row]:
    yield from _timed_on_cpu()
    try:
        yield from _counted()
    except Unavailable as reason:
        skip("the simulator's counts", reason)


SECTIONS = {"gpu": _on_gpu, "cpu": _on_cpu}
