"""Read and write .npy and safetensors files."""

import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from wavesmith.dtypes import DType, find_dtype
from wavesmith.errors import ArgumentError, suggest
from wavesmith.files import FileKind, head, replacing, user_path
from wavesmith.ops.quantize.storage.tensor_files import TYPE_NAMES

SAFETENSORS = ".safetensors"
_LINE_BYTES = 128
_FROM_RUN = {"written_by": "wavesmith run"}
_SAFETENSORS_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


def read_npy(path: Path, expected: DType | None) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, TypeError, EOFError, OverflowError, RecursionError, TokenError) as error:
        raise ArgumentError(f"{path} is not a .npy file of numbers: {error}") from None
    # The format has no names for bf16 and fp8, so NumPy saves them as bare bytes.
    if array.dtype.kind == "V" and not array.dtype.names and expected and expected.numpy.kind == "V":
        return array.view(expected.numpy) if array.itemsize == expected.size else array
    return array


def read_safetensors(path: Path) -> dict[str, NDArray[Any]]:
    try:
        tensors = dict(safetensors.deserialize(path.read_bytes()))
    except safetensors.SafetensorError as error:
        raise ArgumentError(f"{path} is not a whole safetensors file: {error}") from None
    return {
        name: np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]].numpy).reshape(tensor["shape"])
        for name, tensor in tensors.items()
        if tensor["dtype"] in _SAFETENSORS_TYPES
    }


def zeros(dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
    """They start on a cache line, and take no memory until they are touched."""
    room = np.zeros(math.prod(shape) * dtype.size + _LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype.numpy, room, -room.ctypes.data % _LINE_BYTES)


def file_and_tensor(word: str) -> tuple[Path, str]:
    file, _, tensor = word.rpartition(":") if f"{SAFETENSORS}:" in word.lower() else (word, "", "")
    return user_path(file), tensor


def read_array(word: str, expected: DType | None, usual_tensor: str = "") -> NDArray[Any]:
    """From FILE.npy, FILE.safetensors[:TENSOR] or zeros:TYPE:SHAPE."""
    if word.startswith("zeros:"):
        if not (match := re.fullmatch(r"zeros:(\w+):([0-9]{1,12}(?:x[0-9]{1,12}){0,7})", word)):
            raise ArgumentError(f"{word!r:.60} is not zeros:TYPE:SHAPE, such as zeros:f32:64x128")
        if math.prod(shape := tuple(map(int, match[2].split("x")))) > 2**48:
            raise ArgumentError(f"{word} is too large")
        return zeros(find_dtype(match[1]), shape)
    file, tensor = file_and_tensor(word)
    if not file.name.lower().endswith(SAFETENSORS):
        return read_npy(file, expected)
    tensors = read_safetensors(file)
    tensor = tensor or (next(iter(tensors)) if len(tensors) == 1 else usual_tensor)
    if tensor not in tensors:
        raise ArgumentError(f"{file} has no tensor {tensor!r} of a supported type; {suggest(tensor, tensors)}")
    return tensors[tensor]


def kind_of(path: Path, names: Collection[str]) -> FileKind:
    """What `write_arrays` puts there. Models are safetensors files too, so being one is not enough."""

    def holds_results(path: Path) -> bool:
        with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
            return bool(file.metadata() == _FROM_RUN or set(file.keys()) == set(names))
        return False

    if path.suffix.lower() == SAFETENSORS:
        return FileKind("a safetensors file of a kernel's results", holds_results)
    return FileKind("a .npy file", lambda path: head(path, 6) == np.lib.format.MAGIC_PREFIX)


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """A .npy file takes exactly one."""
    with replacing(path) as partial:
        if path.suffix.lower() == SAFETENSORS:
            # safetensors writes memory as it lies, whatever the strides.
            dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
            partial.write_bytes(safetensors.numpy.save(dense, _FROM_RUN))
            return
        (array,) = arrays.values()
        with partial.open("wb") as file:
            np.save(file, array.view(f"V{array.itemsize}") if array.dtype.name.startswith("float8") else array)
