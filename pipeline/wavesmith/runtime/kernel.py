"""Call a kernel on arrays. What depends only on the arrays' kinds is worked out once and remembered."""

from collections.abc import Sequence
from typing import Any

from wavesmith.dtypes import DType
from wavesmith.runtime import arrays
from wavesmith.runtime.arguments import bind, outputs_of
from wavesmith.runtime.arrays import ADAPTERS, SCALAR_TYPES
from wavesmith.runtime.call import BaseCall, Given, describe, views_by_name
from wavesmith.runtime.devices import device_for
from wavesmith.runtime.memo import Found, Memo

Layout = tuple[DType, tuple[int, ...], tuple[int, ...]]  # type, shape and strides


class ArrayKernel:
    def __init__(self, label: str, names: tuple[str, ...], result_count: int, device: Any = None) -> None:
        self._label, self._names, self._result_count, self._device = label, names, result_count, device
        self._input_count = len(names)
        self._calls: Memo[BaseCall] = Memo()
        self._results: Memo[tuple[int, list[Layout]]] = Memo()

    def __repr__(self) -> str:
        return f"<wavesmith kernel {self._label} of {', '.join(self._names)}>"

    def __call__(
        self, /, *args: Any, out: Any = None, device: Any = None, stream: Any = None, launcher: Any = None, **named: Any
    ) -> Any:
        if named or len(args) != self._input_count:
            args = bind(self._label, self._names, args, named)
        if stream is not None:
            stream = arrays.stream_handle(stream)
        if device is None:
            device = self._device
        if out is None:
            outputs = self._allocate(args, device, stream)
        elif type(out) in ADAPTERS and self._result_count == 1:
            outputs = (out,)
        else:
            outputs = outputs_of(self._label, out, self._result_count)
        values, options = args + outputs, (device, launcher)
        call, operands, addresses, scalars = self._calls.latest(values, options) or self._find(values, options, stream)
        if call.needs_repacking:
            self._run_repacked(call, values, operands, options, stream)
        else:
            call.run(operands, addresses, scalars, stream)
        if out is not None:
            for output in outputs:
                if adapter := ADAPTERS.get(type(output)):
                    adapter.note_written(output)
        return outputs[0] if len(outputs) == 1 else outputs

    def _adopt(self, values: tuple[Any, ...], stream: int | None) -> tuple[Any, ...]:
        if all(type(value) in ADAPTERS or type(value) in SCALAR_TYPES for value in values):
            return values
        return tuple(arrays.adopt((*self._names, *["out"] * (len(values) - self._input_count)), values, stream))

    def _find(self, values: tuple[Any, ...], options: tuple[Any, Any], stream: int | None) -> Found[BaseCall]:
        """`values` is the inputs, then the outputs."""
        values, count = self._adopt(values, stream), self._input_count
        return self._calls.find(values, options, lambda: self._work_out(values[:count], values[count:], *options))

    def _run_repacked(
        self,
        call: BaseCall,
        values: tuple[Any, ...],
        operands: Sequence[Any],
        options: tuple[Any, Any],
        stream: int | None,
    ) -> None:
        plain, write_back = call.repack(operands)
        stand_ins = iter(plain)
        values = tuple(next(stand_ins) if type(value) in ADAPTERS else value for value in self._adopt(values, stream))
        call, operands, addresses, scalars = self._find(values, options, stream)
        call.run(operands, addresses, scalars, stream)
        write_back()

    def _allocate(self, values: tuple[Any, ...], device: Any, stream: int | None) -> tuple[Any, ...]:
        found = self._results.latest(values, None)
        if found is None:
            values = self._adopt(values, stream)
            found = self._results.find(values, None, lambda: self._plan_results(values, device))
        leader, results = found[0]
        like = values[leader]
        empty = ADAPTERS[type(like)].empty
        return tuple([empty(like, dtype, shape, strides, stream) for dtype, shape, strides in results])

    def _plan_results(self, values: Sequence[Any], device: Any) -> tuple[int, list[Layout]]:
        given = describe(values)
        results, views = self._result_layouts(given), views_by_name(self._names, given)
        device_for(device, list(views), list(views.values()))
        like = arrays.leader([value for value in values if type(value) in ADAPTERS])
        return next(position for position, value in enumerate(values) if value is like), results

    def _result_layouts(self, given: Sequence[Given]) -> list[Layout]:
        raise NotImplementedError

    def _work_out(self, values: Sequence[Any], outputs: Sequence[Any], device: Any, launcher: Any) -> BaseCall:
        raise NotImplementedError
