"""Read the kernels of a code object, through the text that LLVM's tools print."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from wavesmith.errors import SpecError
from wavesmith.isa.assembly import GfxKernel, parse_assembly
from wavesmith.isa.llvm import code_file, run_tool

_LISTED = re.compile(r"\t(.*?)\s*// ([0-9A-F]+): ([0-9A-F]+).*|; (.*:\d+)(?: \(discriminator \d+\))?")
_SYMBOL = re.compile(r"^([0-9a-f]+) (.{7}) (\S+)\t([0-9a-f]+) (?:\.\w+ )?(\S+)$", re.MULTILINE)
_LAST = ("s_endpgm", "s_branch", "s_setpc_b64")  # what follows the last of these is padding
_DESCRIPTOR_BYTES = 64
_USER_COUNT_BYTE = 52  # the first of COMPUTE_PGM_RSRC2


class Listed(NamedTuple):
    address: int
    text: str
    first_word: int
    source: str


class _Symbol(NamedTuple):
    address: int
    size: int
    section: str
    is_function: bool


def _symbols(path: Path) -> dict[str, _Symbol]:
    found = _SYMBOL.findall(run_tool("llvm-objdump", "--syms", "--dynamic-syms", path))
    return {name: _Symbol(int(at, 16), int(size, 16), part, "F" in flags) for at, flags, part, size, name in found}


def listing(path: Path, name: str, flags: Sequence[str]) -> list[Listed]:
    """Hand-written code has labels among its symbols, and may give its function no size."""
    symbols = _symbols(path)
    start, size, section, _ = symbols[name]
    later = [each.address for each in symbols.values() if each.is_function and each.address > start]
    stop = [f"--stop-address={start + size if size else min(later)}"] if size or later else []
    output = run_tool("llvm-objdump", "-dzl", "-j", section, f"--start-address={start}", *stop, *flags, path)
    lines, source = [], ""
    for match in filter(None, map(_LISTED.fullmatch, output.splitlines())):
        if match[4]:
            source = "" if match[4].endswith(":0") else match[4]
        else:
            lines.append(Listed(int(match[2], 16), match[1], int(match[3], 16), source))
    return lines


def descriptor_of(path: Path, name: str, target_name: str) -> str:
    start, _, section, _ = _symbols(path)[f"{name}.kd"]
    # Unless told where to stop, llvm-objdump takes an unnamed table after a descriptor for part of it.
    span = f"--start-address={start}", f"--stop-address={start + _DESCRIPTOR_BYTES}"
    output = run_tool("llvm-objdump", "-D", "-j", section, f"--mcpu={target_name}", *span, path)
    if not (match := re.search(r"\.amdhsa_kernel .*?\.end_amdhsa_kernel", output, re.DOTALL)):
        raise SpecError(f"LLVM cannot decode the descriptor of {name}")
    # It leaves out the count, which on some gfx11 chips is more than the user registers that are enabled.
    address, data = read_section(path, section)
    count = data[start - address + _USER_COUNT_BYTE] >> 1 & 31
    return re.sub(r"(?=\.end_amdhsa)", f"\t.amdhsa_user_sgpr_count {count}\n", match[0])


def read_section(path: Path, name: str = ".rodata") -> tuple[int, bytes]:
    """Its address and bytes."""
    rows = re.findall(r"^ ([0-9a-f]+) (.{35})", run_tool("llvm-objdump", "-s", "-j", name, path), re.MULTILINE)
    return int(rows[0][0], 16) if rows else 0, bytes.fromhex("".join(data for _, data in rows))


def literal_of(line: Listed) -> int:
    return int(re.findall(r"-?\b(?:0x[0-9a-f]+|\d+)\b", line.text)[-1], 0)


def _with_symbols(lines: Sequence[Listed], rodata: range) -> Iterable[str]:
    """As a compiler would have printed it, with labels for branches and a symbol for tables."""
    texts, labelled = [line.text for line in lines], set()
    for position, line in enumerate(lines):
        if re.match(r"s_c?branch", line.text):
            labelled.add(target := line.address + 4 + 4 * ((line.first_word & 0xFFFF ^ 0x8000) - 0x8000))
            texts[position] = f"{line.text.split()[0]} .L{target}"
        elif line.text.startswith("s_getpc_b64"):
            sums = [at for at in range(position, min(position + 8, len(texts))) if texts[at].startswith("s_add")][:2]
            if len(sums) < 2 or not re.search(r"(, |\()-?(0x[0-9a-f]+|\d+)\)?$", texts[sums[0]]):
                continue
            target = (line.address + 4 + literal_of(lines[sums[0]])) % 2**32
            if any(text.startswith("s_setpc_b64") for text in texts[sums[1] + 1 : sums[1] + 3]):
                labelled |= {target, line.address + 4}
                halves = [f"(.L{target}-.L{line.address + 4}){part}" for part in ("&4294967295", ">>32")]
            else:
                symbol = "rodata" if target in rodata else "a_variable_or_function"
                addends = (target - rodata.start + lines[at].address - line.address for at in sums)
                halves = [
                    f"{symbol}@rel32@{half}{addend:+}" for half, addend in zip(("lo", "hi"), addends, strict=True)
                ]
            for at, half in zip(sums, halves, strict=True):
                texts[at] = f"{texts[at].rpartition(' ')[0]} {half}"
    for line, text in zip(lines, texts, strict=True):
        yield from [f".L{line.address}:", text] if line.address in labelled else [text]


class CodeObject:
    """An ELF file for one chip, linked or not."""

    def __init__(self, contents: bytes) -> None:
        self._contents = contents
        self.chip_number = contents[48]  # the first byte of its flags

    @cached_property
    def _notes(self) -> str:
        with code_file(self._contents) as path:
            return run_tool("llvm-readelf", "--file-header", "--notes", "--relocations", path)

    @property
    def target_name(self) -> str:
        found = re.search(r"Flags:.*?(gfx[\w-]+)", self._notes)
        return found[1] if found else "a chip that this LLVM does not know"

    @cached_property
    def entries(self) -> dict[str, str]:
        """Each kernel's metadata, by its name."""
        entries = re.split(r"^(?=  - |amdhsa\.)", self._notes.partition("amdhsa.kernels:")[2], flags=re.MULTILINE)
        named = ((re.search(r"^  [ -] \.symbol: +'?(\S+)\.kd", entry, re.MULTILINE), entry) for entry in entries)
        return {match[1]: entry for match, entry in named if match}

    def kernel(self, name: str, target_name: str) -> GfxKernel:
        if "'.rela.text" in self._notes:
            raise SpecError("the code refers to symbols that a linker has yet to place; link it with ld.lld -shared")
        with code_file(self._contents) as path:
            descriptor = descriptor_of(path, name, target_name)
            lanes = 32 if ".amdhsa_wavefront_size32 1" in descriptor else 64
            lines = listing(path, name, [f"--mcpu={target_name}", f"--mattr=+wavefrontsize{lanes}"])
            address, rodata = read_section(path)
        ends = [position for position, line in enumerate(lines) if line.text.startswith(_LAST)]
        lines = lines[: max(ends, default=len(lines)) + 1]
        for line in (each for each in lines if each.text.startswith(".")):
            raise SpecError(f"LLVM finds no {target_name} instruction at {line.address:#x} in {name}")
        text = [
            f'.amdgcn_target "amdgcn-amd-amdhsa--{target_name}"\n.type {name},@function\n{name}:',
            *_with_symbols(lines, range(address, address + len(rodata) + 1)),
            f".size {name}\n{descriptor}\namdhsa.kernels:\n{self.entries[name]}amdhsa.version:",
        ]
        kernel = parse_assembly("\n".join(text))[name]
        kernel.constants.data += rodata
        kernel.constants.symbols["rodata"] = 0
        kernel.instructions = [
            replace(instruction, line=0, source=line.source, address=line.address)
            for instruction, line in zip(kernel.instructions, lines, strict=True)
        ]
        return kernel
