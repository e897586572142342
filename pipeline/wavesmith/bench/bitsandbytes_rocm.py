"""bitsandbytes' own ROCm kernels, taken from its installed wheel and run in the simulator."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.bench import Unavailable
from wavesmith.isa.assembly import GfxKernel
from wavesmith.isa.llvm import MissingTool
from wavesmith.isa.loading import read_kernel
from wavesmith.sim import Counters, Region, Simulator
from wavesmith.targets import Target

MANGLED_TYPES = {"float32": "f", "float16": "6__half", "bfloat16": "14__hip_bfloat16"}


@functools.cache
def _library() -> bytes:
    """Up to the end of its first offload bundle, which has the quantizers."""
    package = importlib.util.find_spec("bitsandbytes")
    path = Path(package.origin).with_name("libbitsandbytes_rocm72.so") if package and package.origin else None
    if not path or not path.exists():
        raise Unavailable("it needs the Linux x86-64 wheel of bitsandbytes 0.50.2")
    return b"CCOB".join(path.read_bytes().split(b"CCOB", 2)[:2])


def find_kernel(target_name: str, part_of_name: str) -> GfxKernel:
    try:
        return read_kernel(_library(), part_of_name, target_name)
    except MissingTool as reason:
        raise Unavailable(str(reason)) from None


def quantize_nf4(x: NDArray[Any], block: int, target: Target) -> tuple[NDArray[Any], NDArray[Any], Counters]:
    """The data, the scales and the counts of the launch that bitsandbytes makes."""
    absmax, data = np.zeros(-(-len(x) // block), np.float32), np.zeros(-(-len(x) // 2), np.uint8)
    mangled = MANGLED_TYPES[x.dtype.name]
    if block == 64:  # a kernel of its own, in which 32 lanes take a block
        kernel = find_kernel(target.name, f"kQuantizeBlockwiseSmallI{mangled}Li64ELi2E")
        threads = target.wave_size
        workgroups = -(-len(absmax) // (threads // 32))
    else:
        each = 4 if block >= 1024 else 2
        kernel = find_kernel(target.name, f"kQuantizeBlockwiseI{mangled}Li{block}ELi{each}ELi0ELi2E")
        threads, workgroups = block // each, len(absmax)
    results = [Region.of(*each, writable=True, must_write=True) for each in (("absmax", absmax), ("data", data))]
    with Simulator(target).call([Region.of("x", x), *results]) as call:
        arguments = [0, x.ctypes.data, absmax.ctypes.data, data.ctypes.data, 0, 0, len(x)]
        counters = call.launch(kernel, [workgroups], [threads], arguments)
    return data, absmax, counters
