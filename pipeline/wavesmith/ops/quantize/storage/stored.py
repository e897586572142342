"""A Quantized as tensors in a file, under bitsandbytes' keys. docs/quantize.md describes them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from wavesmith.dtypes import F32, U8, find_dtype
from wavesmith.errors import ArgumentError, WavesmithError
from wavesmith.files import replacing
from wavesmith.ops.elementwise.functions import add
from wavesmith.ops.quantize.kernels import dequantizer, described
from wavesmith.ops.quantize.spec import FORMATS, NESTED_BLOCK, Spec
from wavesmith.ops.quantize.storage.folders import read_json
from wavesmith.ops.quantize.storage.tensor_files import Slot, Stored, held_by, write_tensors
from wavesmith.ops.quantize.tables import levels
from wavesmith.runtime.arrays import as_numpy, view_of
from wavesmith.runtime.signature import Checked
from wavesmith.runtime.views import HOST
from wavesmith.schedules import NO_OVERRIDES

BITSANDBYTES_FORMATS = ("nf4", "fp4")
_STATE = ".quant_state."
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_LONGEST_NUMBER = -1.1754943508222875e-38
_DYNAMIC = levels(FORMATS["int8"])


class Held(Protocol):
    """A Quantized."""

    @property
    def spec(self) -> Spec: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def arrays(self) -> dict[str, Any]: ...


def _check_parts(spec: Spec, shape: tuple[int, ...], parts: Mapping[str, Any]) -> None:
    kernel = msgspec.structs.replace(spec.signature, name=f"{spec.format.name} in blocks of {spec.block_size}")
    Checked(kernel, [*(view_of(parts[each.name]) for each in kernel.inputs[:-1]), math.prod(shape), None])


class _State(msgspec.Struct, frozen=True, omit_defaults=True):
    quant_type: str
    blocksize: int
    dtype: str
    shape: tuple[int, ...]
    nested_blocksize: int | None = None
    nested_dtype: str | None = None
    nested_offset: float | None = None


def _state_key(name: str, spec: Spec) -> str:
    owner = "bitsandbytes" if spec.format.name in BITSANDBYTES_FORMATS else "wavesmith"
    return f"{name}{_STATE}{owner}__{spec.format.name}"


def _state_text(spec: Spec, shape: tuple[int, ...], offset: float) -> bytes:
    nesting = (NESTED_BLOCK, F32.long_name, offset) if spec.nested else ()
    return msgspec.json.encode(_State(spec.format.name, spec.block_size, spec.dtype.long_name, shape, *nesting))


def slots_for(name: str, spec: Spec, shape: tuple[int, ...]) -> dict[str, Slot]:
    """A file's header comes before its values are known, so the state has room for any offset."""
    parts = spec.parts(math.prod(shape))
    slots = {name: Slot.of(*parts["data"]), f"{name}.absmax": Slot.of(*parts["absmax"])}
    slots[f"{name}.quant_map"] = Slot.of(F32, levels(spec.format).shape)
    if spec.nested:
        slots[f"{name}.nested_absmax"] = Slot.of(*parts["nested_absmax"])
        slots[f"{name}.nested_quant_map"] = Slot.of(F32, _DYNAMIC.shape)
    return slots | {_state_key(name, spec): Slot.of(U8, (len(_state_text(spec, shape, _LONGEST_NUMBER)),))}


def tensors_of(name: str, q: Held) -> dict[str, NDArray[Any]]:
    moved = [array.detach().cpu() if hasattr(array, "detach") else array for array in q.arrays.values()]
    held = {part: described(part, array) for part, array in zip(q.arrays, moved, strict=True)}
    views = {part: view_of(array) for part, array in held.items()}
    if any(view.device != HOST for view in views.values()):
        raise ArgumentError(f"{name} is on a GPU; copy its arrays to the host first")
    _check_parts(q.spec, q.shape, held)
    parts = {part: np.asarray(as_numpy(array), views[part].dtype.numpy) for part, array in held.items()}
    parts = parts if all(isinstance(array, np.ndarray) for array in moved) else {p: a.copy() for p, a in parts.items()}
    offset = parts["nested_offset"].item() if q.spec.nested else 0.0
    if not math.isfinite(offset):
        raise ArgumentError(f"{name} held an infinite value, so its nested scales have no mean to store")
    state = _state_text(q.spec, q.shape, offset).ljust(len(_state_text(q.spec, q.shape, _LONGEST_NUMBER)))
    # bitsandbytes' FP4 map has no negative zero, though its kernels do.
    tensors = {name: parts["data"], f"{name}.quant_map": parts.get("table", levels(q.spec.format) + np.float32(0))}
    tensors |= {f"{name}.absmax": parts["absmax"], _state_key(name, q.spec): np.frombuffer(state, np.uint8)}
    if q.spec.nested:
        tensors |= {f"{name}.nested_absmax": parts["nested_absmax"], f"{name}.nested_quant_map": _DYNAMIC}
    return tensors


@dataclass(frozen=True)
class StoredQuantized:
    """Found in a checkpoint, and not read yet."""

    name: str
    state: _State
    tensors: dict[str, Stored]  # all that belong to it

    def read(self) -> dict[str, Any]:
        """The fields of a Quantized."""
        state = self.state
        try:
            parts = self._parts()
            kind = find_dtype(state.dtype), state.blocksize, "nested_offset" in parts, "table" in parts
            _check_parts(Spec.of("dequantize", state.quant_type, *kind), state.shape, parts)
        except WavesmithError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        return {
            "format": state.quant_type,
            "block_size": state.blocksize,
            "shape": state.shape,
            "dtype": state.dtype,
            **parts,
        }

    def _part(self, part: str) -> NDArray[Any]:
        if f"{self.name}.{part}" not in self.tensors:
            raise ArgumentError(f"its {part} is missing")
        return self.tensors[f"{self.name}.{part}"].read()

    def _parts(self) -> dict[str, Any]:
        state, parts = self.state, {"absmax": self._part("absmax")}
        if state.quant_type == "int8" and not np.array_equal(table := self._part("quant_map"), _DYNAMIC):
            parts["table"] = table
        if state.nested_offset is not None:
            codes, outer, table = parts["absmax"], self._part("nested_absmax"), self._part("nested_quant_map")
            if state.nested_blocksize == NESTED_BLOCK and np.array_equal(table, _DYNAMIC):
                parts |= {"nested_absmax": outer, "nested_offset": np.array(state.nested_offset, np.float32)}
            else:  # nested in a way that the fused kernels do not know
                spec = Spec.of("dequantize", "int8", F32, state.nested_blocksize or 0, False, True)
                scales = dequantizer(spec, codes.shape, NO_OVERRIDES)(codes, outer, table, codes.size)
                parts["absmax"] = add(scales, state.nested_offset)
        # bitsandbytes may store the bytes under any type.
        data = self.tensors[self.name].raw().reshape((-1, 1) if state.quant_type in BITSANDBYTES_FORMATS else -1)
        return {"data": data, **parts}


def find_quantized(tensors: Mapping[str, Stored]) -> dict[str, StoredQuantized]:
    found = {}
    for key in (key for key in tensors if _STATE in key):
        name = key.rpartition(_STATE)[0]
        try:
            state = msgspec.convert(read_json(tensors[key].raw().tobytes(), key), _State)
        except msgspec.ValidationError as error:
            raise ArgumentError(f"{key}: {error}") from None
        find_dtype(state.dtype)
        if name not in tensors or min(state.shape, default=0) < 0:
            raise ArgumentError(f"{key} describes no tensor of this checkpoint")
        keys = [name, key, *(f"{name}.{part}" for part in _PARTS)]
        found[name] = StoredQuantized(name, state, {each: tensors[each] for each in keys if each in tensors})
    return found


def save_quantized(path: Path, tensors: Mapping[str, Held]) -> None:
    slots: dict[str, Slot] = {}
    for name, q in tensors.items():
        for key, slot in slots_for(name, q.spec, q.shape).items():
            if slots.setdefault(key, slot) is not slot:
                raise ArgumentError(f"two tensors would both be stored as {key}")
    held, _ = held_by(path)
    for key in sorted(set(held).difference(*(each.tensors for each in find_quantized(held).values()))):
        raise ArgumentError(f"{path} holds {key}, which is not quantized and would be lost")
    with replacing(path) as partial, partial.open("wb") as file:
        write_tensors(file, slots, {}, (tensors_of(name, q) for name, q in tensors.items()))
