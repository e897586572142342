"""One adapter for each kind of array. It describes one, allocates like it, and names its current stream."""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from wavesmith.bundle.formula import ALIGNMENT
from wavesmith.dtypes import BY_LONG_NAME, DType
from wavesmith.errors import ArgumentError
from wavesmith.runtime import dlpack
from wavesmith.runtime.views import HOST, View, dense_strides

_HUGE_PAGES_FROM = 2**22  # bytes; NumPy's own threshold


def dtype_of(dtype: Any) -> DType:
    """From an array's `dtype`, whichever its library."""
    name = (
        dtype.long_name
        if isinstance(dtype, DType)
        else getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    )
    if name not in BY_LONG_NAME:
        raise ArgumentError(f"arrays of {name} are not supported")
    return BY_LONG_NAME[name]


def require_storage(tensor: Any, reach: int) -> None:
    """A PyTorch tensor keeps its shape when its storage is shrunk, as FSDP does between uses."""
    if reach and (tensor.storage_offset() + reach) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise ArgumentError(f"a tensor of shape {tuple(tensor.shape)} has storage that is too small for it")


class Adapter:
    """The base allocates NumPy arrays, which is what any host array without an adapter of its own gets."""

    def key(self, array: Any) -> Hashable:
        """Quickly: it is equal for arrays whose views differ only by whole alignments."""
        view = self.view(array)
        return view.at(view.address % ALIGNMENT)

    def view(self, array: Any) -> View:
        raise NotImplementedError

    def empty(
        self, like: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], stream: Any = None
    ) -> Any:
        if self.view(like).device != HOST:
            raise ArgumentError("wavesmith cannot allocate an array of this kind on a GPU; pass out=")
        return empty_on_host(dtype, shape, strides)

    def part_of(self, room: Any, offset: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        """A dense array inside an array of bytes that `empty` gave."""
        return np.ndarray(shape, dtype.numpy, room, offset)

    def whole_strides(self, array: Any) -> tuple[int, ...] | None:
        """In elements, or None for a packed array, whose strides are not whole elements."""
        return None if needs_copy(array) else self.view(array).strides

    def restrided(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """Another view of the same elements, from the same first one."""
        if isinstance(array, Borrowed):
            return Borrowed(replace(array.view, shape=shape, strides=strides), array.owner)
        return np.lib.stride_tricks.as_strided(array, shape, [stride * array.itemsize for stride in strides])

    def assign(self, destination: Any, source: Any, stream: int | None) -> None:
        """Copy between two arrays of one shape and type, one of which is of this kind."""
        if {view_of(destination).device, view_of(source).device} != {HOST}:
            raise ArgumentError("this kernel needs this kind of GPU array to be contiguous and 64-byte aligned")
        as_numpy(destination)[...] = as_numpy(source)

    def numbers(self, array: Any, stream: int | None) -> list[int]:
        """An array's elements, once the stream has written them."""
        return as_numpy(array).ravel().tolist()  # type: ignore[no-any-return]

    def current_stream(self, array: Any) -> int:
        return 0

    def note_written(self, array: Any) -> None:
        pass


def empty_on_host(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Any:
    """`strides` must leave no gaps. The array starts on a boundary that IREE can take as it is."""
    room = np.empty(math.prod(shape) * dtype.size + ALIGNMENT, np.uint8)
    byte_strides = [stride * dtype.size for stride in strides or dense_strides(shape)]
    return np.ndarray(shape, dtype.numpy, room, -room.ctypes.data % ALIGNMENT, byte_strides)


class _NumPy(Adapter):
    def key(self, array: Any) -> Hashable:
        return array.dtype, array.shape, array.strides, array.flags.writeable, array.ctypes.data % ALIGNMENT

    def view(self, array: Any) -> View:
        dtype = dtype_of(array.dtype)
        strides = tuple(stride // dtype.size for stride in array.strides)
        return View(array.ctypes.data, dtype, array.shape, strides, HOST, array.flags.writeable)


def _on_huge_pages(allocate: Callable[[], Any]) -> Any:
    """The first touch of a large new array otherwise takes longer than the kernel that fills it."""
    tensor = allocate()
    slack = -tensor.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(tensor.data_ptr() + slack), ctypes.c_size_t(tensor.nbytes - slack)
    ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


class PyTorch(Adapter):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._gpu = "hip" if torch.version.hip else "cuda"  # ROCm builds call their GPUs cuda too
        self._is_grad_enabled = torch.is_grad_enabled
        self._forward_ad = torch.autograd.forward_ad
        self._increment_version = torch._C._increment_version
        self._current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # CPU builds have none

    def key(self, array: Any) -> Any:
        try:
            return type(array), array.dtype, array.shape, array.stride(), array.device, array.data_ptr() % ALIGNMENT
        except (RuntimeError, ValueError):
            return super().key(array)  # which says what is wrong

    def view(self, array: Any) -> View:
        if array.requires_grad and self._is_grad_enabled():
            raise ArgumentError(
                "a tensor requires grad, and these kernels record none; detach it or use torch.no_grad()"
            )
        if self._forward_ad._current_level >= 0 and self._forward_ad.unpack_dual(array).tangent is not None:
            raise ArgumentError("a tensor has a forward-mode gradient, and these kernels record none; detach it")
        device = self.device_name(array.device)
        try:
            address, shape, strides = array.data_ptr(), tuple(array.shape), array.stride()
            has_memory = array.untyped_storage().data_ptr() or not array.untyped_storage().nbytes()
        except (RuntimeError, ValueError):
            has_memory = False
        if not has_memory or array._is_zerotensor():
            raise ArgumentError("only dense tensors are supported, and this one has no plain storage")
        if array.is_neg():
            raise ArgumentError("the tensor is a lazily negated view; call resolve_neg() on it first")
        dtype = dtype_of(array.dtype)
        view = View(address, dtype, shape, strides, device)
        require_storage(array, view.reach)
        return view

    def device_name(self, device: Any) -> str:
        if device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"tensors on {device.type} are not supported")
        if device.type == "cpu":
            return HOST
        return f"{self._gpu}:{self._torch.cuda.current_device() if device.index is None else device.index}"

    def empty(
        self, like: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], stream: Any = None
    ) -> Any:
        if stream is None or not like.is_cuda:
            return self.allocator(like, dtype, shape, strides)()
        # PyTorch reuses freed memory in the order of the stream that it was allocated on.
        with self._on_stream(stream, like.device):
            return self.empty(like, dtype, shape, strides)

    def allocator(self, like: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Callable[[], Any]:
        kind = getattr(self._torch, dtype.long_name)
        allocate = partial(self._torch.empty_strided, shape, strides, dtype=kind, device=like.device)
        is_large = math.prod(shape) * dtype.size >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE")
        return partial(_on_huge_pages, allocate) if is_large and not like.is_cuda else allocate

    def numbers(self, array: Any, stream: int | None) -> list[int]:
        if stream is not None:
            with self._on_stream(stream, array.device):
                return self.numbers(array, None)
        return array.flatten().tolist() if array.ndim else [array.item()]

    def _on_stream(self, handle: int, device: Any) -> Any:
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device))

    def part_of(self, room: Any, offset: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        return (
            room[offset : offset + math.prod(shape) * dtype.size]
            .view(getattr(self._torch, dtype.long_name))
            .view(shape)
        )

    def whole_strides(self, array: Any) -> tuple[int, ...] | None:
        return self.view(array).strides

    def restrided(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return array.as_strided(shape, strides)

    def assign(self, destination: Any, source: Any, stream: int | None) -> None:
        if view_of(destination).device == HOST or not isinstance(source, self._torch.Tensor):
            return super().assign(destination, source, stream)
        with nullcontext() if stream is None else self._on_stream(stream, destination.device):
            destination.copy_(source)
        return None

    def current_stream(self, array: Any) -> int:
        return self._current_stream(array.get_device())  # type: ignore[no-any-return, misc]

    def note_written(self, array: Any) -> None:
        # Autograd then notices if it had saved the old values.
        self._increment_version((array,))


@dataclass(frozen=True)
class Borrowed:
    """An array of another library, for the length of one call."""

    view: View
    owner: object

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> DType:
        return self.view.dtype


class _DLPack(Adapter):
    def view(self, array: Borrowed) -> View:
        return array.view


NUMPY = _NumPy()
ADAPTERS: dict[type, Adapter] = {np.ndarray: NUMPY, Borrowed: _DLPack()}
SCALAR_TYPES = (bool, int, float)


def _find_adapter(kind: type) -> Adapter | None:
    torch = sys.modules.get("torch")
    if kind not in ADAPTERS and torch and issubclass(kind, torch.Tensor):
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
            raise ArgumentError(f"a {kind.__name__} does not hold its own elements; pass a plain tensor")
        ADAPTERS[kind] = ADAPTERS.setdefault(torch.Tensor, PyTorch(torch))
    if kind not in ADAPTERS and issubclass(kind, np.ndarray) and not hasattr(kind, "mask"):
        ADAPTERS[kind] = NUMPY
    return ADAPTERS.get(kind)


class bigint:
    """Stands for the type of a Python int that i64 cannot hold."""


def kind_of(scalar: Any) -> type:
    return bigint if type(scalar) is int and not -(2**63) <= scalar < 2**63 else type(scalar)


def key_of(value: Any) -> Hashable:
    return adapter.key(value) if (adapter := ADAPTERS.get(type(value))) else kind_of(value)


def address_of(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else view_of(array).address


def needs_copy(array: Any) -> bool:
    """Whether its memory does not hold plain, aligned elements."""
    if isinstance(array, np.ndarray):
        return not (array.dtype.isnative and array.flags.aligned)
    return bool(address_of(array) % view_of(array).dtype.size)


def adapter_of(array: Any) -> Adapter:
    return ADAPTERS[type(array)]


def view_of(array: Any) -> View:
    return adapter_of(array).view(array)


def as_numpy(array: Any) -> Any:
    """A host array's elements, for as long as the array lives."""
    return array if isinstance(array, np.ndarray) else view_of(array).as_numpy()


def torch_device_name(device: Any) -> str:
    adapter = _find_adapter(sys.modules["torch"].Tensor)
    assert isinstance(adapter, PyTorch)
    return adapter.device_name(device)


def leader(arrays: Sequence[Any]) -> Any:
    """The array whose library allocates the results and names the stream: PyTorch's before any other's."""
    return max(arrays, key=lambda array: (view_of(array).device != HOST, isinstance(adapter_of(array), PyTorch)))


def stream_handle(stream: Any) -> int:
    """Takes a raw handle, or a stream of PyTorch, CuPy or any library with __cuda_stream__."""
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise ArgumentError(f"stream= takes a stream or its handle, not {stream!r:.40}")


def adopt(names: Sequence[str], values: Sequence[Any], stream: int | None) -> Sequence[Any]:
    """Each value as a Python scalar or as an array that has an adapter."""
    if all([type(value) in ADAPTERS or type(value) in SCALAR_TYPES for value in values]):  # noqa: C419  (quicker)
        return values
    known = [value for value in values if _find_adapter(type(value))]
    if stream is None and known and view_of(first := leader(known)).device != HOST:
        stream = adapter_of(first).current_stream(first)
    return [_adopt(name, value, stream or 0) for name, value in zip(names, values, strict=False)]


def _adopt(name: str, value: Any, stream: int) -> Any:
    if type(value) in ADAPTERS:
        return value
    if isinstance(value, np.generic) and value.dtype.name in BY_LONG_NAME:
        return value.item()
    for kind in SCALAR_TYPES:
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, np.ndarray):
        raise ArgumentError(f"{name} is a masked array; pass its .filled() values")
    if hasattr(value, "__dlpack__"):
        return Borrowed(*dlpack.borrow(value, stream))
    raise ArgumentError(f"{name} must be an array or a real number, not {type(value).__name__}")
