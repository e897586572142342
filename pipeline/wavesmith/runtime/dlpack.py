"""Read and write DLPack capsules."""

import ctypes
from typing import Any

from wavesmith.dtypes import DTYPES
from wavesmith.errors import ArgumentError
from wavesmith.runtime.views import HOST, View, dense_strides, host_bytes


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Header(ctypes.Structure):
    """What precedes the tensor in a versioned capsule."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


_READ_ONLY = 1
_PLACES = {1: HOST, 3: HOST, 11: HOST, 2: "cuda", 13: "cuda", 10: "hip"}  # 3 and 11 are pinned, 13 managed
_DEVICE_TYPES = {"cuda": 2, "hip": 10}
_TYPE_STEMS = {0: "i", 1: "u", 2: "f", 4: "bf"}
_WHOLE_TYPES = {6: "bool", 10: "f8e4m3fn", 11: "f8e4m3fnuz", 12: "f8e5m2", 13: "f8e5m2fnuz"}

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(array: Any) -> str:
    device_type, index = array.__dlpack_device__()
    if device_type not in _PLACES:
        raise ArgumentError(f"the array is on DLPack device type {int(device_type)}, which wavesmith cannot reach")
    return HOST if _PLACES[device_type] == HOST else f"{_PLACES[device_type]}:{index}"


def borrow(array: Any, stream: int) -> tuple[View, object]:
    """The array's view, ready for work on `stream`, and the capsule that keeps its memory alive."""
    device = device_of(array)
    # The default stream is 0 on ROCm, but 1 on CUDA, where 0 is refused.
    options = {} if device == HOST else {"stream": stream or int(device.startswith("cuda"))}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # the protocol's way to find a producer from before version 1
            capsule = array.__dlpack__(**options)
    except BufferError as error:
        raise ArgumentError(f"{type(array).__name__} cannot be shared through DLPack: {error}") from None
    if _is_named(capsule, b"dltensor_versioned"):
        start = _pointer(capsule, b"dltensor_versioned")
        tensor, flags = _Tensor.from_address(start + ctypes.sizeof(_Header)), _Header.from_address(start).flags
    else:
        tensor, flags = _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    name = _WHOLE_TYPES.get(tensor.code) or f"{_TYPE_STEMS.get(tensor.code)}{tensor.bits}"
    if name not in DTYPES or tensor.lanes != 1:
        raise ArgumentError(f"wavesmith has no type for DLPack code {tensor.code} with {tensor.bits} bits")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    return View(address, DTYPES[name], shape, strides, device, writable=not flags & _READ_ONLY), capsule


def lend(address: int, length: int, driver: str, index: int) -> object:
    """A capsule for bytes of a GPU's memory. NumPy builds it, and never looks at the address."""
    capsule = host_bytes(address, length).__dlpack__()
    tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = _DEVICE_TYPES[driver], index
    return capsule
