"""What HIP and CUDA have in common: the same calls under different names."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from ctypes import byref, c_void_p
from typing import Any, ClassVar, NoReturn

from wavesmith import forks
from wavesmith.bundle.manifest import Dispatch
from wavesmith.errors import DeviceError
from wavesmith.runtime.drivers import Launcher, Parameters
from wavesmith.targets import Target


def _refuse(*_: object) -> NoReturn:
    raise DeviceError(
        "a GPU's driver was in use before this process was forked, so it cannot be used here;"
        " fork before the first use, or use multiprocessing's 'spawn' start method"
    )


class _Unusable:
    __getattr__ = _refuse


class Library(ABC):
    """A loaded driver library."""

    def __init__(self, path: str) -> None:
        if (torch_gpus := sys.modules.get("torch.cuda")) and torch_gpus._is_in_bad_fork():
            _refuse()
        self.path = path
        self.functions: Any = ctypes.CDLL(path)
        self._quick: dict[str, list[Any]] = {}
        forks.in_child(self._abandon)

    def _abandon(self) -> None:
        """In a forked child, the driver would hang or corrupt its parent's work."""
        self.functions = _Unusable()
        for holder in self._quick.values():
            holder[0] = _refuse

    def quick(self, name: str) -> list[Any]:
        """A function that every launch calls, alone in a list. That is quicker to reach than by its name."""
        return self._quick.setdefault(name, [getattr(self.functions, name)])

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
    units: int

    def __init__(self, library: Library, index: int) -> None:
        self.library = library
        self.index = index
        self._modules: dict[bytes, tuple[int, Any]] = {}
        self._functions: dict[tuple[bytes, str], Any] = {}
        self._lock = forks.new_lock()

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

    @abstractmethod
    def allocate(self, length: int, stream: int) -> int:
        """For use on `stream` until it is freed there. Neither waits, and a graph capture allows both."""

    @abstractmethod
    def free(self, address: int, stream: int) -> None: ...

    @abstractmethod
    def trim(self, kept_bytes: int) -> None:
        """Give back the freed memory that is held for reuse, beyond `kept_bytes`. That may wait for the GPU."""

    def wait(self, stream: int) -> None:
        with self.current():
            self.library.call(self.NAMES["wait"], c_void_p(stream))
