"""What a dispatch's machine code must show if its schedule took."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from wavesmith.compiler.build import Spills
from wavesmith.isa.assembly import parse_assembly
from wavesmith.isa.summary import CodeSummary, split_functions
from wavesmith.ops.select.schedule import Schedule
from wavesmith.targets import Target


@dataclass(frozen=True)
class Scheduled:
    """A dispatch and its numbers. Only the one that moves the items promises more than its launch."""

    name: str
    schedule: Schedule
    moves_items: bool
    load_bytes: int = 0  # of the widest load that no compiler can trim

    def numbers(self) -> dict[str, int | bool | str]:
        return self.schedule.numbers() if self.moves_items else {"threads": self.schedule.threads}

    def script_parameters(self, target: Target) -> dict[str, str]:
        return {"THREADS": str(self.schedule.threads)}

    def lighter(self) -> "Scheduled":
        raise Spills(self.name, "loads_in_flight, vector_bytes or threads")

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        """The payload is written for these numbers, so they must hold under any script."""
        schedule = self.schedule
        if code.threads not in (None, schedule.threads):
            yield f"workgroups have {code.threads} threads, not {schedule.threads}"
        if code.wave_size not in (None, target.wave_size):
            yield f"waves have {code.wave_size} lanes, not {target.wave_size}"
        if target.driver == "cpu" or not self.moves_items:
            return
        if [load.width for load in code.loads] in ([], [8], [8, 8]):
            return  # LLVM has proved that nothing is kept, and left only the polling of a status
        if (widest := max((load.width for load in code.loads), default=0)) < self.load_bytes:
            yield f"it has no {self.load_bytes}-byte load; the widest is {widest} bytes"
        hints = ("loads", code.loads, schedule.nontemporal_loads), ("stores", code.stores, schedule.nontemporal_stores)
        for kind, accesses, wanted in hints:
            if wanted != any(access.nontemporal for access in accesses):
                yield f"its {kind} are {'not ' * wanted}nontemporal"

    def broken_look_back(self, assembly: str, target: Target) -> Iterator[str]:
        """The promises that a summary of the code cannot show."""
        if target.driver == "cpu" or not self.moves_items:
            return
        if target.driver == "cuda":
            text = split_functions(assembly, target)[self.name]
        else:
            text = "\n".join(each.mnemonic for each in parse_assembly(assembly)[self.name].instructions)
        has_ticket = bool(re.search(r"global_atomic_add|\batom\.\S*add", text))
        if has_ticket != (self.schedule.tile_order == "ticket"):
            yield f"it draws {'a' if has_ticket else 'no'} ticket"
        if self.schedule.prefetch and "prefetch.global" not in text:
            yield "it prefetches nothing"
        if bool(self.schedule.back_off) != bool(re.search("s_sleep|nanosleep", text)):
            yield f"it does not back off by {self.schedule.back_off} while it waits"
