"""Read a dispatch that has one iree_linalg_ext.attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from wavesmith.bundle.conventions.matrix import REACH
from wavesmith.codegen import lanes
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.compiler import ir
from wavesmith.compiler.dispatches.replay import Replay, indices_into, producer_of
from wavesmith.compiler.dispatches.source import LOAD, Dispatch, LeftToIree, Prologue, Window, is_tensor
from wavesmith.dtypes import BOOL
from wavesmith.errors import SpecError
from wavesmith.ops.attention.spec import LARGEST_SIZE, PLAIN, Definition, Spec
from wavesmith.targets import Target


@dataclass
class Work:
    """Each input has the axes of `loops`' batches, and then its rows and columns, whatever its own order."""

    spec: Spec
    dispatch: Dispatch
    op: Any
    prologue: Prologue
    windows: dict[str, Window]
    loops: list[int | None]  # of the result: its batches, its heads, its rows and its columns. None has one index.
    scale: lanes.Value


def _arranged(window: Window, axes: Sequence[int | str], wanted: Sequence[Any], block: lanes.Block) -> Window:
    """`axes` has the loop of each of its axes. A loop that it lacks broadcasts."""
    if not set(axes) <= set(wanted):
        raise LeftToIree("its attention indexes an array in an unusual way")
    sizes, strides = (
        tuple(own[axes.index(loop)] if loop in axes else block.number(otherwise) for loop in wanted)
        for own, otherwise in ((window.sizes, 1), (window.strides, 0))
    )
    return replace(window, sizes=sizes, strides=strides)


def _suits(name: str, window: Window, load: Any, target: Target) -> bool:
    *_, step, last = (each.constant for each in window.strides)
    if name == "mask":
        return last in (0, 1)
    starts = window.offset.constant, ir.bound_type(load.operands[0]).shape[-1]  # of the first line, and between any two
    is_aligned = window.alignment >= CHUNK and all(
        each is not None and each >= 0 and each * window.dtype.size % CHUNK == 0 for each in starts
    )
    is_near = name == "q" or (step or REACH) * window.dtype.size * LARGEST_SIZE < REACH
    return last == 1 and is_near and (is_aligned or not target.needs_aligned_vectors)


def describe(dispatch: Dispatch, op: Any, target: Target) -> Work:
    (q, k, v, scale, *masks, _), (of_q, of_k, of_v, _, *of_mask, of_out) = op.operands, ir.loops_of(op) or []
    is_bool, body = any(ir.element_of(each) == "i1" for each in masks), ir.children(op)
    loads = [each.owner for each in (q, k, v, *(map(producer_of, masks) if is_bool else masks))]
    if any(each.name != LOAD for each in loads) or len(dispatch.stores) > 1:
        raise LeftToIree("its attention's inputs are computed as it goes, or it has several results")
    if len(body) > 1 or is_tensor(scale) or body[0].operands[0] != op.regions[0].blocks[0].arguments[0]:
        raise LeftToIree("its attention changes the scores in a region")
    # Heads that share their keys count as batches.
    rows, columns = ([loop for loop in of_out if loop in own and loop not in of_k] for own in (of_q, of_v))
    depths, keys = ([loop for loop in own if loop in of_k and loop not in of_out] for own in (of_q, of_v))
    if any(len(each) != 1 for each in (columns, depths, keys)):
        raise LeftToIree("its attention has several axes of keys or of a head's elements")
    prologue, row, (column,), (depth,), (key,) = Prologue(), [None, *rows][-1], columns, depths, keys
    outer = [None, None, *(loop for loop in of_out if loop not in (row, column))]
    inputs = {"q": (of_q, row, depth), "k": (of_k, key, depth), "v": (of_v, key, column)}
    inputs |= {"mask": (of_mask[0], row, key)} if masks else {}
    windows = {}
    for load, (name, (axes, *inner)) in zip(loads, inputs.items(), strict=True):
        windows[name] = window = _arranged(prologue.window(load), axes, [*outer, *inner], prologue.block)
        if not _suits(name, window, load, target):
            raise LeftToIree(f"its attention's {name} has an unusual layout")
    if prologue.window(dispatch.stores[0]).memory in [each.memory for each in windows.values()]:
        raise LeftToIree("it writes an array that its attention reads")
    if len({ir.element_of(each) for each in (q, k, v, op.results[0])}) > 1:
        raise LeftToIree("its attention's arrays differ in type")
    size, v_size = (windows[name].sizes[-1].constant for name in "qv")
    if not (size and v_size):
        raise LeftToIree("its attention's head size is dynamic")
    try:
        mask = BOOL.name if is_bool else windows["mask"].dtype.name if masks else ""
        spec = Spec.of(PLAIN, Definition(dtype=windows["q"].dtype.name, size=size, v_size=v_size, mask=mask))
    except SpecError as error:
        raise LeftToIree(str(error)) from None
    work = Work(spec, dispatch, op, prologue, windows, [*outer, row, column], prologue.scalar(scale))  # type: ignore[list-item]
    some_indices = [lanes.Value(f"%index{n}") for n in range(len(work.loops))]
    following_lines(work, some_indices, "%result", 1, target)  # now, while IREE can still take what it refuses
    return work


def following_lines(work: Work, indices: Sequence[lanes.Value], results: str, count: int, target: Target) -> list[str]:
    """The dispatch's own ops from `count` neighbouring results to their store, such as a transpose."""
    block, result, by_loop = (
        work.prologue.block.inner(count),
        work.op.results[0],
        dict(zip(work.loops, indices, strict=True)),
    )
    by_loop[work.loops[-1]] = block.ramp(indices[-1], True)
    own = [by_loop[int(loop)] for loop in (ir.loops_of(work.op) or [])[-1]]
    if (stored := indices_into(work.dispatch.stores[0].operands[0], result, own)) is None:
        raise LeftToIree("it rearranges its attention's result before it stores it")
    given = {result: (own, lanes.Value(results, work.spec.dtype.mlir, "each" if count > 1 else "same"))}
    Replay(work.prologue, block, given=given, is_for_cuda=target.driver == "cuda").store_all(work.dispatch, stored)
    return block.lines()
