"""Our kernels under bitsandbytes' ops. docs/pytorch.md is the manual."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

import wavesmith as ws
from wavesmith import quantized_linear, recording
from wavesmith.bundle.quantization import FORMATS, Spec
from wavesmith.errors import ArgumentError, DeviceError, SpecError
from wavesmith.ops.quantize import tables
from wavesmith.pytorch import choices
from wavesmith.runtime.devices import Device, Gpu, find_device

__all__ = ["calls", "disable", "enable"]

calls: Counter[str] = Counter()  # by op, of those that our kernels ran
_library: Any = None
_formats = WeakTensorKeyDictionary()
_fused_wins: dict[object, bool] = {}
_FEW_ROWS = 16  # up to here a product is bound by reading its weights, so expanding them cannot win


class _NotOurs(Exception):
    """Why a call goes to the kernel that bitsandbytes has."""


def _bytes_of(packed: Any) -> Any:
    """bitsandbytes may keep its codes in a tensor of any type."""
    return packed if packed.dtype == torch.uint8 else packed.reshape(-1).view(torch.uint8)


def _format_of(table: Any) -> str:
    """Which of our tables this is. Reading one waits for the GPU, so that is done once for each tensor."""
    if table not in _formats:
        if table.is_cuda and torch.cuda.is_current_stream_capturing():
            raise _NotOurs("its table cannot be read during a graph capture; run the model once beforehand")
        levels = table.float().cpu().numpy()
        known = {name: tables.levels(FORMATS[name]) for name in ("nf4", "fp4", "int8")}
        same = [
            name for name, ours in known.items() if ours.shape == levels.shape and np.allclose(ours, levels, 1e-6, 0)
        ]
        _formats[table] = "".join(same)
    return str(_formats[table])


def _quantize_4bit(device: Any, A: Any, blocksize: int, quant_type: str, quant_storage: Any) -> tuple[Any, Any]:
    quantized = ws.quantize(A, _four_bit(quant_type), blocksize, device=device)
    data = quantized.data
    return data if quant_storage == torch.uint8 else data.view(-1).view(quant_storage).view(-1, 1), quantized.absmax


def _four_bit(quant_type: str) -> str:
    if quant_type not in ("nf4", "fp4"):
        raise ArgumentError(f"quant_type must be 'nf4' or 'fp4', not {quant_type!r}")
    return quant_type


def _dequantize_4bit(
    device: Any, A: Any, absmax: Any, blocksize: int, quant_type: str, shape: Sequence[int], dtype: Any, out: Any = None
) -> Any:
    quantized = ws.Quantized(_four_bit(quant_type), blocksize, tuple(shape), dtype, _bytes_of(A), absmax.float())
    return ws.dequantize(quantized, out=out, device=device)


def _quantize_blockwise(device: Any, A: Any, code: Any, blocksize: int) -> tuple[Any, Any]:
    quantized = ws.quantize(A, "int8", blocksize, table=code, device=device)
    return quantized.data.view(A.shape), quantized.absmax


def _dequantize_blockwise(
    device: Any, A: Any, absmax: Any, code: Any, blocksize: int, dtype: Any, out: Any = None
) -> Any:
    return ws.dequantize(ws.Quantized("int8", blocksize, A.shape, dtype, A, absmax, table=code), out=out, device=device)


def _gemv_4bit(
    device: Any, A: Any, B: Any, shapeB: Sequence[int], absmax: Any, code: Any, blocksize: int, out: Any = None
) -> Any:
    if absmax.dim() == 2:
        raise _NotOurs("bitsandbytes has repacked the weights for this CPU's own bf16 instructions")
    if _format_of(code) not in ("nf4", "fp4"):
        raise _NotOurs("its table is neither NF4's nor FP4's")
    weight = ws.Quantized(_format_of(code), blocksize, tuple(shapeB), A.dtype, _bytes_of(B), absmax)
    return quantized_linear.linear(A, weight, out=out, device=device)


def _gemm_4bit(
    device: Any,
    A: Any,
    B: Any,
    shapeB: Sequence[int],
    absmax: Any,
    blocksize: int,
    quant_type: str,
    bias: Any = None,
    absmax_8bit: Any = None,
    absmax_code: Any = None,
    absmax_offset: Any = None,
) -> Any:
    if absmax_8bit is not None and _format_of(absmax_code) != "int8":
        raise _NotOurs("its nested scales have a table of their own")
    scales = (absmax,) if absmax_8bit is None else (absmax_8bit, absmax, absmax_offset.float())
    weight = ws.Quantized(_four_bit(quant_type), blocksize, tuple(shapeB), A.dtype, _bytes_of(B), *scales)
    _record_rival(weight.spec)
    if A.is_cuda and A.numel() > _FEW_ROWS * A.shape[-1] and not _is_fused_faster(A, weight, bias):
        return _expanded_product(A, weight, bias)
    return quantized_linear.linear(A, weight, bias, device=device)


def _expanded_product(x: Any, weight: ws.Quantized, bias: Any) -> Any:
    return torch.nn.functional.linear(x, ws.dequantize(weight), bias)


@cache
def _record_rival(dequantize: Spec) -> None:
    recording.note(dequantize.definition())


def _is_fused_faster(x: Any, weight: ws.Quantized, bias: Any) -> bool:
    """With many rows, expanding the weights costs little beside the product, and PyTorch's may be the faster."""
    work = weight.spec, weight.shape, choices.rounded_up(x.numel() // x.shape[-1])
    if (work, x.device) not in _fused_wins:
        fused, expanded = (partial(each, x, weight, bias) for each in (quantized_linear.linear, _expanded_product))
        if not (choice := choices.choose(work, find_device(x.device), lambda: fused, expanded)):
            return False
        _fused_wins[work, x.device] = choice.is_ours
    return _fused_wins[work, x.device]


_OPS: dict[str, Callable[..., Any]] = {
    "quantize_4bit": _quantize_4bit,
    "dequantize_4bit": _dequantize_4bit,
    "dequantize_4bit.out": _dequantize_4bit,
    "quantize_blockwise": _quantize_blockwise,
    "dequantize_blockwise": _dequantize_blockwise,
    "dequantize_blockwise.out": _dequantize_blockwise,
    "gemv_4bit": _gemv_4bit,
    "gemv_4bit.out": _gemv_4bit,
    "gemm_4bit": _gemm_4bit,
}


@cache
def _warn_once(op: str, reason: str) -> None:
    warnings.warn(f"wavesmith leaves a call of {op} to bitsandbytes: {reason}", stacklevel=2)


def _kernel(op: str, key: str, device: Device | None) -> Callable[..., Any]:
    function, has_result = _OPS[op], not op.endswith(".out")
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    try:
        theirs = torch.library.get_kernel(f"bitsandbytes::{op}", key)
    except RuntimeError:  # the CPU has no .out forms
        theirs = None

    def run(*args: Any, **named: Any) -> Any:
        try:
            with torch.no_grad():  # bitsandbytes has its own backward
                result = function(device, *args, **named)
        except (_NotOurs, SpecError) as reason:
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
    for op in _OPS:
        if not hasattr(torch.ops.bitsandbytes, op.removesuffix(".out")):
            raise DeviceError(f"this bitsandbytes has no {op}; upgrade it to 0.50 or later")
    devices = {"CPU": simulator}
    if torch.cuda.is_available():
        devices["CUDA"] = None  # ROCm's too
    disable()
    _library = torch.library.Library("bitsandbytes", "FRAGMENT")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        for key, runs_on in devices.items():
            for op in _OPS:
                _library.impl(op, _kernel(op, key, runs_on), key, allow_override=True)


def disable() -> None:
    """Give bitsandbytes its own kernels back."""
    global _library
    if _library is not None:
        _library._destroy()
    _library = None
