"""Our kernels under bitsandbytes' ops. docs/pytorch.md is the manual."""

import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from wavesmith.bitsandbytes import ops, rules
from wavesmith.errors import ArgumentError, CompileError, DeviceError, SpecError
from wavesmith.pytorch.rules import LIBRARY_RULES
from wavesmith.runtime.devices import Device, Gpu, find_device

__all__ = ["calls", "disable", "enable"]

calls: Counter[str] = Counter()  # by op, of those that our kernels ran
_library: Any = None


@cache
def _warn_once(op: str, reason: str) -> None:
    warnings.warn(f"wavesmith leaves a call of {op} to bitsandbytes: {reason}", stacklevel=2)


def _kernel(op: str, key: str, device: Device | None) -> Callable[..., Any]:
    function, has_result = ops.BY_NAME[op], not op.endswith(".out")
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    try:
        theirs = torch.library.get_kernel(f"bitsandbytes::{op}", key)
    except RuntimeError:  # the CPU has no .out forms
        theirs = None

    def run(*args: Any, **named: Any) -> Any:
        try:
            if torch.is_grad_enabled():
                with torch.no_grad():  # bitsandbytes has its own backward
                    result = function(device, *args, **named)
            else:
                result = function(device, *args, **named)
        except (ops.NotOurs, SpecError, CompileError) as reason:
            if theirs is None:
                raise ArgumentError(f"{op}: {reason}") from None
            _warn_once(op, str(reason))
            return theirs.call_boxed(keys, *args, **named)
        calls[op] += 1
        return result if has_result else None

    return torch._disable_dynamo(run)  # type: ignore[no-any-return]


def enable(device: Any = None) -> None:
    """Take over on the CPU and on GPUs. `device` may name a simulator for CPU tensors to run on."""
    import bitsandbytes  # noqa: F401  (defines the ops, and must register its own kernels first)

    global _library
    simulator = None if device is None else find_device(device)
    if isinstance(simulator, Gpu):
        raise DeviceError("device is for the simulator; to use a GPU, move the model there")
    for op in ops.BY_NAME:
        if not hasattr(torch.ops.bitsandbytes, op.removesuffix(".out")):
            raise DeviceError(f"this bitsandbytes has no {op}; upgrade it to 0.50 or later")
    devices = {"CPU": simulator}
    if torch.cuda.is_available():
        devices["CUDA"] = None  # ROCm's too
    disable()
    LIBRARY_RULES[torch.ops.bitsandbytes.gemm_4bit.default] = partial(rules.gemm_4bit, calls)
    _library = torch.library.Library("bitsandbytes", "FRAGMENT")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        for key, runs_on in devices.items():
            for op in ops.BY_NAME:
                _library.impl(op, _kernel(op, key, runs_on), key, allow_override=True)


def takes(op: str) -> bool:
    return _library is not None and op in ops.BY_NAME


def disable() -> None:
    """Give bitsandbytes its own kernels back."""
    global _library
    if _library is not None:
        _library._destroy()
        del LIBRARY_RULES[torch.ops.bitsandbytes.gemm_4bit.default]
    _library = None
