"""Check a call's arrays, and give the dense kernels dense stand-ins for those that are views."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

import numpy as np
from msgspec import structs

from wavesmith.bundle.manifest import Bundle, Parameter
from wavesmith.bundle.quantization import TABLE_LENGTH, Spec
from wavesmith.dtypes import F32, DType
from wavesmith.errors import ArgumentError
from wavesmith.runtime import arrays
from wavesmith.runtime.arguments import bind, check_output, check_type, outputs_of
from wavesmith.runtime.arrays import ADAPTERS
from wavesmith.runtime.devices import Gpu, device_for
from wavesmith.runtime.elementwise import BundledSource, ElementwiseKernel
from wavesmith.runtime.executor import BoundPlan
from wavesmith.runtime.invocation import Operand, Run, variants_for
from wavesmith.runtime.memo import Memo
from wavesmith.runtime.quantize.invocations import plan_invocations, scratch_lengths
from wavesmith.runtime.views import HOST, View, dense_strides
from wavesmith.targets import Target

_VECTOR_BYTES = 16


def adopt_arrays(names: Sequence[str], values: Sequence[Any], stream: int | None) -> Sequence[Any]:
    if all(type(value) in ADAPTERS for value in values):
        return values
    adopted = arrays.adopt(names, values, stream)
    for name, value in zip(names, adopted, strict=True):
        if type(value) not in ADAPTERS:
            raise ArgumentError(f"{name} must be an array, not a number")
    return adopted


def needs_stand_in(spec: Spec, name: str, view: View, target: Target) -> bool:
    # Nested scales are written as the codes of a second pass.
    moves_as_vectors = name in ("x", "data") or (name == "absmax" and spec.nested and spec.op == "quantize")
    is_misaligned = target.needs_aligned_vectors and moves_as_vectors and view.address % _VECTOR_BYTES
    return bool(view.size and (is_misaligned or not view.is_contiguous))


class QuantizeKernel:
    """Takes `x` and gives its quantized arrays, or takes those and `count` and gives `x`."""

    def __init__(self, label: str, spec: Spec, obtain: Callable[[Target, bool], Bundle], device: Any = None) -> None:
        """`obtain` gives a bundle of this kernel alone. Its flag asks for the variants that copy views too."""
        self.label, self.spec, self.obtain, self._device = label, spec, obtain, device
        self._copiers: dict[tuple[DType, Target], ElementwiseKernel] = {}
        inputs, outputs = spec.signature()
        self.parameters = [each for each in inputs + outputs if not each.is_scalar]
        self.names = [each.name for each in self.parameters]
        self.input_count = len(self.names) - len(outputs)
        self._input_names = [each.name for each in inputs]
        self._calls: Memo[_Call] = Memo()
        self._allocations: Memo[tuple[int, list[tuple[DType, tuple[int, ...], tuple[int, ...]]]]] = Memo()

    def __repr__(self) -> str:
        return f"<wavesmith kernel {self.label} of {', '.join(self._input_names)}>"

    def __call__(
        self, /, *args: Any, out: Any = None, device: Any = None, stream: Any = None, launcher: Any = None, **named: Any
    ) -> Any:
        values = bind(self.label, self._input_names, args, named)
        shape = None
        if self.spec.op == "dequantize":
            *_, count = values
            if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 0:
                raise ArgumentError(f"count is the number of values, not {count!r:.40}")
            values, shape = values[:-1], (int(count),)
        results = self.run(values, shape, out, self._device if device is None else device, stream, launcher)
        return results[0] if len(results) == 1 else results

    def run(
        self, inputs: Sequence[Any], shape: tuple[int, ...] | None, out: Any, device: Any, stream: Any, launcher: Any
    ) -> tuple[Any, ...]:
        """`shape` is that of the values to dequantize."""
        stream = None if stream is None else arrays.stream_handle(stream)
        given = () if out is None else outputs_of(self.label, out, len(self.names) - self.input_count)
        operands = adopt_arrays(self.names[: len(inputs) + len(given)], (*inputs, *given), stream)
        results = given or self._allocate(operands, shape, stream)
        self._launch(operands if given else (*operands, *results), shape, device, stream, launcher)
        for each in given:
            if adapter := ADAPTERS.get(type(each)):
                adapter.note_written(each)
        return results

    def _allocate(self, inputs: Sequence[Any], shape: tuple[int, ...] | None, stream: int | None) -> tuple[Any, ...]:
        def work_out() -> tuple[int, list[Any]]:
            count = arrays.view_of(inputs[0]).size
            kinds = self.spec.parts(count).values() if shape is None else [(self.spec.dtype, shape)]
            return _leader_among(inputs), [(dtype, sizes, dense_strides(sizes)) for dtype, sizes in kinds]

        (leader, layouts), *_ = self._allocations.latest(inputs, shape) or self._allocations.find(
            inputs, shape, work_out
        )
        like = inputs[leader]
        return tuple([ADAPTERS[type(like)].empty(like, *layout, stream) for layout in layouts])

    def _launch(
        self, operands: Sequence[Any], shape: tuple[int, ...] | None, device: Any, stream: int | None, launcher: Any
    ) -> None:
        key = shape, device, launcher
        call, _, addresses, _ = self._calls.latest(operands, key) or self._calls.find(
            operands, key, lambda: _Call(self, operands, *key)
        )
        if call.on_host and stream is not None:
            raise ArgumentError("stream= is for arrays on a GPU, and these are on the host")
        if call.on_host and self.spec.has_table and self.spec.op == "quantize":
            _check_table(arrays.as_numpy(operands[self.names.index("table")]))
        like = operands[call.leader]
        handle = 0 if call.on_host else ADAPTERS[type(like)].current_stream(like) if stream is None else stream
        staged = call.staged(addresses)
        if not staged:
            call.run(addresses, like, handle)
            return
        options = {"device": device, "stream": None if call.on_host else handle, "launcher": launcher}
        with ExitStack() as stack:
            dense = list(operands)
            for slot in staged:
                dense[slot] = stack.enter_context(call.temporary(call.views[slot], like, handle))
                if slot < self.input_count:
                    self._copier(call.views[slot].dtype, call.device.target)(operands[slot], out=dense[slot], **options)
            self._launch(dense, shape, **options)
            for slot in staged:
                if slot >= self.input_count:
                    self._copier(call.views[slot].dtype, call.device.target)(dense[slot], out=operands[slot], **options)

    def _copier(self, dtype: DType, target: Target) -> ElementwiseKernel:
        if (dtype, target) not in self._copiers:
            bundle = self.obtain(target, True)
            (kernel,) = bundle.manifest.kernels
            variants = tuple(each for each in kernel.variants if each.function.startswith(f"copy_{dtype}_"))
            source, result = Parameter("x", dtype.name), Parameter("out", dtype.name, reads=("x",))
            copy = structs.replace(kernel, inputs=(source,), outputs=(result,), variants=variants)
            self._copiers[dtype, target] = ElementwiseKernel(BundledSource(bundle, copy))
        return self._copiers[dtype, target]


def _leader_among(operands: Sequence[Any]) -> int:
    leader = arrays.leader(operands)
    return next(slot for slot, each in enumerate(operands) if each is leader)


def _check_table(table: Any) -> None:
    if not (np.isfinite(table).all() and (np.diff(table) >= 0).all()):
        raise ArgumentError("table must hold finite levels in ascending order")


def check_parts(spec: Spec, views: Mapping[str, View], count: int) -> None:
    for name, (dtype, shape) in spec.parts(count).items():
        if (views[name].dtype, views[name].size) != (dtype, math.prod(shape)):
            raise ArgumentError(
                f"{count} values of {spec.format.name} in blocks of {spec.block_size} need {math.prod(shape)} {dtype}"
                f" in {name}, but it has {views[name].size} {views[name].dtype}"
            )
    if spec.has_table and (views["table"].dtype, views["table"].shape) != (F32, (TABLE_LENGTH,)):
        found = views["table"]
        raise ArgumentError(f"table must hold {TABLE_LENGTH} f32 levels, but it is {found.dtype} {found.shape}")


class _Call:
    """All that is the same for calls whose arrays differ only in address."""

    def __init__(
        self, kernel: QuantizeKernel, operands: Sequence[Any], shape: tuple[int, ...] | None, device: Any, launcher: Any
    ) -> None:
        self._kernel, self._launcher = kernel, launcher
        self.views = [arrays.view_of(each) for each in operands]
        self._named = dict(zip(kernel.names, self.views, strict=True))
        self.device, self._place = device_for(device, kernel.names, self.views)
        self.on_host, self.leader = self._place == HOST, _leader_among(operands)
        values = self._named["x"]
        check_parts(kernel.spec, self._named, values.size if shape is None else math.prod(shape))
        for slot, (parameter, view) in enumerate(zip(kernel.parameters, self.views, strict=True)):
            check_type(kernel.label, parameter, view)
            if slot >= kernel.input_count:
                # A flat result goes into an array of any shape that has its size.
                check_output(
                    f"out's {parameter.name}", view, view.shape if shape is None or shape == (view.size,) else shape
                )
        self._always_staged = {
            slot
            for slot, (name, view) in enumerate(self._named.items())
            if needs_stand_in(kernel.spec, name, view, self.device.target)
            or ADAPTERS[type(operands[slot])].needs_copy(operands[slot])
        }
        self._hazards = [
            (slot, written, view.span[0] - result.span[1], view.span[1] - result.span[0])
            for (slot, view), (written, result) in itertools.combinations(enumerate(self.views), 2)
            if written >= kernel.input_count and view.size and result.size
        ]
        lengths = scratch_lengths(kernel.spec, values.size)
        self._scratch = View(0, F32, (sum(lengths),), (1,), self._place) if lengths else None
        self._run: Run | None = None

    def staged(self, addresses: Sequence[int]) -> set[int]:
        """The slots that need a stand-in. An input that a result would overwrite is one."""
        staged, views, names = self._always_staged, self.views, self._kernel.names
        for slot, written, low, high in self._hazards:
            is_near = low < addresses[written] - addresses[slot] < high
            if is_near and views[slot].at(addresses[slot]).may_overlap(views[written].at(addresses[written])):
                if slot >= self._kernel.input_count:
                    raise ArgumentError(f"out's {names[slot]} and {names[written]} share memory")
                staged = staged | {slot}
        return staged

    @contextmanager
    def temporary(self, model: View, like: Any, stream: int) -> Iterator[Any]:
        """A dense array of the model's type and shape, where the call's arrays are."""
        if self.on_host:
            yield arrays.empty_on_host(model.dtype, model.shape)
            return
        assert isinstance(self.device, Gpu)
        with self.device.scratch(max(model.size, 1) * model.dtype.size, like, stream) as address:
            yield arrays.Borrowed(
                View(address, model.dtype, model.shape, dense_strides(model.shape), self._place), None
            )

    def run(self, addresses: Sequence[int], like: Any, stream: int) -> None:
        self._run = self._run or self._prepare()
        if self._scratch is None:
            self._run(addresses, (), stream)
            return
        with self.temporary(self._scratch, like, stream) as scratch:
            self._run((*addresses, arrays.view_of(scratch).address), (), stream)

    def _prepare(self) -> Run:
        kernel, device = self._kernel, self.device
        bundle = kernel.obtain(device.target, False)
        steps = {
            code.variant.function: code for code in variants_for(bundle, bundle.manifest.kernels[0], device.target)
        }
        invocations = list(plan_invocations(kernel.spec, steps, self._named))
        operands = [
            Operand(name, view, "input" if slot < kernel.input_count else "result")
            for slot, (name, view) in enumerate(self._named.items())
        ]
        if self._scratch:
            operands.append(Operand("scratch", self._scratch, "scratch"))
        if device.choose_launcher(self._launcher, steps[kernel.spec.op], self._place) == "iree":
            return device.by_iree(invocations, operands)
        return device.by_plan([BoundPlan(invocation) for invocation in invocations], operands)
