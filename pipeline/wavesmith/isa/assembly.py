"""Read the AMDGPU assembly that LLVM prints: kernels, their instructions and their descriptors."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Instruction:
    """`global_load_dword v1, v2, s[0:1] offset:4 nt` has three operands and two modifiers."""

    mnemonic: str
    operands: tuple[str, ...]
    modifiers: tuple[str, ...]
    line: int
    text: str
    paired: "Instruction | None" = None  # the second half of a dual issue


@dataclass(frozen=True)
class Argument:
    kind: str  # global_buffer, by_value, hidden_block_count_x, ...
    offset: int
    size: int


@dataclass
class GfxKernel:
    name: str
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # to positions in `instructions`
    descriptor: dict[str, str] = field(default_factory=dict)  # .amdhsa_ directives, without that prefix
    metadata: dict[str, str] = field(default_factory=dict)  # the scalar entries, without their dot
    arguments: list[Argument] = field(default_factory=list)


_WORD = re.compile(r"(?:[^\s,()\[\]]|\((?:[^()]|\([^()]*\))*\)|\[(?:[^\[\]]|\[[^\[\]]*\])*\])+|,")
_METADATA_ENTRY = re.compile(r"( *)(- )?\.(\w+): *(.*)")


def parse_instruction(text: str, line: int = 0) -> Instruction:
    first, _, second = text.partition("::")
    mnemonic, *words = _WORD.findall(first)
    # Commas join the operands; whatever follows the last of them is a modifier.
    count = 2 * words.count(",") + 1
    operands = tuple(word for word in words[:count] if word != ",")
    paired = parse_instruction(second.strip(), line) if second else None
    return Instruction(mnemonic, operands, tuple(words[count:]), line, text, paired)


def parse_assembly(text: str) -> dict[str, GfxKernel]:
    """The kernels of one or more assembly files, by name."""
    functions: dict[str, GfxKernel] = {}
    current = described = None
    for number, raw in enumerate(text.splitlines(), 1):
        line = raw.partition(";")[0].strip()
        if match := re.fullmatch(r"\.type\s+(\S+),@function", line):
            current = functions[match[1].strip('"')] = GfxKernel(match[1].strip('"'))
        elif line.startswith(".amdhsa_kernel "):
            described = functions[line.split()[1].strip('"')]
        elif line == ".end_amdhsa_kernel":
            described = None
        elif described and line:
            key, _, value = line.partition(" ")
            described.descriptor[key.removeprefix(".amdhsa_")] = value.strip()
        elif line.startswith((".section", ".Lfunc_end", ".size", ".amdgpu_metadata")):
            current = None
        elif current and line.endswith(":"):
            current.labels[line[:-1]] = len(current.instructions)
        elif current and line and not line.startswith("."):
            current.instructions.append(parse_instruction(line, number))
    for block in re.findall(r"^amdhsa\.kernels:\n(.*?)^amdhsa\.", text, re.MULTILINE | re.DOTALL):
        for entry in re.split(r"^(?=  - )", block, flags=re.MULTILINE)[1:]:
            metadata, arguments = _read_metadata(entry)
            kernel = functions[metadata["name"]]
            kernel.metadata, kernel.arguments = metadata, arguments
    return {name: function for name, function in functions.items() if function.descriptor}


def _read_metadata(entry: str) -> tuple[dict[str, str], list[Argument]]:
    metadata: dict[str, str] = {}
    arguments: list[dict[str, str]] = []
    for indent, dash, key, value in _METADATA_ENTRY.findall(entry):
        if len(indent + dash) == 4:
            metadata[key] = value.strip("'\"")
            continue
        if dash:
            arguments.append({})
        arguments[-1][key] = value
    return metadata, [Argument(a["value_kind"], int(a["offset"]), int(a["size"])) for a in arguments]
