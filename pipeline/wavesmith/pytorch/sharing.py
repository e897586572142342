"""Order a graph's kernels so that small ones which do not depend on each other share a launch."""

from collections.abc import Iterator, Sequence

from wavesmith.pytorch.kernels import Kernel
from wavesmith.pytorch.sizes import typical
from wavesmith.pytorch.tasks import Shared, Task, must_follow

_SMALL_BYTES = 2**26  # of traffic; beyond that, a launch is a negligible part of a kernel's time
_TINY_BYTES = 2**16  # so little that it does not matter how long the results are held
_WIDEST_ROW = 2**14  # a wider one may be split among workgroups, which takes several launches
_MOST_KERNELS = 4  # each combination is compiled, so long ones would rarely be met again


def share_launches(tasks: Sequence[Task]) -> list[Task]:
    """Each small kernel waits until something needs it, and then goes with all the others that are waiting."""
    done: list[Task] = []
    waiting: list[Kernel] = []
    for task in _with_tiny_kernels_first(tasks):
        if isinstance(task, Kernel) and _can_share(task):
            waiting.append(task)
            continue
        if task is tasks[-1] or any(must_follow(task, each) for each in waiting):
            done += _in_rounds(waiting)
            waiting = []
        done.append(task)
    return done


def _can_share(kernel: Kernel) -> bool:
    written = {buffer.memory for buffer, _ in kernel.writes}
    is_in_place = kernel.points > 1 and any(each.memory in written for each in kernel.reads)
    is_wide = kernel.reduced and typical(kernel.sizes[-1]) > _WIDEST_ROW
    is_plain = kernel.kind != "select" and kernel.runs_along_rows and not is_in_place and not is_wide
    return is_plain and kernel.traffic <= _SMALL_BYTES


def _with_tiny_kernels_first(tasks: Sequence[Task]) -> list[Task]:
    """Those that need only the graph's inputs, such as each layer's positions in its cache."""
    first: list[Task] = []
    rest: list[Task] = []
    for task in tasks:
        is_tiny = isinstance(task, Kernel) and task.traffic <= _TINY_BYTES
        (first if is_tiny and not any(must_follow(task, each) for each in reversed(rest)) else rest).append(task)
    return first + rest


def _in_rounds(kernels: Sequence[Kernel]) -> Iterator[Task]:
    while kernels:
        ready = [each for n, each in enumerate(kernels) if not any(must_follow(each, other) for other in kernels[:n])]
        kernels = [each for each in kernels if each not in ready]
        for device in dict.fromkeys(each.device for each in ready):
            own = [each for each in ready if each.device == device]
            for start in range(0, len(own), _MOST_KERNELS):
                group = own[start : start + _MOST_KERNELS]
                yield Shared(tuple(group)) if len(group) > 1 else group[0]
