"""The custom ops that multiply by quantized weights or by experts. Gradients reach their activations."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import torch
from torch import Tensor

import wavesmith as ws
from wavesmith.errors import ArgumentError
from wavesmith.ops.weights.schemes import MATRIX_FORMATS, Scheme, scheme_of


def format_of(scheme: Scheme) -> str:
    """As the ops take it, where a name would not say all."""
    return msgspec.json.encode(scheme).decode()


@lru_cache(1024)
def _scheme(format: str, block_size: int | None, count: int, scales: Any) -> Scheme:
    if format.startswith("{"):
        return scheme_of(msgspec.json.decode(format, type=Scheme))
    if count not in (2, 4):
        raise ArgumentError(f"parts takes the 2 or 4 tensors that quantize gave, not {count}")
    return scheme_of(
        Scheme(
            format=format, block_size=block_size, nested=count > 2, scale_dtype=str(scales) * (format in MATRIX_FORMATS)
        )
    )


def weights_of(parts: Sequence[Tensor], format: str, block_size: int | None, shape: Sequence[int], dtype: Any) -> Any:
    """With no format, they are plain."""
    if not format:
        return parts[0]
    scheme = _scheme(format, block_size, len(parts), parts[1].dtype if len(parts) > 1 else None)
    return ws.Quantized.unchecked(scheme, tuple(shape), str(dtype), parts)


def dequantize(
    parts: Sequence[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    format: str = "nf4",
    block_size: int | None = None,
) -> Tensor:
    return ws.dequantize(weights_of(parts, format, block_size, shape, dtype))


def quantized_linear(
    x: Tensor,
    parts: Sequence[Tensor],
    out_features: int,
    bias: Tensor | None = None,
    activation: str | None = None,
    format: str = "nf4",
    block_size: int | None = None,
    device: str | None = None,
) -> Tensor:
    weights = weights_of(parts, format, block_size, (out_features, x.shape[-1]), x.dtype)
    return ws.linear(x, weights, bias, device=device, **({"activation": activation} if activation else {}))


def grouped_linear(
    x: Tensor,
    parts: Sequence[Tensor],
    out_features: int,
    offsets: Tensor,
    format: str = "",
    block_size: int | None = None,
    device: str | None = None,
) -> Tensor:
    weights = weights_of(parts, format, block_size, (len(offsets), out_features, x.shape[-1]), x.dtype)
    return ws.grouped_linear(x, weights, offsets, device=device)


def product_result(x: Tensor, parts: Any, out_features: int, *options: Any, **named: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def moe(
    x: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    ids: Tensor,
    weights: Tensor,
    shape: Sequence[int],
    gate_up_format: str = "",
    down_format: str = "",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    shift: float = 0.0,
    device: str | None = None,
) -> Tensor:
    experts, hidden, intermediate = shape
    first = weights_of(gate_up, gate_up_format, None, (experts, 2 * intermediate, hidden), x.dtype)
    gate = {"activation": activation, "interleaved": interleaved, "limit": limit, "alpha": alpha, "shift": shift}
    second = weights_of(down, down_format, None, shape, x.dtype)
    return ws.moe(x, first, second, ids, weights, gate_up_bias=gate_up_bias, down_bias=down_bias, **gate, device=device)


def remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Only the gradient of plain weights needs x."""
    x, parts, ctx.out_features, fourth, *ctx.options = inputs
    ctx.in_features = x.shape[-1]
    ctx.save_for_backward(x if parts[0].requires_grad else None, fourth, *parts)


def _with_no_others(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    count = len(ctx.needs_input_grad)
    return (*gradients, *[None] * count)[:count]


def linear_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """One layer's weights are expanded for as long as it takes."""
    (_, bias, *parts), (activation, format, block_size, _) = ctx.saved_tensors, ctx.options
    if activation:
        raise ArgumentError("quantized_linear has no gradient with an activation; apply that afterwards")
    plain = torch.ops.wavesmith.dequantize(
        [each.detach() for each in parts], (ctx.out_features, ctx.in_features), gradient.dtype, format, block_size
    )
    of_bias = None if bias is None else gradient.sum_to_size(bias.shape).to(bias.dtype)
    return _with_no_others(ctx, gradient @ plain, [None] * len(parts), None, of_bias)


def grouped_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    (x, offsets, *parts), (format, block_size, device), ops = ctx.saved_tensors, ctx.options, torch.ops.wavesmith
    shape = len(offsets), ctx.out_features, ctx.in_features
    plain = (
        ops.dequantize([each.detach() for each in parts], shape, gradient.dtype, format, block_size)
        if format
        else parts[0]
    )
    of_x = ops.grouped_linear(gradient, [plain.mT], ctx.in_features, offsets, "", None, device)
    of_parts = [None] * len(parts) if x is None else [torch._grouped_mm(gradient.contiguous().mT, x, offsets.int())]
    return _with_no_others(ctx, of_x, of_parts)
