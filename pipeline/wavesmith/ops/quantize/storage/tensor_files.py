"""Read and write safetensors files a tensor at a time. The library would hold a whole file in memory."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
from numpy.typing import NDArray

from wavesmith.dtypes import DTYPES, DType
from wavesmith.errors import ArgumentError

SUFFIX = ".safetensors"
FORMAT, FORMAT_KEY = 1, "wavesmith_format"
TYPE_NAMES = {
    dtype: f"F8_{name[2:].upper().removesuffix('FN')}" if dtype.is_fp8 else name.upper()
    for name, dtype in DTYPES.items()
}
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_METADATA = "__metadata__"
_LONGEST_HEADER = 10**8  # that the library takes


@dataclass(frozen=True)
class Slot:
    """Room for a tensor. Its type may be one that wavesmith only carries along."""

    type_name: str
    shape: tuple[int, ...]
    length: int  # in bytes

    @staticmethod
    def of(dtype: DType, shape: tuple[int, ...]) -> "Slot":
        return Slot(TYPE_NAMES[dtype], shape, math.prod(shape) * dtype.size)

    @property
    def dtype(self) -> DType | None:
        return _TYPES.get(self.type_name)


@dataclass(frozen=True)
class Stored:
    slot: Slot
    path: Path
    offset: int

    def raw(self) -> NDArray[Any]:
        data = np.fromfile(self.path, np.uint8, self.slot.length, offset=self.offset)
        if data.size != self.slot.length:
            raise ArgumentError(f"{self.path} shrank while it was being read")
        return data

    def read(self) -> NDArray[Any]:
        if self.slot.dtype is None:
            raise ArgumentError(f"{self.path}: tensors of {self.slot.type_name} are not supported")
        return self.raw().view(self.slot.dtype.numpy).reshape(self.slot.shape)


@dataclass(frozen=True)
class Derived(Stored):
    """A tensor that is made from stored ones when it is read. It belongs in the file of the first."""

    sources: tuple[str, ...]
    make: Callable[[], NDArray[Any]]

    def raw(self) -> NDArray[Any]:
        return np.ascontiguousarray(self.make()).reshape(-1).view(np.uint8)


def _first_cut(file: BinaryIO) -> str:
    """Which tensor a file ends in, if its header is whole."""
    length = int.from_bytes(file.read(8), "little")
    room = os.fstat(file.fileno()).st_size - 8 - length
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        header = json.loads(file.read(length)) if room >= 0 and length < _LONGEST_HEADER else {}
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != _METADATA]
        return f"it ends before the end of {min(each for each in ends if each[0] > room)[1]}"
    return ""


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """Where each tensor lies, and the metadata."""
    with path.open("rb") as file:
        try:
            with safetensors.safe_open(path, "numpy"):  # checks the header against the file
                length = int.from_bytes(file.read(8), "little")
        except safetensors.SafetensorError as error:
            raise ArgumentError(f"{path} is not a whole safetensors file: {_first_cut(file) or error}") from None
        header = json.loads(file.read(length))
    metadata = header.pop(_METADATA, None) or {}
    if metadata.get(FORMAT_KEY, "1") not in map(str, range(1, FORMAT + 1)):
        raise ArgumentError(f"{path} has format {metadata[FORMAT_KEY]!r}, and this wavesmith reads up to {FORMAT}")
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = Stored(Slot(entry["dtype"], tuple(entry["shape"]), end - start), path, 8 + length + start)
    return tensors, metadata


def write_tensors(
    file: BinaryIO, slots: Mapping[str, Slot], metadata: Mapping[str, str], batches: Iterable[dict[str, NDArray[Any]]]
) -> None:
    """`batches` fills every slot, in any order. Each batch is emptied, so that its memory is free for the next."""
    header: dict[str, Any] = {_METADATA: {"format": "pt", **metadata, FORMAT_KEY: str(FORMAT)}}
    starts, end = {}, 0
    # With the widest types first, every tensor is aligned.
    for name, slot in sorted(slots.items(), key=lambda item: -item[1].length / max(math.prod(item[1].shape), 1)):
        starts[name], end = end, end + slot.length
        header[name] = {"dtype": slot.type_name, "shape": slot.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for batch in batches:
        for name in list(batch):
            assert batch[name].nbytes == slots[name].length, name
            file.seek(8 + len(text) + starts.pop(name))
            file.write(np.ascontiguousarray(batch.pop(name)).reshape(-1).view(np.uint8).data)
    assert not starts, f"nothing was written for {list(starts)}"
    file.flush()
    os.fsync(file.fileno())


def held_by(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and metadata of a file that is about to be replaced."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return {}, {}
    if not path.is_file():
        raise ArgumentError(f"{path} is not a file, so it is not replaced")
    try:
        return read_header(path)
    except ArgumentError as error:
        raise ArgumentError(f"{error}; it is not replaced") from None
