"""Devices, and which launcher runs a call on each."""

import ctypes
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from wavesmith.bundle.formula import ALIGNMENT
from wavesmith.bundle.manifest import VMFB
from wavesmith.dtypes import U8, DType
from wavesmith.errors import ArgumentError, DeviceError, SpecError, suggest
from wavesmith.runtime import arrays
from wavesmith.runtime.drivers.cuda import CudaDriver, cuda_library
from wavesmith.runtime.drivers.gpu import GpuDriver
from wavesmith.runtime.drivers.hip import HipDriver
from wavesmith.runtime.drivers.hip_library import hip_library
from wavesmith.runtime.executor import BoundPlan, Steps
from wavesmith.runtime.invocation import Invocation, Operand, Operands, Run
from wavesmith.runtime.iree_launcher import IreeDevice, open_device
from wavesmith.runtime.views import HOST, View, dense_strides
from wavesmith.targets import Target, cpu_levels, find_target

if TYPE_CHECKING:
    from wavesmith.isa.assembly import GfxKernel
    from wavesmith.runtime.drivers.simulated import Code
    from wavesmith.sim import Counters, Estimate

LAUNCHERS = ("iree", "plan")
_INLINE_BYTES = 2**19  # below this, waking other cores costs more than they save
_KEPT_BYTES = 2**28  # of a GPU's memory, after a call on host arrays


class Device:
    name: str
    target: Target
    launchers: tuple[str, ...]
    units = 1  # compute units; a partition or a smaller product has fewer than its target's first
    # Host arrays are copied over and back, so gaps in them would be copied too.
    copies_host_arrays = False

    def __repr__(self) -> str:
        return self.name

    def choose_launcher(self, wanted: str | None, invocations: Sequence[Invocation], place: str) -> str:
        """`place` is where the arrays are."""
        if wanted not in (None, *LAUNCHERS):
            raise ArgumentError(f"unknown launcher {wanted!r}; {suggest(str(wanted), LAUNCHERS)}")
        if wanted and wanted not in self.launchers:
            raise ArgumentError(f"{self.name} has no {wanted!r} launcher; it runs by {self.launchers[0]!r}")
        planless = next((each for each in invocations if each.function.plan is None), None)
        launcher = wanted or ("plan" if place != HOST and not planless else self.launchers[0])
        if launcher == "plan" and planless:
            raise DeviceError(f"{planless.name} has no launch plan, because {planless.function.no_plan_reason}")
        return launcher

    def by_plan(self, plans: Sequence[BoundPlan], operands: Operands) -> Run:
        raise NotImplementedError

    def iree_device(self, operands: Operands) -> IreeDevice:
        raise NotImplementedError

    def wait(self, stream: int) -> None:
        pass

    def by_iree(self, invocations: Sequence[Invocation], operands: Operands) -> Run:
        modules = [each.bundle.files[each.module.name + VMFB] for each in invocations]

        def run(addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> list[Any]:
            device, results = self.iree_device(operands), []
            if any(operand.view.device != HOST for operand in operands.values()):
                self.wait(stream)  # IREE queues on a stream of its own
            for invocation, vmfb in zip(invocations, modules, strict=True):
                results = device.invoke(invocation, vmfb, operands, addresses, scalars)
            return results

        return run

    @contextmanager
    def duplicate(self, view: View, like: Any, stream: int) -> Iterator[int]:
        """The address of a temporary copy of an array, with the same strides and alignment."""
        low, high = view.span
        room = arrays.empty_on_host(U8, (high - low + ALIGNMENT,))
        start = room.ctypes.data + (view.address + low) % ALIGNMENT
        ctypes.memmove(start, view.address + low, high - low)
        yield start - low

    @contextmanager
    def temporary(self, dtype: DType, shape: tuple[int, ...], like: Any, stream: int) -> Iterator[Any]:
        """A dense array for one call, where its array `like` is. It holds anything at first."""
        yield arrays.adapter_of(like).empty(like, dtype, shape, dense_strides(shape), stream)


class Cpu(Device):
    name, target, launchers = HOST, find_target("cpu"), ("iree",)

    def by_iree(self, invocations: Sequence[Invocation], operands: Operands) -> Run:
        for level in {each.module.cpu_level for each in invocations} - {"", *cpu_levels()}:
            raise DeviceError(f"the kernel needs {level}, which this CPU lacks; compile it for cpu:{cpu_levels()[-1]}")
        return super().by_iree(invocations, operands)

    def iree_device(self, operands: Operands) -> IreeDevice:
        # A function that allocates its own results may do any amount of work.
        is_small = any(operand.role == "result" for operand in operands.values()) and all(
            operand.view.size * operand.view.dtype.size < _INLINE_BYTES for operand in operands.values()
        )
        return open_device("local-sync" if is_small else "local-task")


class Gpu(Device):
    launchers, copies_host_arrays = LAUNCHERS, True

    def __init__(self, kind: str, index: int) -> None:
        self.driver: GpuDriver = HipDriver(index) if kind == "hip" else CudaDriver(index)
        self.name, self.target, self.units = f"{kind}:{index}", self.driver.target, self.driver.units

    def wait(self, stream: int) -> None:
        self.driver.wait(stream)

    def iree_device(self, operands: Operands) -> IreeDevice:
        if self.target.driver == "hip":  # left alone, IREE looks only for an unversioned name
            os.environ["IREE_HIP_DYLIB_PATH"] = f"file:{self.driver.library.path}"
        return open_device(self.target.driver, self.driver.index, self.driver.current)

    def by_plan(self, plans: Sequence[BoundPlan], operands: Operands) -> Run:
        launch = Steps(plans, self.driver)
        if all(operand.view.device != HOST for operand in operands.values()):
            return launch

        def run_on_copies(addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
            views = {slot: operand.view.at(addresses[slot]) for slot, operand in operands.items()}
            with ExitStack() as stack:
                copies = {slot: stack.enter_context(self._copy_of(view, None, stream)) for slot, view in views.items()}
                launch([copies.get(slot, 0) for slot in range(len(addresses))], scalars, stream)
                for slot, view in views.items():
                    low, high = view.span
                    if operands[slot].role != "input" and high:
                        self.driver.copy(view.address + low, copies[slot] + low, high - low, stream)
                self.wait(stream)
            self.driver.trim(_KEPT_BYTES)

        return run_on_copies

    @contextmanager
    def duplicate(self, view: View, like: Any, stream: int) -> Iterator[int]:
        with (super().duplicate if view.device == HOST else self._copy_of)(view, like, stream) as address:
            yield address

    @contextmanager
    def _copy_of(self, view: View, like: Any, stream: int) -> Iterator[int]:
        low, high = view.span
        with self.temporary(U8, (high - low + ALIGNMENT,), like, stream) as room:
            start = arrays.address_of(room) + (view.address + low) % ALIGNMENT
            if high:
                self.driver.copy(start, view.address + low, high - low, stream)
            yield start - low

    @contextmanager
    def temporary(self, dtype: DType, shape: tuple[int, ...], like: Any, stream: int) -> Iterator[Any]:
        """From the allocator of the array `like`, if it has one that we can reach."""
        if like is not None and not (type(like) is arrays.Borrowed and like.view.device != HOST):
            with super().temporary(dtype, shape, like, stream) as array:
                yield array
            return
        address = self.driver.allocate(math.prod(shape) * dtype.size, stream)
        try:
            yield arrays.Borrowed(View(address, dtype, shape, dense_strides(shape), self.name), None)
        finally:
            self.driver.free(address, stream)


class SimulatedDevice(Device):
    """Runs a target's machine code on the CPU. docs/simulator.md describes the options."""

    launchers = ("plan",)

    def __init__(self, target: str, compute_units: int = 0, gigahertz: float = 0, **options: Any) -> None:
        # Most programs never simulate, so they need not pay for this import.
        from wavesmith.runtime.drivers.simulated import SimulatedDriver
        from wavesmith.sim import Options

        if min(compute_units, gigahertz) < 0:
            raise SpecError("compute_units and gigahertz must be above 0")
        self.target = find_target(target)
        self.name, self.units = f"sim:{self.target.name}", compute_units or self.target.compute_units
        clocked = replace(self.target, gigahertz=gigahertz or self.target.gigahertz)
        self._driver = SimulatedDriver(clocked, Options(**options), self.units)

    @property
    def launches(self) -> list[tuple[str, "Counters"]]:
        """The name and counters of each launch in this thread's latest call."""
        return self._driver.counters

    def find_kernel(self, code: "Code", kernel: str | None = None) -> "GfxKernel":
        return self._driver.find_kernel(code, kernel)

    def launch(
        self,
        code: "Code",
        grid: Any,
        block: Any,
        args: Sequence[Any],
        shared_bytes: int = 0,
        kernel: str | None = None,
        *,
        reachable: Sequence[Any] = (),
        names: Sequence[str] = (),
    ) -> "Counters":
        """Run anyone's code object or assembly. `grid` counts workgroups, and `block` their threads.

        The kernel may touch the arrays in `args` and in `reachable`. Errors call the arguments by `names`.
        """
        found = self.find_kernel(code, kernel)
        return self._driver.launch_kernel(found, grid, block, args, shared_bytes, reachable, names)

    def estimate(self, work: Callable[[], object]) -> list["Estimate"]:
        """Call `work`, whose launches on this device are estimated and not run. Its results hold nothing."""
        return self._driver.estimate(work)

    def by_plan(self, plans: Sequence[BoundPlan], operands: Operands) -> Run:
        from wavesmith.sim import Region

        launch = Steps(plans, self._driver)

        def region(operand: Operand, address: int) -> Region:
            view, role = operand.view, operand.role
            strides = tuple(stride * view.dtype.size for stride in view.strides)
            flags = role != "input", role == "result", role in ("input", "updated")
            return Region(operand.name, address, view.dtype.size, view.shape, strides, *flags)

        def run(addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
            with self._driver.call([region(operand, addresses[slot]) for slot, operand in operands.items()]):
                launch(addresses, scalars, stream)

        return run


def find_device(device: Any) -> Device:
    """Takes a name, a Device or a torch.device."""
    if isinstance(device, Device):
        return device
    if type(device).__module__ == "torch":
        device = arrays.torch_device_name(device)
    if not isinstance(device, str):
        raise ArgumentError(f"device= takes a name such as 'hip:0', not {device!r:.40}")
    kind, _, rest = device.strip().lower().partition(":")
    if kind == "sim" and rest:
        return _open(kind, find_target(rest).name)
    if kind in ("hip", "cuda") and re.fullmatch("[0-9]{0,4}", rest):
        return _open(kind, int(rest or 0))
    if kind == HOST and not rest:
        return _open(kind, 0)
    raise SpecError(f"unknown device {device!r}; choose from cpu, hip:N, cuda:N and sim:<gfx target>")


@cache
def _open(kind: str, which: Any) -> Device:
    return Cpu() if kind == HOST else SimulatedDevice(which) if kind == "sim" else Gpu(kind, which)


def device_for(wanted: Any, names: Sequence[str], views: Sequence[View]) -> tuple[Device, str]:
    """The device that runs a call, and where its arrays are."""
    places = {view.device: name for name, view in zip(names, views, strict=True)}
    if len(places) > 1:
        raise ArgumentError(
            f"the arrays are on different devices: {', '.join(f'{n} on {p}' for p, n in places.items())}"
        )
    place = next(iter(places), HOST)
    device = find_device(place if wanted is None else wanted)
    if place not in (HOST, device.name):
        raise ArgumentError(f"the arrays are on {place}, so they cannot run on {device.name}")
    return device, place


def gpus(kind: str) -> list[Device]:
    """Those that wavesmith can use. `wavesmith doctor` explains any others."""
    found = []
    with suppress(DeviceError):
        for index in range((hip_library if kind == "hip" else cuda_library)().device_count()):
            with suppress(DeviceError):
                found.append(_open(kind, index))
    return found
