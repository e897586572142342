"""From a chip's numbers to the tiles that suit one attention on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from wavesmith.codegen.tiles.instructions import Fma, Instruction, instructions_for
from wavesmith.codegen.tiles.lds import Image
from wavesmith.codegen.tiles.product import CHUNK, Factor, Product
from wavesmith.codegen.tiles.tiling import image_for, register_limit
from wavesmith.compiler.build import Spills
from wavesmith.errors import SpecError
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.attention.layouts import Layout, layout_of
from wavesmith.ops.attention.spec import Spec
from wavesmith.targets import Target

_CHOICES = {
    "waves": (1, 2, 4, 8, 16),
    "fragments": (1, 2, 4),
    "tile_n": (16, 32, 64, 128),
    "split_tile_n": (16, 32, 64),
    "reads_ahead": range(9),
    "slack": range(9),
    "few_rows": range(1025),
    "waves_per_cu": range(1, 129),
}
_RECORDED = (
    "waves",
    "fragments",
    "tile_m",
    "tile_n",
    "reads_ahead",
    "slack",
    "direct_to_lds",
    "spreads_softmax",
    "passes",
)
_LIGHTER_BY = 16  # registers; a smaller saving is seldom worth another compile
_LEAST_ROW_BYTES = 64
_SPARE_REGISTERS = 32  # for addresses, the rows' maxima and totals, and weights on their way; RDNA needs more
_MOST_RDNA_SUMS = 96  # for each of a lane's rows
_MOST_REGISTERS = 256  # so that two waves fit a SIMD, and one's softmax runs beside the other's products


def rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class Tile:
    """Each wave has rows of its own, and all share the keys and values in LDS."""

    spec: Spec
    target: Target
    is_split: bool
    waves: int
    fragments: int  # down a wave's rows
    tile_n: int
    reads_ahead: int
    slack: int
    _: KW_ONLY
    direct_to_lds: bool
    spreads_softmax: bool
    passes: int  # workgroups that share the values' columns, each working out the scores anew
    has_small_fragments: bool
    keeps_queries_in_lds: bool

    @cached_property
    def instruction(self) -> Instruction:
        factor = Factor(self.spec.dtype, along_k=True)
        return list(instructions_for(Product(factor, factor), self.target).values())[self.has_small_fragments - 1]

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.instruction)

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_size

    @property
    def tile_m(self) -> int:
        return self.waves * self.fragments * self.instruction.m

    @property
    def steps(self) -> int:
        """Of the first product."""
        return -(-self.spec.size // self.layout.step_keys)

    @property
    def value_fragments(self) -> int:
        return -(-self.spec.v_size // (self.instruction.n * self.passes))

    @property
    def columns(self) -> int:
        return self.value_fragments * self.instruction.n

    @property
    def turns_values(self) -> bool:
        """Whether threads transpose them on their way to LDS."""
        return self.instruction.transposed_swizzle(_LEAST_ROW_BYTES) is None

    def _padded(self, size: int, rows: int, chunks: int = 1) -> int:
        """Elements in a row of LDS, such that each thread moves a multiple of `chunks`."""
        item = self.spec.dtype.size
        return rounded_up(size * item, max(_LEAST_ROW_BYTES, chunks * self.threads * CHUNK // rows)) // item

    @cached_property
    def padded_v_size(self) -> int:
        has_pairs = self.turns_values and self.columns * self.spec.dtype.size * self.tile_n > self.threads * CHUNK
        return self._padded(self.columns, self.tile_n, 1 + has_pairs)

    @cached_property
    def images(self) -> tuple[Image, Image, Image]:
        """Of the queries, keys and values. Queries that move on to registers need their LDS only at first."""
        queries, keys = (
            image_for(self.instruction, 0, rows, self._padded(self.spec.size, rows), widest=self.target.lds_bank_bytes)
            for rows in (self.tile_m, self.tile_n)
        )
        # The lanes that read together keep their different banks, whichever keys they are given.
        moved = [
            (self.layout.key_of(1 << source + bit).bit_length() - 1, 1, to + bit)
            for source, count, to in keys.swizzle
            for bit in range(count)
        ]
        keys = replace(keys, start=queries.size * self.keeps_queries_in_lds, swizzle=tuple(moved))
        values = image_for(self.instruction, keys.start + keys.size, self.padded_v_size, self.tile_n, lies_across=True)
        if queries.size <= values.size and not self.keeps_queries_in_lds:  # the first keys can then load beside them
            queries = replace(queries, start=values.start)
        return queries, keys, values

    @property
    def lds_bytes(self) -> int:
        return max(image.start + image.size for image in self.images)

    @property
    def is_direct(self) -> bool:
        """AMD's loads to LDS take offsets from one base, which pages do not have."""
        takes_pages = self.target.driver == "cuda" and not self.spec.cache.is_fp8
        return self.direct_to_lds and (takes_pages or not self.spec.given.page_size)

    @property
    def registers(self) -> int:
        """An estimate for each lane."""
        instruction, (of_a, of_b) = self.instruction, self.instruction.fragment_registers
        scores = self.tile_n // instruction.n * (2 if self.spec.given.mask else 1)
        sums = (self.value_fragments + scores) * instruction.sums_per_lane
        waiting = max(each.size for each in self.images[1:]) // 4 // self.threads
        waiting *= not self.is_direct or self.turns_values
        if self.target.driver == "cuda":  # ptxas keeps an address for each load, and its spills are out of our sight
            waiting += 2 * sum(each.size for each in self.images[1:]) // CHUNK // self.threads
        spare = _SPARE_REGISTERS * (3 if self.target.major > 9 else 2) // 2
        queries = of_a * (1 if self.keeps_queries_in_lds else self.steps)
        return self.fragments * (sums + queries) + of_b * (1 + self.reads_ahead) + waiting + spare

    @property
    def problem(self) -> str:
        target, limit = self.target, min(_MOST_REGISTERS, register_limit(self.target, self.threads))
        if self.threads > 1024:
            return f"{self.waves} waves are {self.threads} threads, and the limit is 1024"
        if self.tile_n < (least := max(self.instruction.n, self.layout.step_keys)):
            return f"its instruction takes at least {least} keys"
        if self.spec.given.page_size and self.tile_n > target.wave_size:
            return f"each lane looks up one key's page, so it takes at most {target.wave_size} keys"
        if target.major > 9 and self.value_fragments * self.instruction.sums_per_lane > _MOST_RDNA_SUMS:
            return "its sums would crowd the registers"
        if self.lds_bytes > target.lds_bytes:
            return f"it needs {self.lds_bytes} bytes of LDS, and a workgroup has {target.lds_bytes}"
        return f"a lane needs about {self.registers} registers, and has {limit}" * (self.registers > limit)

    def numbers(self) -> dict[str, int | bool | str]:
        return {name: getattr(self, name) for name in _RECORDED}

    def broken_promises(self, code: CodeSummary) -> Iterator[str]:
        if not code.matrix_instructions and not isinstance(self.instruction, Fma):
            yield "it multiplies with no matrix instruction"
        if not any(load.width == CHUNK for load in code.loads):
            yield f"it has no {CHUNK}-byte load"


def lighter_tiles(tiles: Sequence[Tile], dispatch: str) -> list[Tile]:
    """For when the first has spilled."""
    if not (left := [each for each in tiles if each.registers <= tiles[0].registers - _LIGHTER_BY]):
        raise Spills(dispatch, "fragments, tile_n or reads_ahead")
    return left


def _halvings(number: int) -> list[int]:
    return [number >> bit for bit in range(number.bit_length())]


def check_numbers(numbers: Mapping[str, Any], target: Target) -> None:
    for name, allowed in _CHOICES.items():
        if numbers[name] not in allowed:
            shown = f"from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else f"one of {allowed}"
            raise SpecError(f"{name} must be {shown}, not {numbers[name]}")
    if numbers["direct_to_lds"] and not target.loads_direct_to_lds:
        raise SpecError(f"{target.name} has no 16-byte load direct to LDS")


def tiles_for(
    spec: Spec, target: Target, numbers: Mapping[str, Any], chosen: tuple[str, ...], is_split: bool
) -> list[Tile]:
    """Those that fit, the best first. Numbers that the user did not choose are halved as needed."""

    def tried(name: str) -> list[int]:
        return _halvings(numbers[name])[: 1 if name in chosen else None]

    down, waves = ([1], [1, 2, 4]) if is_split else (tried("fragments"), tried("waves"))
    across = tried("split_tile_n" if is_split else "tile_n")
    fixed = {name: numbers[name] for name in ("slack", "direct_to_lds", "spreads_softmax")}
    smalls = [True] if is_split or target.matrix != "MFMA" else [False, True]
    tiles = [
        Tile(
            spec, target, is_split, *sizes, **fixed, passes=passes, has_small_fragments=small, keeps_queries_in_lds=kept
        )
        for passes, small in product((1, 2, 4), smalls)
        for *sizes, kept in product(waves, down, across, tried("reads_ahead") or [0], (False, True))
    ]
    if not (fitting := [tile for tile in tiles if not tile.problem]):
        first = tiles[0]
        raise SpecError(
            f"the {first.tile_m}x{first.tile_n} tile is illegal for {spec} on {target.name}: {first.problem}"
        )
    return fitting
