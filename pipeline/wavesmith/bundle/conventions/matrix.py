"""Batches of matrices, as tiled functions take them. Each array of a piece is [batch, rows, columns]."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from wavesmith.bundle.conventions import Array, arrays_of, tests
from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import Argument, FunctionCall, Kernel, Memory, Role, Variant, Word
from wavesmith.bundle.scalars import Passed
from wavesmith.targets import Target

# Row-major, as NumPy sees it: "nt" is a @ b where b is a transposed view, as in a linear layer.
LAYOUTS = ("nn", "nt", "tn", "tt")
ANY_LAYOUT = "any"
MAX_SIZE = 2**31 - 2**12  # of M, N and K
REACH = 2**31 - 2**13  # bytes that a lane's offset can span inside a tile
PADDING = 8  # the rows of split K's partial sums are a multiple of this
_CHUNK = 16  # bytes in the widest load
_TALLEST_TILE = 1024
_FILLING_TILE = 128 * 128  # one of these keeps a CU busy
# In the time of one multiply-add on a CU: a byte's trip to LDS, the least that a slab of K takes, and a launch.
_COSTS = {"load": 32, "latency": 500_000, "launch": 5_000_000, "partial_sum": 800}

Strides = tuple[int | None, int | None, int | None]  # of batch, row and column; None is passed at the call


class Size(NamedTuple):
    """Numbers, or formulas."""

    m: Any
    n: Any
    k: Any
    batches: Any = 1


def _with_roles(kernel: Kernel, factors: Sequence[str]) -> list[tuple[Array, str]]:
    """The arrays under their names in the function. After two factors, the next two are their scales."""
    roles: list[Role] = [each.role for each in kernel.parameters if not each.is_scalar]
    names = [*factors, *(f"in{n}" for n in range(len(roles) - len(factors) - 1)), "out"]
    own = [
        "scale" if n > 1 and role in ("a", "b", "w") else "b" if role == "w" else role for n, role in enumerate(roles)
    ]
    return list(zip(arrays_of(kernel.parameters, names), own, strict=True))


def _size_of(arrays: Sequence[tuple[Array, str]]) -> Size:
    (a, _), (out, _) = arrays[0], arrays[-1]
    return Size(
        out.formula("size(x, 1)"), out.formula("size(x, 2)"), a.formula("size(x, 2)"), out.formula("size(x, 0)")
    )


class Facts(msgspec.Struct, frozen=True):
    """The views and sizes that a variant takes, and its tile."""

    layout: str
    m: int = 0  # 0 takes any size
    n: int = 0
    k: int = 0
    alignment: int = 1  # in bytes, of each line of the factors
    is_unaligned: bool = False  # it takes the views that the aligned variants of its layout cannot
    plain_results: bool = False  # whether the epilogue's arrays must have consecutive, aligned columns
    tile_m: int = 1
    tile_n: int = 1
    tile_k: int = 1  # in stored elements
    split_k: int = 1  # the parts of K; 0 is as many as fill the chip
    dense_scales: bool = False  # whether MX scales must be contiguous, in aligned words, and K whole tiles
    multiply_speed: int = 1  # the faster a CU multiplies, the more all else weighs in the cost

    @staticmethod
    def of(variant: Variant) -> "Facts":
        return msgspec.convert(variant.guard["facts"], Facts)

    @property
    def group(self) -> str:
        """Variants of one group differ in their tiles."""
        sizes = "".join(f"_{axis}{size}" for axis, size in zip("mnk", (self.m, self.n, self.k), strict=True) if size)
        return self.layout + sizes + "_dense" * self.dense_scales + "_unaligned" * self.is_unaligned

    def along_k(self, role: str) -> bool:
        """Whether a factor's consecutive elements run along K."""
        return self.layout == ANY_LAYOUT or self.layout[role == "b"] == "nt"[role == "b"]

    def strides(self, role: str) -> Strides:
        """A factor's rows are its M or N, and its columns K."""
        if role == "scale" and self.dense_scales:
            return None, None, 1
        if role == "scale" or (role in ("a", "b") and self.layout == ANY_LAYOUT):
            return None, None, None
        if role in ("a", "b"):
            return (None, None, 1) if self.along_k(role) else (None, 1, None)
        step = 1 if self.plain_results else None
        return None, 0 if role in ("row", "item") else None, 0 if role in ("column", "item") else step

    def work(self, size: Size, units: Formula) -> dict[str, Any]:
        """How a product is shared out. By default each part of K but the last has at least four tiles of it.

        The cost is the busiest CU's work. Large tiles load less for each product, and small ones leave fewer CUs idle.
        """
        costs = {name: cost * self.multiply_speed for name, cost in _COSTS.items()}
        known = {**msgspec.structs.asdict(self), **size._asdict(), **costs, "units": units}
        known["residents"] = 1 if self.tile_m * self.tile_n >= _FILLING_TILE else 2
        for name, text in {
            "tiles": "cdiv(m, tile_m) * cdiv(n, tile_n) * batches",
            "slabs": "max(1, cdiv(k, tile_k))",
            "wanted": "split_k" if self.split_k else "max(1, min(residents * units // tiles, slabs // 4, 64))",
            "steps": "cdiv(slabs, wanted)",
            "k_step": "steps * tile_k",
            "parts": "1" if self.split_k == 1 else "max(1, cdiv(k, k_step))",
            "workgroups": "tiles * parts",
            "slab": "(tile_m * tile_n + load * (tile_m + tile_n)) * tile_k",
            "cost": "max(cdiv(workgroups, units) * slab, latency) * steps"
            " + (split_k != 1) * (launch + partial_sum * parts * batches * m * n // units)",
        }.items():  # fmt: skip
            known[name] = formula(text, **known)
        return known

    def has_strides(self, array: Array, role: str) -> Iterator[Formula]:
        for axis, wanted in enumerate(self.strides(role)):
            if wanted is not None:
                yield array.formula("stride(x, axis) == wanted or size(x, axis) <= 1", axis=axis, wanted=wanted)

    def _is_aligned(self, array: Array, role: str, alignment: int) -> Iterator[Formula]:
        yield array.formula("misalignment(x) % alignment == 0", alignment=alignment)
        for axis in (axis for axis, known in enumerate(self.strides(role)) if known is None):
            yield array.formula("stride(x, axis) * item % alignment == 0", axis=axis, alignment=alignment)

    def _allows_wide_loads(self, array: Array, role: str) -> Iterator[Formula]:
        axis, lines = (1, self.tile_m if role == "a" else self.tile_n) if self.along_k(role) else (2, self.tile_k)
        near = "stride(x, axis) >= 0 and stride(x, axis) * item * lines < reach"
        yield array.formula(near, axis=axis, lines=lines, reach=REACH)
        if not self.along_k(role):  # the load at a ragged edge moves back, so there must be a whole one, still aligned
            ends_well = "size(x, 1) * item >= chunk and size(x, 1) * item % alignment == 0"
            yield array.formula(ends_well, chunk=_CHUNK, alignment=self.alignment)
        yield from self._is_aligned(array, role, self.alignment)

    def _requires(
        self, arrays: Sequence[tuple[Array, str]], work: Mapping[str, Any], target: Target
    ) -> Iterator[Formula]:
        fixed = zip((self.m, self.n, self.k), _size_of(arrays), strict=False)
        yield from (formula("size == wanted", size=size, wanted=wanted) for wanted, size in fixed if wanted)
        for array, role in arrays:
            yield from self.has_strides(array, role)
            if target.driver != "cpu" and self.layout != ANY_LAYOUT:
                if role in ("a", "b"):
                    yield from self._allows_wide_loads(array, role)
                elif role == "scale" and self.dense_scales:
                    yield from self._is_aligned(array, role, 4)
                    has_no_gaps = "stride(x, 1) == size(x, 2) and size(x, 2) * lines < reach"
                    yield array.formula(has_no_gaps, lines=_TALLEST_TILE, reach=REACH)
                    yield formula("k > 0 and k % tile_k == 0", **work)
                elif role in ("matrix", "row") and self.plain_results and target.needs_aligned_vectors:
                    yield from self._is_aligned(array, role, min(_CHUNK, 4 * array.dtype.size))
        if target.driver != "cpu":  # HIP counts a grid's threads in 32 bits, and a workgroup may have 2^10
            yield formula(f"tiles < {2**22} * batches and (split_k == 1 or m * n < {2**31})", **work)

    def _arguments(
        self, arrays: Sequence[tuple[Array, str]], scalars: Mapping[str, Argument], **more: Formula
    ) -> dict[str, Argument]:
        arguments: dict[str, Argument] = {**{array.name: array.memory for array, _ in arrays}, **scalars}
        arguments |= {name: Word("i32", size) for name, size in (_size_of(arrays)._asdict() | more).items()}
        for array, role in arrays:
            arguments[f"{array.name}_offset"] = Word("i64", array.formula("offset(x)"))
            for axis in (axis for axis, known in enumerate(self.strides(role)) if known is None and role != "flat"):
                arguments[f"{array.name}_stride{axis}"] = Word("i64", array.formula("stride(x, axis)", axis=axis))
        return arguments

    def variant(self, function: str, kernel: Kernel, scalars: Mapping[str, Passed], target: Target) -> Variant:
        """With K split, the function also takes room for 4-byte partial sums, and the length of a part."""
        count = sum(each.role in ("a", "b", "w") for each in kernel.inputs)
        arrays = _with_roles(kernel, ("a", "b", "scale_a", "scale_b")[:count])
        work, scratch = self.work(_size_of(arrays), formula("units")), 0
        if self.split_k == 1:
            arguments = self._arguments(arrays, scalars)
        else:
            sums = formula("parts * batches * m * cdiv(n, padding) * padding", **work, padding=PADDING)
            partial = Memory(len(kernel.parameters), "i32" if kernel.inputs[0].dtype == "i8" else "f32", (sums,))
            arguments = self._arguments(arrays, {"partial": partial, **scalars}, k_step=work["k_step"])
            scratch = formula("4 * sums", sums=sums)
        calls, requires = (FunctionCall(function, arguments),), tests(*self._requires(arrays, work, target))
        guard = {"type": "facts", "facts": msgspec.structs.asdict(self)}
        return Variant(function, calls, requires, self.group, work["cost"], scratch, guard=guard)


def best_fit(candidates: Sequence[Facts], size: Size, units: int) -> int:
    """Of variants that can all take a product of this size, the one that a call would get."""
    group = [i for i, facts in enumerate(candidates) if facts.group == candidates[0].group]
    return min(group, key=lambda i: int(candidates[i].work(size, max(1, units))["cost"]))


class PackedFacts(msgspec.Struct, frozen=True):
    """What a variant takes whose second factor is flat arrays of codes and scales."""

    k_multiple: int  # with 1 it takes any strides and alignment too; the others need rows that vectors can load
    max_rows: int = 0  # 0 takes any number, and is the only kind that takes a K of 0

    @property
    def is_general(self) -> bool:
        return self.k_multiple == 1

    def views(self, target: Target) -> Facts:
        alignment = _CHUNK if target.needs_aligned_vectors else 1
        return Facts(ANY_LAYOUT) if self.is_general else Facts("nt", alignment=alignment, tile_m=_TALLEST_TILE)

    def variant(self, function: str, kernel: Kernel, scalars: Mapping[str, Passed], target: Target) -> Variant:
        arrays = _with_roles(kernel, [each.name for each in kernel.inputs if each.role in ("a", "flat")])
        (x, _), (codes, _), views = *arrays[:2], self.views(target)
        known = _size_of(arrays)._asdict() | msgspec.structs.asdict(self)
        requires = [formula("max_rows == 0 or (m <= max_rows and k > 0)", **known)]
        if not self.is_general:
            requires += [formula("k > 0 and k % k_multiple == 0", **known), *views.has_strides(x, "a")]
            requires += views._allows_wide_loads(x, "a")
            requires.append(codes.formula("misalignment(x) % alignment == 0", alignment=views.alignment))
            if target.needs_aligned_vectors:  # NVFP4's scales are loaded in pairs
                requires.append(arrays[2][0].formula("misalignment(x) % 2 == 0"))
        calls = (FunctionCall(function, views._arguments(arrays, scalars)),)
        return Variant(
            function, calls, tests(*requires), guard={"type": "facts", "facts": msgspec.structs.asdict(self)}
        )
