"""bitsandbytes' own ROCm kernels, taken from its installed wheel and run in the simulator."""

import functools
import importlib
import importlib.util
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.bench import Unavailable
from wavesmith.bench.disassembly import disassemble
from wavesmith.isa.assembly import GfxKernel, parse_assembly
from wavesmith.sim import Counters, Region, Simulator
from wavesmith.targets import Target

MANGLED_TYPES = {"float32": "f", "float16": "6__half", "bfloat16": "14__hip_bfloat16"}
_HEADER_BYTES = 32


def code_object(target_name: str) -> bytes:
    """From the library's first offload bundle, which has the quantizers."""
    package = importlib.util.find_spec("bitsandbytes")
    path = Path(package.origin).with_name("libbitsandbytes_rocm72.so") if package and package.origin else None
    if not path or not path.exists() or not importlib.util.find_spec("zstandard"):
        raise Unavailable("it needs zstandard, and the Linux x86-64 wheel of bitsandbytes 0.50.2")
    library = path.read_bytes()
    decompressor = importlib.import_module("zstandard").ZstdDecompressor().decompressobj()
    bundle: bytes = decompressor.decompress(library[library.index(b"CCOB") + _HEADER_BYTES :])
    # An entry is an offset, a size, the length of a name and the name.
    name = f"hipv4-amdgcn-amd-amdhsa--{target_name}".encode()
    offset, size = struct.unpack_from("<QQ", bundle, bundle.index(name) - 24)
    return bundle[offset : offset + size]


@functools.cache
def _nf4_kernels(target_name: str) -> dict[str, GfxKernel]:
    return parse_assembly(disassemble(code_object(target_name), target_name, r"uantizeBlockwise.*Li2EEv"))


def find_kernel(target_name: str, pattern: str) -> GfxKernel:
    (kernel,) = (kernel for name, kernel in _nf4_kernels(target_name).items() if re.search(pattern, name))
    return kernel


def quantize_nf4(x: NDArray[Any], block: int, target: Target) -> tuple[NDArray[Any], NDArray[Any], Counters]:
    """The data, the scales and the counts of the launch that bitsandbytes makes."""
    absmax, data = np.zeros(-(-len(x) // block), np.float32), np.zeros(-(-len(x) // 2), np.uint8)
    mangled = MANGLED_TYPES[x.dtype.name]
    if block == 64:  # a kernel of its own, in which 32 lanes take a block
        kernel = find_kernel(target.name, f"kQuantizeBlockwiseSmallI{mangled}Li64E")
        threads = target.wave_size
        workgroups = -(-len(absmax) // (threads // 32))
    else:
        kernel = find_kernel(target.name, f"kQuantizeBlockwiseI{mangled}Li{block}E")
        threads, workgroups = block // (4 if block >= 1024 else 2), len(absmax)
    results = [Region.of(*each, writable=True, must_write=True) for each in (("absmax", absmax), ("data", data))]
    with Simulator(target).call([Region.of("x", x), *results]) as call:
        arguments = [0, x.ctypes.data, absmax.ctypes.data, data.ctypes.data, 0, 0, len(x)]
        counters = call.launch(kernel, [workgroups], [threads], arguments)
    return data, absmax, counters
