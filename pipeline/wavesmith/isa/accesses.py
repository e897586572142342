"""Which instructions move data, and how many bytes for each thread."""

import re
from dataclasses import dataclass
from typing import Literal

from wavesmith.isa.assembly import Instruction

Direction = Literal["global load", "direct load", "global store", "LDS read", "LDS write"]

_GFX_GLOBAL = re.compile(r"(?:global|buffer|flat)_(load|store)_(lds_)?(\w+)")
_GFX_LDS = re.compile(r"ds_(read|load|write|store)(2|_2addr)?(?:st64|_stride64)?_([biu]\d+)\w*")
_PTX_PLAIN = re.compile(r"(ld|st)\.(global|shared)(?:\.[\w:]+)*?(?:\.v(\d))?\.[a-z](\d+)")
_PLAIN_DIRECTIONS: dict[tuple[str, str], Direction] = {
    ("ld", "global"): "global load",
    ("st", "global"): "global store",
    ("ld", "shared"): "LDS read",
    ("st", "shared"): "LDS write",
}


@dataclass(frozen=True)
class Transfer:
    direction: Direction  # a direct load goes from global memory straight to LDS
    width: int  # of each address, where an instruction has two


def _gfx_width(form: str) -> int:
    if words := re.match(r"dword(?:x(\d))?", form):
        return 4 * int(words[1] or 1)
    if bits := re.search(r"(?:^|_)[biu](\d+)$", form):
        return int(bits[1]) // 8
    return 1 if "byte" in form else 2


def transfer_of(instruction: Instruction) -> Transfer | None:
    """Of a gfx or a PTX instruction."""
    name = instruction.mnemonic
    if match := _GFX_GLOBAL.fullmatch(name):
        if match[1] == "store":
            return Transfer("global store", _gfx_width(match[3]))
        return Transfer(
            "direct load" if match[2] or "lds" in instruction.modifiers else "global load", _gfx_width(match[3])
        )
    if match := _GFX_LDS.fullmatch(name):
        return Transfer("LDS read" if match[1] in ("read", "load") else "LDS write", _gfx_width(match[3]))
    if match := _PTX_PLAIN.fullmatch(name):
        return Transfer(_PLAIN_DIRECTIONS[match[1], match[2]], int(match[3] or 1) * int(match[4]) // 8)
    if re.match(r"cp\.async\.c[ag]\.", name):
        return Transfer("direct load", int(instruction.operands[2], 0))
    if match := re.match(r"(ld|st)matrix\..*\.x(\d)", name):
        return Transfer(_PLAIN_DIRECTIONS[match[1], "shared"], 4 * int(match[2]))
    return None


def direct_load_width(instruction: Instruction) -> int | None:
    transfer = transfer_of(instruction)
    return transfer.width if transfer and transfer.direction == "direct load" else None
