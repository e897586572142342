"""A graph's kernel, compiled and loaded, which runs on the caller's buffers, workspace and stream."""

import itertools
from collections.abc import Mapping, Sequence
from operator import index
from typing import Any, NamedTuple

from wavesmith.bundle.formula import ALIGNMENT
from wavesmith.errors import ArgumentError, DeviceError
from wavesmith.ops.rowwise.together import together
from wavesmith.provider.expressions import Origin
from wavesmith.provider.graph import Graph
from wavesmith.provider.kernels import Kernel
from wavesmith.runtime.arrays import Borrowed, stream_handle
from wavesmith.runtime.call import Call
from wavesmith.runtime.code import Code, as_tuple
from wavesmith.runtime.devices import Device, Gpu
from wavesmith.runtime.executor import Steps
from wavesmith.runtime.invocation import Run
from wavesmith.runtime.kernel import Holding
from wavesmith.runtime.views import HOST

BUFFER_ALIGNMENT = 16  # the widest access; with it, which kernel runs does not depend on an address
SCRATCH_ALIGNMENT = 256


class IndexOutOfRange(ArgumentError, IndexError):
    pass


class _Replay(NamedTuple):
    call: Call
    places: list[tuple[int, int]]  # of each slot: a buffer, the workspace being the last, and bytes into it
    arguments: list[Any]
    scratch_bytes: int


class Plan:
    """Several threads may execute one plan at once, each with a workspace of its own."""

    def __init__(self, graph: Graph, kernel: Kernel, device: Device) -> None:
        self._kernel, self._device = kernel, device
        self._on_host = not isinstance(device, Gpu)
        tensors = graph.inputs | graph.outputs
        self._names, self._input_count = list(tensors), len(graph.inputs)
        # Their addresses count from the start of their buffers.
        self._views = [tensor.view(0, HOST if self._on_host else device.name) for tensor in tensors.values()]
        self._offsets = [view.address for view in self._views]
        # On a GPU the kernel traps. Each is the position of some indices, and the length of what they index.
        self._lookups = [
            (
                self._names.index(node.sources[1]),
                tensors[node.sources[0] if node.op == "take" else node.output].shape[0],
            )
            for node in graph.nodes
            if node.op in ("take", "put") and self._on_host
        ]
        self._replays: dict[tuple[int, ...], _Replay] = {}
        self._aligned = self._replay_for(self._offsets)
        scratch = self._aligned.scratch_bytes
        self.workspace_size = scratch and scratch + SCRATCH_ALIGNMENT
        self._hazards = [
            (first, second, -other.span[1], view.span[1])
            for (first, view), (second, other) in itertools.combinations(enumerate(self._views), 2)
            if second >= self._input_count and view.size and other.size
        ]

    def __repr__(self) -> str:
        return f"<wavesmith plan on {self._device}: {self._kernel.description}>"

    def execute(self, buffers: Mapping[str, int], workspace: int = 0, stream: Any = None) -> None:
        """`buffers` has an address for each input and output. On a GPU it allocates nothing, and does not wait."""
        try:
            addresses = [index(buffers[name]) + at for name, at in zip(self._names, self._offsets, strict=True)]
        except KeyError as error:
            raise ArgumentError(f"there is no buffer for {error.args[0]}") from None
        except TypeError:
            raise ArgumentError("buffers takes an address, as an integer, for each tensor's name") from None
        replay = self._replays.get(tuple([address % ALIGNMENT for address in addresses])) or self._replay_for(addresses)
        if min(buffers.values()) < ALIGNMENT:
            self._refuse_null(buffers)
        for first, second, low, high in self._hazards:
            if low < addresses[second] - addresses[first] < high:
                self._check_overlap(first, second, addresses)
        if self.workspace_size and not (isinstance(workspace, int) and workspace > 0):
            raise ArgumentError(f"this plan needs the address of a workspace of {self.workspace_size} bytes")
        if stream and self._on_host:
            raise ArgumentError(f"{self._device} has no streams")
        for position, length in self._lookups:
            self._check_indices(position, length, addresses[position])
        addresses.append(workspace + -workspace % SCRATCH_ALIGNMENT if self.workspace_size else 0)
        slots = [addresses[buffer] + shift for buffer, shift in replay.places]
        replay.call.launch(slots, replay.arguments, 0 if stream is None else stream_handle(stream))

    def write(self, code: Code, buffers: Mapping[str, str], workspace: str, numbers: Mapping[Origin, str]) -> None:
        """Write an execution into a host's function, on the stream in `handle`. It checks only indices.

        The expressions give addresses, which must all be multiples of `ALIGNMENT`. Those in `numbers` replace some of
        the graph's numbers, other than exponents, with others of the same kind.
        """
        _write(code, self._aligned.call.launch, self._slots(code, buffers, workspace), self._arguments(code, numbers))

    def _arguments(self, code: Code, numbers: Mapping[Origin, str]) -> list[str]:
        given = {name: numbers.get(origin) for name, origin in self._kernel.origins.items()}
        pairs = zip(self._aligned.call.bound.names, self._aligned.arguments, strict=True)
        return [given.get(name) or code.named(value) for name, value in pairs]

    def _slots(self, code: Code, buffers: Mapping[str, str], workspace: str) -> list[str]:
        starts = [*((buffers[name], at) for name, at in zip(self._names, self._offsets, strict=True)), (workspace, 0)]
        for position, length in self._lookups:
            code.add(f"{code.named(self._check_indices)}({position}, {length}, {code.plus(*starts[position])})")
        return [code.plus(starts[buffer][0], starts[buffer][1] + shift) for buffer, shift in self._aligned.places]

    def _replay_for(self, addresses: Sequence[int]) -> _Replay:
        """A launch's pointers are rounded down to `ALIGNMENT`, so its offsets depend on what that cuts off."""
        for name, address, offset in zip(self._names, addresses, self._offsets, strict=True):
            if (address - offset) % BUFFER_ALIGNMENT:
                raise ArgumentError(
                    f"the buffer of {name} must start at a multiple of {BUFFER_ALIGNMENT}; give the tensor an offset"
                )
        arrays = [
            Borrowed(view.at(at), number) for number, (view, at) in enumerate(zip(self._views, addresses, strict=True))
        ]
        self._kernel.call(dict(zip(self._names, arrays, strict=True)), held := Holding(self._device))
        if held.call.staged:
            raise DeviceError("these views need a copy that cannot be made in a workspace; make them contiguous")
        arguments = held.call.bound.by_position(held.values)
        *starts, end = itertools.accumulate((n + -n % SCRATCH_ALIGNMENT for n in held.call.temporaries), initial=0)
        places = [(getattr(each, "owner", 0), 0) for each in arguments] + [(-1, start) for start in starts]
        replay = _Replay(held.call, places, arguments, end)
        if any(replay.scratch_bytes > earlier.scratch_bytes for earlier in list(self._replays.values())[:1]):
            raise ArgumentError(f"these buffers need more workspace than the plan said; align them to {ALIGNMENT}")
        self._replays[tuple(address % ALIGNMENT for address in addresses)] = replay
        return replay

    def _check_indices(self, position: int, length: int, address: int) -> None:
        ids = self._views[position].at(address).as_numpy()
        for outside in ids[(ids < 0) | (ids >= length)][:1]:
            raise IndexOutOfRange(f"the index {outside} is out of range for {length} rows")

    def _refuse_null(self, buffers: Mapping[str, int]) -> None:
        for name, view in zip(self._names, self._views, strict=True):
            if view.size and buffers[name] < ALIGNMENT:
                raise ArgumentError(f"the buffer of {name} is null")

    def _check_overlap(self, first: int, second: int, addresses: Sequence[int]) -> None:
        view, output = (self._views[each].at(addresses[each]) for each in (first, second))
        is_alike = (view.address, view.dtype.size, view.steps) == (output.address, output.dtype.size, output.steps)
        if not (self._kernel.in_place and is_alike) and view.may_overlap(output):
            raise ArgumentError(f"{self._names[first]} and {self._names[second]} share memory")


class SharedPlan:
    """Several plans in one launch. It needs no workspace."""

    def __init__(self, plans: Sequence[Plan], launch: Run) -> None:
        self._plans, self._launch = plans, launch

    @staticmethod
    def of(plans: Sequence[Plan]) -> "SharedPlan | None":
        launch = together([plan._aligned.call for plan in plans])
        return SharedPlan(plans, launch) if launch else None

    def write(self, code: Code, buffers: Sequence[Mapping[str, str]], numbers: Sequence[Mapping[Origin, str]]) -> None:
        """As `Plan.write`, with the buffers and the numbers of each plan."""
        slots = [slot for plan, own in zip(self._plans, buffers, strict=True) for slot in plan._slots(code, own, "0")]
        arguments = [
            each for plan, own in zip(self._plans, numbers, strict=True) for each in plan._arguments(code, own)
        ]
        _write(code, self._launch, slots, arguments)


def _write(code: Code, launch: Run, slots: Sequence[str], arguments: Sequence[str]) -> None:
    if isinstance(launch, Steps):
        launch.write(code, slots, as_tuple(arguments))
    else:
        code.add(f"{code.named(launch)}({as_tuple(slots)}, {as_tuple(arguments)}, handle)")
