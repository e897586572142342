"""Time our kernel against PyTorch's on a GPU, once, and remember which won."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import torch

from wavesmith import forks
from wavesmith.files import replacing
from wavesmith.jit import cache
from wavesmith.provider import Tensor
from wavesmith.runtime.devices import Device, Gpu

_CALLS, _ROUNDS = 5, 3
_HEAD_START = 4_000_000  # GPU cycles in which to queue all the calls, so that the host's pace is not what is timed
_CACHE_BYTES = 2**27  # read before each call, for in a model the other layers have pushed its weights out of the cache
Work = Callable[[], object]


class Choice(msgspec.Struct, frozen=True):
    """Seconds a call."""

    ours: float
    theirs: float

    @property
    def is_ours(self) -> bool:
        return self.ours <= self.theirs


_known: dict[Path, Choice] = {}
_timing = forks.new_lock()
_is_capturing = torch.cuda.is_current_stream_capturing


def product_sizes(a: Tensor, b: Tensor) -> str:
    """Sizes that share a choice. Any of them may grow with each token, so each counts by its power of two."""

    def layout(operand: Tensor) -> str:
        return "N" if operand.view(0, "").strides[-1] == 1 else "T"

    batches = math.prod(b.shape[:-2])
    rows = math.prod(a.shape[:-1]) // batches
    if len(b.shape) == 2:  # weights, which do not grow
        return f"{layout(a)}{layout(b)}, up to {rounded_up(rows)} x {b.shape[1]} x {b.shape[0]}"
    sizes = " x ".join(str(rounded_up(size)) for size in (batches, rows, b.shape[-1], b.shape[-2]))
    return f"{layout(a)}{layout(b)}, up to {sizes}"


def rounded_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _path_for(work: object, device: Gpu) -> Path:
    return cache.path_for(device.target, work, device.driver.product, str(torch.__version__)).with_suffix(".choice")


def choose(work: object, device: Device, ours: Work, theirs: Work) -> Choice | None:
    """None if it is not known yet and a graph is being captured, because timing waits for the GPU."""
    assert isinstance(device, Gpu)
    path = _path_for(work, device)
    if path not in _known and not path.exists() and not _is_capturing():
        theirs()  # it may have a choice of its own to make
    with _timing, torch.cuda.device(device.driver.index):
        if path not in _known:
            with suppress(OSError, msgspec.DecodeError, RecursionError):
                _known[path] = msgspec.json.decode(path.read_bytes(), type=Choice)
        if path not in _known and not _is_capturing():
            other_data = torch.zeros(_CACHE_BYTES // 4, dtype=torch.float32, device="cuda")
            rounds = [(_seconds(ours, other_data), _seconds(theirs, other_data)) for _ in range(_ROUNDS)]
            _known[path] = Choice(*map(min, zip(*rounds, strict=True)))
            with suppress(OSError):  # the next process times it again
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as partial:
                    partial.write_bytes(msgspec.json.encode(_known[path]))
        return _known.get(path)


class Chooser:
    """Says whether to run ours, for one node of a graph. Until it can be timed, it is."""

    def __init__(self, device: Device) -> None:
        self._device, self._chosen = device, dict[object, Choice | None]()

    def takes_ours(self, work: object, ours: Work, theirs: Work) -> bool:
        if not (choice := self._chosen.get(work)):
            choice = self._chosen[work] = choose(work, self._device, ours, theirs)
        return not choice or choice.is_ours


def _seconds(work: Work, other_data: torch.Tensor) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_CALLS)]
    work()
    torch.cuda._sleep(_HEAD_START)
    for start, end in events:
        other_data.sum()
        start.record()
        work()
        end.record()
    end.synchronize()
    return sum(float(start.elapsed_time(end)) for start, end in events) / 1000 / _CALLS
