"""What the command line needs from each op family: to build its entries of kernels.toml, and to check them."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from wavesmith.bundle.manifest import FAMILIES, Bundle, Kernel
from wavesmith.compiler.iree import Options
from wavesmith.errors import BundleError, WavesmithError
from wavesmith.schedules import Overrides
from wavesmith.targets import Target


class Mismatch(WavesmithError):
    """A kernel's result differs from its reference."""


class CannotVerify(WavesmithError):
    """There is nothing to compare this kernel with."""


@dataclass(frozen=True)
class Recipe:
    """A valid entry. `cache_path` says where the Python functions would look for what `build` gives."""

    build: Callable[[Target, Overrides, Options], Bundle]
    cache_path: Callable[[Target, Overrides], Path] | None = None


class Family(Protocol):
    OPS: tuple[str, ...]  # the values of `op` in kernels.toml
    KEYS: tuple[str, ...]  # an entry's other keys

    def recipe(self, name: str, op: str, entry: Mapping[str, Any], folder: Path) -> Recipe:
        """Paths in the entry are relative to `folder`."""

    def verify(
        self, bundle: Bundle, kernel: Kernel, call: Callable[..., Any], random: np.random.Generator
    ) -> Iterator[str]:
        """Yield each case's name, then run it with `call` on NumPy arrays. Raises Mismatch."""


def family(name: str) -> Family:
    if name not in FAMILIES:
        raise BundleError(f"this wavesmith does not know {name!r} kernels; upgrade it")
    return cast(Family, importlib.import_module(f"wavesmith.families.{name}"))


def by_op() -> dict[str, Family]:
    return {op: family(name) for name in FAMILIES for op in family(name).OPS}
