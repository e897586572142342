"""Join the experts that a checkpoint stores one by one into a stack, a matrix at a time."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.storage.published import Parts, Published
from wavesmith.ops.weights.nibbles import packed, unpacked
from wavesmith.ops.weights.schemes import MIDDLE_CODE, Scheme


def share_their_order(experts: Sequence[Sequence[Published]]) -> bool:
    """Whether each expert's matrices can be one, which takes one order of columns."""
    return all(np.array_equal(own[0].order, each.order) for own in experts for each in own)  # type: ignore[arg-type]


def _common_scheme(experts: Sequence[Sequence[Published]]) -> Scheme:
    first, members = experts[0][0], [each for own in experts for each in own]
    rows = math.gcd(*(each.scheme.block_rows for each in members), *(each.shape[0] for each in experts[0][:-1]))
    keys: dict[str, int] = {key: any(getattr(each.scheme, key) for each in members) for key in ("zeros", "order")}
    keys |= {"block_rows": rows * first.scheme.is_matrix, "quantizes_x": False}
    for each in members:
        if each.shape != first.shape or structs.replace(each.scheme, **keys) != structs.replace(first.scheme, **keys):
            raise ArgumentError(
                f"{each.name} is {each.shape} in {each.scheme}, but {first.name} is {first.shape} in {first.scheme}"
            )
    return structs.replace(first.scheme, **keys)


def stacked(name: str, experts: Sequence[Sequence[Published]]) -> Published:
    """Each expert's matrices go one below another."""
    scheme, first, (n, k) = _common_scheme(experts), experts[0][0], experts[0][0].shape
    shape = len(experts), len(experts[0]) * n, k

    def read() -> Parts:
        parts = {part: np.empty(sizes, dtype.numpy) for part, (dtype, sizes) in scheme.parts(shape).items()}
        if scheme.zeros:
            parts["zeros"] = np.empty(parts["absmax"].shape, np.uint8)
        for number, own in enumerate(experts):
            for place, each in enumerate(own):
                for part, values in _completed(each, scheme).items():
                    rooms = parts[part].reshape(len(experts), 1 if part == "order" else len(own), -1)
                    rooms[number, place % rooms.shape[1]] = values.ravel()
        return parts | ({"zeros": packed(parts["zeros"].ravel())} if scheme.zeros else {})

    tensors = {key: stored for own in experts for each in own for key, stored in each.tensors.items()}
    return Published(name, scheme, shape, first.dtype, tensors, first.scales_key, read)


def _completed(matrix: Published, scheme: Scheme) -> Parts:
    """Its arrays as the stack's scheme has them, with a byte for each zero point."""
    (n, k), parts = matrix.shape, matrix.read_parts()
    if scheme.is_matrix:
        scales = parts["absmax"].reshape(matrix.scheme.parts(matrix.shape)["absmax"][1])
        parts["absmax"] = scales.repeat(matrix.scheme.block_rows // scheme.block_rows, axis=0)[
            : -(-n // scheme.block_rows)
        ]
    if scheme.zeros:
        count = parts["absmax"].size
        parts["zeros"] = unpacked(parts["zeros"])[:count] if "zeros" in parts else np.full(count, MIDDLE_CODE)
    return ({"order": np.arange(k)} if scheme.order else {}) | parts
