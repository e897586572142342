"""The simulator as one of Triton's drivers."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton
from triton.backends.amd.driver import ty_to_cpp
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase, decompose_descriptor, expand_signature
from triton.runtime import _allocation
from triton.runtime.cache import get_cache_manager

from wavesmith.runtime.devices import SimulatedDevice

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "f32": np.float32, "fp64": np.float64}
_MOST_THREADS = 1024
# By code object, from the making of a launcher to the loading of its kernel. Text needs none of LLVM's tools.
_ASSEMBLY: dict[bytes, bytes] = {}


def _flattened(name: str, kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The kernel's own arguments that stand for one of Python's."""
    if isinstance(kind, tuple):
        for position, pair in enumerate(zip(kind, value, strict=True)):
            yield from _flattened(f"{name}[{position}]", *pair)
    elif kind.startswith("tensordesc"):
        for pair in zip(expand_signature([kind], None, "tensordesc"), decompose_descriptor(value), strict=True):
            yield from _flattened(name, *pair)
    elif kind.startswith("*"):
        yield name, value.base if isinstance(value, triton.TensorWrapper) else value
    elif kind != "constexpr":
        yield name, _FLOATS[kind](value) if kind in _FLOATS else int(value)


class _Launcher:
    """Triton keeps one with each compiled kernel, for longer than a simulation lasts."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._metadata = source.signature, metadata
        files = get_cache_manager(metadata.hash).get_group(f"{source.name[:150]}.json") or {}
        paths = {Path(name).suffix: Path(path) for name, path in files.items()}
        if ".amdgcn" in paths:
            _ASSEMBLY[paths[".hsaco"].read_bytes()] = paths[".amdgcn"].read_bytes()

    def __call__(self, x: int, y: int, z: int, stream: Any, code: bytes, _: Any, *rest: Any) -> None:
        described, on_entry, on_exit, *given = rest
        driver, metadata = triton.runtime.driver.active, self._metadata
        pairs = zip(self._signature.items(), given, strict=True)
        named = [each for (name, kind), value in pairs for each in _flattened(str(name), kind, value)]
        scratch = None
        if size := getattr(metadata, "global_scratch_size", 0) * x * y * z:
            scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, stream)
        names, values = zip(*named, ("Triton's scratch", scratch), ("the profiler's scratch", None), strict=True)
        if on_entry:
            on_entry(described)
        if x * y * z:
            threads = metadata.num_warps * metadata.warp_size
            driver.device.launch(
                code, (x, y, z), threads, values, metadata.shared, reachable=driver.reachable, names=names
            )
        if on_exit:
            on_exit(described)


class Driver(DriverBase):  # type: ignore[misc]
    launcher_cls = _Launcher

    def __init__(self, device: SimulatedDevice, reachable: Sequence[Any]) -> None:
        self.device, self.reachable, self.utils = device, reachable, self

    @classmethod
    def is_active(cls) -> bool:
        return False  # Triton never chooses it by itself

    def map_python_to_cpp_type(self, kind: str) -> str:
        return str(ty_to_cpp(kind))

    def get_current_target(self) -> Any:
        return GPUTarget("hip", self.device.target.name, self.device.target.wave_size)

    def get_current_device(self) -> str:
        """Triton keeps compiled kernels by device, so each chip needs its own."""
        return self.device.name

    def set_current_device(self, device: Any) -> None:
        """There is only one."""

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., Any]:
        return _estimated_milliseconds

    def get_device_properties(self, device: Any) -> dict[str, Any]:
        target = self.device.target
        return {
            "arch": target.name,
            "warpSize": target.wave_size,
            "multiprocessor_count": self.device.units,
            "max_shared_mem": target.lds_bytes,
            "max_num_regs": target.vector_registers * target.wave_size * 4,
            "max_threads_per_sm": target.waves_per_simd * target.wave_size * 4,
        }

    def load_binary(self, name: str, code: Any, shared_bytes: int, device: Any) -> tuple[None, bytes, int, int, int]:
        """With no module, Triton has nothing to unload once this driver is gone."""
        kernel = self.device.find_kernel(code := _ASSEMBLY.pop(code, code), name)
        registers, spills = (int(kernel.metadata[key]) for key in ("vgpr_count", "vgpr_spill_count"))
        return None, code, registers, spills, _MOST_THREADS


def _estimated_milliseconds(work: Callable[[], Any], quantiles: Sequence[float] | None = None, **_: Any) -> Any:
    """What `triton.autotune` ranks configurations by."""
    milliseconds = 1e3 * sum(each.seconds for each in triton.runtime.driver.active.device.estimate(work))
    return [milliseconds] * len(quantiles) if quantiles else milliseconds


def tuning_apart(run: Callable[..., Any], device_name: str) -> Callable[..., Any]:
    """An autotuner keeps one set of choices for all devices. Estimates must reach neither another chip nor the disk."""

    def run_apart(tuner: Any, *args: Any, **named: Any) -> Any:
        held = tuner.cache, tuner.cache_results
        tuner.cache, tuner.cache_results = vars(tuner).setdefault(f"cache for {device_name}", {}), False
        try:
            return run(tuner, *args, **named)
        finally:
            tuner.cache, tuner.cache_results = held

    return run_apart
