"""Which of a model's tensors to quantize, and what transformers must be told so that it expects just those."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from wavesmith.checkpoints import compressed_tensors, experts
from wavesmith.checkpoints.regrouping import regrouped, retyped
from wavesmith.checkpoints.skeletons import Skeleton, UnknownModel, build_skeletons
from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.spec import VALUE_TYPES
from wavesmith.ops.quantize.storage.folders import Model
from wavesmith.ops.quantize.storage.stored import BITSANDBYTES_FORMATS
from wavesmith.ops.quantize.storage.tensor_files import Derived, Stored
from wavesmith.ops.weights.schemes import Scheme

Shapes = Mapping[str, tuple[int, ...]]
Narrow = Callable[[Mapping[str, int]], list[str]]
# Only for tensors with no config. No loader has expectations of those, so this is a default and cannot be wrong.
_PRECIOUS = re.compile(
    r"(^|\.)(\w*embed(?!ding_projection)\w*|\w*_emb|wte|wpe|shared|relative_attention_bias|lm_head|predictions\.decoder"
    r"|score|classifier|gate|router)(\.weight)?$|^lm_head\.|\.router\."
)
_ROUTER = re.compile(r"\.(gate|router)\.weight$")  # a small error there changes which experts run


@dataclass(frozen=True)
class Choice:
    tensors: dict[str, Stored]  # the model's, in the form that the loader wants
    chosen: dict[str, bool]  # and whether each is transposed first
    modules: dict[str, bool]  # the linear layers, and whether each is quantized


def _is_precious(name: str, scheme: Scheme) -> bool:
    return bool(_PRECIOUS.search(name)) or (".experts." in name and not scheme.is_matrix)


def _allowed(
    model: Model, tensors: Mapping[str, Stored], skip: Sequence[str], ranks: Collection[int] = (2,)
) -> list[str]:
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
    return [name for name, slot in slots.items() if len(slot.shape) in ranks and slot.dtype in VALUE_TYPES]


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


def _experts(tensors: Mapping[str, Stored], allowed: Collection[str], loader: Skeleton) -> dict[str, bool]:
    """And whether each is transposed first. A stack is quantized whole or not at all."""
    kept = {loader.target(name) for name in tensors.keys() - set(allowed)}
    found = {name: loader.experts_of(name) for name in allowed if loader.target(name) not in kept}
    return {name: each.is_transposed and len(tensors[name].slot.shape) == 3 for name, each in found.items() if each}


def choose_layers(model: Model, scheme: Scheme, skip: Sequence[str], narrow: Narrow) -> Choice:
    """`narrow` takes the length of each chosen tensor's rows, and gives the tensors that the scheme can hold."""
    nothing = ArgumentError(f"{model.path} has no f32, f16 or bf16 weight matrix to quantize")
    if model.config is None:
        names = [name for name in _allowed(model, model.tensors, skip) if not _is_precious(name, scheme)]
        if names := narrow({name: model.tensors[name].slot.shape[1] for name in names}):
            return Choice(model.tensors, dict.fromkeys(names, False), {})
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
    if scheme.is_matrix:
        spared = {name for name in chosen for each in loaders if getattr(each.layer_of(name), "must_stay", False)}
        chosen = {name: flag for name, flag in chosen.items() if name not in spared and not _ROUTER.search(name)}
        chosen |= _experts(tensors, _allowed(model, tensors, skip, (2, 3)), loaders[0])
    lengths = {name: tensors[name].slot.shape[-2 if is_transposed else -1] for name, is_transposed in chosen.items()}
    if not (chosen := {name: chosen[name] for name in narrow(lengths)}):
        raise nothing
    if scheme.format in BITSANDBYTES_FORMATS:
        chosen = {name: flag for name, flag in chosen.items() if all(_works_in_four_bits(name, c) for c in classes)}
        tensors |= {name: retyped(name, each, classes) for name, each in tensors.items() if name not in chosen}
    modules: dict[str, bool] = {}
    for each in classes:  # where two classes share a name, the first decides
        quantized = set(map(each.layer_of, chosen))
        modules = {layer.name: layer in quantized for layer in each.layers.values()} | modules
    return Choice(tensors, chosen, modules)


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
    stacks = {
        name
        for name, shape in quantized.items()
        if len(shape) == 3 and getattr(classes[0].experts_of(name), "is_transposed", False)
    }
    return stacks | (set() if is_plain else set(conv1d)), experts.stacks_among(
        filter(classes[0].is_swapped, {*model.tensors, *quantized})
    )


def quantization_config(scheme: Scheme, dtype: str, choice: Choice) -> dict[str, Any]:
    if scheme.is_matrix:
        are_linear = not any(flag and len(choice.tensors[name].slot.shape) == 2 for name, flag in choice.chosen.items())
        quantized, kept = (
            [name for name, flag in choice.modules.items() if flag == wanted] for wanted in (True, False)
        )
        return compressed_tensors.quantization_config(scheme, ["Linear"] if are_linear else quantized, kept)
    if scheme.format not in BITSANDBYTES_FORMATS:
        return {"quant_method": "wavesmith", "format": scheme.format, "block_size": scheme.block_size}
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": scheme.format,
        "bnb_4bit_use_double_quant": scheme.nested,
        "bnb_4bit_compute_dtype": dtype,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": _skip_list(choice.modules),
    }
