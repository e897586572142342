"""LLVM 22's tools, as a witness that is independent of IREE's own LLVM and of our parser."""

import re
from contextlib import contextmanager

import pytest

from wavesmith.bench import Unavailable
from wavesmith.isa import disassembly, llvm
from wavesmith.isa.assembly import parse_assembly
from wavesmith.isa.disassembly import descriptor_of, literal_of, read_section
from wavesmith.isa.llvm import MissingTool, code_file, run_tool

# The disassembler cannot recover these from a descriptor: they are stored rounded, or folded into one another.
_LOSSY_SETTINGS = ("next_free_", "reserve_", "inst_pref_size")


@contextmanager
def skipping_if_unavailable():
    try:
        yield
    except (Unavailable, MissingTool) as reason:
        pytest.skip(str(reason))


find_tool = skipping_if_unavailable()(llvm.find_tool)


def _chip_flags(target_name, true16, wave64):
    features = ["+wavefrontsize64" if wave64 else "+wavefrontsize32"]
    if target_name.startswith(("gfx11", "gfx12")):
        features.append("+real-true16" if true16 else "-real-true16")
    return [f"--mcpu={target_name}", f"--mattr={','.join(features)}"]


def _spelled(instruction):
    """From the parsed fields, so that whatever the parser lost is missing."""
    text = " ".join([instruction.mnemonic, ", ".join(instruction.operands), *instruction.modifiers])
    return f"{text} :: {_spelled(instruction.paired)}" if instruction.paired else text


def _without_padding(kernel, assembly_lines, listing):
    """The listing, less the no-ops that alignment put between instructions and after the last."""
    kept, padding, position = [], [], 0
    previous = kernel.instructions[0].line
    for instruction in kernel.instructions:
        between = "\n".join(assembly_lines[previous : instruction.line])
        # A third operand is the most bytes to add. If it takes more than that, none are added.
        for power, most in re.findall(r"^\s*\.p2align\s+(\d+)(?:,[^,\n]*, *(\d+))?", between, re.M):
            gap = -listing[position].address % 2 ** int(power) if position < len(listing) else 0
            if not most or gap <= int(most):
                padding += listing[position : position + gap // 4]
                position += gap // 4
        kept += listing[position : position + 1]
        position, previous = position + 1, instruction.line
    is_padding = all(line.text in ("s_nop 0", "s_code_end") for line in padding + listing[position:])
    same_length = len(kept) == len(kernel.instructions) and is_padding
    assert same_length, f"{kernel.name}: the text and the code differ in length"
    return kept


def _table_matches(kernel, listing, position, rodata):
    """Whether the low half of a relative address leads to the bytes of the table that the text names."""
    symbol, addend = re.fullmatch(r"(\S+)@rel32@lo([+-]\d+)", kernel.instructions[position].operands[-1]).groups()
    start = kernel.constants.symbols[symbol]
    end = min((at for at in kernel.constants.symbols.values() if at > start), default=len(kernel.constants.data))
    table = bytes(kernel.constants.data[start:end]).rstrip(b"\0")
    base, data = rodata
    at = (listing[position].address + 4 + literal_of(listing[position]) - int(addend)) % 2**32 - base
    return data[at : at + len(table)] == table


def _linked(kernel, listing, position, path):
    """An instruction's text, with the numbers that an assembler or linker puts in place of names."""
    instruction, line = kernel.instructions[position], listing[position]
    text = _spelled(instruction)
    head, _, last = text.rpartition(" ")
    if last in kernel.labels:
        return f"{head} {(listing[kernel.labels[last]].address - line.address - 4) // 4 % 2**16}"
    if match := re.fullmatch(r"\((\S+)-(\S+)\)(&4294967295|>>32)", last):
        distance = listing[kernel.labels[match[1]]].address - listing[kernel.labels[match[2]]].address
        return f"{head} lit({(distance >> 32 if match[3] == '>>32' else distance) % 2**32:#x})"
    if "@rel32@lo" in last:
        same = _table_matches(kernel, listing, position, read_section(path))
        assert same, f"{kernel.name}: the text and the code differ in table {last}"
        return f"{head} {literal_of(line):#x}"
    # The high half is only a sign: tables lie before the code.
    return f"{head} lit(0xffffffff)" if "@rel32@hi" in last else text


def _respelled(texts, flags):
    """As this LLVM's disassembler would print them."""
    with code_file() as path:
        source = "\n".join([".type respelled,@function", "respelled:", *texts, ""])
        run_tool("llvm-mc", "--triple=amdgcn-amd-amdhsa", "--filetype=obj", *flags, "-o", path, stdin=source)
        return [line.text for line in disassembly.listing(path, "respelled", flags)]


def _assert_same_instructions(kernel, assembly_lines, path, target_name):
    true16 = any(re.search(r"\bv\d+\.[lh]\b", instruction.text) for instruction in kernel.instructions)
    flags = _chip_flags(target_name, true16, kernel.descriptor.get("wavefront_size32") != "1")
    listing = _without_padding(kernel, assembly_lines, disassembly.listing(path, kernel.name, flags))
    texts = [_linked(kernel, listing, position, path) for position in range(len(listing))]
    unlike = [position for position, line in enumerate(listing) if line.text != texts[position]]
    if not unlike:
        return
    for position, text in zip(unlike, _respelled([texts[position] for position in unlike], flags), strict=True):
        where = f"{kernel.name}, line {kernel.instructions[position].line}"
        assert text == listing[position].text, f"{where}: the text has {text!r}, the code {listing[position].text!r}"


@skipping_if_unavailable()
def assert_text_is_code(code_object: bytes, assembly: str, target_name: str) -> None:
    """Fail unless the code object holds just the kernels of the text: their instructions, tables and descriptors.

    LLVM versions spell some instructions differently. Those are assembled and disassembled, then compared again.
    """
    kernels = parse_assembly(assembly)
    assert kernels, "the text has no kernel"
    with code_file(code_object) as path:
        names = set(re.findall(r"(\S+)\.kd$", run_tool("llvm-objdump", "--syms", path), re.MULTILINE))
        assert names == set(kernels), f"the text has kernels {sorted(kernels)}, the code {sorted(names)}"
        for kernel in kernels.values():
            _assert_same_instructions(kernel, assembly.splitlines(), path, target_name)
            for setting, value in re.findall(r"\t\.amdhsa_(\w+) (\S+)", descriptor_of(path, kernel.name, target_name)):
                stated = kernel.descriptor.get(setting, value)
                same = stated == value or setting.startswith(_LOSSY_SETTINGS)
                assert same, f"{kernel.name}: {setting} is {stated} in the text and {value} in the code"
