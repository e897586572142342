"""Choose the tile for a dispatch that multiplies matrices."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wavesmith.bundle.conventions.matrix import ANY_LAYOUT, Facts, Size, best_fit
from wavesmith.codegen.templates import render
from wavesmith.codegen.tiles.instructions import instructions_for
from wavesmith.codegen.tiles.promises import lighter_tiling
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.compiler.dispatches.contraction import Contraction
from wavesmith.compiler.dispatches.matmul import ProductKernel, layout_of
from wavesmith.compiler.dispatches.source import Dispatch, LeftToIree, Prologue
from wavesmith.errors import SpecError
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.gemm.spec import Spec
from wavesmith.ops.gemm.table import GemmTable
from wavesmith.ops.gemm.variants import Variant, variant_of
from wavesmith.targets import Target

USUAL_SIZE = 4096  # one tile serves every call, and is chosen as if each dynamic M, N or K were this
_USUAL_BATCHES = 8
_MOST_BATCHES = 2**16 - 1  # the second side of a grid


@dataclass(frozen=True)
class Work:
    """What a matmul dispatch does, whatever its schedule."""

    spec: Spec  # the factors' types
    layout: str
    shape: tuple[int | None, int | None, int | None, int | None]  # batches, M, N and K

    @property
    def fixed(self) -> tuple[int, int, int]:
        _, m, n, k = self.shape
        return m or 0, n or 0, k or 0

    @property
    def usual_size(self) -> Size:
        m, n, k = (size or USUAL_SIZE for size in self.fixed)
        return Size(m, n, k, self.shape[0] or _USUAL_BATCHES)


def describe(dispatch: Dispatch, op: Any, target: Target) -> Work:
    """Raises LeftToIree if the tile program cannot take it."""
    product = Contraction(dispatch, op, Prologue())
    if target.driver == "cpu":
        raise LeftToIree("it multiplies matrices on the CPU")
    batches = product.prologue.block.product([product.sizes[loop] for loop in product.batches]).constant
    if (batches or 0) > _MOST_BATCHES:
        raise LeftToIree(f"it has more than {_MOST_BATCHES:,} batches")
    shape = batches, product.sizes[product.m].constant, product.sizes[product.n].constant, product.k_size.constant
    layout = layout_of(product)
    try:
        spec = Spec("matmul", product.a.dtype, product.b.dtype)
        instructions_for(spec.product(Facts(ANY_LAYOUT)), target)
    except SpecError as error:
        raise LeftToIree(str(error)) from None
    return Work(spec, layout, shape)


def schedule_tiles(dispatch: Dispatch, op: Any, work: Work, target: Target, table: GemmTable) -> "Tiles":
    if table.chosen.get("split_k", 1) != 1:
        raise SpecError(f"split_k must be 1 for {dispatch.name}: a program's dispatch is one launch")
    (m, n, k), type_name = work.fixed, work.spec.type_name
    # An entry that splits K was not tuned for one launch. A record's tile may give way to a heavy epilogue.
    exact = {sizes: each for sizes, each in table.exact(type_name, work.layout).items() if each.split_k == 1}
    sizes = next((each for each in ((m, n, k), (0, n, k)) if each in exact), None)
    is_recorded = sizes in replace(table, shapes=()).exact(type_name, work.layout)
    is_chosen = table.is_shaped_by_user or (sizes is not None and not is_recorded)
    variants, problems = [], []
    for each in [exact[sizes]] if sizes else table.all_tiles(type_name, work.layout):
        try:
            variants.append(variant_of(work.spec, target, replace(each, split_k=1), work.layout, work.fixed, is_chosen))
        except SpecError as problem:  # the user's numbers may suit only some of the tiles
            problems.append(problem)
    if not variants:
        raise SpecError(f"{dispatch.name}: {problems[0]}")
    best = variants[best_fit([each.facts for each in variants], work.usual_size, target.compute_units)]
    return Tiles(dispatch, op, Tiling(best.schedule, work.spec.product(best.facts), target), best)


@dataclass(frozen=True)
class Tiles:
    """A matmul dispatch, and the numbers chosen for it."""

    dispatch: Dispatch
    op: Any
    tiling: Tiling
    variant: Variant

    def numbers(self) -> dict[str, int | bool | str]:
        return self.tiling.schedule.numbers()

    def lighter(self) -> "Tiles":
        return replace(self, tiling=lighter_tiling(self.tiling, self.variant.is_chosen))

    def script_parameters(self, target: Target) -> dict[str, str]:
        return self.dispatch.script_parameters(
            self.tiling.threads, render("program/kernel.mlir", lines=self._kernel.lines), self.tiling.llvm_attributes
        )

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        return self._kernel.broken_promises(code)

    @cached_property
    def _kernel(self) -> ProductKernel:
        kernel = ProductKernel(Contraction(self.dispatch, self.op, Prologue()), self.tiling.target)
        kernel.write_for_any_call(self.tiling, self.variant.facts.alignment)
        return kernel
