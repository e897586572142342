"""Compute a pointwise value inside the kernels that read it, where that beats storing it.

A reader finds the value's own loop by the strides with which it reads the buffer. Where a buffer is written in parts,
as a cat's is, the reader is cut into parts too.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from wavesmith.provider.expressions import FIXED_EXPONENTS
from wavesmith.pytorch.buffers import Access, Axis, Buffer, Extra
from wavesmith.pytorch.kernels import Kernel, Value, rewritten
from wavesmith.pytorch.sizes import Size, is_at_most, quotient, tidy, typical
from wavesmith.pytorch.tasks import Call, Formula, Task

# Only these are worth computing more than once.
_CHEAP = {"add", "sub", "mul", "div", "neg", "abs", "cast", "copy", "where", "minimum", "maximum", "sqrt", "rsqrt"}
_CHEAP |= {"eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_not", "logical_not", "reciprocal"}
_CHEAP |= {"logical_and", "logical_or", "relu", "isinf"}
_MOST_REPEATED_STEPS = 12
_MOST_PARTS = 8


class _Mismatch(Exception):
    """The reader's loop cannot be expressed in the writer's."""


def inline(
    ops: list[list[Task]], changes: Mapping[Buffer, Sequence[int]], fits: Callable[[Kernel], bool]
) -> list[Task]:
    """`ops` has each op's tasks, and `changes` the positions of those that write in place."""
    readers = defaultdict(list)
    for position, tasks in enumerate(ops):
        for buffer in {each for task in tasks for each in task.reads}:
            readers[buffer].append(position)
    for position, tasks in enumerate(ops):
        writers = [task for task in tasks if isinstance(task, Kernel) and task.kind == "pointwise"]
        if not writers or (buffer := writers[0].places[0].buffer).memory in changes:
            continue
        reading = [task for later in readers[buffer] for task in ops[later] if buffer in task.reads]
        if not _is_worth_inlining(buffer, writers, reading):
            continue
        overwrites = [at for writer in writers for each in writer.reads for at in changes.get(each.memory, ())]
        for later in readers[buffer]:
            if not any(position < at < later for at in overwrites):
                ops[later] = [part for task in ops[later] for part in _inlined(task, buffer, writers, fits)]
    return _without_unread([task for tasks in ops for task in tasks], changes)


def _is_worth_inlining(buffer: Buffer, writers: Sequence[Kernel], readers: Sequence[Task]) -> bool:
    kernels = [task for task in readers if isinstance(task, Kernel)]
    is_stored = len(kernels) < len(readers) or any(ids.buffer is buffer for each in kernels for ids in each.indices)
    points = sum(writer.points for writer in writers)
    uses = [kernel.points for kernel in kernels for load in kernel.loads if load.buffer is buffer]
    if sum(uses) <= points and not is_stored:
        return True
    for writer in writers:
        nodes = [node for step in writer.steps for node in step.nodes]
        is_cheap = all(node.op in _CHEAP or (node.op == "pow" and node.inputs[1] in FIXED_EXPONENTS) for node in nodes)
        if not is_cheap or len(writer.steps) > _MOST_REPEATED_STEPS:
            return False
    if len(uses) == 1 and not is_stored:
        return True
    # Broadcast arrays stay in the cache, so they cost little.
    read = sum(
        w.bytes_of(load) for w in writers for load in w.loads if 0 not in load.steps and load.buffer.table is None
    )
    size = points * int(buffer.dtype.itemsize)
    return read < size if is_stored else read <= size


def _inlined(task: Task, buffer: Buffer, writers: Sequence[Kernel], fits: Callable[[Kernel], bool]) -> Sequence[Task]:
    """The task itself if that cannot be done."""
    if not isinstance(task, Kernel) or buffer not in task.reads:
        return [task]
    done, waiting = list[Kernel](), [task]
    try:
        while waiting:
            if len(done) + len(waiting) > _MOST_PARTS:
                raise _Mismatch
            kernel = waiting.pop()
            if load := next((each for each in kernel.loads if each.buffer is buffer), None):
                waiting += reversed(_advanced(kernel, load, writers))
            else:
                done.append(kernel.normalized())
    except _Mismatch:
        return [task]
    return done if all(_is_safe_in_place(each) and fits(each) for each in done) else [task]


def _is_safe_in_place(kernel: Kernel) -> bool:
    """An element may be written over only by the point that has read it."""
    place = kernel.stores[0].place
    own = [each for each in (*kernel.loads, *kernel.indices) if each.buffer.memory is place.buffer.memory]
    return not own or (own == [place] and not kernel.indices)


def _advanced(kernel: Kernel, load: Access, writers: Sequence[Kernel]) -> list[Kernel]:
    """The kernel with a writer's value in place of `load`, or else with a loop that is one step nearer to that."""
    writer, starts = next(((w, found) for w in writers if (found := _start_in(w, load)) is not None), (None, []))
    if writer is None:
        raise _Mismatch
    strides = writer.places[0].strides
    axes: list[Axis] = []
    for number, (size, stride) in enumerate(_axes_of(kernel, load)):
        if size == 1 or stride == 0:
            axes.append(Axis(size, None))
            continue
        source = sum(typical(each) > typical(stride) for each in strides)
        if source and typical(size * stride) > typical(strides[source - 1]):
            return [_split(kernel, number, quotient(strides[source - 1], stride))]
        if source == len(strides):
            return _cut(kernel, number, 1)
        if (step := quotient(stride, strides[source])) is None:
            raise _Mismatch
        axes.append(Axis(size, source, step))
    for source, (start, size) in enumerate(zip(starts, writer.sizes, strict=True)):
        along = [number for number, axis in enumerate(axes) if axis.source == source]
        last = start + sum((axes[n].size - 1) * axes[n].step for n in along)
        if not is_at_most(last + 1, size):
            if not along:
                raise _Mismatch
            widest = axes[number := max(along, key=lambda n: typical(axes[n].step))]
            room = tidy(size - last + (widest.size - 1) * widest.step)
            is_fixed = isinstance(room, int) and isinstance(widest.step, int)
            return _cut(kernel, number, -(-room // widest.step) if is_fixed else quotient(room, widest.step))
    return [kernel.replaced({load: _value_at(writer, axes, starts, load.extra)})]


def _axes_of(kernel: Kernel, load: Access) -> list[tuple[Size, Size]]:
    """(size, stride), with any axis that indices choose along last."""
    return [*zip(kernel.sizes, load.strides, strict=True), *([load.extra[:2]] if load.extra else [])]


def _start_in(writer: Kernel, load: Access) -> list[Size] | None:
    """The writer's point that stores the first element which `load` reads, if it has one."""
    rest, starts = tidy(load.offset - writer.places[0].offset), []
    for size, stride in zip(writer.sizes, writer.places[0].strides, strict=True):
        start = typical(rest) // typical(stride) if (exact := quotient(rest, stride)) is None else exact
        if not (is_at_most(0, start) and (start == 0 or is_at_most(start + 1, size))):
            return None
        starts.append(start)
        rest = tidy(rest - start * stride)
    return starts if rest == 0 else None


def _value_at(writer: Kernel, axes: Sequence[Axis], starts: Sequence[Size], extra: Extra | None) -> Value:
    def moved(load: Access) -> Access:
        if not extra:
            return load.moved(axes, starts)
        probe = load.moved(axes[-1:])
        if probe.steps == (0,):
            return load.moved(axes[:-1], starts)
        if load.extra:
            raise _Mismatch
        return replace(load.moved(axes[:-1], starts), extra=extra._replace(stride=probe.strides[0]))

    value = rewritten(writer.stores[0].value, moved, {})
    if extra and not any(moved(load).ids == extra.ids for load in writer.loads):
        raise _Mismatch  # nothing would check the indices
    return value


def _split(kernel: Kernel, number: int, inner: Size | None) -> Kernel:
    """One axis as two."""
    if number == len(kernel.sizes) or inner is None or (outer := quotient(kernel.sizes[number], inner)) is None:
        raise _Mismatch
    axes = kernel.axes
    axes[number : number + 1] = Axis(outer, number, inner), Axis(inner, number)
    return replace(kernel.moved(axes), reduced=kernel.reduced + kernel.is_reduced(number))


def _cut(kernel: Kernel, number: int, length: Size | None) -> list[Kernel]:
    """Two kernels, of which the first takes `length` steps along the axis."""
    if number >= len(kernel.sizes) - kernel.reduced or kernel.kind == "select" or length is None:
        raise _Mismatch
    if not (is_at_most(1, length) and is_at_most(length + 1, kernel.sizes[number])):
        raise _Mismatch
    parts = []
    for start, size in ((0, length), (length, tidy(kernel.sizes[number] - length))):
        axes = [axis._replace(size=size) if axis.source == number else axis for axis in kernel.axes]
        parts.append(kernel.moved(axes, [start if axis.source == number else 0 for axis in axes]))
    return parts


def _without_unread(tasks: Sequence[Task], changes: Mapping[Buffer, object]) -> list[Task]:
    kept, needed = [], set[Buffer]()
    for task in reversed(tasks):
        has_effects = isinstance(task, Call) and not isinstance(task.args, Formula)
        if has_effects or any(buffer in needed or buffer.memory in changes for buffer, _ in task.writes):
            kept.append(task)
            needed.update(task.reads)
    return kept[::-1]
