"""What a GEMM variant takes, and which of a kernel's variants a call should get."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from wavesmith.bundle.manifest import FactGuard, Guard
from wavesmith.errors import BundleError

# Row-major, as NumPy sees it: "nt" is a @ b where b is a transposed view, as in a linear layer.
LAYOUTS = ("nn", "nt", "tn", "tt")
ANY_LAYOUT = "any"
MAX_SIZE = 2**31 - 2**12  # of M, N and K
MX_BLOCK = 32  # values that share a scale
PADDING = 8  # the rows of split K's partial sums are a multiple of this
# How an epilogue's array spreads over the result.
Spread = Literal["matrix", "row", "column", "item"]
Role = Literal["a", "b", "scale"] | Spread
Strides = tuple[int | None, int | None, int | None]  # of batch, row and column; None is passed at the call


def values_per_element(mx: str) -> int:
    """MXFP4 packs two values of K in a byte."""
    return 2 if mx == "mxfp4" else 1


def roles_of(has_mx_scales: bool, spreads: Sequence[Spread]) -> list[Role]:
    """Of a kernel's arrays, in order. The result is last."""
    scales: list[Role] = ["scale", "scale"] if has_mx_scales else []
    return ["a", "b", *scales, *spreads, "matrix"]


class Size(NamedTuple):
    m: int
    n: int
    k: int
    batches: int = 1


class Facts(msgspec.Struct, frozen=True):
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

    @staticmethod
    def of(guard: Guard | None) -> "Facts":
        try:
            return msgspec.convert(guard.facts if isinstance(guard, FactGuard) else None, Facts)
        except msgspec.ValidationError as error:
            raise BundleError(f"a GEMM variant's guard is damaged: {error}") from None

    @property
    def guard(self) -> FactGuard:
        return FactGuard(msgspec.structs.asdict(self))

    @property
    def group(self) -> tuple[str, int, int, int, bool]:
        """Variants of one group differ in their tiles."""
        return self.layout, self.m, self.n, self.k, self.is_unaligned

    def along_k(self, role: Role) -> bool:
        """Whether a factor's consecutive elements run along K."""
        return self.layout == ANY_LAYOUT or self.layout[role == "b"] == "nt"[role == "b"]

    def strides(self, role: Role) -> Strides:
        """A factor's rows are its M or N, and its columns K."""
        if role == "scale" or (role in ("a", "b") and self.layout == ANY_LAYOUT):
            return None, None, None
        if role in ("a", "b"):
            return (None, None, 1) if self.along_k(role) else (None, 1, None)
        step = 1 if self.plain_results else None
        return None, 0 if role in ("row", "item") else None, 0 if role in ("column", "item") else step

    def takes_size(self, size: Size) -> bool:
        return all(fixed in (0, given) for fixed, given in zip((self.m, self.n, self.k), size, strict=False))

    def tiles(self, size: Size) -> int:
        return -(-size.m // self.tile_m) * -(-size.n // self.tile_n) * size.batches

    def fits_one_launch(self, size: Size) -> bool:
        """HIP counts a grid's threads in 32 bits, and a workgroup may have 2^10."""
        return self.tiles(size) < 2**22 * size.batches and (self.split_k == 1 or size.m * size.n < 2**31)

    def k_step(self, size: Size, compute_units: int) -> int:
        """The length of each part of K but the last: whole tiles, and by default at least four of them."""
        slabs = max(1, -(-size.k // self.tile_k))
        parts = self.split_k or max(1, min(2 * compute_units // self.tiles(size), slabs // 4, 64))
        return -(-slabs // parts) * self.tile_k

    def parts(self, size: Size, compute_units: int) -> int:
        return max(1, -(-size.k // self.k_step(size, compute_units)))

    def workgroups(self, size: Size, compute_units: int) -> int:
        return self.tiles(size) * self.parts(size, compute_units)


# In the time of one multiply-add on a CU: a byte's trip to LDS, the least that a slab of K takes, and a launch.
_LOAD_COST, _SLAB_LATENCY, _LAUNCH_COST, _PARTIAL_SUM_COST = 32, 500_000, 5_000_000, 800


def _cost(facts: Facts, size: Size, compute_units: int) -> float:
    """The busiest CU's work. Large tiles load less for each product, and small ones leave fewer CUs idle."""
    rounds = -(-facts.workgroups(size, compute_units) // compute_units)
    slab = (facts.tile_m * facts.tile_n + _LOAD_COST * (facts.tile_m + facts.tile_n)) * facts.tile_k
    cost = max(rounds * slab, _SLAB_LATENCY) * (facts.k_step(size, compute_units) // facts.tile_k)
    if facts.split_k == 1:
        return cost
    partial_sums = facts.parts(size, compute_units) * size.batches * size.m * size.n
    return cost + _LAUNCH_COST + _PARTIAL_SUM_COST * partial_sums / compute_units


def best_fit(candidates: Sequence[Facts], size: Size, compute_units: int) -> int:
    """Of the variants that can take a call, the first group's tile that fills the CUs best."""
    group = [i for i, facts in enumerate(candidates) if facts.group == candidates[0].group]
    return min(group, key=lambda i: _cost(candidates[i], size, max(1, compute_units)))
