"""The simulator behind the driver interface."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from wavesmith.bundle.manifest import Dispatch
from wavesmith.errors import ArgumentError, BundleError, SpecError
from wavesmith.files import user_path
from wavesmith.isa.assembly import GfxKernel, parse_assembly
from wavesmith.isa.llvm import MissingTool
from wavesmith.isa.loading import assembled_kernel, read_kernel, text_of
from wavesmith.runtime.drivers import Launcher, Parameters
from wavesmith.runtime.raw_arguments import pack, region_of
from wavesmith.sim import Counters, Estimate, Options, Region, SimulationError, Simulator
from wavesmith.targets import Target

Code = str | bytes | os.PathLike[str]
_kernels_of = lru_cache(maxsize=64)(parse_assembly)


def _contents(code: Code) -> bytes:
    if isinstance(code, bytes | bytearray | memoryview):
        return bytes(code)
    if not isinstance(code, str | os.PathLike):
        raise ArgumentError(f"the code must be a path, bytes or assembly text, not {code!r:.40}")
    return code.encode() if isinstance(code, str) and "\n" in code else user_path(code).read_bytes()


class SimulatedDriver:
    def __init__(self, target: Target, options: Options, compute_units: int) -> None:
        self.target = target
        self._simulator = Simulator(target, options, compute_units)
        self._local = threading.local()

    @property
    def counters(self) -> list[tuple[str, Counters]]:
        """Each launch of this thread's latest call."""
        return getattr(self._local, "counters", [])

    @property
    def _estimates(self) -> list[Estimate] | None:
        return getattr(self._local, "estimates", None)

    def estimate(self, work: Callable[[], object]) -> list[Estimate]:
        outer, estimates = self._estimates, list[Estimate]()
        self._local.estimates = estimates
        try:
            work()
        finally:
            self._local.estimates = outer
        return estimates

    @contextmanager
    def call(self, regions: Sequence[Region]) -> Iterator[None]:
        """Launches inside may touch these regions only."""
        with self._simulator.call(regions) as self._local.call:
            self._local.counters = []
            yield

    def load(self, code: bytes, assembly: str, dispatch: Dispatch) -> Any:
        if dispatch.name not in _kernels_of(assembly):
            raise BundleError(f"the bundle holds no assembly for {dispatch.name}")
        return _kernels_of(assembly)[dispatch.name]

    def launcher(self, function: Any, sizes: tuple[int, ...], parameters: Parameters) -> Launcher:
        return lambda stream: self._launch(function, sizes[:3], sizes[3:6], list(parameters.values))

    def _launch(self, kernel: GfxKernel, *launch: Any) -> None:
        if self._estimates is None:
            self._local.counters.append((kernel.name, self._local.call.launch(kernel, *launch)))
        else:
            self._estimates.append(self._local.call.estimate(kernel, *launch))

    def copy(self, destination: int, source: int, length: int, stream: int) -> None:
        if self._estimates is None:
            self._local.call.copy(destination, source, length)

    def find_kernel(self, code: Code, name: str | None) -> GfxKernel:
        """It is decoded too. Text with something unknown may only be spelled in a way that the assembler would mend."""
        contents = _contents(code)
        try:
            return self._simulator.load(read_kernel(contents, name, self.target.name)).kernel
        except SimulationError as error:
            if error.kind != "unsupported" or text_of(contents) is None:
                raise
            try:
                return self._simulator.load(assembled_kernel(contents, name, self.target.name)).kernel
            except (MissingTool, SpecError):
                raise error from None

    def launch_kernel(
        self,
        kernel: GfxKernel,
        grid: Sequence[int],
        block: Sequence[int],
        values: Sequence[Any],
        shared_bytes: int,
        reachable: Sequence[Any],
        names: Sequence[str] = (),
    ) -> Counters:
        arguments, regions = pack(kernel, values, names)
        for position, array in enumerate(reachable):
            if not (region := region_of(f"reachable[{position}]", array)):
                raise ArgumentError(f"reachable takes arrays, not {array!r:.40}")
            regions.append(region)
        with self.call(regions):
            self._launch(kernel, grid, block, arguments, shared_bytes)
            return self._local.call.counters  # type: ignore[no-any-return]
