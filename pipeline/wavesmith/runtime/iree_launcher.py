"""Run vmfb functions through IREE's runtime, which waits for the result."""

import ctypes
import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import iree.runtime as rt
import numpy as np

from wavesmith import forks
from wavesmith.bundle.manifest import PAYLOAD
from wavesmith.dtypes import BOOL, DTYPES, DType, Kind
from wavesmith.errors import BundleError, DeviceError, WavesmithError
from wavesmith.runtime import dlpack
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.runtime.invocation import Buffer, Invocation, Operands, Scalar
from wavesmith.runtime.views import HOST, host_bytes

_Type = rt.HalElementType
_FLOAT_TYPES = {
    "f64": _Type.FLOAT_64, "f32": _Type.FLOAT_32, "f16": _Type.FLOAT_16, "bf16": _Type.BFLOAT_16,
    "f8e4m3fn": _Type.FLOAT_8_E4M3_FN, "f8e5m2": _Type.FLOAT_8_E5M2,
    "f8e4m3fnuz": _Type.FLOAT_8_E4M3_FNUZ, "f8e5m2fnuz": _Type.FLOAT_8_E5M2_FNUZ,
}  # fmt: skip
_USAGE = rt.BufferUsage.DEFAULT
# IREE makes its GPU the thread's current one and leaves it so. This puts the caller's back.
Current = Callable[[], AbstractContextManager[None]]


def _element_type(dtype: DType) -> Any:
    if dtype.kind == Kind.FLOAT:
        return _FLOAT_TYPES[dtype.name]
    return _Type.BOOL_8 if dtype is BOOL else getattr(_Type, f"{'' if dtype.is_signed else 'U'}INT_{dtype.bits}")


def _dtype_of(element_type: Any) -> DType:
    for dtype in DTYPES.values():
        if int(_element_type(dtype)) == int(element_type):
            return dtype
    return DTYPES[f"i{int(element_type) & 0xFF}"]  # the explicitly signed integers


@contextmanager
def _explained(action: str, error: type[Exception] = DeviceError) -> Iterator[None]:
    try:
        yield
    except WavesmithError:
        raise
    except (RuntimeError, ValueError, IndexError, NotImplementedError) as cause:
        # IREE's messages start with a source location and go on with a stack trace.
        detail = str(cause).split("\n")[0].split("; ", 1)[-1]
        raise error(f"IREE could not {action}: {detail[:300]}") from None


class _Loaded:
    def __init__(self, module: Any, context: Any) -> None:
        self.module, self.context, self.lock = module, context, forks.new_lock()
        _all_loaded.add(self)


_all_loaded: weakref.WeakSet[_Loaded] = weakref.WeakSet()


class IreeDevice:
    """An IREE device, and the modules loaded on it."""

    def __init__(self, driver: str, index: int, current: Current) -> None:
        self.driver, self.index, self._current = driver, index, current
        with current(), _explained(f"open its {driver} driver"):
            if driver == "hip":  # the pools of hipMallocAsync lose stores on some Radeons
                rt.flags.parse_flags("--hip_async_allocations=false")
            self._driver = rt._binding.create_hal_driver(driver)
            self._device = self._driver.create_device(self._driver.query_available_devices()[index])
        self._instance = rt.VmInstance()
        self._loaded: dict[bytes, _Loaded] = {}
        self._lock = forks.new_lock()

    def _load(self, vmfb: bytes, invocation: Invocation) -> _Loaded:
        weights = invocation.weights
        loaded = weights.prepared.setdefault(self, {}) if weights else self._loaded
        if vmfb not in loaded:
            _check_no_state_is_lost(vmfb, invocation)
            with self._lock:
                if vmfb not in loaded:
                    module = read_module(self._instance, vmfb, "the module")
                    providers = weights.providers(invocation.module) if weights else []
                    with _explained("load the module"):
                        imports = [rt.create_hal_module(self._instance, self._device)]
                        imports += [rt.create_io_parameters_module(self._instance, *providers)] if providers else []
                        loaded[vmfb] = _Loaded(module, rt.VmContext(self._instance, [*imports, module]))
        return loaded[vmfb]

    def invoke(
        self,
        invocation: Invocation,
        vmfb: bytes,
        operands: Operands,
        addresses: Sequence[int],
        scalars: Sequence[Any],
    ) -> list[Any]:
        """The function's results, as IREE holds them."""
        name = invocation.name
        arguments, results = rt.VmVariantList(len(invocation.arguments)), rt.VmVariantList(4)
        to_copy_back = []
        with self._current():
            loaded = self._load(vmfb, invocation)
        with self._current(), _explained(f"run {name}"):
            for argument in invocation.arguments:
                if isinstance(argument, Buffer):
                    operand, base = operands[argument.slot], addresses[argument.slot] + argument.shift
                    length = math.prod(argument.shape) * argument.dtype.size
                    is_copied = operand.view.device == HOST and not self.driver.startswith("local")
                    buffer = self._upload(base, length) if is_copied or not length else self._share(base, length)
                    if is_copied and operand.role != "input":
                        lead = max(0, operand.view.span[0] - argument.shift)  # bytes that are not the operand's
                        to_copy_back.append((buffer, lead, base, length))
                    view = rt.HalBufferView(buffer, argument.shape, _element_type(argument.dtype))
                    arguments.push_ref(buffer.ref if argument.is_bare else view.ref)
                elif not isinstance(argument, Scalar):
                    arguments.push_int(argument)
                elif argument.dtype.kind == Kind.FLOAT:
                    arguments.push_float(float(argument.value(scalars)))
                else:
                    arguments.push_int(int(argument.value(scalars)))
            with loaded.lock:  # a context runs one call at a time
                loaded.context.invoke(loaded.module.lookup_function(name), arguments, results)
            for buffer, lead, base, length in to_copy_back:
                host_bytes(base, length)[lead:] = self._download(buffer, length)[lead:]
        return [results.get_variant(index) for index in range(len(results))]

    def to_host(self, result: Any) -> Any:
        """One of `invoke`'s results as a NumPy array or a number."""
        if isinstance(result, int | float):
            return result
        view = result.deref(rt.HalBufferView)
        array = empty_on_host(_dtype_of(view.element_type), tuple(view.shape))
        with self._current(), _explained("read a result"):
            array.reshape(-1).view(np.uint8)[:] = self._download(view.get_buffer(), array.nbytes)
        return array

    def _share(self, base: int, length: int) -> Any:
        if self.driver.startswith("local"):
            memory = rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE
            return self._device.allocator.import_host_allocation(host_bytes(base, length), memory, _USAGE)
        return self._device.from_dlpack_capsule(dlpack.lend(base, length, self.driver, self.index)).get_buffer()

    def _upload(self, base: int, length: int) -> Any:
        data = host_bytes(base, length) if length else np.zeros(1, np.uint8)
        return self._device.allocator.allocate_buffer_copy(rt.MemoryType.DEVICE_LOCAL, _USAGE, self._device, data)

    def _download(self, buffer: Any, length: int) -> Any:
        if not length:
            return np.empty(0, np.uint8)
        return rt.DeviceArray(self._device, rt.HalBufferView(buffer, [length], _Type.UINT_8)).to_host()


def read_module(instance: Any, vmfb: bytes, label: str) -> Any:
    """Verifies the bytecode, and runs none of it."""
    with _explained(f"read {label}, which is truncated, damaged or from another IREE release", BundleError):
        return rt.VmModule.copy_buffer(instance, vmfb)


def reflect(vmfb: bytes, label: str) -> dict[str, dict[str, str]]:
    """What each exported function says about itself."""
    module = read_module(rt.VmInstance(), vmfb, label)
    return {name: module.lookup_function(name).reflection for name in module.function_names}


_devices: dict[tuple[str, int], IreeDevice] = {}
_inherited: list[IreeDevice] = []
_opening = forks.new_lock()


def open_device(driver: str, index: int = 0, current: Current = nullcontext) -> IreeDevice:
    key = driver, index
    if key not in _devices:
        with _opening:
            if key not in _devices:
                _devices[key] = IreeDevice(driver, index, current)
    return _devices[key]


@forks.in_child
def _abandon_devices() -> None:
    """Their worker threads are gone. Even to destroy them at exit would wait for those, so they are leaked."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*_devices.values(), *_all_loaded]))
    rt._binding.disable_leak_checker()
    _inherited.extend(_devices.values())
    _devices.clear()


def _check_no_state_is_lost(vmfb: bytes, invocation: Invocation) -> None:
    """A program's state is on its device, which a forked child cannot use."""
    prepared = invocation.weights.prepared if invocation.weights else {}
    has_run = any(vmfb in prepared.get(device, ()) for device in _inherited)
    if has_run and re.search(
        rb"\.global [a-z ]*mutable @", invocation.bundle.files.get(invocation.module.name + PAYLOAD, b"")
    ):
        raise DeviceError(f"{invocation.name} keeps state, which a fork does not carry over; load it again here")
