"""Run unmodified Triton kernels in the simulator, on CPU tensors. docs/triton.md is the manual."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from wavesmith.errors import DeviceError
from wavesmith.runtime.devices import SimulatedDevice

__all__ = ["simulate"]


@contextmanager
def simulate(target: str, reachable: Sequence[Any] = (), **options: Any) -> Iterator[SimulatedDevice]:
    """Inside, Triton compiles for this chip and launches on the device that this gives, in every thread.

    Kernels may also touch the tensors in `reachable`, as through a table of pointers. The options are the device's.
    """
    device = SimulatedDevice(target, **options)
    try:
        import triton
    except ImportError:
        raise DeviceError("this needs Triton; install it with: pip install 'wavesmith[triton]'") from None
    from wavesmith.triton.driver import Driver, tuning_apart

    if triton.knobs.runtime.interpret:
        raise DeviceError("TRITON_INTERPRET is set, so Triton would compile nothing for the simulator")
    # Its `active` property would look for a GPU.
    drivers, previous = triton.runtime.driver, triton.runtime.driver._active
    tuner, run = triton.runtime.Autotuner, triton.runtime.Autotuner.run
    drivers.set_active(Driver(device, reachable))
    tuner.run = tuning_apart(run, device.name)
    try:
        yield device
    finally:
        drivers.set_active(previous)
        tuner.run = run
