"""A kernel that can be called. What depends only on its arguments' kinds is worked out once and remembered."""

from collections.abc import Hashable, Sequence
from typing import Any

from wavesmith.errors import ArgumentError
from wavesmith.runtime import arrays
from wavesmith.runtime.binding import Bound, Source
from wavesmith.runtime.call import Call
from wavesmith.runtime.repeat import Repeat, never, repeat_of
from wavesmith.runtime.signature import in_order
from wavesmith.runtime.views import HOST
from wavesmith.targets import Target, find_target

_REMEMBERED = 1024


def target_named(name: Any) -> Target:
    if not isinstance(name, str):
        raise ArgumentError("precompile takes a target's name first, such as 'gfx942', and then the call's arguments")
    return find_target(name)


class Holding:
    """As a call's device: the call is worked out and left here, for a host that launches it on memory of its own."""

    call: Call
    values: Sequence[Any]

    def __init__(self, device: Any) -> None:
        self.device = device


class Runnable:
    """Call it with arrays and scalars, by name or in order. With a Target as its device, it only obtains its code."""

    def __init__(self, source: Source, device: Any = None) -> None:
        self.source, self._device = source, device
        self._sizes = [number for number, name in enumerate(source.names) if name in source.sizes]
        self._calls: dict[Any, tuple[Call, Repeat]] = {}
        self._latest: Repeat = never

    def __repr__(self) -> str:
        return f"<wavesmith kernel {self.source.label} of {', '.join(self.source.names)}>"

    def __reduce__(self) -> tuple[type, tuple[Source, Any]]:
        """A copy remembers nothing: a call holds this process's driver handles."""
        return Runnable, (self.source, self._device)

    def __call__(
        self, /, *args: Any, out: Any = None, device: Any = None, stream: Any = None, launcher: Any = None, **named: Any
    ) -> Any:
        count = None
        if named:
            count = named.pop("count", None) if self.source.has_count else None
            args = in_order(self.source.label, self.source.names, args, named)
        if stream is not None:
            stream = arrays.stream_handle(stream)
        result = self._latest(args, out, count, device, stream, launcher)
        return self._call(args, out, count, device, stream, launcher) if result is None else result

    def precompile(self, target: str, /, *args: Any, **named: Any) -> None:
        """Fill the disk cache with what this call would need on `target`. The arrays may be anywhere."""
        self(*args, **{**named, "device": target_named(target)})

    def _call(self, args: Sequence[Any], out: Any, count: Any, device: Any, stream: int | None, launcher: Any) -> Any:
        source, outs = self.source, () if out is None else out if isinstance(out, tuple | list) else (out,)
        if len(args) != len(source.names):
            in_order(source.label, source.names, args, {})
        given, out_count = (*args, *outs, *[count] * (count is not None)), None if out is None else len(outs)
        values = arrays.adopt((*source.names, *["out"] * len(outs), "count"), given, stream)
        if isinstance(device, Target):
            return _obtain_code(Bound(source, values, out_count), device)
        if isinstance(device, Holding):
            device.call, device.values = Call(source, values, out_count, device.device, launcher), values
            return None
        kinds = tuple(map(arrays.key_of, values))
        key = device, launcher, type(out), out_count, kinds, *[str(values[number]) for number in self._sizes]
        if not isinstance(device, Hashable) or not isinstance(launcher, Hashable):
            raise ArgumentError(f"device= and launcher= take names, not {device!r:.40} and {launcher!r:.40}")
        if not (found := self._calls.get(key)):
            call = Call(source, values, out_count, self._device if device is None else device, launcher)
            if len(self._calls) >= _REMEMBERED:
                self._calls.clear()
            is_as_given = all(each is value for each, value in zip(given, values, strict=True))
            found = self._calls[key] = (
                call,
                repeat_of(call, values, out, count, device, launcher) if is_as_given else never,
            )
        call, self._latest = found
        result = found[1](args, out, count, device, stream, launcher)
        return call.deliver(call.run(values, stream), out, count, stream) if result is None else result


def _obtain_code(bound: Bound, target: Target) -> None:
    for position in bound.launches(target, target.compute_units, HOST).staged:
        bound.copier(target, bound.views[position].dtype)
