"""Check and time candidates on one device. This runs in a process of its own: see isolation.py."""

import platform
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from wavesmith.bundle.manifest import Bundle
from wavesmith.errors import CompileError
from wavesmith.ops.spaces.places import Place, Work, place_for
from wavesmith.ops.spaces.problem import Problem, Workload, space_of
from wavesmith.runtime.devices import Device, Gpu, SimulatedDevice, find_device, gpus
from wavesmith.schedules.records import Values

_MOST_CALLS = 40  # in one sample


class DeviceFacts(NamedTuple):
    name: str
    target: str
    product: str
    timer: str  # empty for the simulator, which checks and estimates


def _product(device: Device) -> str:
    if isinstance(device, Gpu):
        return device.driver.product
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", cpus.read_text(), re.MULTILINE) if cpus.exists() else None
    return model[1] if model else platform.machine()


class Trials:
    _place: Place
    _workload: Workload

    def __init__(self) -> None:
        self._calls: dict[int, tuple[Work, int]] = {}
        self._default_spill = 0

    def find_gpu(self, target: str | None) -> str | None:
        found = (gpu for kind in ("hip", "cuda") for gpu in gpus(kind) if target in (None, gpu.target.name))
        return next((gpu.name for gpu in found), None)

    def open(self, name: str) -> DeviceFacts:
        device = find_device(name)
        self._place = place_for(device)
        if isinstance(device, SimulatedDevice):
            return DeviceFacts(device.name, device.target.name, "the simulator", "")
        return DeviceFacts(device.name, device.target.name, _product(device), self._place.timer)

    def prepare(self, problem: Problem) -> None:
        self._calls.clear()
        self._workload = space_of(problem.family).workload(problem, self._place)
        self._place.release()

    def estimate(self, bundle: Bundle) -> float:
        """Seconds by the simulator's cycle model."""
        device = self._place.device
        assert isinstance(device, SimulatedDevice)
        return sum(each.seconds for each in device.estimate(self._workload.bind(self._workload.open(bundle))))

    def admit(self, number: int, bundle: Bundle, numbers: Values) -> None:
        """Check a candidate, and get ready to time it. Number 0 is the default."""
        place = self._place
        spilled = place.spilled_bytes(bundle)
        if number == 0:
            self._default_spill = spilled  # some math functions keep a table there
        if spilled > self._default_spill:
            raise CompileError(f"it spills {spilled} bytes a thread")
        kernel = self._workload.open(bundle)
        self._workload.check(kernel, numbers)
        if not isinstance(place.device, SimulatedDevice):
            work = self._workload.bind(kernel)
            work()
            calls = round(place.sample_seconds / max(place.seconds(work, 1), 1e-7))
            self._calls[number] = work, min(max(calls, 1), _MOST_CALLS)

    def forget(self, number: int) -> None:
        """A program's candidate holds a copy of its weights."""
        del self._calls[number]

    def time(self, numbers: Sequence[int], rounds: int, seconds: float) -> list[list[float]]:
        """Each candidate's seconds a call in each round. They take turns, and stop early to keep within `seconds`."""
        start, times = time.monotonic(), [list[float]() for _ in numbers]
        for done in range(rounds):
            if done and (time.monotonic() - start) * (done + 1) / done > seconds:
                break
            for turn in range(len(numbers)):
                position = (turn + done) % len(numbers)
                times[position].append(self._place.seconds(*self._calls[numbers[position]]))
        return times
