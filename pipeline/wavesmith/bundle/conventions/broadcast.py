"""Arrays that broadcast against each other, as functions of a few dimensions take them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct, to_builtins

from wavesmith.bundle.conventions import Array, tests
from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import Argument, FunctionCall, Variant, Word
from wavesmith.bundle.scalars import Passed

# How an array's innermost dimension is read or written.
# stream: consecutive, and no element twice. cached: consecutive. splat: one value. strided: any step.
Access = Literal["stream", "cached", "splat", "strided"]
# transposed: consecutive along the dimension before it. dense: one piece of memory. row: the same for every row.
Way = Literal[Access, "transposed", "dense", "row"]

NARROW = 32  # a side of a matrix up to this long may have a tile that is cut to fit
_LEAST_MATRIX = 1024  # elements; a smaller one is gathered from the cache
_SHORT_ROW = 4  # vectors; a shorter row that is not whole vectors would leave too much to single elements


def is_short(row: Formula, run: int) -> Formula:
    """Whether a row of this length is best taken in vectors that run on into the next."""
    return formula("row % run != 0 and row < vectors * run", row=row, run=run, vectors=_SHORT_ROW)  # type: ignore[no-any-return]


def suits_tiles(rows: Formula, columns: Formula) -> Formula:
    """Whether a transposed matrix gains from LDS. For few columns, lanes that gather share cache lines already."""
    sizes = {"rows": rows, "columns": columns, "least": _LEAST_MATRIX, "half": NARROW // 2}
    return formula("rows * columns >= least and columns > half", **sizes)  # type: ignore[no-any-return]


class Views(Struct, frozen=True, tag="views", omit_defaults=True):
    """The views that a variant takes."""

    rank: int  # at most this many dimensions, once those that can be are merged
    run: int  # elements in a vector; in the layout of rows and above rank 1, a row is whole runs
    access: tuple[Way, ...]  # for each input array, then each output
    aligned: bool  # a consecutive run must start at a multiple of its own size
    transposed_bytes: int = 0  # in a vector of a transposed input, which has at least one element
    narrow: tuple[int, int] = (0, 0)  # the rows and columns of a tile, where they are cut to fit; otherwise 0

    @property
    def layout(self) -> Literal["rows", "tiles", "flat"]:
        return "tiles" if "transposed" in self.access else "flat" if self.access[-1] == "dense" else "rows"

    def strides(self, access: Way) -> list[int]:
        """The dimensions for which the function is given such an array's stride."""
        known = {"strided": None, "transposed": self.rank - 2}.get(access, self.rank - 1)
        return [n for n in range(self.rank) if n != known and access not in ("dense", "row")]

    def variant(self, function: str, arrays: Sequence[Array], scalars: Mapping[str, Passed]) -> Variant:
        out, axes = arrays[-1], range(-self.rank, 0)
        words = {f"size{n}": out.formula("size(x, axis)", axis=axis) for n, axis in enumerate(axes)}
        for array, access in zip(arrays, self.access, strict=True):
            words[f"{array.name}_offset"] = array.formula("offset(x)")
            for n in self.strides(access):
                words[f"{array.name}_stride{n}"] = array.formula("stride(x, axis)", axis=axes[n])
        arguments: dict[str, Argument] = {array.name: array.memory for array in arrays}
        arguments |= {**scalars, **{name: Word("i32", word) for name, word in words.items()}}
        calls = (FunctionCall(function, arguments),)
        return Variant(function, calls, self.requires(arrays), row_multiple=self._multiple, guard=to_builtins(self))

    @property
    def _multiple(self) -> int:
        return self.run if self.rank > 1 and self.layout == "rows" else 1

    def requires(self, arrays: Sequence[Array]) -> tuple[Formula, ...]:
        return tests(
            arrays[-1].formula("size(x, -rank - 1) == 1", rank=self.rank),
            *self._suits(*(arrays[-1].formula("size(x, axis)", axis=axis) for axis in (-2, -1))),
            *(test for pair in zip(arrays, self.access, strict=True) for test in self.allows(*pair)),
        )

    def _suits(self, rows: Formula, columns: Formula) -> Iterator[Formula]:
        """The sizes that the layout is for."""
        yield formula("multiple == 1 or columns >= multiple", columns=columns, multiple=self._multiple)
        if self.layout == "flat":  # where vectors must be aligned, no other layout has any for ragged rows
            ragged = formula("columns % run != 0", columns=columns, run=self.run)
            yield ragged if self.aligned else is_short(columns, self.run)
        if self.layout == "tiles":
            yield suits_tiles(rows, columns)
            yield formula("narrow > 0 or rows >= half", rows=rows, narrow=self.narrow[0], half=NARROW // 2)

    def allows(self, array: Array, access: Way) -> Iterator[Formula]:
        along, run = (-2, self._transposed_run(array)) if access == "transposed" else (-1, self.run)
        outer, alignment = [axis for axis in range(-self.rank, 0) if axis != along], run if self.aligned else 1
        if access == "dense":
            yield array.formula("dense(x) and misalignment(x) // item % run == 0", run=alignment)
        elif access != "strided":
            yield array.formula("stride(x, axis) == step", axis=along, step=access != "splat")
        if access == "row":
            yield from (array.formula("stride(x, axis) == 0", axis=axis) for axis in outer)
        if access == "transposed":
            yield array.formula("narrow == 0 or size(x, -2) % run == 0", narrow=self.narrow[0], run=run)
        if access in ("stream", "cached", "transposed"):
            yield array.formula("misalignment(x) // item % run == 0", run=alignment)
            for axis in outer:
                yield array.formula("stride(x, axis) % run == 0", axis=axis, run=alignment)
                if access == "stream":
                    yield array.formula("stride(x, axis) != 0 or size(x, axis) == 1", axis=axis)

    def _transposed_run(self, array: Array) -> int:
        run = max(1, self.transposed_bytes // array.dtype.size)
        return min(run, self.narrow[0] or run)
