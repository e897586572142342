"""Choose the numbers for a dispatch in which each element of the result is computed on its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from wavesmith.bundle.conventions.broadcast import Access, is_short, suits_tiles
from wavesmith.codegen.lanes import Value
from wavesmith.compiler.dispatches.replay import Replay
from wavesmith.compiler.dispatches.source import Dispatch, LeftToIree, Prologue
from wavesmith.dtypes import DType
from wavesmith.ops.elementwise.generated import Rows
from wavesmith.ops.elementwise.rows import Cut
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.ops.elementwise.tiles import Tile, is_transposed, narrow_side
from wavesmith.targets import Target

_LONG = 4096  # stands for a dynamic size
_MOST_VECTORS = 4  # that a thread takes of the widest array, so that a narrower one can have whole vectors too

Operands = tuple[tuple[DType, Access], ...]


@dataclass(frozen=True)
class Work:
    """What an elementwise dispatch does, whatever its schedule."""

    shape: tuple[int | None, ...]
    inputs: Operands
    outputs: Operands
    across: int | None  # the axis along which a transposed input is consecutive
    transposed: tuple[int, ...]  # the item sizes of such inputs
    is_dense: bool  # every result is one piece of memory

    @property
    def length(self) -> int | None:
        return None if None in self.shape else math.prod(size or 0 for size in self.shape)

    @property
    def along(self) -> int:
        """The axis of the vectors."""
        return _last_axis(self.shape)


def _last_axis(shape: Sequence[int | None]) -> int:
    return max((axis for axis, size in enumerate(shape) if size != 1), default=len(shape) - 1)


def describe(dispatch: Dispatch) -> Work:
    """Raises LeftToIree for any other kind of dispatch."""
    prologue = Prologue()
    shape = tuple(size.constant for size in prologue.window(dispatch.stores[0]).sizes)
    if all(size == 1 for size in shape):
        Replay(prologue, prologue.block.inner(1)).store_all(dispatch, [prologue.block.number(0)] * len(shape))
        raise LeftToIree("it has one element")
    replay = Replay(prologue, prologue.block.inner(2))
    indices = [prologue.block.number(0) if size == 1 else Value(f"%i{axis}") for axis, size in enumerate(shape)]
    indices[_last_axis(shape)] = replay.block.ramp(indices[_last_axis(shape)], True)
    replay.store_all(dispatch, indices)
    if len({store.access for store in replay.stores}) > 1:
        raise LeftToIree("its results are laid out along different axes")
    along = _last_axis(shape)
    crossing = {
        axis: [t.window.dtype.size for t in replay.loads if is_transposed(t.window, t.indices, indices, along, axis)]
        for axis, size in enumerate(shape)
        if axis != along and size != 1 and replay.stores[0].access == "stream"
    }
    across = max(filter(crossing.get, crossing), key=lambda axis: sum(crossing[axis]), default=None)
    inputs, outputs = (tuple((t.window.dtype, t.access) for t in each) for each in (replay.loads, replay.stores))
    is_dense = all(store.window.is_dense and list(store.indices) == indices for store in replay.stores)
    return Work(shape, inputs, outputs, across, () if across is None else tuple(crossing[across]), is_dense)


def for_length(schedule: Schedule, target: Target, run: int, length: int | None) -> Schedule:
    """A small array is shared among more workgroups, until every compute unit has one."""
    elements = schedule.elements_per_thread
    if length is not None and target.driver != "cpu" and "elements_per_thread" not in schedule.chosen:
        while elements > run and length < target.compute_units * schedule.threads * elements:
            elements //= 2
    return replace(schedule, elements_per_thread=elements)


def _cut_for(work: Work, schedule: Schedule, target: Target) -> Cut:
    row = work.shape[work.along]
    if work.across is not None and suits_tiles(*(work.shape[axis] or _LONG for axis in (work.across, work.along))):
        return _in_tiles(work, work.across, schedule, target)
    # Inputs and results each get whole vectors of their widest type. Streams count before what is read again.
    widest = [
        max(sizes)
        for side in (work.inputs, work.outputs)
        if (sizes := [t.size for t, access in side if access == "stream"] or [t.size for t, a in side if a != "splat"])
    ]
    run = min(schedule.run_for([min(widest)]), _MOST_VECTORS * schedule.run_for(widest))
    if row and is_short(row, run) and work.is_dense:
        return Cut("flat", min(run, _power_below(work.length or run)), work.along)
    return Cut("rows", min(run, _power_below(row or run)), work.along)


def _in_tiles(work: Work, across: int, schedule: Schedule, target: Target) -> Cut:
    rows, columns = work.shape[across], work.shape[work.along]
    run = schedule.run_for([t.size for t, access in (*work.inputs, *work.outputs) if access in ("stream", "cached")])
    tile = Tile(across, narrow_side(rows), narrow_side(columns), schedule.vector_bytes, work.transposed)
    step = replace(tile, rows=tile.rows or _LONG).row_step
    # Where vectors would be split or left over, neighbouring lanes had better take neighbouring elements.
    if target.needs_aligned_vectors and (columns or 1) % run:
        run = 1
    if run == 1 or ((target.needs_aligned_vectors or tile.rows) and (rows or 1) % step):
        tile = replace(tile, vector_bytes=1)
    return Cut("tiles", run, work.along, tile)


def _power_below(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def schedule_rows(dispatch: Dispatch, work: Work, target: Target, schedule: Schedule) -> Rows:
    cut = _cut_for(work, schedule, target)
    inputs, outputs = ([(dtype.size, access) for dtype, access in side] for side in (work.inputs, work.outputs))
    fitted = for_length(schedule.fitted(target, cut.run, inputs, outputs), target, cut.run, work.length)
    streams = any(access == "stream" for _, access in work.inputs) or cut.layout == "tiles"
    fitted = replace(
        fitted,
        vector_bytes=min(fitted.vector_bytes, schedule.vector_bytes),
        nontemporal_loads=schedule.nontemporal_loads and streams and cut.run > 1,
    )
    return Rows(dispatch, cut, fitted, target).with_whole_tile(sum(size for size, _ in inputs))
