"""Arrays that broadcast against each other, as functions of a few dimensions take them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct, to_builtins

from wavesmith.bundle.conventions import Array, tests
from wavesmith.bundle.formula import Formula
from wavesmith.bundle.manifest import Argument, FunctionCall, Variant, Word
from wavesmith.bundle.scalars import Passed

# How an array's innermost dimension is read or written.
# stream: consecutive, and no element twice. cached: consecutive. splat: one value. strided: any step.
Access = Literal["stream", "cached", "splat", "strided"]


class Views(Struct, frozen=True, tag="views"):
    """The views that a variant takes."""

    rank: int  # at most this many dimensions, once those that can be are merged
    run: int  # elements in a vector; above rank 1, a row is whole runs
    access: tuple[Access, ...]  # for each input array, then each output
    aligned: bool  # a consecutive run must start at a multiple of its own size

    def variant(self, function: str, arrays: Sequence[Array], scalars: Mapping[str, Passed]) -> Variant:
        out, axes = arrays[-1], range(-self.rank, 0)
        words = {f"size{n}": out.formula("size(x, axis)", axis=axis) for n, axis in enumerate(axes)}
        for array, access in zip(arrays, self.access, strict=True):
            words[f"{array.name}_offset"] = array.formula("offset(x)")
            for n, axis in enumerate(axes if access == "strided" else axes[:-1]):
                words[f"{array.name}_stride{n}"] = array.formula("stride(x, axis)", axis=axis)
        arguments: dict[str, Argument] = {array.name: array.memory for array in arrays}
        arguments |= {**scalars, **{name: Word("i32", word) for name, word in words.items()}}
        multiple = self.run if self.rank > 1 else 1
        requires = tests(
            out.formula("size(x, -rank - 1) == 1", rank=self.rank),
            out.formula("multiple == 1 or size(x, -1) >= multiple", multiple=multiple),
            *(test for pair in zip(arrays, self.access, strict=True) for test in self.allows(*pair)),
        )
        calls = (FunctionCall(function, arguments),)
        return Variant(function, calls, requires, row_multiple=multiple, guard=to_builtins(self))

    def allows(self, array: Array, access: Access) -> Iterator[Formula]:
        if access != "strided":
            yield array.formula("stride(x, -1) == step", step=access != "splat")
        if access in ("stream", "cached"):
            run = self.run if self.aligned else 1
            yield array.formula("misalignment(x) // item % run == 0", run=run)
            for axis in range(-self.rank, -1):
                yield array.formula("stride(x, axis) % run == 0", axis=axis, run=run)
                if access == "stream":
                    yield array.formula("stride(x, axis) != 0 or size(x, axis) == 1", axis=axis)
