"""Find the module of each quantized weight of a checkpoint, and make room for it there."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D

from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.storage.published import Published
from wavesmith.ops.quantize.storage.stacks import share_their_order, stacked
from wavesmith.ops.quantize.storage.stored import StoredQuantized
from wavesmith.transformers.experts import APART, HELD
from wavesmith.transformers.layers import IMPLEMENTATION, QuantizedLinear, hold

Found = Published | StoredQuantized
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class Placed(NamedTuple):
    module: str
    weight: str  # its name in that module
    found: Found
    trigger: str  # one of its tensors, as the loader will have renamed it


def _check_shape(found: Found, wanted: tuple[int, ...], model: Any) -> None:
    if found.shape != wanted:
        raise ArgumentError(f"{found.name} is {found.shape}, but the config's {type(model).__name__} needs {wanted}")


def _place_linear(model: Any, path: str, found: Found) -> None:
    module = model.get_submodule(path)
    is_plain = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    if not (is_plain or isinstance(module, Conv1D)):
        raise ArgumentError(
            f"{found.name} is quantized, but it belongs to a {type(module).__name__}, not to a linear layer"
        )
    _check_shape(found, tuple(module.weight.shape)[:: 1 if is_plain else -1], model)
    model.set_submodule(path, QuantizedLinear(found.scheme, found.shape, module.bias))


def _place_experts(model: Any, path: str, weight: str, parts: Mapping[int, list[Any]]) -> Iterator[tuple[str, Found]]:
    """`parts` are a whole stack, or else for each of an expert's matrices those of all the experts."""
    module, first = model.get_submodule(path), next(iter(parts.values()))[0]
    if not hasattr(module, "has_gate"):
        raise ArgumentError(
            f"{first.name} is quantized, but transformers gives a {type(module).__name__} no other kernels"
        )
    plain = getattr(module, weight)
    count, n, k = (plain.mT if module.is_transposed else plain).shape
    stacks = {weight: first}
    if len(first.shape) == 2:
        pieces = 2 if weight == "gate_up_proj" else 1
        if len(parts) != pieces or any(len(each) != count for each in parts.values()):
            raise ArgumentError(
                f"{first.name} is quantized, but not all of the {count} experts that make up {path}.{weight} are"
            )
        experts = list(
            zip(*(sorted(parts[i], key=lambda each: dot_natural_key(each.name)) for i in range(pieces)), strict=True)
        )
        for each in (each for own in experts for each in own):
            _check_shape(each, (n // pieces, k), model)
        if share_their_order(experts):
            stacks = {weight: stacked(first.name, experts)}
        else:
            stacks = {name: stacked(first.name, [own[i : i + 1] for own in experts]) for i, name in enumerate(APART)}
    delattr(module, weight)
    module.config._experts_implementation_internal = IMPLEMENTATION
    for name, found in stacks.items():
        _check_shape(found, (count, n // len(stacks), k), model)
        setattr(module, HELD, {**getattr(module, HELD, {}), name: hold(module, name, found.scheme, found.shape)})
        yield name, found


def place(model: Any, weights: Mapping[str, Found]) -> Iterator[Placed]:
    """A weight that this class of model does without is left out."""
    steps, known = get_model_conversion_mapping(model), model.state_dict()
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    renamings = [step for step in steps if not isinstance(step, WeightConverter)]
    groups: dict[str, dict[int, list[Found]]] = defaultdict(lambda: defaultdict(list))
    for name, found in weights.items():
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if target not in known and name in known:
            target, pattern = name, None
        step = next((each for each in converters if pattern in each.source_patterns), None)
        if target in known and step and [type(each).__name__ for each in step.operations] not in _STACKING:
            raise ArgumentError(f"{name} is quantized, but transformers rearranges it as it loads {target}")
        if target in known:
            groups[target][step.source_patterns.index(pattern) if step else 0].append(found)
    for target, parts in groups.items():
        path, _, weight = target.rpartition(".")
        if known[target].dim() == 3:
            own = list(_place_experts(model, path, weight, parts))
        else:
            _place_linear(model, path, parts[0][0])
            own = [(weight, parts[0][0])]
        for name, found in own:
            yield Placed(path, name, found, rename_source_key(found.scales_key, renamings, [])[0])
