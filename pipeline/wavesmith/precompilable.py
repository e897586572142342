"""Give a function a `precompile` method. The function must take a Target as its `device=`, and then only compile."""

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec

from wavesmith.errors import ArgumentError
from wavesmith.targets import find_target

_Arguments = ParamSpec("_Arguments")


class Precompilable(Generic[_Arguments]):
    def __init__(self, function: Callable[_Arguments, Any]) -> None:
        self._function: Callable[..., Any] = function
        functools.update_wrapper(self, function)

    def __call__(self, /, *args: _Arguments.args, **named: _Arguments.kwargs) -> Any:
        return self._function(*args, **named)

    def precompile(self, target: str, /, *args: Any, **named: Any) -> None:
        """Fill the disk cache with what this call would need on `target`. The arrays may be anywhere."""
        if not isinstance(target, str):
            raise ArgumentError(
                "precompile takes a target's name first, such as 'gfx942', and then the call's arguments"
            )
        self._function(*args, **{**named, "device": find_target(target)})
