"""Read the AMDGPU assembly that LLVM prints: kernels, their instructions and their descriptors."""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import PurePath


@dataclass(frozen=True)
class Instruction:
    """`global_load_dword v1, v2, s[0:1] offset:4 nt` has three operands and two modifiers."""

    mnemonic: str
    operands: tuple[str, ...]
    modifiers: tuple[str, ...]
    line: int
    text: str
    paired: "Instruction | None" = None  # the second half of a dual issue
    source: str = ""  # file:line of what it was compiled from, if the code says
    address: int = 0  # in a code object, which has no lines

    @property
    def place(self) -> str:
        own = f"line {self.line}" if self.line else f"address {self.address:#x}"
        return f"{self.source}, {own}" if self.source else own

    def __str__(self) -> str:
        return " ".join(self.text.split())


@dataclass(frozen=True)
class Argument:
    kind: str  # global_buffer, by_value, hidden_block_count_x, ...
    offset: int
    size: int
    name: str = ""


@dataclass
class Constants:
    """The data sections of an assembly file, such as the tables of a math library."""

    data: bytearray = field(default_factory=bytearray)
    symbols: dict[str, int] = field(default_factory=dict)  # to positions in `data`
    latest: int = 0  # where the last object starts


@dataclass
class GfxKernel:
    name: str
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # to positions in `instructions`
    descriptor: dict[str, str] = field(default_factory=dict)  # .amdhsa_ directives, without that prefix
    metadata: dict[str, str] = field(default_factory=dict)  # the scalar entries, without their dot
    arguments: list[Argument] = field(default_factory=list)
    target: str = ""  # the gfx name, if the file states it
    required_block: tuple[int, ...] = ()  # the only workgroup size that it may be launched with, if any
    constants: Constants = field(default_factory=Constants)  # shared by the kernels of one file

    @property
    def explicit_arguments(self) -> list[Argument]:
        return [each for each in self.arguments if not each.kind.startswith("hidden_")]


_WORD = re.compile(r"(?:[^\s,()\[\]]|\((?:[^()]|\([^()]*\))*\)|\[(?:[^\[\]]|\[[^\[\]]*\])*\])+|,")
_METADATA_ENTRY = re.compile(r"( *)(- )?\.(\w+): *(.*)")
_REQUIRED_BLOCK = re.compile(r"\.reqd_workgroup_size:\s+- (\d+)\s+- (\d+)\s+- (\d+)")
_CODE = re.compile(r'(?:[^;"]|"(?:[^"\\]|\\.)*")*')  # a line up to its comment
_INTEGER_BYTES = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}


def parse_instruction(text: str, line: int = 0, source: str = "") -> Instruction:
    first, _, second = text.partition("::")
    first = re.sub(r":\s+", ":", first) if ":" in first else first
    mnemonic, *words = _WORD.findall(first)
    # Commas join the operands; whatever follows the last of them is a modifier.
    count = 2 * words.count(",") + 1
    operands = tuple(word for word in words[:count] if word != ",")
    paired = parse_instruction(second.strip(), line) if second else None
    return Instruction(mnemonic, operands, tuple(words[count:]), line, text, paired, source)


def parse_assembly(text: str) -> dict[str, GfxKernel]:
    """The kernels of one or more assembly files, by name."""
    functions: dict[str, GfxKernel] = {}
    current = described = None
    target, constants, in_object = "", Constants(), False
    files, source = dict[str, str](), ""
    for number, raw in enumerate(text.splitlines(), 1):
        line = _without_comment(raw)
        if match := re.match(r"\.amdgcn_target\s.*-(gfx\w+)", line):
            target, constants = match[1], Constants()
        elif match := re.match(r"\.loc\s+(\d+)\s+(\d+)", line):
            source = _source(f"{files.get(match[1], '?')}:{match[2]}", raw)
        elif match := re.match(r'\.file\s+(\d+)\s+(?:"(.*?)"\s+)?"(.*?)"', line):
            files[match[1]] = PurePath(match[3]).name
        elif match := re.fullmatch(r"\.type\s+(.+),\s*@function", line):
            name, source = match[1].strip('"'), ""
            current = functions[name] = GfxKernel(name, target=target, constants=constants)
        elif re.fullmatch(r"\.type\s+\S+,@object", line):
            current, in_object = None, True
        elif in_object:
            in_object = not line.startswith((".size", ".comm", ".lcomm"))
            _read_data(line, constants)
        elif line.startswith(".amdhsa_kernel "):
            described = functions[line.split(maxsplit=1)[1].strip('"')]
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
            current.instructions.append(parse_instruction(line, number, source))
    for block in re.findall(r"^amdhsa\.kernels:\n(.*?)^amdhsa\.", text, re.MULTILINE | re.DOTALL):
        for entry in re.split(r"^(?=  - )", block, flags=re.MULTILINE)[1:]:
            metadata, arguments = _read_metadata(entry)
            kernel = functions[metadata.get("symbol", metadata["name"]).removesuffix(".kd")]
            kernel.metadata, kernel.arguments = metadata, arguments
            if match := _REQUIRED_BLOCK.search(entry):
                kernel.required_block = tuple(map(int, match.groups()))
    return {name: function for name, function in functions.items() if function.descriptor}


def _source(own: str, directive: str) -> str:
    """LLVM's comment on a .loc lists the calls that inlined it. Line 0 is code that belongs to none."""
    callers = re.findall(r"@\[ (?:[^@]*/)?([^/@]+?:\d+)(?::\d+)? ", directive)
    return " from ".join(each for each in (own, *callers) if not each.endswith(":0"))


def _without_comment(line: str) -> str:
    code = _CODE.match(line) if '"' in line else None
    return (code[0] if code else line.partition(";")[0].partition("//")[0]).strip()


def _read_data(line: str, constants: Constants) -> None:
    directive, value = [*line.split(None, 1), "", ""][:2]
    if line.endswith(":"):
        constants.data += bytes(-len(constants.data) % 16)
        constants.symbols[line[:-1].strip('"')] = constants.latest = len(constants.data)
    elif size := _INTEGER_BYTES.get(directive):
        for word in value.split(","):
            if not re.fullmatch(r"\s*-?(0x[0-9a-fA-F]+|\d+)\s*", word):
                # An address, which only a loader knows. Whatever names this object then fails to resolve.
                constants.symbols = {name: at for name, at in constants.symbols.items() if at != constants.latest}
                return
            constants.data += (int(word, 0) % 256**size).to_bytes(size, "little")
    elif directive in (".zero", ".space"):
        count, _, fill = value.partition(",")
        constants.data += bytes([int(fill or "0", 0)]) * int(count, 0)
    elif directive in (".ascii", ".asciz"):
        constants.data += codecs.decode(value[1:-1], "unicode_escape").encode("latin-1")
        constants.data += bytes(directive == ".asciz")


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
    return metadata, [Argument(a["value_kind"], int(a["offset"]), int(a["size"]), a.get("name", "")) for a in arguments]
