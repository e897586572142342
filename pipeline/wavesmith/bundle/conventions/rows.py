"""Arrays of rows, as functions that reduce each row take them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct, structs, to_builtins

from wavesmith.bundle.conventions import Array, numbered, tests
from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import Argument, FunctionCall, Kernel, Memory, Variant, Word
from wavesmith.bundle.scalars import Passed

PARTIAL_BYTES = 8  # of scratch, for each value that a part of a row leaves
_MOST_TRIPS = 1024  # of one thread's loop; a longer chain of f32 sums loses digits
SHORT_TRIPS, _SHORT_ROW = 4, 2**15  # a row within both is not worth more launches
_MOST_PARTS = 4096  # each part reads what all the others left


class Sharing(Struct, frozen=True):
    """How threads share the rows. A team takes one row, or with `across` one vector of neighbouring rows."""

    strategy: Literal["registers", "loop", "split"]
    threads: int
    team: int
    run: int  # elements in a vector
    vectors: int  # that a thread holds, or loads in each trip of its loop
    across: bool = False
    edges: bool = False  # a row need not be whole vectors
    peels: bool = False  # its vectors start at its first aligned element

    @property
    def teams(self) -> int:
        return self.threads // self.team

    @property
    def rows_per_team(self) -> int:
        return self.run if self.across else 1

    @property
    def columns_per_vector(self) -> int:
        return 1 if self.across else self.run

    @property
    def trip(self) -> int:
        """The columns that a team takes at once."""
        return self.team * self.vectors * self.columns_per_vector

    @property
    def shortest(self) -> int:
        """In registers, a thread with nothing to load reads the last vector again, so there must be one."""
        return self.run + self.peels * (self.run - 1) if self.strategy == "registers" else 0

    @property
    def finishing(self) -> "Sharing":
        """For the last launch of a split, if it has only the parts' totals to read. It has few rows to keep it busy."""
        return structs.replace(self, team=min(self.threads, 8 * self.team)) if self.across else self

    def lighter(self) -> "Sharing | None":
        """With fewer registers: a row that they held loops, a loop loads less at once, and then has fewer threads."""
        if self.strategy == "registers":
            return structs.replace(self, strategy="loop")
        if self.vectors > 1:
            return structs.replace(self, vectors=self.vectors // 2)
        half = self.threads // 2  # a larger workgroup leaves each thread fewer registers
        return structs.replace(self, threads=half, team=half) if self.team == self.threads > 256 else None

    @property
    def longest(self) -> int:
        """The widest row, unless it is split."""
        return self.trip + self.run - 1 if self.strategy == "registers" else _MOST_TRIPS * self.trip


class RowViews(Struct, frozen=True, tag="rows"):
    """The views that a variant takes."""

    rank: int  # at most this many axes of rows
    access: tuple[Access, ...]  # along the axis of the vectors, for each input array and then each output
    aligned: bool  # a consecutive vector must start at a multiple of its own size
    sharing: Sharing
    groups_per_unit: int = 0  # a loop needs this many workgroups for each CU, and a split aims for it
    longest: int = 0  # width, if it is not that of the sharing
    task: int = 0  # on a CPU, the elements that a workgroup goes on to take

    def strides_of(self, access: Access, role: str) -> dict[int, int | None]:
        """By axis from the last, for those that it has: a known stride, or None for one that is passed."""
        strides: dict[int, int | None] = dict.fromkeys(range(-self.rank - 1, -(role == "column")))
        if access != "strided" and (axis := -1 - self.sharing.across) in strides:
            strides[axis] = int(access != "splat")
        return {axis: stride for axis, stride in strides.items() if stride != 0}

    def variant(
        self, functions: Sequence[str], kernel: Kernel, scalars: Mapping[str, Passed], partials: int
    ) -> Variant:
        """A split has a function for each round of reductions, which leave `partials` values, and one more."""
        sharing, arrays = self.sharing, numbered(kernel.inputs, kernel.outputs)
        roles = [kernel.parameters[each.position].role for each in arrays]
        first = next(each for each, role in zip(arrays, roles, strict=True) if role != "table")
        sizes = [first.formula("size(x, axis)", axis=axis) for axis in range(-self.rank - 1, -1)]
        width, tiles = first.formula("extent(x, -1)"), formula("n // lanes", n=sizes[-1], lanes=sharing.rows_per_team)
        for size in sizes[:-1]:
            tiles = formula("a * b", a=size, b=tiles)
        words = {f"size{n}": size for n, size in enumerate(sizes)}
        for array, access, role in zip(arrays, self.access, roles, strict=True):
            words[f"{array.name}_offset"] = array.formula("offset(x)")
            for axis in (axis for axis, known in self.strides_of(access, role).items() if known is None):
                words[f"{array.name}_stride{-axis}"] = array.formula("stride(x, axis)", axis=axis)
            if role == "table":
                words |= {f"{array.name}_{name}0": array.formula(f"{name}(x, 0)") for name in ("size", "stride")}
        requires = [formula("max(n, -n) < 2147483648", n=word) for word in words.values()]
        groups = formula("cdiv(tiles, teams)", tiles=tiles, teams=sharing.teams)
        parts, length = self._parts(width, groups)
        if self.task:
            words["batch"] = formula(
                "max(1, task // lanes // max(n, 1))", task=self.task, lanes=sharing.rows_per_team, n=length
            )
            groups = formula("cdiv(groups, batch)", groups=groups, batch=words["batch"])

        arguments: dict[str, Argument] = {array.name: array.memory for array in arrays}
        is_split, scratch = sharing.strategy == "split", 0
        if is_split and partials:
            scratch = formula(
                "tiles * parts * each", tiles=tiles, parts=parts, each=partials * sharing.rows_per_team * PARTIAL_BYTES
            )
            arguments["partials"] = Memory(len(kernel.parameters), "i8", (scratch,))
        arguments |= {
            **scalars,
            "width": Word("i64", width),
            **{name: Word("i32", word) for name, word in words.items()},
        }
        arguments |= {"parts": Word("i32", parts), "part_length": Word("i64", length)} if is_split else {}
        launched = [formula("groups * parts", groups=groups, parts=parts)] * len(functions)
        if is_split and all(each.role == "column" for each in kernel.outputs):
            launched[-1] = (
                groups if self.task else formula("cdiv(tiles, teams)", tiles=tiles, teams=sharing.finishing.teams)
            )
        calls = tuple(
            FunctionCall(function, arguments | {"groups": Word("i32", count)})
            for function, count in zip(functions, launched, strict=True)
        )
        requires = [
            first.formula("size(x, -rank - 2) == 1", rank=self.rank),
            *self._takes(width, sizes[-1], groups),
            *(
                test
                for each in zip(arrays, self.access, roles, strict=True)
                for test in self.allows(*each, self.leader(arrays))
            ),
            *requires,
            formula(
                "groups * threads < 2147483648 and tiles < 1073741824",
                groups=launched[0],
                threads=sharing.threads,
                tiles=tiles,
            ),
        ]
        return Variant(
            functions[-1],
            calls,
            tests(*requires),
            scratch=scratch,
            row_multiple=sharing.rows_per_team,
            guard=to_builtins(self),
        )

    def leader(self, arrays: Sequence[Array]) -> Array:
        """The array whose alignment a peeled row follows."""
        return next(
            (array for array, access in zip(arrays, self.access, strict=True) if access in ("stream", "cached")),
            arrays[0],
        )

    def _parts(self, width: Formula, groups: Formula) -> tuple[Formula, Formula]:
        """How many parts a row has, and their length."""
        if self.sharing.strategy != "split":
            return 1, width
        trips = formula("max(1, cdiv(width, trip))", width=width, trip=self.sharing.trip)
        wanted = formula(
            f"min(max(units * each // groups, cdiv(trips, {_MOST_TRIPS})), {_MOST_PARTS})",
            each=self.groups_per_unit,
            groups=groups,
            trips=trips,
        )
        own = formula("cdiv(trips, wanted)", trips=trips, wanted=wanted)
        return formula("cdiv(trips, own)", trips=trips, own=own), formula("own * trip", own=own, trip=self.sharing.trip)

    def _takes(self, width: Formula, rows: Formula, groups: Formula) -> Iterator[Formula]:
        sharing, longest = self.sharing, self.longest or self.sharing.longest
        if sharing.across and sharing.run > 1:
            yield formula("rows >= lanes", rows=rows, lanes=sharing.run)
        if not sharing.edges:
            yield formula("width % run == 0", width=width, run=sharing.columns_per_vector)
        if sharing.strategy != "split":
            yield formula(
                "width >= shortest and width <= longest", width=width, shortest=sharing.shortest, longest=longest
            )
        if sharing.strategy == "loop" and self.groups_per_unit:
            short = min(longest // _MOST_TRIPS * SHORT_TRIPS, _SHORT_ROW)
            yield formula(
                "groups >= units * each or width <= short",
                groups=groups,
                each=self.groups_per_unit,
                width=width,
                short=short,
            )

    def allows(self, array: Array, access: Access, role: str, leader: Array) -> Iterator[Formula]:
        sharing, along = self.sharing, -1 - self.sharing.across
        if access == "splat" and role != "column":
            yield array.formula("stride(x, axis) == 0 and size(x, -1) > 0", axis=along)
        if access not in ("stream", "cached"):
            return
        yield array.formula("stride(x, axis) == 1", axis=along)
        names = {"run": sharing.run if self.aligned else 1, "y": leader.position, "peels": sharing.peels}
        start = "misalignment(x) // item - peels * (misalignment(y) // other)"
        yield array.formula(f"({start}) % run == 0", other=leader.dtype.size, **names)
        if role == "table":
            yield array.formula("stride(x, 0) % run == 0", **names)
        for axis in (axis for axis in range(-self.rank - 1, 0) if axis != along):
            yield array.formula("(stride(x, axis) - peels * stride(y, axis)) % run == 0", axis=axis, **names)
            if access == "stream":
                yield array.formula("stride(x, axis) != 0 or size(x, axis) == 1", axis=axis)
