"""Read the instructions of a PTX function."""

import re

from wavesmith.isa.assembly import Instruction

_STATEMENT = re.compile(r"(?P<label>[$\w]+):(?!:)|(?P<guard>@!?%?\w+\s+)?(?P<name>\.?[a-z][\w.:]*)(?P<rest>[^;]*);")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")


def parse_ptx(function: str) -> tuple[list[Instruction], dict[str, int]]:
    """Instructions, each with its predicate as a modifier, and the positions of the labels among them."""
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    text = re.sub(r"//.*|^\s*\.loc\b.*", "", function, flags=re.MULTILINE)
    line, counted = 1, 0
    for match in _STATEMENT.finditer(text, text.find("{")):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        if match["label"]:
            labels[match["label"]] = len(instructions)
        elif not match["name"].startswith("."):
            operands = tuple(operand.strip() for operand in _OPERAND.findall(match["rest"]))
            guard = (match["guard"].strip(),) if match["guard"] else ()
            instructions.append(Instruction(match["name"], operands, guard, line, match[0]))
    return instructions, labels
