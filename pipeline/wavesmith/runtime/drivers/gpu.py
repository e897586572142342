"""What HIP and CUDA have in common: the same calls under different names."""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from ctypes import byref, c_size_t, c_void_p
from typing import Any, ClassVar

from wavesmith.bundle.manifest import Dispatch
from wavesmith.errors import DeviceError
from wavesmith.runtime.drivers import Launcher, Parameters
from wavesmith.targets import Target


class Library(ABC):
    """A loaded driver library."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.functions = ctypes.CDLL(path)

    def call(self, name: str, *arguments: Any) -> None:
        """A plain integer is passed as a C int, so wrap anything wider."""
        if not hasattr(self.functions, name):
            raise DeviceError(f"{self.path} has no {name}; it is too old")
        self.check(name, getattr(self.functions, name)(*arguments))

    def check(self, name: str, status: int) -> None:
        if status:
            raise DeviceError(f"{name} failed: {self.error_name(status)} ({status})")

    def query(self, name: str, *arguments: Any, kind: Any = ctypes.c_int) -> Any:
        """Call a function whose first parameter receives its answer."""
        answer = kind()
        self.call(name, byref(answer), *arguments)
        return answer.value

    @abstractmethod
    def error_name(self, status: int) -> str: ...


class GpuDriver(ABC):
    """One GPU. Modules are never unloaded: that would ruin any graph capture under way."""

    NAMES: ClassVar[Mapping[str, str]]
    target: Target
    product: str

    def __init__(self, library: Library, index: int) -> None:
        self.library = library
        self.index = index
        self._modules: dict[bytes, tuple[int, Any]] = {}
        self._functions: dict[tuple[bytes, str], Any] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make this the thread's device, then put the caller's back."""

    @abstractmethod
    def launcher(self, function: Any, sizes: tuple[int, ...], parameters: Parameters) -> Launcher: ...

    @abstractmethod
    def copy(self, destination: int, source: int, length: int, stream: int) -> None:
        """Either side may be host memory."""

    def load(self, code: bytes, assembly: str, dispatch: Dispatch) -> Any:
        if (code, dispatch.name) not in self._functions:
            self._functions[code, dispatch.name] = self._function(code, dispatch)
        return self._functions[code, dispatch.name]

    def _function(self, code: bytes, dispatch: Dispatch) -> Any:
        with self._lock, self.current():
            if code not in self._modules:
                # HIP keeps the pointer, and CUDA wants its text to end in a zero.
                image = ctypes.create_string_buffer(code)
                self._modules[code] = self.library.query(self.NAMES["load"], image, kind=c_void_p), image
            module = c_void_p(self._modules[code][0])
            symbol = (dispatch.symbol or dispatch.name).encode()
            return c_void_p(self.library.query(self.NAMES["function"], module, symbol, kind=c_void_p))

    def allocate(self, length: int, stream: int) -> int:
        """In stream order, which a graph capture allows."""
        with self.current():
            return int(
                self.library.query(self.NAMES["allocate"], c_size_t(length or 1), c_void_p(stream), kind=c_void_p)
            )

    def free(self, address: int, stream: int) -> None:
        with self.current():
            self.library.call(self.NAMES["free"], c_void_p(address), c_void_p(stream))

    def wait(self, stream: int) -> None:
        with self.current():
            self.library.call(self.NAMES["wait"], c_void_p(stream))
