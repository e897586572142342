"""Arrays and a stopwatch on the device that is being tuned for. They need its driver, and no array library."""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_float, c_void_p
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.bundle.manifest import Bundle
from wavesmith.dtypes import BY_LONG_NAME, DTYPES, DType
from wavesmith.runtime import arrays
from wavesmith.runtime.devices import Device, Gpu
from wavesmith.runtime.executor import BoundPlan
from wavesmith.runtime.invocation import Operands, Run
from wavesmith.runtime.views import View, dense_strides

Work = Callable[[], object]
_STREAM = 0
_DELAY_BYTES = 2**27
_CUDA_LOCAL_BYTES = 3  # CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES


class Place:
    """The base is for devices that work on host arrays."""

    timer = "the host's clock"
    sample_seconds = 0.01

    def __init__(self, device: Device) -> None:
        self.device = device

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> Any:
        return arrays.empty_on_host(dtype, shape)

    def write(self, array: Any, values: NDArray[Any]) -> None:
        """`values` is dense, and as large as the array."""
        array[...] = values

    def read(self, array: Any) -> NDArray[Any]:
        return np.array(array)

    def put(self, values: NDArray[Any]) -> Any:
        array = self.empty(BY_LONG_NAME[values.dtype.name], values.shape)
        self.write(array, values)
        return array

    def put_all(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.put(each) if isinstance(each, np.ndarray) else each for name, each in values.items()}

    def transposed(self, array: Any) -> Any:
        return array.mT

    def replay_of(self, work: Work) -> Work:
        """The same work, without what it does on the host before it launches."""
        return work

    def release(self) -> None:
        """Give back the memory of arrays that are gone."""

    def spilled_bytes(self, bundle: Bundle) -> int:
        """Where only the driver knows, because it is the driver that allots registers."""
        return 0

    def seconds(self, work: Work, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls


@dataclass(frozen=True, eq=False)
class _GpuArray:
    view: View
    place: "GpuPlace"
    base: object = None


class _Adapter(arrays.Adapter):
    def view(self, array: _GpuArray) -> View:
        return array.view

    def empty(
        self, like: _GpuArray, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], stream: Any = None
    ) -> Any:
        return like.place.empty(dtype, shape, strides)

    def part_of(self, room: _GpuArray, offset: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        view = View(room.view.address + offset, dtype, shape, dense_strides(shape), room.view.device)
        return _GpuArray(view, room.place, room)


arrays.ADAPTERS[_GpuArray] = _Adapter()


def _replay(launches: Sequence[Work], arrays_in_use: object) -> None:
    for launch in launches:
        launch()


class _NotingGpu(Gpu):
    def __init__(self, gpu: Gpu) -> None:
        self.driver, self.name, self.target, self.units = gpu.driver, gpu.name, gpu.target, gpu.units
        self.launches: list[Work] | None = None

    def by_plan(self, plans: Sequence[BoundPlan], operands: Operands) -> Run:
        run = super().by_plan(plans, operands)

        def noting(addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> Any:
            if self.launches is not None:
                self.launches.append(partial(run, addresses, scalars, stream))
            return run(addresses, scalars, stream)

        return noting


class GpuPlace(Place):
    device: _NotingGpu
    timer = "GPU events"
    sample_seconds = 0.002

    def __init__(self, device: Gpu) -> None:
        super().__init__(_NotingGpu(device))
        self._held: list[_GpuArray] | None = None
        self._driver, self._prefix = device.driver, "hip" if device.target.driver == "hip" else "cu"
        # By length. Everything runs on one stream, so a block can be used again as soon as it is dropped.
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        create = "hipEventCreateWithFlags" if self._prefix == "hip" else "cuEventCreate"
        with self._driver.current():
            self._events = [c_void_p(self._driver.library.query(create, 0, kind=c_void_p)) for _ in range(2)]

    def empty(self, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Any:
        free = self._free[length := math.prod(shape) * dtype.size]
        address = free.pop() if free else self._driver.allocate(length, _STREAM)
        array = _GpuArray(View(address, dtype, shape, strides or dense_strides(shape), self.device.name), self)
        weakref.finalize(array, free.append, address)
        if self._held is not None:
            self._held.append(array)
        return array

    def replay_of(self, work: Work) -> Work:
        work()  # so that what is set up once is not replayed
        launches, held = list[Work](), list[_GpuArray]()
        self.device.launches, self._held = launches, held
        try:
            work()
        finally:
            self.device.launches = self._held = None
        return partial(_replay, launches, held) if launches else work

    def _copy(self, destination: int, source: int, length: int) -> None:
        self._driver.copy(destination, source, length, _STREAM)
        self._driver.wait(_STREAM)

    def write(self, array: Any, values: NDArray[Any]) -> None:
        self._copy(array.view.address, values.ctypes.data, values.nbytes)

    def read(self, array: Any) -> NDArray[Any]:
        values: NDArray[Any] = arrays.empty_on_host(array.view.dtype, array.view.shape, array.view.strides)
        self._copy(values.ctypes.data, array.view.address, values.nbytes)
        return values

    def transposed(self, array: Any) -> Any:
        view = array.view
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (view.shape, view.strides))
        return _GpuArray(View(view.address, view.dtype, shape, strides, view.device), self, array)

    def release(self) -> None:
        for free in self._free.values():
            while free:
                self._driver.free(free.pop(), _STREAM)
        self._driver.trim(0)

    def spilled_bytes(self, bundle: Bundle) -> int:
        if self._prefix == "hip":
            return 0
        functions = [
            self._driver.load(bundle.code_object(module, dispatch.code_object), "", dispatch)
            for module in bundle.manifest.modules
            for dispatch in module.dispatches
        ]
        with self._driver.current():
            return sum(self._driver.library.query("cuFuncGetAttribute", _CUDA_LOCAL_BYTES, each) for each in functions)

    def _between_events(self, work: Work, calls: int) -> tuple[float, float]:
        """The GPU's seconds for the calls, and the host's for queuing them."""
        library, (start, end) = self._driver.library, self._events
        with self._driver.current():
            began = time.perf_counter()
            work()  # keeps the GPU busy while the first timed call is queued
            library.call(f"{self._prefix}EventRecord", start, c_void_p(_STREAM))
            for _ in range(calls):
                work()
            library.call(f"{self._prefix}EventRecord", end, c_void_p(_STREAM))
            queuing = time.perf_counter() - began
            library.call(f"{self._prefix}EventSynchronize", end)
            return library.query(f"{self._prefix}EventElapsedTime", start, end, kind=c_float) / 1000, queuing

    @cached_property
    def _delay(self) -> tuple[Work, float]:
        """Work that only occupies the GPU, and its seconds."""
        source, destination = (self.empty(DTYPES["u8"], (_DELAY_BYTES,)) for _ in range(2))

        def copy() -> None:
            self._driver.copy(destination.view.address, source.view.address, _DELAY_BYTES, _STREAM)

        return copy, min(self._between_events(copy, 1)[0] for _ in range(3))

    def seconds(self, work: Work, calls: int) -> float:
        running, queuing = self._between_events(work, calls)
        if queuing > running / 2:
            # That may have timed the host. Keep the GPU busy until all the calls are queued.
            delay, length = self._delay
            for _ in range(min(500, math.ceil(1.5 * queuing / length))):
                delay()
            running, _ = self._between_events(work, calls)
        return running / calls


def place_for(device: Device) -> Place:
    return GpuPlace(device) if isinstance(device, Gpu) else Place(device)
