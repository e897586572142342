"""What the simulator reports."""

from typing import Literal

from wavesmith.errors import WavesmithError
from wavesmith.isa.assembly import Instruction

Kind = Literal[
    "out-of-bounds",
    "misaligned",
    "uninitialized",
    "missing-wait",
    "lds-race",
    "matrix-operand",
    "unwritten-output",
    "launch",
    "hang",
    "trap",
    "unsupported",
]


class SimulationError(WavesmithError):
    """A bug in a kernel or its launch. What does not apply to its kind is None."""

    def __init__(
        self,
        kind: Kind,
        detail: str,
        kernel: str | None = None,
        workgroup: tuple[int, int, int] | None = None,
        wave: int | None = None,
        lane: int | None = None,
        instruction: Instruction | None = None,
    ) -> None:
        super().__init__(kind, detail, kernel, workgroup, wave, lane, instruction)
        self.kind = kind
        self.detail = detail
        self.kernel = kernel
        self.workgroup = workgroup
        self.wave = wave  # within the workgroup
        self.lane = lane  # within the wave
        self.instruction = instruction

    def __str__(self) -> str:
        places = {"kernel": self.kernel, "workgroup": self.workgroup, "wave": self.wave, "lane": self.lane}
        where = [f"{name} {value}" for name, value in places.items() if value is not None]
        if self.instruction:
            where.append(f"{self.instruction.place}: {self.instruction}")
        return f"{self.kind}: {self.detail}" + (f" [{', '.join(where)}]" if where else "")


class Fault(Exception):
    """Raised inside a step, which knows only the resident wave. The scheduler adds the rest."""

    def __init__(self, kind: Kind, detail: str, wave: int, lane: int | None = None) -> None:
        super().__init__(detail)
        self.kind: Kind = kind
        self.detail = detail
        self.wave = wave
        self.lane = lane


class Unsupported(Exception):
    """Raised while decoding, with the name of what is not understood."""
