"""Quantized weights under the names and the config that the compressed-tensors package reads."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from wavesmith.dtypes import DTYPES, I32, I64, DType
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.ops.quantize.storage.settings import COMPRESSED_TENSORS
from wavesmith.ops.quantize.storage.tensor_files import Slot
from wavesmith.ops.weights.schemes import Scheme

_GROUPS = (128, 64, 32)


def fitted(scheme: Scheme, lengths: Collection[int]) -> Scheme:
    """With the largest usual group that divides every row which any does."""
    size = next(size for size in _GROUPS if all(length % size == 0 for length in lengths if length % _GROUPS[-1] == 0))
    return structs.replace(scheme, block_size=size) if scheme.format == "int4" else scheme


def takes(scheme: Scheme, length: int) -> bool:
    """Whether rows can have this length. An int4 row is whole groups, and whole words."""
    return scheme.format != "int4" or length % (scheme.block_size or 8) == 0


def slots_for(name: str, scheme: Scheme, dtype: DType, shape: tuple[int, ...]) -> dict[str, Slot]:
    scales = {f"{name}_scale": Slot.of(dtype, scheme.parts(shape)["absmax"][1])}
    if scheme.format == "fp8_block":
        return {name: Slot.of(DTYPES["f8e4m3fn"], shape), **scales}
    return {
        f"{name}_packed": Slot.of(I32, (*shape[:-1], shape[-1] // 8)),
        **scales,
        f"{name}_shape": Slot.of(I64, (len(shape),)),
    }


def tensors_of(name: str, q: Quantized) -> dict[str, NDArray[Any]]:
    if q.format == "fp8_block":
        return {name: q.data, f"{name}_scale": q.absmax}
    return {f"{name}_packed": q.data, f"{name}_scale": q.absmax, f"{name}_shape": np.array(q.shape, np.int64)}


def quantization_config(scheme: Scheme, targets: Sequence[str], ignored: Sequence[str]) -> dict[str, Any]:
    is_int4 = scheme.format == "int4"
    weights: dict[str, Any] = {
        "num_bits": scheme.bits,
        "type": "int" if is_int4 else "float",
        "symmetric": True,
        "strategy": "channel",
    }
    if scheme.block_size and is_int4:
        weights |= {"strategy": "group", "group_size": scheme.block_size}
    elif scheme.block_size:
        weights |= {"strategy": "block", "block_structure": [scheme.block_rows, scheme.block_size]}
    format = "pack-quantized" if is_int4 else "float-quantized"
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": list(targets), "weights": weights, "format": format}},
        "ignore": list(ignored),
    }
