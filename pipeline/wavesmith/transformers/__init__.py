"""wavesmith under transformers: quantized checkpoints, experts and attention run on our kernels."""

from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from wavesmith.errors import ArgumentError
from wavesmith.runtime.devices import Gpu, find_device
from wavesmith.transformers import attention, experts, layers, quantizer

__all__ = ["disable", "enable"]
_USUAL_CONFIGS: dict[str, Any] = dict(AUTO_QUANTIZATION_CONFIG_MAPPING)


def enable(device: str | None = None) -> None:
    """For the models that are loaded from now on. With a simulated `device`, their CPU tensors run on that chip."""
    if device is not None and isinstance(find_device(device), Gpu):
        raise ArgumentError("enable takes a simulated device; to use a GPU, load the model there")
    layers.Options.device = device
    ExpertsInterface.register(layers.IMPLEMENTATION, experts.forward)
    AttentionInterface.register(layers.IMPLEMENTATION, attention.forward)
    AttentionMaskInterface.register(layers.IMPLEMENTATION, attention.make_mask)
    # The functions that register refuse a name that is taken, and a checkpoint names its own.
    for method in quantizer.TAKEN:
        AUTO_QUANTIZATION_CONFIG_MAPPING[method], AUTO_QUANTIZER_MAPPING[method] = quantizer.Config, quantizer.Quantizer


def disable() -> None:
    """Give the formats back to their usual loaders. Models that are loaded already go on working."""
    for registry, usual in (
        (AUTO_QUANTIZATION_CONFIG_MAPPING, _USUAL_CONFIGS),
        (AUTO_QUANTIZER_MAPPING, quantizer.USUAL),
    ):
        for method in quantizer.TAKEN:
            registry.pop(method, None)
            registry |= {method: usual[method]} if method in usual else {}
