"""A callable kernel of the select family: it allocates results, runs, and trims them to their counts."""

from collections.abc import Sequence
from typing import Any

from wavesmith.dtypes import DTYPES, I64, DType
from wavesmith.errors import ArgumentError
from wavesmith.runtime import arrays
from wavesmith.runtime.arguments import bind, outputs_of
from wavesmith.runtime.arrays import ADAPTERS, SCALAR_TYPES
from wavesmith.runtime.devices import device_for
from wavesmith.runtime.memo import Memo
from wavesmith.runtime.select.call import Call, Source
from wavesmith.runtime.select.layout import Layout
from wavesmith.runtime.views import HOST, View, dense_strides
from wavesmith.targets import Target

_Layout = tuple[DType, tuple[int, ...], tuple[int, ...]]  # type, shape and strides


class SelectKernel:
    """Without out=, a call gives one array for each output. With it, it gives (out, count) and does not wait."""

    def __init__(self, source: Source, device: Any = None) -> None:
        self._source, self._device = source, device
        self._names = tuple(parameter.name for parameter in source.inputs)
        self._calls: Memo[Call] = Memo()
        self._missing: Memo[tuple[int, list[_Layout]]] = Memo()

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
        if named or len(args) != len(self._names):
            args = bind(source.label, self._names, args, named)
        values, brought = self._adopt(args, out, count, stream)
        outputs = brought
        if out is None or (form.counts and count is None):
            outputs = self._with_the_rest(values, brought, out is not None, device, stream)
        call = self._call(values, outputs, device, stream, launcher)
        for output in brought:
            arrays.adapter_of(output).note_written(output)

        results, count = outputs[: len(source.results)], outputs[-1] if count is None else count
        if out is not None:
            return (out, count) if form.counts else out
        if form.is_whole:
            return (*results, count) if form.counts else results[0]
        lengths = call.read_counts(outputs[-1], stream)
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

    def _with_the_rest(
        self, values: list[Any], brought: list[Any], has_results: bool, device: Any, stream: int | None
    ) -> list[Any]:
        """The results and then the count, allocating those that the caller did not bring."""
        given = (*values, *brought)
        found = self._missing.latest(given, has_results) or self._missing.find(
            given, has_results, lambda: self._plan_missing(values, brought, has_results, device)
        )
        leader, layouts = found[0]
        like = given[leader]
        empty = arrays.adapter_of(like).empty
        fresh = [empty(like, dtype, shape, strides, stream) for dtype, shape, strides in layouts]
        return brought + fresh if has_results else fresh + brought

    def _plan_missing(
        self, values: list[Any], brought: list[Any], has_results: bool, device: Any
    ) -> tuple[int, list[_Layout]]:
        """Each part gets room for every item, since the counts are not known yet."""
        source, given = self._source, (*values, *brought)
        views = source.input_views(values)
        device_for(device, list(views), list(views.values()))
        like = arrays.leader([value for value in given if type(value) in ADAPTERS])
        if isinstance(like, arrays.Borrowed) and like.view.device != HOST:
            raise ArgumentError("wavesmith cannot allocate an array of this kind on a GPU; pass out= and count=")
        shape = source.result_shape(next(iter(views.values())).size)
        missing = [] if has_results else [(DTYPES[each.dtype], shape) for each in source.results]
        if len(missing) + len(brought) < len(source.results) + bool(source.form.counts):
            missing.append((I64, source.count_shape))
        position = next(position for position, value in enumerate(given) if value is like)
        return position, [(dtype, shape, dense_strides(shape)) for dtype, shape in missing]

    def _call(
        self, values: Sequence[Any], outputs: Sequence[Any], device: Any, stream: int | None, launcher: Any
    ) -> Call:
        everything, options = (*values, *outputs), (device, launcher)
        call, operands, addresses, scalars = self._calls.latest(everything, options) or self._calls.find(
            everything, options, lambda: Call(self._source, values, outputs, *options)
        )
        if not call.to_pack:
            call.run(operands, addresses, scalars, stream)
            return call
        plain = (_packed(array, stream) if slot in call.to_pack else array for slot, array in enumerate(operands))
        packed = [next(plain) if type(value) in ADAPTERS else value for value in everything]
        self._call(packed[: len(values)], packed[len(values) :], device, stream, launcher)
        for output, stand_in in zip(outputs, packed[len(values) :], strict=True):
            if stand_in is not output:
                arrays.adapter_of(stand_in).assign(output, stand_in, stream)
        return call


def _packed(array: Any, stream: int | None) -> Any:
    view, adapter = arrays.view_of(array), arrays.adapter_of(array)
    if isinstance(array, arrays.Borrowed) and view.device != HOST:
        raise ArgumentError(f"a view of shape {view.shape} has too many separate dimensions; make it contiguous")
    plain = adapter.empty(array, view.dtype, view.shape, dense_strides(view.shape), stream)
    adapter.assign(plain, array, stream)
    return plain
