"""How a matrix product's workgroups fill a chip, as `wavesmith inspect` shows it."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.bundle.conventions.matrix import ANY_LAYOUT, MAX_SIZE, Facts, Size, best_fit
from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.codegen.tiles.product import values_per_element
from wavesmith.errors import ArgumentError, counted
from wavesmith.targets import find_target


@dataclass(frozen=True)
class Filling:
    """A round gives each CU one workgroup."""

    size: str
    layout: str
    workgroups: int
    compute_units: int
    rounds: int
    last_round_share: float

    def __str__(self) -> str:
        rounds = "1 round, which" if self.rounds == 1 else f"{self.rounds} rounds, of which the last"
        return (
            f"takes {self.size} {self.layout} as {counted(self.workgroups, 'workgroup')}:"
            f" {rounds} fills {self.last_round_share:.0%} of {self.compute_units} CUs"
        )


def parse_sizes(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,10}(x[0-9]{1,10}){0,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not MxNxK, BATCHESxMxNxK or a shape, such as 3072x3264x1536")
    sizes = [int(word) for word in text.split("x")]
    if not 1 <= min(sizes) <= max(sizes) <= MAX_SIZE:
        raise argparse.ArgumentTypeError(f"sizes are from 1 to {MAX_SIZE}")
    return sizes


def product_size(sizes: Sequence[int]) -> Size:
    if len(sizes) < 3:
        raise ArgumentError("a product's --size is MxNxK or BATCHESxMxNxK, such as 3072x3264x1536")
    return Size(*sizes[-3:], *sizes[:-3])


def _takes(facts: Facts, size: Size) -> bool:
    return all(fixed in (0, given) for fixed, given in zip((facts.m, facts.n, facts.k), size, strict=False))


def fillings(bundle: Bundle, kernel: Kernel, target: str, sizes: Sequence[int] | None) -> dict[str, Filling]:
    """By module. With `sizes`, for the variant that they take in each layout. Without, for those of one fixed size."""
    units = find_target(target).compute_units
    if kernel.family != "gemm" or not units:
        return {}
    per_element = values_per_element(kernel.definition.get("format", ""))
    variants = {variant.module: Facts.of(variant) for variant in bundle.on(target, kernel.variants)}
    if sizes is None:
        taken = {name: Size(facts.m, facts.n, facts.k) for name, facts in variants.items() if facts.m}
    else:
        size = product_size(sizes)
        stored, taken = size._replace(k=-(-size.k // per_element)), {}
        for layout in {facts.layout for facts in variants.values()} - {ANY_LAYOUT}:
            if able := [name for name, facts in variants.items() if facts.layout == layout and _takes(facts, stored)]:
                taken[able[best_fit([variants[name] for name in able], stored, units)]] = stored

    def filling(facts: Facts, stored: Size) -> Filling:
        sizes = [stored.batches] * (stored.batches > 1) + [stored.m, stored.n, stored.k * per_element]
        workgroups = facts.work(stored, units)["workgroups"]
        earlier_rounds, last = divmod(workgroups - 1, units)
        return Filling(
            "x".join(map(str, sizes)), facts.layout, workgroups, units, earlier_rounds + 1, (last + 1) / units
        )

    return {name: filling(variants[name], stored) for name, stored in taken.items()}
