"""A 4-bit layer's product: our fused kernel, or PyTorch's product on expanded weights where that is faster."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

import wavesmith as ws
from wavesmith.dtypes import dtype_from
from wavesmith.jit import recording
from wavesmith.ops.quantize.family import FAMILY
from wavesmith.ops.quantize.spec import Spec
from wavesmith.ops.quantized_linear.functions import layer_kernel
from wavesmith.ops.weights.schemes import flat_scheme
from wavesmith.pytorch import choices
from wavesmith.runtime.devices import Device, find_device

FEW_ROWS = 16  # up to here a product is bound by reading its weights, so expanding them cannot win
_chosen: dict[object, choices.Choice | None] = {}


@cache
def _expansion(format: str, dtype: Any, block_size: int, nested: bool) -> Spec:
    """A recording lists it whatever the rows, for another run may have more."""
    spec = Spec.of("dequantize", format, dtype_from(dtype), block_size, nested, False)
    recording.note_spec(FAMILY, spec)
    return spec


def product(device: Device | None, format: str, block_size: int, shape: tuple[int, ...], tensors: Sequence[Any]) -> Any:
    """`tensors` are x, the two or four arrays of the weights, and any bias."""
    end = len(tensors) - (len(tensors) % 2 == 0)
    x, weights, bias = tensors[0], tensors[1:end], tensors[end:]
    kernel = layer_kernel(flat_scheme(format, block_size, end > 3), shape, ("bias",) * len(bias))
    fused, spec = (
        partial(kernel, x, *weights, shape[0], *bias, device=device),
        _expansion(format, x.dtype, block_size, end > 3),
    )
    if not x.is_cuda or x.numel() <= FEW_ROWS * x.shape[-1]:
        return fused()

    def expanded() -> Any:
        return torch.nn.functional.linear(
            x, ws.dequantize(ws.Quantized(format, block_size, shape, x.dtype, *weights)), *bias
        )

    work = spec, shape, choices.rounded_up(x.numel() // x.shape[-1])
    if not (choice := _chosen.get((work, x.device))):
        choice = _chosen[work, x.device] = choices.choose(work, device or find_device(x.device), fused, expanded)
    return expanded() if choice and not choice.is_ours else fused()
