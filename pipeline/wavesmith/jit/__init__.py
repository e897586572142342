"""A call that finds no kernel: it takes one from a served bundle or the cache, or else has one compiled."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler.iree import Options
from wavesmith.dtypes import DType
from wavesmith.jit import cache, recording
from wavesmith.jit.family import Family
from wavesmith.runtime.binding import Given, Typed
from wavesmith.runtime.folds import Piece
from wavesmith.runtime.kernel import target_named
from wavesmith.runtime.weights import Weights
from wavesmith.schedules import NO_OVERRIDES, Overrides
from wavesmith.targets import Target


@dataclass
class Compiling:
    """The source of a Python function's kernels. `from_call` gives the spec, from the inputs and out='s types."""

    family: Family[Any, Any]
    label: str
    names: Sequence[str]
    from_call: Callable[[Sequence[Given], tuple[DType, ...]], Any]
    overrides: Overrides = NO_OVERRIDES
    sizes: Collection[str] = ()
    has_count: bool = False
    weights: Weights | None = None

    def typed(self, given: Sequence[Given], out: tuple[DType, ...]) -> Typed:
        spec = self.from_call(given, out)
        return Typed(self.family.signature(spec), functools.partial(self._obtain, spec), self.family.has_copies)

    def _obtain(self, spec: Any, target: Target, piece: Piece | None) -> Bundle | None:
        family, overrides = self.family, self.overrides
        if piece is None:
            variants = family.variants(spec, target, overrides)
        else:
            spec, variants = family.variants_for(spec, piece, target, overrides)
        if not variants:
            return None
        kernel = family.signature(spec)
        types = ", ".join(f"{each.name}: {each.dtype}" for each in kernel.inputs)
        bundle = cache.obtain(
            family.cache_path(spec, target, overrides, variants),
            lambda: family.build("kernel", spec, target, overrides, Options(), variants),
            f"{self.label} ({types}) for {target.name}",
            lambda: family.cache_paths(spec, target, overrides)[0],
            family.cache_path(spec, target, overrides, ()) if overrides == NO_OVERRIDES else None,
        )
        recording.note_spec(family, spec)
        return bundle


def precompilable(function: Callable[..., Any]) -> Any:
    """Give a function a `precompile` method. It must hand its `device=` to its kernel, and pass on a result of None."""

    def precompile(target: str, /, *args: Any, **named: Any) -> None:
        """Fill the disk cache with what this call would need on `target`. The arrays may be anywhere."""
        function(*args, **{**named, "device": target_named(target)})

    function.precompile = precompile  # type: ignore[attr-defined]
    return function
