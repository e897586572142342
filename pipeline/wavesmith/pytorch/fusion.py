"""Join kernels that touch the same elements at the same points of their loops, and give products their epilogues."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from wavesmith.pytorch.buffers import Access, Axis, Buffer
from wavesmith.pytorch.kernels import Kernel, by_stride
from wavesmith.pytorch.sizes import quotient, tidy, volume
from wavesmith.pytorch.tasks import Product, Task, must_follow

# In tasks. Joining two that are further apart would keep the first one's inputs alive for long.
_KERNEL_REACH, _EPILOGUE_REACH = 16, 8


class Fusion:
    """`changed` is the memory that is written in place, and `fits` says whether one kernel can do the work."""

    def __init__(self, tasks: Sequence[Task], changed: Collection[Buffer], fits: Callable[[Kernel], bool]) -> None:
        self._changed, self._fits = changed, fits
        self._readers = Counter(buffer for task in tasks for buffer in task.reads)
        self.tasks: list[Task] = []
        for task in tasks:
            self.tasks.append(task)
            position: int | None = len(self.tasks) - 1
            while position is not None:
                position = self._join_earlier(position, _KERNEL_REACH, self._joined)
        # Products come last. If PyTorch's is faster, an epilogue is a launch, which a norm would have taken for free.
        tasks, self.tasks = self.tasks, []
        for task in tasks:
            self.tasks.append(task)
            self._join_earlier(len(self.tasks) - 1, _EPILOGUE_REACH, self._with_epilogue)

    def _join_earlier(self, last: int, reach: int, join: Callable[[Task, Kernel], Task | None]) -> int | None:
        """Join the task at `last` with the nearest that it can be. Gives the position of the two."""
        later = self.tasks[last]
        if not isinstance(later, Kernel) or later.kind == "select":
            return None
        for first in range(last - 1, max(last - reach, 0) - 1, -1):
            earlier = self.tasks[first]
            if not {*earlier.reads, *(buffer for buffer, _ in earlier.writes)}.intersection(later.reads):
                continue
            before: list[Task] = []
            after = [earlier]
            for task in self.tasks[first + 1 : last]:
                (after if any(must_follow(task, each) for each in after) else before).append(task)
            if not any(must_follow(later, each) for each in after[1:]) and (joined := join(earlier, later)):
                self._readers.subtract([*earlier.reads, *later.reads])
                self._readers.update(joined.reads)
                self.tasks[first : last + 1] = [*before, joined, *after[1:]]
                return first + len(before)
        return None

    def _joined(self, earlier: Task, later: Kernel) -> Kernel | None:
        if not isinstance(earlier, Kernel) or earlier.kind == "select":
            return None
        for first, second in _links(earlier, later):
            pair = _in_one_loop(earlier, first, later, second)
            if pair and (kernel := self._forwarded(*pair)):
                kernel = kernel.normalized()
                is_across = kernel.reduced and not kernel.runs_along_rows and not (earlier.reduced and later.reduced)
                # A reduction across rows is slower than a copy, so it takes only work that needs its result.
                if is_across and not (earlier.reduced and first in earlier.places):
                    continue
                if len({place.strides[-1:] for place in kernel.places} - {(0,)}) <= 1 and self._fits(kernel):
                    return kernel
        return None

    def _forwarded(self, earlier: Kernel, later: Kernel) -> Kernel | None:
        """One kernel, in which the later takes the earlier's values from registers. They have the same loop."""
        written = {buffer for buffer, _ in earlier.writes}
        stored = {store.place: store.value for store in earlier.stores if isinstance(store.place, Access)}
        forwarded = {load: stored.get(load) for load in later.loads if load.buffer in written}
        if None in forwarded.values() or any(ids.buffer in written for ids in later.indices):
            return None
        writes = {(buffer.memory, op) for each in (earlier, later) for buffer, op in each.writes}
        changed = [memory for memory, _ in writes if memory in self._changed]
        if len(set(changed)) < len(changed) or any(each.memory in changed for each in (*earlier.reads, *later.reads)):
            return None
        stores = [
            store
            for store in earlier.stores
            if self._readers[buffer := store.place.buffer] > (buffer in later.reads) or buffer.memory in self._changed
        ]
        return replace(later, stores=(*stores, *later.replaced(forwarded).stores))  # type: ignore[arg-type]

    def _with_epilogue(self, product: Task, epilogue: Kernel) -> Product | None:
        if not isinstance(product, Product) or product.epilogue or epilogue.reduced or epilogue.indices:
            return None
        fused, result = product.fused, epilogue.places[0]
        loads = [load for load in epilogue.loads if load.buffer is product.rival.result]
        is_whole = volume(result.buffer.sizes) == volume(epilogue.sizes)
        if len(loads) != 1 or self._readers[loads[0].buffer] > 1 or len(epilogue.stores) > 1 or not is_whole:
            return None
        axes = _refined(fused.axes, by_stride(epilogue.axes, loads[0]))
        if not axes or result.buffer.memory in self._changed:
            return None
        rest = epilogue.moved(axes[1])
        if rest.sizes[-1] != fused.sizes[-1] or not rest.runs_along_rows:
            return None
        joined = self._forwarded(fused.moved(axes[0]), rest)
        return Product(joined, product.rival, epilogue) if joined and self._fits(joined) else None


def _links(earlier: Kernel, later: Kernel) -> Iterator[tuple[Access, Access]]:
    """Pairs of accesses that may be to the same elements: a result that is read, or else the largest shared input."""
    pairs = [(place, load) for place in earlier.places for load in later.loads if place.buffer is load.buffer]
    if not pairs:
        largest = max((kernel.bytes_of(load) for kernel in (earlier, later) for load in kernel.loads), default=0)
        loads = [load for load in earlier.loads if 2 * earlier.bytes_of(load) >= largest and load.buffer.table is None]
        pairs = [(first, second) for first in loads for second in later.loads if first.buffer is second.buffer]
    for first, second in pairs:
        if first.offset == second.offset and earlier.bytes_of(first) == later.bytes_of(second):
            yield first, second


def _in_one_loop(earlier: Kernel, first: Access, later: Kernel, second: Access) -> tuple[Kernel, Kernel] | None:
    """Both kernels in a loop in which the two accesses are the same."""
    ours, theirs = by_stride(earlier.axes, first), by_stride(later.axes, second)
    if earlier.reduced and not later.reduced and volume(later.sizes) == volume(earlier.sizes[:-1]):
        theirs.append(Axis(earlier.sizes[-1], None))  # it has one point for each row
    if not (axes := _refined(ours, theirs)):
        return None
    pairs = zip((earlier, later), axes, strict=True)
    flags = {tuple(kernel.is_reduced(axis.source) for axis in own) for kernel, own in pairs if kernel.reduced}
    if len(flags) > 1 or first.moved(axes[0]) != second.moved(axes[1]):
        return None
    is_reduced = flags.pop() if flags else [False] * len(axes[0])
    if any(b.source is None and b.size != 1 and not flag for b, flag in zip(axes[1], is_reduced, strict=True)):
        return None
    order = sorted(range(len(is_reduced)), key=is_reduced.__getitem__)
    earlier, later = (
        replace(kernel.moved([own[number] for number in order]), reduced=sum(is_reduced))
        for kernel, own in zip((earlier, later), axes, strict=True)
    )
    return earlier, later


def _refined(first: Sequence[Axis], second: Sequence[Axis]) -> tuple[list[Axis], list[Axis]] | None:
    """Two loops, with their axes split until they have the same sizes."""
    if volume(axis.size for axis in first) != volume(axis.size for axis in second):
        return None
    waiting, done = (list(first), list(second)), (list[Axis](), list[Axis]())
    while any(waiting):
        pair = [axes.pop() if axes else Axis(1, None) for axes in waiting]
        for long, short in ((0, 1), (1, 0)):
            axis, size = pair[long], pair[short].size
            if axis.size != size and (rest := quotient(axis.size, size)) is not None:
                waiting[long].append(Axis(rest, axis.source, tidy(axis.step * size)))
                pair[long] = Axis(size, None if size == 1 else axis.source, axis.step)
        if pair[0].size != pair[1].size:
            return None
        for axes, axis in zip(done, pair, strict=True):
            axes.insert(0, axis)
    return done
