"""A callable kernel of the select family: it allocates results, runs, and trims them to their counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wavesmith.dtypes import DTYPES, I64
from wavesmith.errors import ArgumentError
from wavesmith.runtime import arrays
from wavesmith.runtime.arguments import bind, outputs_of
from wavesmith.runtime.arrays import ADAPTERS, SCALAR_TYPES
from wavesmith.runtime.devices import Gpu, device_for, find_device
from wavesmith.runtime.memo import Memo
from wavesmith.runtime.select.call import Call, Source
from wavesmith.runtime.select.layout import Layout
from wavesmith.runtime.views import HOST, View, dense_strides
from wavesmith.targets import Target


class SelectKernel:
    """Without out=, a call gives one array for each output. With it, it gives (out, count) and does not wait."""

    def __init__(self, source: Source, device: Any = None) -> None:
        self._source, self._device = source, device
        self._names = tuple(parameter.name for parameter in source.inputs)
        self._calls: Memo[Call] = Memo()

    def __repr__(self) -> str:
        return f"<wavesmith kernel {self._source.label} of {', '.join(self._names)}>"

    def __call__(
        self,
        /,
        *args: Any,
        out: Any = None,
        count: Any = None,
        device: Any = None,
        stream: Any = None,
        launcher: Any = None,
        **named: Any,
    ) -> Any:
        source, form = self._source, self._source.form
        device = self._device if device is None else device
        stream = None if stream is None else arrays.stream_handle(stream)
        values, outputs = self._adopt(bind(source.label, self._names, args, named), out, count, stream)
        results = self._allocate(values, device, stream) if out is None else outputs[: len(source.results)]
        if form.counts and count is None:
            like = arrays.leader([value for value in (*values, *results) if type(value) in ADAPTERS])
            if isinstance(like, arrays.Borrowed) and like.view.device != HOST:
                raise ArgumentError("wavesmith cannot allocate an array of this kind on a GPU; pass count=")
            count = arrays.adapter_of(like).empty(like, I64, source.count_shape, (1,) * len(source.count_shape), stream)
            outputs.append(count)
        self._call(values, [*results, *outputs[-1:]] if form.counts else results, device, stream, launcher)
        for output in outputs:
            arrays.adapter_of(output).note_written(output)

        if out is not None:
            return (out, count) if form.counts else out
        if form.is_whole:
            return (*results, count) if form.counts else results[0]
        lengths = _read(outputs[-1], stream)
        trimmed = tuple(result[: lengths[number // form.columns]] for number, result in enumerate(results))
        return trimmed if len(trimmed) > 1 else trimmed[0]

    def precompile(self, target: Target, values: Sequence[Any], out: Any) -> None:
        """Obtain the code that a call with these arguments would run on `target`."""
        source = self._source
        values, outputs = self._adopt(values, out, None, None)
        inputs = list(source.input_views(values).values())
        written = source.output_views(outputs, inputs[0].size)
        layout = Layout(source.form, inputs, list(written.values()))
        if layout.views().rank > source.max_rank(target):
            dense = [View(0, view.dtype, view.shape, dense_strides(view.shape)) for view in inputs]
            packed = [view if view.is_contiguous else plain for view, plain in zip(inputs, dense, strict=True)]
            layout = Layout(source.form, packed, layout.outputs)
        source.choose(target, layout.views())

    def _adopt(self, values: Sequence[Any], out: Any, count: Any, stream: int | None) -> tuple[list[Any], list[Any]]:
        """The inputs, and whichever of the results and the count the caller brought."""
        source = self._source
        if count is not None and not source.form.counts:
            raise ArgumentError(f"{source.label} has no count")
        outputs = () if out is None else outputs_of(source.label, out, len(source.results))
        everything = [*values, *outputs, *([] if count is None else [count])]
        if not all(type(value) in ADAPTERS or type(value) in SCALAR_TYPES for value in everything):
            names = (*self._names, *["out"] * len(outputs), "count")
            everything = arrays.adopt(names[: len(everything)], everything, stream)
        if type(everything[0]) not in ADAPTERS:
            raise ArgumentError(f"{self._names[0]} must be an array, not {type(everything[0]).__name__}")
        return everything[: len(values)], everything[len(values) :]

    def _allocate(self, values: Sequence[Any], device: Any, stream: int | None) -> list[Any]:
        """Room for every item in every part, since the counts are not known yet."""
        views = self._source.input_views(values)
        device_for(device, list(views), list(views.values()))
        shape = self._source.result_shape(next(iter(views.values())).size)
        like = arrays.leader([value for value in values if type(value) in ADAPTERS])
        empty = arrays.adapter_of(like).empty
        return [empty(like, DTYPES[each.dtype], shape, dense_strides(shape), stream) for each in self._source.results]

    def _call(
        self, values: Sequence[Any], outputs: Sequence[Any], device: Any, stream: int | None, launcher: Any
    ) -> None:
        everything, options = (*values, *outputs), (device, launcher)
        call, operands, addresses, scalars = self._calls.latest(everything, options) or self._calls.find(
            everything, options, lambda: Call(self._source, values, outputs, *options)
        )
        if not call.to_pack:
            call.run(operands, addresses, scalars, stream)
            return
        plain = (_packed(array, stream) if slot in call.to_pack else array for slot, array in enumerate(operands))
        packed = [next(plain) if type(value) in ADAPTERS else value for value in everything]
        self._call(packed[: len(values)], packed[len(values) :], device, stream, launcher)
        for output, stand_in in zip(outputs, packed[len(values) :], strict=True):
            if stand_in is not output:
                arrays.adapter_of(stand_in).assign(output, stand_in, stream)


def _packed(array: Any, stream: int | None) -> Any:
    view, adapter = arrays.view_of(array), arrays.adapter_of(array)
    if isinstance(array, arrays.Borrowed) and view.device != HOST:
        raise ArgumentError(f"a view of shape {view.shape} has too many separate dimensions; make it contiguous")
    plain = adapter.empty(array, view.dtype, view.shape, dense_strides(view.shape), stream)
    adapter.assign(plain, array, stream)
    return plain


def _read(count: Any, stream: int | None) -> list[int]:
    """Waits for the stream."""
    view = arrays.view_of(count)
    if view.device == HOST:
        return list(map(int, arrays.as_numpy(count).flat))
    device, on_host = find_device(view.device), np.empty(view.size, np.int64)
    assert isinstance(device, Gpu)
    stream = arrays.adapter_of(count).current_stream(count) if stream is None else stream
    device.driver.copy(on_host.ctypes.data, view.address, on_host.nbytes, stream)
    device.wait(stream)
    return list(map(int, on_host))
