"""HIP and CUDA libraries that run nothing and note each launch, and arrays at made-up addresses on their GPUs."""

import ctypes
import itertools
from typing import Any

import numpy as np

DEVICES = {"gfx942": "hip:0", "gfx950": "hip:1", "gfx1201": "hip:2", "cuda": "cuda:0"}
_UNITS = (304, 256, 32)  # as HIP counts them
_CHIP_NAME_OFFSET = 1160
_APART = 2**44
_addresses = itertools.count(_APART, _APART)
launches: list[list[Any]] = []


class _Library:
    def __init__(self) -> None:
        self._symbols: dict[int, str] = {}

    def __getattr__(self, name: str) -> Any:
        def function(*arguments: Any) -> int:
            answer = self._answer(name.removeprefix("hip").removeprefix("cu"), arguments)
            answer = _UNITS[arguments[2]] if name == "hipDeviceGetAttribute" else answer
            if answer is not None:
                arguments[0]._obj.value = answer
            return 0

        return function

    def _answer(self, name: str, arguments: Any) -> int | None:
        if name == "ModuleLaunchKernel":
            self._note(arguments[0], arguments[1:8], arguments[9])
        elif name == "LaunchKernelEx":
            self._note(arguments[1], arguments[0]._obj.sizes, arguments[2])
        elif name == "GetDevicePropertiesR0600":
            start, chip = ctypes.addressof(arguments[0]), list(DEVICES)[arguments[1]].encode()
            ctypes.memmove(start + _CHIP_NAME_OFFSET, chip, len(chip))
        elif name == "ModuleGetFunction":
            self._symbols[len(self._symbols) + 1] = arguments[2].decode()
            return len(self._symbols)
        elif name in ("Malloc", "MallocAsync", "MemAllocAsync", "ModuleLoadData", "EventCreateWithFlags"):
            return next(_addresses)
        return {"GetDeviceCount": len(_UNITS), "DeviceGetCount": 1, "DeviceGetAttribute": 132}.get(name)

    def _note(self, function: Any, sizes: Any, parameters: Any) -> None:
        values = [ctypes.c_uint64.from_address(pointer).value for pointer in parameters]
        launches.append([self._symbols[function.value], list(sizes), values])


def install() -> None:
    real, fake = ctypes.CDLL, _Library()
    ctypes.CDLL = lambda name, *rest: fake if "amdhip" in str(name) or "libcuda" in str(name) else real(name, *rest)


def take_launches() -> list[list[Any]]:
    """Pointers are named by the order in which their memory first appears."""
    seen: dict[int, int] = {}

    def named(value: int) -> int | str:
        block, offset = divmod(value + _APART // 2, _APART)
        return f"{seen.setdefault(block, len(seen))}{offset - _APART // 2:+}" if block else value

    taken = [[symbol, sizes, list(map(named, values))] for symbol, sizes, values in launches]
    launches.clear()
    return taken


class _Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("rank", ctypes.c_int32),
                ("code", ctypes.c_uint8))  # fmt: skip


_TYPE_CODES = {"bfloat16": 4, "bool": 6, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11}
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def unbacked(shape: Any, dtype: Any) -> Any:
    """A NumPy array over no memory, to take views of."""
    described = {"version": 3, "data": (next(_addresses), False), "shape": tuple(shape)}
    holder = type("Holder", (), {"__array_interface__": described | {"typestr": f"<u{np.dtype(dtype).itemsize}"}})
    return np.asarray(holder()).view(dtype)


class OnGpu:
    def __init__(self, array: Any, device: str) -> None:
        self._array, self._device = array, (10 if device.startswith("hip") else 2, int(device[-1]))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **_: Any) -> Any:
        array = self._array
        code = _TYPE_CODES.get(array.dtype.name)
        capsule = (array if code is None else array.view(f"u{array.itemsize}")).__dlpack__()
        tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
        tensor.device[:], tensor.code = self._device, tensor.code if code is None else code
        return capsule
