"""What a tile program's machine code must show, and what to try if it spills."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from wavesmith.codegen.emitter import Emitter
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.errors import CompileError, SpecError
from wavesmith.isa.main_loop import MainLoop
from wavesmith.isa.summary import CodeSummary


def tile_promises(code: CodeSummary, tiling: Tiling, written: Emitter) -> Iterator[str]:
    """What a tile program's machine code lacks."""
    if code.threads != tiling.threads:
        yield f"a workgroup has {code.threads} threads, not {tiling.threads}"
    is_split_up = tiling.product.a.is_unaligned and tiling.target.needs_aligned_vectors
    if tiling.product.is_regular and not is_split_up and not any(load.width == CHUNK for load in code.loads):
        yield f"it has no {CHUNK}-byte load"
    schedule = tiling.schedule
    streams = tiling.product.is_regular and (schedule.nontemporal_a or schedule.nontemporal_b)
    if streams and not any(load.nontemporal for load in code.loads):
        yield "its loads are not nontemporal"
    if schedule.nontemporal_stores and not any(store.nontemporal for store in code.stores):
        yield "its stores are not nontemporal"
    yield from loop_promises(code, tiling, written)


def loop_promises(code: CodeSummary, tiling: Tiling, written: Emitter) -> Iterator[str]:
    unit, _, shape = tiling.schedule.instruction.partition("_")
    found = code.matrix_instructions
    if bool(found) != (unit != "fma") or not all(unit in each and shape in _as_shape(each) for each in found):
        yield f"it multiplies with {', '.join(sorted(found)) or 'no matrix instruction'}, not {unit} {shape}"
    (planned, *others), loop = written.main_loops, code.main_loop
    if planned and not others and found and loop and not _follows(loop, planned):
        yield f"its main loop does not have the order {tiling.schedule.order!r}"


def _as_shape(mnemonic: str) -> str:
    return re.sub(r"m(\d+)n", r"\1x", mnemonic)  # PTX writes m16n8k16


def _follows(loop: MainLoop, letters: str) -> bool:
    """Whether loads and reads come between its matrix instructions about as often as they do in `letters`.

    LLVM moves single instructions across the marks that pin an order. Left to itself, it gathers them into a few runs.
    """
    planned, found = (len(re.findall("M+", each)) for each in (letters, re.sub("[^A-Z]", "", loop.order)))
    return 3 * (found + 1) > 2 * planned


def lighter_tiling(tiling: Tiling, is_chosen: bool) -> Tiling:
    """Half the tile. Raises CompileError if the tile was chosen, or can be no smaller."""
    schedule = tiling.schedule
    longer = "tile_m" if schedule.tile_m >= schedule.tile_n else "tile_n"
    if not is_chosen:
        with suppress(SpecError):
            return replace(tiling, schedule=replace(schedule, **{longer: getattr(schedule, longer) // 2}))
    raise CompileError(
        f"the {schedule.tile_m}x{schedule.tile_n}x{schedule.tile_k} tile spills registers on"
        f" {tiling.target.name}; choose a smaller tile, more waves or a shorter epilogue"
    )
