"""Seeded weights for checks."""

from collections.abc import Sequence

import numpy as np

from wavesmith.ops.quantize.reference import Array
from wavesmith.ops.weights.schemes import Scheme
from wavesmith.runtime.arrays import empty_on_host

_POWERS = [0.5, 1.0, 2.0, 4.0]


def _scales(scheme: Scheme) -> dict[str, Sequence[float]]:
    """What each array may hold, so that scales are powers of two."""
    if scheme.nested:  # 127 and 255 are the codes of 0 and 1
        return {"absmax": [127, 255], "nested_absmax": [0.5, 1.5, 3.5], "nested_offset": [0.5]}
    if scheme.format == "nvfp4":
        return {"absmax": [0x30, 0x38, 0x40, 0x48], "global_scale": [0.5, 1.0]}
    return {"absmax": [126, 127, 128, 129] if scheme.form.is_microscaled else _POWERS}


def sample_weights(
    scheme: Scheme, shape: Sequence[int], random: np.random.Generator, every_level: bool = False
) -> dict[str, Array]:
    """Without `every_level` the levels are small multiples of a quarter, so that any sum is exact."""
    parts, levels = {name: empty_on_host(*kind) for name, kind in scheme.parts(shape).items()}, scheme.levels
    with np.errstate(invalid="ignore"):
        codes = np.flatnonzero(np.abs(levels) < 2**12 if every_level else (levels % 0.25 == 0) & (np.abs(levels) < 16))
    parts["data"][...] = random.choice(codes, parts["data"].shape)
    if scheme.bits == 4:
        parts["data"] += (16 * random.choice(codes, parts["data"].shape)).astype(np.uint8)
    for name, values in (_scales(scheme) | {"zeros": range(256)}).items():
        if name in parts:
            parts[name][...] = random.choice(values, parts[name].shape)
    if scheme.order:
        parts["order"][...] = random.random(parts["order"].shape).argsort()
    return parts
