"""The vmfb calls that quantize or dequantize dense arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from wavesmith.bundle.quantization import MEAN_FAN_IN, NESTED_BLOCK, Spec
from wavesmith.dtypes import DTYPES, F32, DType
from wavesmith.errors import ArgumentError
from wavesmith.runtime.invocation import Buffer, Code, Invocation
from wavesmith.runtime.layout import MAX_ELEMENTS
from wavesmith.runtime.views import ALIGNMENT, View

_VALUES_PER_LAUNCH = MAX_ELEMENTS  # whole nested blocks, whatever the block size


@dataclass(frozen=True)
class _Stretch:
    """Consecutive elements of the operand in `slot`."""

    slot: int
    address: int  # only its alignment matters
    dtype: DType
    start: int
    length: int

    def part(self, start: int, stop: int, per_element: int = 1) -> "_Stretch":
        """What stands for the values from `start` to `stop`."""
        first = start // per_element
        return replace(self, start=self.start + first, length=-(-stop // per_element) - first)


def _invoke(code: Code, stretches: Sequence[_Stretch], *sizes: int) -> Invocation:
    buffers, offsets = [], []
    for each in stretches:
        size = each.dtype.size
        slack = (each.address + each.start * size) % ALIGNMENT
        carrier, length = DTYPES[each.dtype.mlir], slack // size + each.length
        buffers.append(Buffer(each.slot, each.start * size - slack, carrier, (length,), slack))
        offsets.append(slack // size)
    return Invocation(code, (*buffers, *sizes, *offsets))


def scratch_lengths(spec: Spec, count: int) -> list[int]:
    """Nesting keeps the plain scales and each round of their mean in f32 scratch, one after the other."""
    if not (spec.nested and spec.op == "quantize"):
        return []
    lengths = [-(-count // spec.block_size)]
    if lengths[0] > MAX_ELEMENTS:
        raise ArgumentError(f"nesting takes at most {MAX_ELEMENTS:,} blocks, not {lengths[0]:,}")
    while lengths[-1] > MEAN_FAN_IN:
        lengths.append(-(-lengths[-1] // MEAN_FAN_IN))
    return lengths


def plan_invocations(spec: Spec, steps: Mapping[str, Code], views: Mapping[str, View]) -> Iterator[Invocation]:
    """`views` are in the order of their slots: inputs, then results. Any scratch has the slot after them."""
    arrays = {
        name: _Stretch(slot, view.address, view.dtype, 0, view.size) for slot, (name, view) in enumerate(views.items())
    }
    count, scratch, start = views["x"].size, [], 0
    for length in scratch_lengths(spec, count):
        scratch.append(_Stretch(len(views), 0, F32, start, length))
        start += length
    first_pass = arrays
    if scratch:
        first_pass = {name: each for name, each in arrays.items() if "nested" not in name} | {"absmax": scratch[0]}

    block = spec.block_size
    values_each = {"x": 1, "data": 8 // spec.format.bits, "absmax": block, "nested_absmax": block * NESTED_BLOCK}
    for start in range(0, count, _VALUES_PER_LAUNCH):
        stop = min(start + _VALUES_PER_LAUNCH, count)
        parts = [
            each.part(start, stop, values_each[name]) if name in values_each else each
            for name, each in first_pass.items()
        ]
        yield _invoke(steps[spec.op], parts, stop - start)
    if scratch:
        offset = arrays["nested_offset"]
        for source, means in zip(scratch, [*scratch[1:], offset], strict=True):
            yield _invoke(steps["mean"], [source, means], means.length, source.length)
        if count:
            nested = [scratch[0], offset, arrays["absmax"], arrays["nested_absmax"]]
            yield _invoke(steps["nest"], nested, scratch[0].length)
