"""Fuse, split and cast weights beforehand. transformers does so as it loads a plain model, but not a quantized one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from wavesmith.checkpoints import experts
from wavesmith.checkpoints.skeletons import Skeleton
from wavesmith.dtypes import F64
from wavesmith.ops.quantize.spec import VALUE_TYPES
from wavesmith.ops.quantize.storage.tensor_files import Derived, Slot, Stored


def _converted(group: Mapping[str, Stored], skeleton: Skeleton) -> dict[str, Stored]:
    import torch

    first = next(iter(group.values()))
    dtype = first.slot.dtype
    if dtype not in VALUE_TYPES or any(stored.slot.dtype != dtype for stored in group.values()):
        return {}
    kind = getattr(torch, dtype.long_name)

    def make(name: str) -> NDArray[Any]:
        given = {key: torch.from_numpy(each.raw()).view(kind).view(each.slot.shape) for key, each in group.items()}
        made: NDArray[Any] = skeleton.convert(given)[name].to(kind).flatten().view(torch.uint8).numpy()
        return made

    shapes = skeleton.convert({key: torch.empty(each.slot.shape, device="meta") for key, each in group.items()})
    return {
        name: Derived(Slot.of(dtype, tuple(value.shape)), first.path, first.offset, tuple(group), partial(make, name))
        for name, value in shapes.items()
    }


def retyped(name: str, stored: Stored, classes: Sequence[Skeleton]) -> Stored:
    """A tensor that stays plain, in the type that the first class to take it needs."""
    wanted = next(filter(None, (each.type_of(name) for each in classes)), None)
    if wanted is None or wanted == stored.slot.dtype or not {wanted, stored.slot.dtype} <= {F64, *VALUE_TYPES}:
        return stored
    slot = Slot.of(wanted, stored.slot.shape)
    return Derived(slot, stored.path, stored.offset, (name,), lambda: stored.read().astype(wanted.numpy))


def regrouped(stored: Mapping[str, Stored], classes: Sequence[Skeleton]) -> dict[str, Stored]:
    """In the form of the first class, wherever all of them can load that."""
    loader = classes[0]
    tensors: dict[str, Stored] = {}
    groups: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, each in stored.items():
        target = loader.target(name)
        tensors |= (
            experts.split(name, each) if loader.is_swapped(name) and target not in loader.shapes else {name: each}
        )
        if target in loader.layers and loader.shape_of(name) is None:
            groups[target][name] = each
    for group in groups.values():
        made = _converted(group, loader)
        is_direct = all(loader.layer_of(name) and loader.target(name) == name for name in made)
        if is_direct and all(each.filled_by(made) == each.filled_by(group) for each in classes):
            for name in group:
                del tensors[name]
            tensors |= made
    return tensors
