"""Modules that hold quantized weights. Each array is a parameter, so it moves and is offloaded as any other."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import wavesmith.pytorch  # noqa: F401  (defines the ops)
from wavesmith.ops.weights.schemes import Scheme
from wavesmith.pytorch import weight_ops

IMPLEMENTATION = "wavesmith"


class Options:
    device: str | None = None


class Held(NamedTuple):
    """What stands in a module for one of its weights."""

    format: str
    shape: tuple[int, ...]
    names: tuple[str, ...]  # of its parameters

    def parts(self, module: nn.Module) -> list[Tensor]:
        return [getattr(module, name) for name in self.names]


def parameter_name(weight: str, part: str) -> str:
    """No checkpoint has such a name, so the loader fills none by itself."""
    return f"quantized_{weight}_{part}"


def hold(module: nn.Module, weight: str, scheme: Scheme, shape: tuple[int, ...]) -> Held:
    """Give the module parameters for the arrays, with no values yet."""
    parts = {parameter_name(weight, name): kind for name, kind in scheme.parts(shape).items()}
    for name, (dtype, sizes) in parts.items():
        empty = torch.empty(sizes, dtype=getattr(torch, dtype.long_name), device="meta")
        module.register_parameter(name, nn.Parameter(empty, requires_grad=False))
    module._is_hf_initialized = True
    return Held(weight_ops.format_of(scheme), shape, tuple(parts))


def is_direct(*tensors: Any) -> bool:
    """Whether a call can skip PyTorch's dispatcher, which takes longer than a small kernel."""
    needs_gradient = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    return not (needs_gradient or torch.compiler.is_compiling())


class QuantizedLinear(nn.Linear):  # type: ignore[misc]
    """It is a Linear so that adapters such as LoRA take it."""

    def __init__(self, scheme: Scheme, shape: tuple[int, ...], bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        (self.out_features, self.in_features), self._device = shape, Options.device
        self._held, self._scheme = hold(self, "weight", scheme, shape), str(scheme)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:
        """The codes. Libraries look here for the layer's device."""
        return getattr(self, parameter_name("weight", "data"))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._scheme}"

    def forward(self, x: Tensor) -> Tensor:
        product = weight_ops.quantized_linear if is_direct(x, self.bias) else torch.ops.wavesmith.quantized_linear
        return product(
            x, self._held.parts(self), self.out_features, self.bias, None, self._held.format, None, self._device
        )
