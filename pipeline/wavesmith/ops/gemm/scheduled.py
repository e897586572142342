"""One dispatch of a product under its schedule. Its tile program is written from the payload's linalg."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from msgspec import structs

from wavesmith.bundle.conventions.matrix import ANY_LAYOUT
from wavesmith.codegen.templates import render
from wavesmith.codegen.tiles import finish
from wavesmith.codegen.tiles.product import Product
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.compiler import ir
from wavesmith.compiler.build import Spills
from wavesmith.compiler.dispatches.contraction import Contraction, computes
from wavesmith.compiler.dispatches.matmul import ProductKernel, layout_of
from wavesmith.compiler.dispatches.source import Dispatch, LeftToIree, ViewPrologue
from wavesmith.errors import CompileError
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.gemm.spec import Spec
from wavesmith.ops.gemm.variants import Variant
from wavesmith.targets import Target


def scheduled_dispatches(payload: str, spec: Spec, variant: Variant, target: Target) -> list["ScheduledDispatch"]:
    root, functions = ir.functions_in(payload)
    return [ScheduledDispatch(Dispatch(each, root), spec, variant, target) for _, each in sorted(functions.items())]


@dataclass(frozen=True)
class ScheduledDispatch:
    """With K split, one dispatch sums each part of K, and a second finishes: it adds the parts up."""

    dispatch: Dispatch
    spec: Spec
    variant: Variant
    target: Target

    @property
    def _finishes(self) -> bool:
        return self.dispatch.name.endswith("_finish")

    @property
    def _product(self) -> Product:
        facts = self.variant.facts
        return self.spec.product(
            structs.replace(facts, k=math.gcd(facts.k, facts.tile_k)) if facts.split_k != 1 and facts.k else facts
        )

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling(self.variant.schedule, self._product, self.target)

    def numbers(self) -> dict[str, int | bool | str]:
        if self.target.driver == "cpu":
            return {name: getattr(self.variant.schedule, name) for name in ("tile_m", "tile_n", "tile_k")}
        return {} if self._finishes else self.variant.schedule.numbers()

    def script_parameters(self, target: Target) -> dict[str, str]:
        numbers = {
            name.upper(): str(value).lower()
            for name, value in self.variant.schedule.numbers().items()
            if name != "order"
        }
        threads = 1 if target.driver == "cpu" else finish.THREADS if self._finishes else self.tiling.threads
        try:
            kernel, prologue = self._written
        except LeftToIree as reason:
            raise CompileError(f"no tile program can stand in for {self.dispatch.name}: {reason}") from None
        stored, view = self.dispatch.stores[0].operands
        ends = {"out": prologue.scalar(view), "result": stored.type}
        program = render("gemm/tile_program.mlir", arguments=prologue.arguments, lines=kernel.lines, **ends)
        attributes = "" if target.driver == "cpu" or self._finishes else self.tiling.llvm_attributes
        return numbers | {"THREADS": str(threads), "LLVM_ATTRIBUTES": attributes, "TILE_PROGRAM": program}

    @cached_property
    def _written(self) -> tuple[ProductKernel, ViewPrologue]:
        dispatch, facts, prologue = self.dispatch, self.variant.facts, ViewPrologue(self.dispatch)
        reduction, *others = filter(ir.reduces, dispatch.ops)
        step = (lambda parts, total: total + parts[0]) if self._finishes else self._product.multiply_add
        if others or len(dispatch.stores) > 1 or not computes(reduction, step):
            raise LeftToIree("its reduction is not the multiply and add that matrix instructions do")
        read = Contraction(dispatch, reduction, prologue)
        if read.a.tensor or read.b.tensor or not (self._finishes or facts.layout in (ANY_LAYOUT, layout_of(read))):
            raise LeftToIree(f"its factors are not arrays in the layout {facts.layout}")
        kernel = ProductKernel(read, self.target)
        if self._finishes:
            kernel.write_sum_of_parts(facts.plain_results)
        elif self.target.driver == "cpu":
            kernel.write_for_cpu(self.variant.schedule, self._product, facts.plain_results)
        else:
            kernel.write_tiles(self.tiling, facts.plain_results or facts.split_k != 1)
        return kernel, prologue

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        if "TILE_PROGRAM" in parameters:
            yield from self._written[0].broken_promises(code)

    def lighter(self) -> NoReturn:
        raise Spills(self.dispatch.name)
