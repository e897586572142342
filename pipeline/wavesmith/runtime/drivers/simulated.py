"""The simulator behind the driver interface."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from wavesmith.bundle.manifest import Dispatch
from wavesmith.errors import BundleError
from wavesmith.isa.assembly import parse_assembly
from wavesmith.runtime.drivers import Launcher, Parameters
from wavesmith.sim import Counters, Options, Region, Simulator
from wavesmith.targets import Target

_kernels_of = lru_cache(maxsize=64)(parse_assembly)


class SimulatedDriver:
    def __init__(self, target: Target, options: Options) -> None:
        self.target = target
        self._simulator = Simulator(target, options)
        self._local = threading.local()

    @property
    def counters(self) -> list[tuple[str, Counters]]:
        """Each launch of this thread's latest call."""
        return getattr(self._local, "counters", [])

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
        def launch(stream: int) -> None:
            counters = self._local.call.launch(function, sizes[:3], sizes[3:6], list(parameters.values))
            self._local.counters.append((function.name, counters))

        return launch

    def copy(self, destination: int, source: int, length: int, stream: int) -> None:
        self._local.call.copy(destination, source, length)
