"""What decoding one instruction may consult."""

import re
from dataclasses import dataclass

from wavesmith.isa.assembly import GfxKernel, Instruction
from wavesmith.sim.faults import Unsupported
from wavesmith.targets import Target


class Modifiers:
    """A decoder takes those that it understands. Any that is left over is an error."""

    def __init__(self, words: tuple[str, ...]) -> None:
        self.words = words
        self._left = {name: value for name, _, value in (word.partition(":") for word in words)}

    def take(self, name: str) -> str | None:
        return self._left.pop(name, None)

    def take_all(self) -> tuple[str, ...]:
        self._left.clear()
        return self.words

    def flag(self, name: str) -> bool:
        return self.choice(name, ("",)) is not None

    def choice(self, name: str, known: tuple[str, ...]) -> str | None:
        value = self.take(name)
        if value is not None and value not in known:
            raise Unsupported(f"unknown modifier {name}:{value}")
        return value

    def number(self, name: str, default: int = 0) -> int:
        value = self.take(name)
        if value is not None and not re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", value):
            raise Unsupported(f"unknown modifier {name}:{value}")
        return default if value is None else int(value, 0)

    def numbers(self, name: str) -> list[int]:
        """A list such as op_sel:[0,1], or none."""
        value = self.take(name)
        if value is not None and not re.fullmatch(r"\[\d+(,\d+)*\]", value):
            raise Unsupported(f"unknown modifier {name}:{value}")
        return [] if value is None else [int(word) for word in value[1:-1].split(",")]

    def check_all_taken(self) -> None:
        for name, value in self._left.items():
            raise Unsupported(f"unknown modifier {name}{':' if value else ''}{value}")


@dataclass(frozen=True)
class Context:
    target: Target
    kernel: GfxKernel
    lanes: int
    # The address of the kernel's constants. For s_getpc, instruction n is at this address plus n.
    image: int
    mode: int  # the MODE register
    position: int = 0

    @property
    def major(self) -> int:
        return self.target.major

    def label(self, name: str) -> int:
        if name not in self.kernel.labels:
            raise Unsupported(f"unknown label {name}")
        return self.kernel.labels[name]

    def resolve(self, text: str) -> int | None:
        """The value of a literal that the assembler or linker would fill in."""
        if match := re.fullmatch(r"\((\S+)-(\S+)\)(&4294967295|>>32)", text):  # a long branch
            distance = self.label(match[1]) - self.label(match[2])
            return distance >> 32 if match[3] == ">>32" else distance
        if match := re.fullmatch(r"(\S+)@rel32@(lo|hi)([+-]\d+)?", text):
            symbol = self.kernel.constants.symbols.get(match[1].strip('"'))
            if symbol is None:
                raise Unsupported(f"{match[1]} is not a table of constants")
            distance = symbol + int(match[3] or 0) - self._literal_address()
            return distance >> 32 if match[2] == "hi" else distance
        return None

    def _literal_address(self) -> int:
        """From `image`. A relocation's addend counts the real bytes between s_getpc and the literal."""
        between = 4
        for position in range(self.position - 1, -1, -1):
            earlier = self.kernel.instructions[position]
            if earlier.mnemonic == "s_getpc_b64":
                return position + 1 + between
            between += 8 if "@rel32" in earlier.text else 4
        raise Unsupported("a relative address without an s_getpc_b64 before it")


def operands_of(instruction: Instruction, count: int) -> tuple[str, ...]:
    if len(instruction.operands) != count:
        raise Unsupported(f"unknown instruction {instruction.mnemonic} with {len(instruction.operands)} operands")
    return instruction.operands
