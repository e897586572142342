"""What transformers' registries of quantizers and of their configs hold once wavesmith is enabled."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.ops.quantize.storage.folders import Model, read_headers
from wavesmith.ops.quantize.storage.published import find_all
from wavesmith.ops.quantize.storage.settings import METHODS, Settings
from wavesmith.ops.quantize.storage.tensor_files import SUFFIX
from wavesmith.transformers.layers import parameter_name
from wavesmith.transformers.placing import Placed, place

TAKEN = (*METHODS, "wavesmith")
USUAL: dict[str, Any] = dict(AUTO_QUANTIZER_MAPPING)


class Config(QuantizationConfigMixin):  # type: ignore[misc]
    """A checkpoint's quantization_config, as it stands."""

    def __init__(self, **settings: Any) -> None:
        Settings(settings)  # refuses an unknown scheme before the weights are downloaded
        self.__dict__.update(settings, dequantize=False)


class _Read(ConversionOps):  # type: ignore[misc]
    """The loader meets a weight's scales, and is given all of its arrays. It never reads the codes itself."""

    def __init__(self, placed: Mapping[str, Placed]) -> None:
        self._placed = placed

    def __deepcopy__(self, memo: Any) -> "_Read":
        return self

    def convert(self, input_dict: Any, full_layer_name: str, **others: Any) -> dict[str, torch.Tensor]:
        module, weight, found, _ = self._placed[full_layer_name]
        scheme, parts = Quantized(**found.read()).factor
        return {
            f"{module}.{parameter_name(weight, name)}": _tensor(each)
            for name, each in zip(scheme.parts(), parts, strict=True)
        }


def _tensor(array: Any) -> torch.Tensor:
    """PyTorch takes no bf16 from NumPy."""
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(getattr(torch, array.dtype.name)).view(array.shape)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration, is_trainable, is_compileable = True, True, True

    def __new__(cls, quantization_config: Any = None, **options: Any) -> Any:
        """A config that the caller brought, to quantize a plain model as it loads, goes to its usual quantizer."""
        if quantization_config is None or isinstance(quantization_config, Config):
            return super().__new__(cls)
        return USUAL[quantization_config.quant_method](quantization_config, **options)

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **others: Any
    ) -> None:
        files = [Path(each) for each in checkpoint_files or ()]
        if not files or any(each.suffix != SUFFIX for each in files):
            raise ArgumentError(f"wavesmith loads quantized weights from {SUFFIX} files only")
        checkpoint = Model(files[0].parent, *read_headers(files), None)
        found = find_all(checkpoint, Settings(self.quantization_config.to_dict()))
        used = {key for each in found.values() for key in each.tensors}
        for key in (key for key in checkpoint.tensors.keys() - used if key.endswith("act.scales")):
            raise ArgumentError(f"{key} scales an activation function, which wavesmith does not support")
        self._placed = {f"{each.module}.{parameter_name(each.weight, 'absmax')}": each for each in place(model, found)}
        modules = {each.module.removeprefix(f"{model.base_model_prefix}.") for each in self._placed.values()}
        ours = {rf"{re.escape(module)}\.(?!bias$)" for module in modules}
        model._keys_to_ignore_on_load_unexpected = ours | set(model._keys_to_ignore_on_load_unexpected or ())

    def update_weight_conversions(self, weight_conversions: list[Any], *others: Any, **named: Any) -> list[Any]:
        targets = {}
        for module, weight, _, trigger in self._placed.values():
            leaf = module.rpartition(".")[2]
            targets[trigger[trigger.rindex(f"{leaf}.") :]] = f"{leaf}.{parameter_name(weight, 'absmax')}"
        ours = [
            WeightConverter(f"{re.escape(source)}$", targets[source], [_Read(self._placed)], force_cpu=True)
            for source in sorted(targets, key=len, reverse=True)
        ]
        return [*ours, *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **others: Any) -> Any:
        for module, weight, found, _ in self._placed.values():
            for name in found.scheme.parts():
                model.get_parameter(f"{module}.{parameter_name(weight, name)}").requires_grad_(False)
        self._placed, model._weight_conversions = {}, []
        return model
