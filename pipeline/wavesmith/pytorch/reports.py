"""What the torch.compile backend took, and why it left the rest."""

import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from wavesmith.errors import counted
from wavesmith.pytorch.grouped import GroupedProduct
from wavesmith.pytorch.kernels import Kernel
from wavesmith.pytorch.launches import Launch
from wavesmith.pytorch.products import Rivals
from wavesmith.pytorch.program import Program
from wavesmith.pytorch.sizes import size_of, typical
from wavesmith.pytorch.steps import is_operator, is_pointwise_or_linear, is_view, value_of
from wavesmith.pytorch.tasks import Call, Product, Shared, Task


@dataclass(frozen=True)
class _Launch:
    """One kernel of a graph. `launch` is ours, and may find as it runs that PyTorch should do the work."""

    ops: tuple[str, ...]
    candidates: int
    bytes: int
    kernel: str = ""  # what it computes, if it is ours
    reason: str = ""  # why it is not
    launch: Launch | None = None
    number: int = 0  # among the kernels that may share that
    rivals: Rivals | None = None

    @property
    def is_passenger(self) -> bool:
        return bool(self.number and self.launch and self.launch.is_shared)

    @property
    def why_left(self) -> str:
        if self.rivals and self.rivals.has_lost:
            return "PyTorch's matmul is faster; what follows it is one kernel of ours"
        return self.launch.why_left[self.number] if self.launch else self.reason


@dataclass
class Report:
    """Counts are of nodes in the compiled graphs, not of calls. Views launch nothing, and are not counted."""

    graphs: int = 0
    _launches: list[_Launch] = field(default_factory=list)
    _has_warned: bool = False

    @property
    def _ours(self) -> list[_Launch]:
        return [launch for launch in self._launches if not launch.why_left]

    @property
    def candidates(self) -> int:
        """The pointwise and linear nodes."""
        return sum(launch.candidates for launch in self._launches)

    @property
    def ours(self) -> int:
        """Of `candidates`."""
        return sum(launch.candidates for launch in self._ours)

    @property
    def taken(self) -> Counter[str]:
        """By ATen op."""
        return Counter(op for launch in self._ours for op in launch.ops)

    @property
    def left(self) -> Counter[tuple[str, str]]:
        """By ATen op and reason."""
        return Counter((op, launch.why_left) for launch in self._launches if launch.why_left for op in launch.ops)

    @property
    def kernels(self) -> Counter[str]:
        """By what they compute."""
        return Counter(launch.kernel for launch in self._ours)

    @property
    def timings(self) -> list[tuple[str, str, float, float]]:
        """(kernel, sizes, our seconds, PyTorch's) for each product that was timed."""
        found = [
            (launch.kernel, sizes, choice.ours, choice.theirs)
            for launch in self._launches
            for sizes, choice in (launch.rivals.choices.items() if launch.rivals else ())
        ]
        return list(dict.fromkeys(found))

    def __str__(self) -> str:
        if not self.graphs:
            return "wavesmith has compiled no graph"
        ours, everything = self._ours, self._launches
        moved, all_moved = (sum(launch.bytes for launch in each) for each in (ours, everything))
        made, all_made = (sum(not launch.is_passenger for launch in each) for each in (ours, everything))
        sections = {
            "Kernels": [f"{count:6}  {kernel}" for kernel, count in self.kernels.most_common()],
            "Timed against PyTorch's matmul": [
                f"  {'ours' if ours <= theirs else 'theirs':6}  {kernel} ({sizes}):"
                f" {ours * 1e6:.1f} us, against {theirs * 1e6:.1f}"
                for kernel, sizes, ours, theirs in self.timings
            ],
            "Left to PyTorch": [f"{count:6}  {op}: {reason}" for (op, reason), count in self.left.most_common()],
        }
        lines = [
            f"In {counted(self.graphs, 'graph')}, wavesmith makes {made} of {all_made} launches"
            f"{_share(made, all_made)}"
            f" and moves {moved:,} of {all_moved:,} bytes{_share(moved, all_moved)}.",
            f"It took {self.ours} of {self.candidates} pointwise and linear nodes{_share(self.ours, self.candidates)}.",
        ]
        lines += [line for heading, rows in sections.items() if rows for line in ("", heading, *rows)]
        return "\n".join(lines)


def _share(part: int, whole: int) -> str:
    return f" ({100 * part // whole}%)" if whole else ""


_current = Report()


def report(reset: bool = False) -> Report:
    """On all that has been compiled since the start, or since the last call with `reset`."""
    global _current
    found = _current
    if reset:
        _current = Report()
    return found


def warn_once(problem: str) -> None:
    if not _current._has_warned:
        _current._has_warned = True
        warnings.warn(f"wavesmith leaves work to PyTorch: {problem}; see wavesmith.pytorch.report()", stacklevel=2)


def _bytes_of(nodes: Iterable[fx.Node]) -> int:
    """Each tensor counts once, whole, at the sizes that it was traced with."""
    tensors = [each for node in nodes for each in tree_leaves(value_of(node)) if isinstance(each, torch.Tensor)]
    return sum(
        each.element_size()
        * math.prod(typical(size_of(n)) for n, step in zip(each.shape, each.stride(), strict=True) if size_of(step))
        for each in tensors
        if each.layout == torch.strided and not each.is_nested
    )


def _is_our_op(node: fx.Node) -> bool:
    namespace, _, name = str(node.target).removesuffix(".default").partition(".")
    backend = sys.modules.get("wavesmith.bitsandbytes")
    return namespace == "wavesmith" or (namespace == "bitsandbytes" and backend is not None and backend.takes(name))


def _launches_something(node: fx.Node) -> bool:
    is_op = isinstance(node.target, torch._ops.OperatorBase) and not is_view(node) and "empty" not in str(node.target)
    return is_op and any(isinstance(each, torch.Tensor) for each in tree_leaves(value_of(node)))


def add_graph(
    tasks: Sequence[Task], program: Program, left: Mapping[fx.Node, str], describe: Callable[[Kernel], str]
) -> None:
    _current.graphs += 1
    seen: set[fx.Node] = set()
    for task in tasks:
        if isinstance(task, Call):
            if _launches_something(node := task.op) and node not in seen:
                name, size = str(node.target), _bytes_of([*node.all_input_nodes, node])
                is_ours = _is_our_op(node) or (isinstance(task.function, GroupedProduct))
                reason = "" if is_ours else left.get(node, "it is of no family of ours")
                candidates = int(is_operator(node) and is_pointwise_or_linear(node))
                _current._launches.append(_Launch((name,), candidates, size, name, reason))
            continue
        rivals, task = (program.rivals[task], task.fused) if isinstance(task, Product) else (None, task)
        for number, kernel in enumerate(task.kernels if isinstance(task, Shared) else [task]):
            ops = [op for op in dict.fromkeys(step.op for step in kernel.steps) if op not in seen]
            seen.update(ops)  # a cheap one may be in several kernels
            counts = tuple(str(op.target) for op in ops), sum(map(is_pointwise_or_linear, ops)), kernel.traffic
            _current._launches.append(_Launch(*counts, describe(kernel), "", program.launches[task], number, rivals))
