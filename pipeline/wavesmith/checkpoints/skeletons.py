"""Ask transformers how it would load a model in 4 bits. Its classes are built on the meta device, with no weights."""

import importlib
import json
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any

from wavesmith.checkpoints.weight_uses import used_weights
from wavesmith.dtypes import BY_LONG_NAME, DType
from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.storage.folders import CONFIG, Model


class UnknownModel(ArgumentError):
    """transformers has no such model_type."""


@dataclass(frozen=True)
class Layer:
    """A linear layer."""

    name: str
    is_conv1d: bool  # its plain weight is [in, out], but it is quantized as [out, in] like any other
    is_default: bool  # not one that transformers spares unasked, such as the output head
    must_stay: bool  # transformers cannot load or run it in 4 bits
    is_head: bool  # it lies outside the base model


def _cause(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


class Skeleton:
    """One class that can load the model."""

    def __init__(self, kind: Any, config: Any, is_declared: bool) -> None:
        from transformers import BitsAndBytesConfig
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, build_glob_alternation
        from transformers.quantizers import AutoHfQuantizer
        from transformers.utils import ContextManagers

        self.name, self.is_declared = kind.__name__, is_declared
        self._quantizer = AutoHfQuantizer.from_config(BitsAndBytesConfig(load_in_4bit=True), pre_quantized=True)
        config = deepcopy(config)
        # A config may name kernels on the hub, which are code too.
        config._attn_implementation = config._experts_implementation = "eager"
        # The type, is_quantized, two switches that stay off, and the config. Early versions take only the first few.
        given = (config.dtype, True, False, False, config)[: len(signature(kind.get_init_context).parameters)]
        with ContextManagers(kind.get_init_context(*given)):
            self._model = kind(config).eval()
        plain, modules = self._model.state_dict(), dict(self._model.named_modules())
        self._quantizer._convert_model_for_quantization(self._model)
        now = dict(self._model.named_modules())
        self._swapped = tuple(f"{name}." for name, module in modules.items() if now.get(name, module) is not module)
        state, plan = self._model.state_dict(), self._model._get_dtype_plan(config.dtype)
        self.shapes = {name: tuple(value.shape) for name, value in state.items()}
        in_f32 = set(filter(build_glob_alternation(list(plan))[0].search, state)) if plan else ()
        self._types = {name: "float32" if name in in_f32 else str(value.dtype) for name, value in state.items()}
        self.tied = {name for pair in self._model.all_tied_weights_keys.items() for name in pair}
        self._known = plain | self.shapes
        steps = get_model_conversion_mapping(self._model, None, self._quantizer)
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._renamings = [step for step in steps if not isinstance(step, WeightConverter)]
        self._parts = self._quantizer.get_weight_conversions()[0].source_patterns
        self._rename = cache(self._find_name)
        self.layers = self._find_layers()

    def _find_name(self, key: str) -> tuple[str, str | None]:
        """The parameter's name, and the pattern of the conversion that leads to it."""
        from transformers.core_model_loading import rename_source_key

        prefix = self._model.base_model_prefix
        target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._known)
        return (key, None) if target not in self._known and key in self._known else (target, pattern)

    def target(self, key: str) -> str:
        """The parameter that a stored tensor goes into, or a name that the class does not have."""
        return self._rename(key)[0]

    def filled_by(self, keys: Iterable[str]) -> set[str]:
        """As `target`, but a tensor that the loader splits fills several parameters."""
        filled = set()
        for target, pattern in map(self._rename, keys):
            ends = next((step.target_patterns for step in self._converters if pattern in step.source_patterns), [""])
            filled |= {target.replace(ends[0], end) for end in ends}
        return filled & self.shapes.keys()

    def shape_of(self, key: str) -> tuple[int, ...] | None:
        """The shape that a stored tensor must have, if the loader takes it as it stands."""
        target, pattern = self._rename(key)
        return self.shapes.get(target) if pattern in (None, "weight") else None

    def type_of(self, key: str) -> DType | None:
        """The type that a weight must be stored in. The loader casts every weight of a plain model, but none here."""
        target, pattern = self._rename(key)
        return BY_LONG_NAME.get(self._types.get(target, "").removeprefix("torch.")) if pattern == "weight" else None

    def is_swapped(self, key: str) -> bool:
        """Whether the tensor's module gives way to one of another build when the model is quantized."""
        return bool(self._swapped) and self.target(key).startswith(self._swapped)

    def layer_of(self, key: str) -> Layer | None:
        """The layer whose weight this is, as it stands: not once it is fused with others, split or permuted."""
        target, pattern = self._rename(key)
        return self.layers.get(target) if pattern == "weight" else None

    def experts_of(self, key: str) -> Any:
        """The module whose stack of matrices a tensor goes into, if that module takes other kernels."""
        path, _, leaf = (target := self.target(key)).rpartition(".")
        module = self._model.get_submodule(path) if len(self.shapes.get(target, ())) == 3 else None
        return module if hasattr(module, "has_gate") and leaf.endswith("_proj") else None

    def keeps_parts_together(self, key: str) -> bool:
        """Whether the scales and state that are stored beside a weight are renamed as it is."""
        return all(self._rename(key.removesuffix("weight") + part) == (self.target(key), part) for part in self._parts)

    def convert(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Fuse or split PyTorch tensors that share a target, as the loader would."""
        from transformers.core_model_loading import dot_natural_key

        keys = sorted(tensors, key=dot_natural_key)
        target, pattern = self._rename(keys[0])
        step = deepcopy(next(step for step in self._converters if pattern in step.source_patterns))
        for key in keys:
            step.add_tensor(target, key, self._rename(key)[1], tensors[key])
        try:
            made = step.convert(target, model=self._model, config=self._model.config)
        except Exception as error:
            raise ArgumentError(f"{self.name} cannot make {target} from {keys[0]}: {_cause(error)}") from None
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def _find_layers(self) -> dict[str, Layer]:
        """By the name of the weight."""
        import torch
        from transformers.pytorch_utils import Conv1D
        from transformers.quantizers.quantizers_utils import should_convert_module

        model = self._model
        always_skipped = list(model._keep_in_fp32_modules or ())
        skipped = self._quantizer.get_modules_to_not_convert(model, None, always_skipped)
        linear = {each for each in model.modules() if isinstance(each, Conv1D | torch.nn.Linear)}
        used = {id(weight) for module in model.modules() if module not in linear for weight in used_weights(module)}
        body = set(model.base_model.modules())
        return {
            f"{name}.weight": Layer(
                name,
                isinstance(module, Conv1D),
                should_convert_module(name, skipped),
                not (isinstance(module, Conv1D) or type(module) is torch.nn.Linear)
                or f"{name}.weight" in self.tied
                or id(module.weight) in used
                or not should_convert_module(name, always_skipped),
                module not in body,
            )
            for name, module in model.named_modules()
            if module in linear
        }


@contextmanager
def _offline_and_quiet() -> Iterator[None]:
    from transformers.utils import logging

    hub: Any = importlib.import_module("huggingface_hub.constants")
    was_offline, verbosity = hub.HF_HUB_OFFLINE, logging.get_verbosity()
    hub.HF_HUB_OFFLINE = True
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
            yield
    finally:
        hub.HF_HUB_OFFLINE = was_offline
        logging.set_verbosity(verbosity)


def _build(settings: dict[str, Any]) -> list[Skeleton]:
    import transformers
    from transformers.models.auto import modeling_auto

    with tempfile.TemporaryDirectory() as folder:  # where there is no code to run
        text = json.dumps(settings).replace('"auto_map":', '"unused_auto_map":')
        (Path(folder) / CONFIG).write_text(text, encoding="utf-8")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for part in filter(None, (getattr(config, key) for key in config.sub_configs)):
        part.dtype = config.dtype

    declared = list(config.architectures or ())
    names = declared.copy()
    for title, mapping in vars(modeling_auto).items():
        if title.startswith("MODEL_") and title.endswith("_MAPPING_NAMES"):
            found = mapping.get(config.model_type, ())
            names += [found] if isinstance(found, str) else found
    skeletons, failures = [], []
    for name in dict.fromkeys(names):
        kind: Any = getattr(transformers, name, None)
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            continue
        # An auto class may load the text model alone.
        own = config.get_text_config() if kind.config_class is config.sub_configs.get("text_config") else config
        try:
            skeletons.append(Skeleton(kind, own, name in declared and own is config))
        except Exception as error:
            if name in declared:
                raise
            failures.append(error)
    if not skeletons:
        raise failures[0] if failures else LookupError(f"it has no class for the model_type {config.model_type!r}")
    return skeletons


def build_skeletons(model: Model) -> list[Skeleton]:
    """The classes that the config names, and then the others that transformers' auto classes may pick for it."""
    assert model.config is not None
    try:
        importlib.import_module("torch")
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise ArgumentError(
            f"only transformers can tell the layers of {model.path}, and {error.name} is not installed;"
            " install wavesmith[models]"
        ) from None
    peer, kind = f"transformers {transformers.__version__}", model.config.get("model_type")
    if str(kind) not in transformers.CONFIG_MAPPING:
        raise UnknownModel(
            f"{peer} does not know the model_type {kind!r} of {model.path}, so it cannot tell the layers;"
            " a .safetensors file can still be converted alone"
        )
    try:
        with _offline_and_quiet():
            return _build(model.config | {"dtype": model.dtype})
    except Exception as error:  # a config can upset a model's code in any way
        raise ArgumentError(f"{peer} cannot build the model of {model.path}: {_cause(error)}") from None
