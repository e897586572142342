"""Bind a call: find its kernel's types, check it, and choose its launches. None of this needs a device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from msgspec import structs

from wavesmith.bundle.formula import ALIGNMENT
from wavesmith.bundle.manifest import Bundle, Kernel, Memory, Parameter, Variant
from wavesmith.dtypes import DType
from wavesmith.errors import ArgumentError, BundleError
from wavesmith.runtime import arrays, choice
from wavesmith.runtime.folds import Piece
from wavesmith.runtime.invocation import Invocation
from wavesmith.runtime.signature import Checked, names_of
from wavesmith.runtime.views import View, dense_strides
from wavesmith.runtime.weights import Weights
from wavesmith.targets import Target

Given = View | bool | int | float


class Typed(NamedTuple):
    """A kernel for one set of types. `obtain` gives a bundle of it alone: for one piece, or with no piece for any."""

    signature: Kernel
    obtain: Callable[[Target, Piece | None], Bundle | None]
    has_copies: bool


class Source(Protocol):
    """Where a kernel's code comes from: a bundle, or the cache and the compiler."""

    label: str
    names: Sequence[str]  # of the inputs that a caller passes
    sizes: Collection[str]  # those of them whose values shape the call
    has_count: bool
    weights: Weights | None

    def typed(self, given: Sequence[Given], out: tuple[DType, ...]) -> Typed:
        """`out` is empty when the caller brings no out=."""


class Bundled:
    """A kernel of a loaded bundle: one set of types, and a fixed list of variants."""

    def __init__(self, bundle: Bundle, kernel: Kernel, weights: Weights | None = None) -> None:
        self._bundle, self._kernel, self.label, self.weights = bundle.only(kernel), kernel, kernel.name, weights
        self.names: Sequence[str] = [each.name for each in kernel.passed]
        self.sizes: Collection[str] = [each.name for each in kernel.passed if each.is_size]
        self.has_count = any(each.role == "count" for each in kernel.outputs)

    def typed(self, given: Sequence[Given], out: tuple[DType, ...]) -> Typed:
        return Typed(self._kernel, lambda target, piece: self._bundle, bool(self._kernel.copies))


@dataclass(frozen=True)
class Launches:
    staged: frozenset[int]  # the arrays that the functions get dense copies of
    arguments: list[Any]  # as the functions get them
    invocations: list[Invocation]
    scratch_bytes: int


class Bound:
    """`values` are the inputs, then `out_count` results, and then any array for the counts."""

    def __init__(self, source: Source, values: Sequence[Any], out_count: int | None) -> None:
        given = [arrays.view_of(each) if type(each) in arrays.ADAPTERS else each for each in values]
        inputs, outs = given[: len(source.names)], given[len(source.names) :]
        if not all(isinstance(each, View) for each in outs):
            raise ArgumentError("out= and count= take arrays, not scalars")
        self.typed = source.typed(inputs, tuple(view.dtype for view in outs[: out_count or 0]))
        self.kernel = kernel = structs.replace(self.typed.signature, name=source.label)
        results = [n for n, each in enumerate(kernel.outputs, len(kernel.inputs)) if each.role != "count"]
        if out_count not in (None, len(results)):
            raise ArgumentError(f"{source.label} has {len(results)} results, but out= holds {out_count}")
        self.positions = [n for n, each in enumerate(kernel.inputs) if not each.is_storage] + results[: out_count or 0]
        self.positions += [len(kernel.parameters) - 1] * (len(values) - len(self.positions))
        self.names, self.arguments = names_of(kernel), self.by_position(given)
        checked = Checked(kernel, self.arguments)
        self._fold, self.missing = checked.fold, checked.missing
        self.views = {n: each for n, each in enumerate(self.arguments) if isinstance(each, View)}

    def by_position(self, values: Sequence[Any]) -> list[Any]:
        arguments: list[Any] = [None] * len(self.kernel.parameters)
        for position, value in zip(self.positions, values, strict=True):
            arguments[position] = value
        return arguments

    def launches(self, target: Target, units: int, place: str, staged: Collection[int] = ()) -> Launches:
        """If no variant takes the views, those that are not dense are staged, and then those that are misaligned."""
        parameters, arguments = self.kernel.parameters, self.arguments.copy()
        views = {n: view for n, view in self.views.items() if not parameters[n].is_returned}
        for position, layout in self.missing.items():
            arguments[position] = View(0, *layout, place)
        staged = frozenset(staged).union(n for n, view in views.items() if parameters[n].is_overwritten) & views.keys()
        loose = [n for n, view in views.items() if not view.is_contiguous]
        misaligned = [n for n, view in views.items() if view.address % ALIGNMENT]
        # A broadcast view would grow, so at first it is spared.
        for more in ((), [n for n in loose if 0 not in views[n].strides], loose, misaligned):
            staged = frozenset(staged).union(more)
            for n in staged:
                arguments[n] = replace(views[n], address=0, strides=dense_strides(views[n].shape), writable=True)
            try:
                found = list(
                    choice.invocations(self._fold, self._fold.pieces(arguments), partial(self._offer, target), units)
                )
            except choice.NoVariant:
                continue
            return Launches(staged, arguments, [each for each, _ in found], max((n for _, n in found), default=0))
        raise BundleError(f"{self.kernel.name} has no variant that takes these views")

    def _offer(self, target: Target, piece: Piece) -> tuple[Bundle, list[Variant]] | None:
        if not (bundle := self.typed.obtain(target, piece)):
            return None
        if not (variants := bundle.on(target.name, bundle.manifest.kernels[0].variants)):
            raise BundleError(f"{self.kernel.name} was compiled for {', '.join(bundle.targets)}, not for {target.name}")
        return bundle, variants

    def copier(self, target: Target, dtype: DType) -> Bundled | None:
        """The kernel's own copy of arrays of this type, if it has one. Otherwise it is for their library to copy."""
        bundle = self.typed.obtain(target, None) if self.typed.has_copies else None
        own = [
            variant
            for variant in (bundle.manifest.kernels[0].copies if bundle else ())
            if isinstance(memory := variant.calls[0].arguments["in0"], Memory) and memory.dtype == dtype.carrier
        ]
        ends = (Parameter("x", dtype.name),), (Parameter("out", dtype.name),)
        return (
            Bundled(bundle, Kernel("a copy", "", {}, *ends, tuple(own), fold="broadcast")) if bundle and own else None
        )
