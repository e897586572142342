"""Read and write .npy and safetensors files."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from wavesmith.dtypes import DType
from wavesmith.errors import ArgumentError
from wavesmith.files import FileKind, head, replacing
from wavesmith.ops.quantize.storage.tensor_files import TYPE_NAMES

SAFETENSORS = ".safetensors"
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
