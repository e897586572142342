"""The counters of unfinished memory instructions in each generation, and the waits that name them.

The names are the simulator's own: "load" is vmcnt or loadcnt, "store" vscnt or storecnt, "lds" lgkmcnt or dscnt, and
"scalar" is gfx12's kmcnt. Before gfx10 stores count as loads, and before gfx12 scalar accesses count with LDS.
"""

import re
from typing import NamedTuple

from wavesmith.isa.assembly import Instruction

COUNTERS = ("load", "store", "lds", "scalar")
_OWN_NAMES = {"vm": "load", "load": "load", "vs": "store", "store": "store", "lgkm": "lds", "ds": "lds", "km": "scalar"}
_VECTOR_MEMORY = re.compile(r"(global|buffer|flat|scratch)_\w+")
_RETURNS = re.compile(r"glc|sc0|th:\w+_RETURN")


class Counted(NamedTuple):
    counter: str
    in_order: bool  # if not, only a wait for zero proves that it has finished


def capacity(counter: str, major: int) -> int:
    """A wave stalls rather than have more unfinished, so any before those have finished."""
    return 15 if (counter, major) == ("lds", 9) else 63


def spelled(counter: str, major: int) -> str:
    names = ("loadcnt", "storecnt", "dscnt", "kmcnt") if major >= 12 else ("vmcnt", "vscnt", "lgkmcnt", "lgkmcnt")
    return names[COUNTERS.index(counter)]


def counted_by(instruction: Instruction, major: int, flat_reaches_lds: bool = False) -> tuple[Counted, ...]:
    name = instruction.mnemonic
    if name.startswith("ds_"):
        return (Counted("lds", True),)
    if name.startswith(("s_load", "s_buffer_load", "s_store", "s_atomic")):
        return (Counted("scalar" if major >= 12 else "lds", False),)
    if not _VECTOR_MEMORY.fullmatch(name):
        return ()
    returns = (
        "_load" in name or "inv" in name or ("_atomic" in name and any(map(_RETURNS.match, instruction.modifiers)))
    )
    counter = "load" if returns or major == 9 else "store"
    if name.startswith("flat_") and flat_reaches_lds:
        return Counted(counter, major > 9), Counted("lds", major > 9)
    return (Counted(counter, True),)


def limits_of(instruction: Instruction, major: int) -> dict[str, int]:
    """How many instructions a wait leaves unfinished, by counter. Any other instruction has none."""
    name = instruction.mnemonic
    if name in ("s_endpgm", "s_wait_idle") or (name == "s_waitcnt" and major >= 12):
        return dict.fromkeys(COUNTERS, 0)
    if not name.startswith("s_wait") or name in ("s_waitcnt_depctr", "s_wait_alu"):
        return {}
    if named := re.findall(r"([a-z]+)cnt(?:_sat)?\(\s*(\w+)\s*\)", instruction.text):
        return {_OWN_NAMES[each]: int(left, 0) for each, left in named if each in _OWN_NAMES}
    bits = int(instruction.operands[-1], 0)
    if name == "s_waitcnt" and major == 11:
        return {"load": bits >> 10 & 63, "lds": bits >> 4 & 63}
    if name == "s_waitcnt":
        return {"load": bits & 15 | bits >> 10 & 48, "lds": bits >> 8 & capacity("lds", major)}
    names = re.findall(r"_(?!waitcnt)([a-z]+)cnt", name)
    values = (bits >> 8 & 63, bits & 63) if len(names) == 2 else (bits,)
    return {_OWN_NAMES[each]: left for each, left in zip(names, values, strict=False) if each in _OWN_NAMES}
