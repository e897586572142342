"""Which of a model's tensors to quantize, and what transformers must be told so that it expects just those."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from wavesmith.checkpoints import experts
from wavesmith.checkpoints.regrouping import regrouped, retyped
from wavesmith.checkpoints.skeletons import Skeleton, UnknownModel, build_skeletons
from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.spec import VALUE_TYPES, Spec
from wavesmith.ops.quantize.storage.folders import Model
from wavesmith.ops.quantize.storage.stored import BITSANDBYTES_FORMATS
from wavesmith.ops.quantize.storage.tensor_files import Derived, Stored

Shapes = Mapping[str, tuple[int, ...]]
# Only for tensors with no config. No loader has expectations of those, so this is a default and cannot be wrong.
_PRECIOUS = re.compile(
    r"(^|\.)(\w*embed(?!ding_projection)\w*|\w*_emb|wte|wpe|shared|relative_attention_bias|lm_head|predictions\.decoder"
    r"|score|classifier|gate|router)(\.weight)?$|^lm_head\.|\.experts\.|\.router\."
)


@dataclass(frozen=True)
class Choice:
    tensors: dict[str, Stored]  # the model's, in the form that the loader wants
    chosen: dict[str, bool]  # and whether each is transposed first
    skipped_modules: list[str]


def _allowed(model: Model, tensors: Mapping[str, Stored], skip: Sequence[str]) -> list[str]:
    """The matrices that `skip` leaves."""
    kept: set[str] = set()
    aliases = [(name, name) for name in tensors]
    aliases += [(name, old) for name, each in tensors.items() if isinstance(each, Derived) for old in each.sources]
    for pattern in skip:
        # Whole parts of the name, anywhere in it.
        found = {name for name, alias in aliases if fnmatchcase(f".{alias}.", f"*.{pattern}.*")}
        if not found:
            raise ArgumentError(f"--skip {pattern} matches no tensor of {model.path}")
        kept |= found
    slots = {name: stored.slot for name, stored in tensors.items() if name not in kept}
    return [name for name, slot in slots.items() if len(slot.shape) == 2 and slot.dtype in VALUE_TYPES]


def _loaders(skeletons: Sequence[Skeleton], names: Collection[str]) -> list[Skeleton]:
    """The classes that the config names, or else those that fit the tensors best."""
    if declared := [each for each in skeletons if each.is_declared]:
        return declared
    misfits = [
        len(each.shapes.keys() - each.filled_by(names) - each.tied) + sum(not each.filled_by([name]) for name in names)
        for each in skeletons
    ]
    return [each for each, misfit in zip(skeletons, misfits, strict=True) if misfit == min(misfits)]


def _check_fit(model: Model, tensors: Mapping[str, Stored], loaders: list[Skeleton], classes: list[Skeleton]) -> None:
    for each in loaders:
        for name, stored in tensors.items():
            if (wanted := each.shape_of(name)) not in (None, stored.slot.shape):
                raise ArgumentError(f"{name} is {stored.slot.shape}, but the config's {each.name} needs {wanted}")
    # A head or a pooler may be absent, since some class does without it.
    lacking = []
    for each in classes:
        absent = each.layers.keys() - each.filled_by(tensors) - each.tied
        lacking.append(sorted(name for name in absent if not each.layers[name].is_head))
    if all(lacking):
        raise ArgumentError(f"{model.path} has no tensor for {lacking[0][0]} of {loaders[0].name}")


def _skip_list(layers: Mapping[str, bool]) -> list[str]:
    """transformers tries each entry as a pattern at the start of a name, and as text at its end."""
    quantized = "\n".join(name for name, is_quantized in layers.items() if is_quantized)
    return [
        f"{re.escape(name)}$" if re.search(f"^{name}|{name}$", quantized, re.MULTILINE) else name
        for name, is_quantized in layers.items()
        if not is_quantized
    ]


def _works_in_four_bits(name: str, skeleton: Skeleton) -> bool:
    if skeleton.target(name) not in skeleton.shapes:  # this class does without it
        return True
    layer = skeleton.layer_of(name)
    return layer is not None and not layer.must_stay and skeleton.keeps_parts_together(name)


def choose_layers(model: Model, spec: Spec, skip: Sequence[str]) -> Choice:
    nothing = ArgumentError(f"{model.path} has no f32, f16 or bf16 weight matrix to quantize")
    if model.config is None:
        if names := [name for name in _allowed(model, model.tensors, skip) if not _PRECIOUS.search(name)]:
            return Choice(model.tensors, dict.fromkeys(names, False), [])
        raise nothing
    skeletons = build_skeletons(model)
    loaders = _loaders(skeletons, model.tensors)
    # Any class that finds its layers here may load the result, so each has a say.
    classes = loaders + [each for each in skeletons if each not in loaders and any(map(each.layer_of, model.tensors))]
    if model.config.get("auto_map") and model.config.get("architectures") and not loaders[0].is_declared:
        raise ArgumentError(f"the class of {model.path} is in its own code, which wavesmith never runs")
    tensors = regrouped(model.tensors, classes)
    _check_fit(model, tensors, loaders, classes)

    chosen = {}
    for name in _allowed(model, tensors, skip):
        layers = [layer for each in loaders if (layer := each.layer_of(name))]
        if layers and all(layer.is_default for layer in layers):
            chosen[name] = layers[0].is_conv1d
    if not chosen:
        raise nothing
    if spec.format.name in BITSANDBYTES_FORMATS:
        chosen = {name: flag for name, flag in chosen.items() if all(_works_in_four_bits(name, c) for c in classes)}
        tensors |= {name: retyped(name, each, classes) for name, each in tensors.items() if name not in chosen}
    modules: dict[str, bool] = {}
    for each in classes:  # where two classes share a name, the first decides
        quantized = set(map(each.layer_of, chosen))
        modules = {layer.name: layer in quantized for layer in each.layers.values()} | modules
    return Choice(tensors, chosen, _skip_list(modules))


def plain_form(model: Model, quantized: Shapes) -> tuple[set[str], dict[str, list[list[str]]]]:
    """To undo `choose_layers`: the quantized tensors to transpose, and the experts to stack."""
    if "model_type" not in (model.config or {}):
        return set(), {}
    try:
        skeletons = build_skeletons(model)
    except UnknownModel:  # then transformers cannot have changed its form
        return set(), {}
    classes = [*_loaders(skeletons, model.tensors), *skeletons]
    takers = {name: next((each for each in classes if each.layer_of(name)), None) for name in quantized}
    conv1d = {
        name: each.shape_of(name)
        for name, each in takers.items()
        if each and (layer := each.layer_of(name)) and layer.is_conv1d
    }
    # A checkpoint has all of them transposed or none, and only one that is not square can show which.
    is_plain = any(shape == quantized[name] != quantized[name][::-1] for name, shape in conv1d.items())
    return set() if is_plain else set(conv1d), experts.stacks_among(filter(classes[0].is_swapped, model.tensors))


def quantization_config(spec: Spec, dtype: str, skipped_modules: list[str]) -> dict[str, Any]:
    if spec.format.name not in BITSANDBYTES_FORMATS:
        return {"quant_method": "wavesmith", "format": spec.format.name, "block_size": spec.block_size}
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": spec.format.name,
        "bnb_4bit_use_double_quant": spec.nested,
        "bnb_4bit_compute_dtype": dtype,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": skipped_modules,
    }
