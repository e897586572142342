"""bitsandbytes' ops in our terms. Each takes a device or None, and then the op's arguments."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import wavesmith as ws
from wavesmith.bitsandbytes.products import product
from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.spec import FORMATS
from wavesmith.ops.quantize.tables import levels

_formats: dict[int, tuple[object, str]] = {}  # by the id of a table, while it lives


class NotOurs(Exception):
    """Why a call goes to the kernel that bitsandbytes has."""


def _bytes_of(packed: Any) -> Any:
    """bitsandbytes may keep its codes in a tensor of any type."""
    return packed if packed.dtype == torch.uint8 else packed.reshape(-1).view(torch.uint8)


def format_of(table: Any) -> str:
    """Which of our tables this is, if any. Reading one waits for the GPU, so only a changed one is read again."""
    version = table.data_ptr(), table.is_inference() or table._version
    if _formats.get(id(table), (None,))[0] != version:
        if table.is_cuda and torch.cuda.is_current_stream_capturing():
            raise NotOurs("its table cannot be read during a graph capture; run the model once beforehand")
        given, known = table.float().cpu().numpy(), {name: levels(FORMATS[name]) for name in ("nf4", "fp4", "int8")}
        same = [name for name, ours in known.items() if ours.shape == given.shape and np.allclose(ours, given, 1e-6, 0)]
        _formats[id(table)] = version, "".join(same)
        weakref.finalize(table, _formats.pop, id(table), None)
    return _formats[id(table)][1]


def _four_bit(quant_type: str) -> str:
    if quant_type not in ("nf4", "fp4"):
        raise ArgumentError(f"quant_type must be 'nf4' or 'fp4', not {quant_type!r}")
    return quant_type


def _quantize_4bit(device: Any, A: Any, blocksize: int, quant_type: str, quant_storage: Any) -> tuple[Any, Any]:
    quantized = ws.quantize(A, _four_bit(quant_type), blocksize, device=device)
    data = quantized.data
    return data if quant_storage == torch.uint8 else data.view(-1).view(quant_storage).view(-1, 1), quantized.absmax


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
        raise NotOurs("bitsandbytes has repacked the weights for this CPU's own bf16 instructions")
    if format_of(code) not in ("nf4", "fp4"):
        raise NotOurs("its table is neither NF4's nor FP4's")
    weight = ws.Quantized(format_of(code), blocksize, tuple(shapeB), A.dtype, _bytes_of(B), absmax)
    return ws.linear(A, weight, out=out, device=device)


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
    if absmax_8bit is not None and format_of(absmax_code) != "int8":
        raise NotOurs("its nested scales have a table of their own")
    scales = (absmax,) if absmax_8bit is None else (absmax_8bit, absmax, absmax_offset.float())
    tensors = (A, _bytes_of(B), *scales) if bias is None else (A, _bytes_of(B), *scales, bias)
    return product(device, _four_bit(quant_type), blocksize, tuple(shapeB), tensors)


BY_NAME: dict[str, Callable[..., Any]] = {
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
