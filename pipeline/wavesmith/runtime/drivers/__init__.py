"""The small interface that a launch plan runs over. HIP, CUDA and the simulator each implement it."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from wavesmith.bundle.manifest import Dispatch
from wavesmith.targets import Target

# Queues one launch on a stream, with the parameters as they are then. One thread may call it at a time.
Launcher = Callable[[int], None]


class Parameters:
    """A kernel's pointers and then its constants, in the form that `kernelParams` takes."""

    def __init__(self, values: Sequence[int]) -> None:
        # Eight bytes each. The driver reads the first four of a constant's, which are its low half.
        self.values = (ctypes.c_uint64 * len(values))(*values)
        start = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * len(values))(*range(start, start + 8 * len(values), 8))


class Driver(Protocol):
    """Everything is queued on `stream` and returns at once, unless it says otherwise."""

    target: Target

    def load(self, code: bytes, assembly: str, dispatch: Dispatch) -> Any:
        """A handle for `launcher`, good for the life of the process."""

    def launcher(self, function: Any, sizes: tuple[int, ...], parameters: Parameters) -> Launcher:
        """`sizes` is the grid's three, the block's three, and the bytes of dynamic shared memory."""

    def copy(self, destination: int, source: int, length: int, stream: int) -> None: ...
