"""What a launch did, as counts. None of them is a time."""

from collections import Counter
from dataclasses import dataclass, field, fields

CACHE_LINE_BYTES = 128
INSTRUCTION_CLASSES = ("valu", "salu", "vmem", "smem", "lds", "branch", "barrier", "wait")


@dataclass
class Counters:
    workgroups: int = 0
    waves: int = 0
    instructions: Counter[str] = field(default_factory=Counter)  # by class, once for each wave that runs one
    bytes_loaded: int = 0  # from global memory, by vector instructions
    bytes_stored: int = 0
    nontemporal_bytes_loaded: int = 0
    nontemporal_bytes_stored: int = 0
    cache_lines_loaded: int = 0  # distinct lines of each wave's instruction, summed
    cache_lines_stored: int = 0
    scalar_bytes_loaded: int = 0
    scratch_bytes: int = 0
    atomics: int = 0  # on global memory, one for each lane
    lds_bytes: int = 0
    lds_passes: int = 0  # through the banks, conflicts included
    lds_bank_conflicts: int = 0  # passes that a better layout would save
    # The part of those two, and of all instructions, in the loop that multiplies most and in any copies of it.
    main_loop_lds_passes: int = 0
    main_loop_lds_bank_conflicts: int = 0
    main_loop_instructions: int = 0

    @property
    def total_instructions(self) -> int:
        return self.instructions.total()

    @property
    def nontemporal_share(self) -> float:
        """Of all bytes loaded and stored."""
        marked = self.nontemporal_bytes_loaded + self.nontemporal_bytes_stored
        return marked / max(self.bytes_loaded + self.bytes_stored, 1)

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(**{f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)})

    def as_dict(self) -> dict[str, int | float | dict[str, int]]:
        """Plain values, fit for JSON."""
        return {f.name: getattr(self, f.name) for f in fields(self)} | {
            "instructions": {name: self.instructions[name] for name in INSTRUCTION_CLASSES},
            "total_instructions": self.total_instructions,
            "nontemporal_share": self.nontemporal_share,
        }
