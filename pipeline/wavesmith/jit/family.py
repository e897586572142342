"""What an op family must say for its kernels to be compiled, cached, served and called."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import structs

from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.compiler.build import Unit, build
from wavesmith.compiler.iree import Options
from wavesmith.jit import cache
from wavesmith.runtime.folds import Piece
from wavesmith.schedules import Overrides, Script, shipped_script
from wavesmith.targets import Target

Spec = TypeVar("Spec")  # which kernel; hashable
Design = TypeVar("Design")  # one variant before it is compiled, with its numbers; its repr is part of the cache's key


class Job(NamedTuple):
    kernel: Kernel  # named, with no variants yet
    target: Target
    overrides: Overrides
    options: Options

    @property
    def script(self) -> Script:
        return self.overrides.script or shipped_script(self.kernel.family)


class Family(ABC, Generic[Spec, Design]):
    name: str  # of its package, its script and its numbers
    ops: Sequence[str]  # the values of `op` in kernels.toml
    keys: Sequence[str]  # an entry's other keys
    has_copies = False  # its bundles can copy any view to a dense array, where other families ask the array's library

    def __reduce__(self) -> str:
        """There is one of each, which its module names so."""
        return "FAMILY"

    @abstractmethod
    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Spec:
        """From kernels.toml, or a kernel's definition. Paths in it are relative to `folder`."""

    @abstractmethod
    def signature(self, spec: Spec) -> Kernel:
        """Its definition, parameters and fold."""

    @abstractmethod
    def variants(self, spec: Spec, target: Target, overrides: Overrides) -> Sequence[Design]:
        """A bundle's, in the order that a call tries them."""

    @abstractmethod
    def write(self, spec: Spec, variants: Sequence[Design], job: Job) -> Sequence[Unit]:
        """Their payloads, scripts and formulas, and what their machine code must show."""

    def variants_for(
        self, spec: Spec, piece: Piece, target: Target, overrides: Overrides
    ) -> tuple[Spec, Sequence[Design]]:
        """Those worth compiling for a Python call, if any can take it, and the spec that a recording should list."""
        return spec, self.variants(spec, target, overrides)

    def identity(self, spec: Spec) -> object:
        """What it computes, without anything that only decides which variants it has."""
        return self.signature(spec).definition

    def as_called(self, spec: Spec) -> Sequence[Spec]:
        """The specs under which Python calls look for a bundle of this one."""
        return [spec]

    def entries(self, specs: Collection[Spec]) -> Iterable[dict[str, Any]]:
        """Tables of a kernel list that serve the calls which needed these."""
        return [self.signature(spec).definition for spec in specs]

    def build(
        self,
        name: str,
        spec: Spec,
        target: Target,
        overrides: Overrides,
        options: Options,
        variants: Sequence[Design] = (),
    ) -> Bundle:
        job = Job(structs.replace(self.signature(spec), name=name), target, overrides, options)
        return build(name, self.write(spec, variants or self.variants(spec, target, overrides), job), target, options)

    def cache_path(self, spec: Spec, target: Target, overrides: Overrides, variants: Sequence[Design]) -> Path:
        script = overrides.script and overrides.script.text
        return cache.path_for(target, self.name, self.identity(spec), list(variants), script)

    def cache_paths(self, spec: Spec, target: Target, overrides: Overrides) -> list[Path]:
        """Where Python calls look for a bundle with all of a spec's variants."""
        called = self.as_called(spec)
        return [self.cache_path(each, target, overrides, self.variants(each, target, overrides)) for each in called]
