"""A Quantized as tensors in a file, under bitsandbytes' keys. docs/quantize.md describes them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.dtypes import F32, U8, DType, find_dtype
from wavesmith.errors import ArgumentError, WavesmithError
from wavesmith.files import replacing
from wavesmith.ops.elementwise.functions import add
from wavesmith.ops.quantize.kernels import dequantizer, described
from wavesmith.ops.quantize.spec import FORMATS, NESTED_BLOCK, TABLE_LENGTH, Spec
from wavesmith.ops.quantize.storage.folders import read_json
from wavesmith.ops.quantize.storage.tensor_files import Slot, Stored, held_by, write_tensors
from wavesmith.ops.quantize.tables import levels
from wavesmith.ops.weights.schemes import MATRIX_FORMATS, Scheme, flat_scheme, scheme_of_parts
from wavesmith.runtime.arrays import as_numpy, view_of
from wavesmith.runtime.signature import Checked
from wavesmith.runtime.views import HOST
from wavesmith.schedules import NO_OVERRIDES

BITSANDBYTES_FORMATS = ("nf4", "fp4")
_STATE = ".quant_state."
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", "zeros", "global_scale", "order")
_LONGEST_NUMBER = -1.1754943508222875e-38
_DYNAMIC = levels(FORMATS["int8"])


class State(msgspec.Struct, frozen=True, omit_defaults=True):
    quant_type: str
    blocksize: int
    dtype: str
    shape: tuple[int, ...]
    nested_blocksize: int | None = None
    nested_dtype: str | None = None
    nested_offset: float | None = None
    block_rows: int = 0
    quantizes_x: bool = False

    @staticmethod
    def of(scheme: Scheme, dtype: DType, shape: tuple[int, ...]) -> "State":
        """A file's header comes before its values are known, so this has room for any offset."""
        state = State(
            scheme.format,
            scheme.block_size,
            dtype.long_name,
            shape,
            block_rows=scheme.block_rows,
            quantizes_x=scheme.quantizes_x,
        )
        nesting = {"nested_blocksize": NESTED_BLOCK, "nested_dtype": F32.long_name, "nested_offset": _LONGEST_NUMBER}
        return msgspec.structs.replace(state, **nesting) if scheme.nested else state

    def key(self, name: str) -> str:
        owner = "bitsandbytes" if self.quant_type in BITSANDBYTES_FORMATS else "wavesmith"
        return f"{name}{_STATE}{owner}__{self.quant_type}"


class Held(Protocol):
    """A Quantized."""

    @property
    def layout(self) -> Scheme: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def arrays(self) -> dict[str, Any]: ...


def _check_parts(scheme: Scheme, shape: tuple[int, ...], parts: Mapping[str, Any]) -> None:
    table = (Parameter("table", F32.name, shape=(TABLE_LENGTH,)),) * ("table" in parts)
    if scheme.is_matrix and len(shape) < 2:
        raise ArgumentError(f"{scheme.format} is for matrices, not for shape {shape}")
    kernel = Kernel(str(scheme).removeprefix("nested "), "", {}, (*scheme.parameters(shape), *table), ())
    for name in (each.name for each in kernel.inputs if each.name not in parts):
        raise ArgumentError(f"its {name} is missing")
    Checked(kernel, [view_of(parts[each.name]) for each in kernel.inputs])


def _key(name: str, part: str) -> str:
    return name if part == "data" else f"{name}.{part}"


def slots_for(name: str, scheme: Scheme, dtype: DType, shape: tuple[int, ...]) -> dict[str, Slot]:
    parts, state = scheme.parts(shape), State.of(scheme, dtype, shape)
    slots = {_key(name, part): Slot.of(*kind) for part, kind in parts.items() if part != "nested_offset"}
    if not scheme.is_matrix:
        slots[f"{name}.quant_map"] = Slot.of(F32, scheme.levels.shape)
    if scheme.nested:
        slots[f"{name}.nested_quant_map"] = Slot.of(F32, _DYNAMIC.shape)
    return slots | {state.key(name): Slot.of(U8, (len(msgspec.json.encode(state)),))}


def parts_on_host(name: str, q: Held) -> dict[str, NDArray[Any]]:
    moved = [array.detach().cpu() if hasattr(array, "detach") else array for array in q.arrays.values()]
    held = {part: described(part, array) for part, array in zip(q.arrays, moved, strict=True)}
    views = {part: view_of(array) for part, array in held.items()}
    if any(view.device != HOST for view in views.values()):
        raise ArgumentError(f"{name} is on a GPU; copy its arrays to the host first")
    _check_parts(q.layout, q.shape, held)
    parts = {part: np.asarray(as_numpy(array), views[part].dtype.numpy) for part, array in held.items()}
    return parts if all(isinstance(array, np.ndarray) for array in moved) else {p: a.copy() for p, a in parts.items()}


def tensors_of(name: str, q: Held) -> dict[str, NDArray[Any]]:
    parts, scheme = parts_on_host(name, q), q.layout
    state = State.of(scheme, find_dtype(q.dtype), q.shape)
    length = len(msgspec.json.encode(state))
    if scheme.nested:
        state = msgspec.structs.replace(state, nested_offset=parts.pop("nested_offset").item())
        parts["nested_quant_map"] = _DYNAMIC
    if not math.isfinite(state.nested_offset or 0):
        raise ArgumentError(f"{name} held an infinite value, so its nested scales have no mean to store")
    if not scheme.is_matrix:  # bitsandbytes' FP4 map has no negative zero, though its kernels do
        parts["quant_map"] = parts.pop("table", scheme.levels + np.float32(0))
    text = np.frombuffer(msgspec.json.encode(state).ljust(length), np.uint8)
    return {_key(name, part): array for part, array in parts.items()} | {state.key(name): text}


@dataclass(frozen=True)
class StoredQuantized:
    """Found in a checkpoint, and not read yet."""

    name: str
    state: State
    tensors: dict[str, Stored]  # all that belong to it

    @property
    def format(self) -> str:
        return self.state.quant_type

    @property
    def shape(self) -> tuple[int, ...]:
        return self.state.shape

    @property
    def dtype(self) -> str:
        return self.state.dtype

    @property
    def scales_key(self) -> str:
        return f"{self.name}.absmax"

    @property
    def scheme(self) -> Scheme:
        """As `wavesmith quantize` writes it."""
        return flat_scheme(self.format, self.state.blocksize, self.state.nested_offset is not None)

    def read(self) -> dict[str, Any]:
        """The fields of a Quantized."""
        state = self.state
        keys = {
            "format": self.format,
            "block_size": state.blocksize,
            "block_rows": state.block_rows,
            "quantizes_x": state.quantizes_x,
        }
        try:
            parts = self._parts()
            _check_parts(scheme_of_parts(parts, **keys), self.shape, parts)
        except WavesmithError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        return {**keys, "shape": self.shape, "dtype": self.dtype, **parts}

    def _part(self, part: str) -> NDArray[Any]:
        if f"{self.name}.{part}" not in self.tensors:
            raise ArgumentError(f"its {part} is missing")
        return self.tensors[f"{self.name}.{part}"].read()

    def _parts(self) -> dict[str, Any]:
        state, parts = self.state, {"absmax": self._part("absmax")}
        if self.format in MATRIX_FORMATS:
            parts |= {part: self._part(part) for part in _PARTS[-3:] if f"{self.name}.{part}" in self.tensors}
            return {"data": self.tensors[self.name].read(), **parts}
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
            state = msgspec.convert(read_json(tensors[key].raw().tobytes(), key), State)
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
        for key, slot in slots_for(name, q.layout, find_dtype(q.dtype), q.shape).items():
            if slots.setdefault(key, slot) is not slot:
                raise ArgumentError(f"two tensors would both be stored as {key}")
    held, _ = held_by(path)
    for key in sorted(set(held).difference(*(each.tensors for each in find_quantized(held).values()))):
        raise ArgumentError(f"{path} holds {key}, which is not quantized and would be lost")
    with replacing(path) as partial, partial.open("wb") as file:
        write_tensors(file, slots, {}, (tensors_of(name, q) for name, q in tensors.items()))
