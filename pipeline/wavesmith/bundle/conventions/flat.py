"""Arrays whose elements keep their row-major order: walked through any strides, or dense and taken in stretches."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from wavesmith.bundle.conventions import Array, tests
from wavesmith.bundle.formula import ALIGNMENT, Formula, formula
from wavesmith.bundle.manifest import Argument, FunctionCall, Kernel, Memory, Variant, Word
from wavesmith.bundle.scalars import Passed, as_given

MAX_ELEMENTS = 2**30  # in one launch of a function that counts in 32 bits


class Walk(Struct, frozen=True):
    """The views that a variant takes."""

    rank: int  # of the inputs, once dimensions are merged; 0 if inputs and results are all contiguous
    alignment: int = 1  # each contiguous input starts at a multiple of this many items

    @property
    def name(self) -> str:
        return f"strided_{self.rank}d" if self.rank else "contiguous"

    def variant(self, kernel: Kernel, arrays: Sequence[Array], scalars: Mapping[str, Passed]) -> Variant:
        """Its function takes the arrays as bytes, the scalars, then 64-bit sizes, and offsets and strides in bytes."""
        inputs = [each for each in arrays if each.position < len(kernel.inputs)]
        results = [each for each in arrays[len(inputs) :] if kernel.parameters[each.position].role != "count"]
        first, counts, (_, *row) = inputs[0], arrays[len(inputs) + len(results) :], kernel.outputs[0].shape or (0,)
        axes, coordinates = range(-self.rank, 0), row[0] if row else 0
        assert isinstance(coordinates, int)
        words = {"n": first.formula("count(x)")}
        words |= {f"size{n}": first.formula("size(x, axis)", axis=axis) for n, axis in enumerate(axes) if n}
        for array in (*inputs, *results):
            words[f"{array.name}_offset"] = array.formula("offset(x) * item")
            for n, axis in enumerate(axes if array in inputs else range(bool(self.rank) * (1 + (coordinates > 1)))):
                words[f"{array.name}_stride{n}"] = array.formula("stride(x, axis) * item", axis=axis)
        parts = (kernel.outputs[-1].shape or (1,))[0] if counts else 1
        assert isinstance(parts, int)
        for part in range(parts):
            columns = results[part * len(results) // parts : (part + 1) * len(results) // parts]
            words[f"room{part}"] = formula(f"min({', '.join(f'size({each.position}, 0)' for each in columns)})")
        words |= {f"extent{axis}": first.formula("extent(x, axis)", axis=axis) for axis in range(1, coordinates)}
        if counts:
            words["count_offset"] = counts[0].formula("offset(x) * item")

        arguments: dict[str, Argument] = {
            each.name: structs.replace(each.memory, dtype="i8", shape=(each.formula("span(x) * item"),))
            for each in arrays
        }
        arguments |= {**scalars, **{name: Word("i64", word) for name, word in words.items()}}
        streams = "stride(x, -1) == 1 and misalignment(x) // item % alignment == 0"
        requires = tests(
            first.formula("size(x, -max(rank, 1) - 1) == 1", rank=self.rank),
            *(each.formula(streams, alignment=self.alignment) for each in inputs if not self.rank),
            *(each.formula("dense(x)") for each in (*counts, *results * (not self.rank))),
        )
        guard = {"type": "facts", "facts": structs.asdict(self)}
        return Variant(self.name, (FunctionCall(self.name, arguments),), requires, guard=guard)


class Stretch(NamedTuple):
    """Consecutive elements of a dense array."""

    array: Array
    length: Formula
    start: Formula = 0
    shares: int = 0  # how many of a call's values one element stands for; 0 if every launch takes all of it

    def named(self, name: str) -> "Stretch":
        return self._replace(array=self.array._replace(name=name))

    def part(self, first: Formula, count: Formula) -> "Stretch":
        """What stands for `count` values from `first`."""
        if not self.shares:
            return self
        start = formula("start + first // shares", start=self.start, first=first, shares=self.shares)
        return Stretch(self.array, formula("cdiv(count, shares)", count=count, shares=self.shares), start)


def call_on(function: str, stretches: Sequence[Stretch], times: Formula = 1, **sizes: Formula) -> FunctionCall:
    """The function takes the arrays, then 32-bit sizes, then an offset in elements for each array."""
    memory, offsets = dict[str, Argument](), dict[str, Formula]()
    for array, length, start, _ in stretches:
        offset = array.formula(f"(misalignment(x) // item + start) % ({ALIGNMENT} // item)", start=start)
        shape, shift = formula("a + b", a=offset, b=length), array.formula("(a - b) * item", a=start, b=offset)
        memory[array.name] = Memory(array.position, array.dtype.carrier, (shape,), shift)
        offsets[f"{array.name}_offset"] = offset
    return FunctionCall(function, memory | {name: Word("i32", word) for name, word in (sizes | offsets).items()}, times)


def call_in_parts(function: str, stretches: Sequence[Stretch], count: Formula) -> FunctionCall:
    """One call for each 2^30 of `count` values. Its one size is how many it takes."""
    first = formula("turn * most", most=MAX_ELEMENTS)
    own = formula("min(count - first, most)", count=count, first=first, most=MAX_ELEMENTS)
    times = formula("cdiv(count, most)", count=count, most=MAX_ELEMENTS)
    return call_on(function, [each.part(first, own) for each in stretches], times, count=own)


def reduction_in_rounds(
    function: str, values: Stretch, result: Stretch, fan_in: int
) -> tuple[list[FunctionCall], Formula]:
    """Calls that each leave one value for `fan_in`, and the bytes of scratch that they and `values` take.

    `values` lie at the start of the scratch, and each round's follow the last's.
    """
    calls, length, end, is_reached = list[FunctionCall](), values.length, values.length, 1
    source, out = Stretch(values.array, length).named("x"), result.named("means")
    for share in (fan_in**n for n in range(1, 32) if fan_in ** (n - 1) < MAX_ELEMENTS):
        goes_on, left = formula(f"n > {share}", n=length), formula(f"cdiv(n, {share})", n=length)
        following = Stretch(values.array, left, end).named("means")
        is_last = formula("is_reached and not goes_on", is_reached=is_reached, goes_on=goes_on)
        for written, times in ((following, goes_on), (out, is_last)):
            calls.append(call_on(function, [source, written], times, count=written.length, length=source.length))
        source, is_reached = following.named("x"), goes_on
        end = formula("end + goes_on * left", end=end, goes_on=goes_on, left=left)
    return calls, values.array.formula("max(1, end) * item", end=end)


def whole_arrays(function: str, kernel: Kernel) -> Variant:
    """For a function on tensors, which takes each array dense and aligned, under its own type and shape."""
    arguments, requires = dict[str, Argument](), list[Formula]()
    for position, each in enumerate(kernel.inputs):
        if each.is_scalar:
            is_word = each.is_size
            arguments[each.name] = (
                Word(each.dtype, ["argument", position]) if is_word else as_given(position, each.dtype)
            )
            continue
        position = len(kernel.inputs) + (each.result or 0) if each.is_storage else position
        held = kernel.parameters[position]
        shape: tuple[Formula, ...] = tuple(["size", position, axis] for axis in range(len(held.shape or ())))
        arguments[each.name] = Memory(position, held.dtype, shape, is_bare=each.is_storage)
        requires.append(formula("dense(x) and misalignment(x) == 0", x=position))
    return Variant(function, (FunctionCall(function, arguments),), tuple(requires))
