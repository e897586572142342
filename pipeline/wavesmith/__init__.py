"""A kernel compiler for AMD GPUs. Its names load on first use, which keeps `import wavesmith` quick."""

import importlib
from typing import Any

from wavesmith.errors import ArgumentError, BundleError, CompileError, DeviceError, SpecError, WavesmithError
from wavesmith.ops import FAMILIES

_MODULES = {
    **{name: f"ops.{family}.functions" for family, names in FAMILIES.items() for name in names.split()},
    **dict.fromkeys(("record", "serve"), "ops.ahead_of_time"),
    "load": "runtime.loading",
    "SimulatedDevice": "runtime.devices",
}
__all__ = ["ArgumentError", "BundleError", "CompileError", "DeviceError", "SpecError", "WavesmithError"]
__all__ += list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'wavesmith' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"wavesmith.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
