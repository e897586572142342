"""LLVM 22's tools, as a witness that is independent of IREE's own LLVM and of our parser."""

import functools
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from wavesmith.isa.assembly import parse_assembly

_LOCAL = Path(__file__).parents[2] / ".llvm" / "bin"
_LISTED = re.compile(r"\t(.*?)\s*// ([0-9A-F]+):.*")
# The disassembler cannot recover these from a descriptor: they are stored rounded, or folded into one another.
_LOSSY_SETTINGS = ("next_free_", "reserve_", "inst_pref_size")


class Listed(NamedTuple):
    address: int
    text: str


@functools.cache
def _search(name):
    for path in (shutil.which(name, path=_LOCAL), shutil.which(f"{name}-22"), shutil.which(name)):
        if path and "version 22." in subprocess.run([path, "--version"], capture_output=True, text=True).stdout:
            return path
    return None


def find_tool(name):
    """The tool's path. Without it, the calling test is skipped."""
    path = _search(name)
    if path is None:
        pytest.skip(f"needs {name} of LLVM 22: micromamba create -p .llvm -c conda-forge llvm-tools=22")
    return path


def _run(name, *arguments, stdin=None):
    done = subprocess.run([find_tool(name), *arguments], input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{name} failed: {done.stderr[:2000]}"
    return done.stdout


@contextmanager
def _file(contents=b""):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.o")
        path.write_bytes(contents)
        yield path


def _chip_flags(target_name, true16, wave64):
    features = ["+wavefrontsize64" if wave64 else "+wavefrontsize32"]
    if target_name.startswith(("gfx11", "gfx12")):
        features.append("+real-true16" if true16 else "-real-true16")
    return [f"--mcpu={target_name}", f"--mattr={','.join(features)}"]


def _listings(path, names, flags):
    output = _run("llvm-objdump", "-z", f"--disassemble-symbols={','.join(names)}", *flags, path)
    functions = re.findall(r"^[0-9a-f]+ <(\S+)>:\n((?:\t.*\n)*)", output, re.MULTILINE)
    return {name: [Listed(int(at, 16), text) for text, at in _LISTED.findall(body)] for name, body in functions}


def _descriptors(path, names, target_name):
    symbols = ",".join(f"{name}.kd" for name in names)
    output = _run("llvm-objdump", "-D", f"--mcpu={target_name}", f"--disassemble-symbols={symbols}", path)
    return {match[1]: match[0] for match in re.finditer(r"\.amdhsa_kernel (\S+).*?\.end_amdhsa_kernel", output, re.S)}


def _rodata(path):
    """Its address and bytes."""
    rows = re.findall(r"^ ([0-9a-f]+) (.{35})", _run("llvm-objdump", "-s", "-j", ".rodata", path), re.MULTILINE)
    return int(rows[0][0], 16), bytes.fromhex("".join(data for _, data in rows))


def _literal(line):
    return int(re.search(r"0x[0-9a-f]+", line.text)[0], 16)


def _spelled(instruction):
    """From the parsed fields, so that whatever the parser lost is missing."""
    text = " ".join([instruction.mnemonic, ", ".join(instruction.operands), *instruction.modifiers])
    return f"{text} :: {_spelled(instruction.paired)}" if instruction.paired else text


def _without_padding(kernel, assembly_lines, listing):
    """The listing, less the no-ops that alignment put between instructions and after the last."""
    kept = []
    remaining = iter(listing)
    previous = kernel.instructions[0].line
    for instruction in kernel.instructions:
        powers = re.findall(r"^\s*\.p2align\s+(\d+)", "\n".join(assembly_lines[previous : instruction.line]), re.M)
        alignment = 2 ** max(map(int, powers), default=0)
        kept.append(next((line for line in remaining if line.text != "s_nop 0" or line.address % alignment == 0), None))
        previous = instruction.line
    same_length = None not in kept and all(line.text in ("s_nop 0", "s_code_end") for line in remaining)
    assert same_length, f"{kernel.name}: the text and the code differ in length"
    return kept


def _branch_target(line):
    return line.address + 4 + 4 * ((int(line.text.split()[1]) ^ 0x8000) - 0x8000)


def _table_matches(kernel, listing, position, rodata):
    """Whether the low half of a relative address leads to the bytes of the table that the text names."""
    symbol, addend = re.fullmatch(r"(\S+)@rel32@lo([+-]\d+)", kernel.instructions[position].operands[-1]).groups()
    start = kernel.constants.symbols[symbol]
    end = min((at for at in kernel.constants.symbols.values() if at > start), default=len(kernel.constants.data))
    table = bytes(kernel.constants.data[start:end]).rstrip(b"\0")
    base, data = rodata
    at = (listing[position].address + 4 + _literal(listing[position]) - int(addend)) % 2**32 - base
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
        same = _table_matches(kernel, listing, position, _rodata(path))
        assert same, f"{kernel.name}: the text and the code differ in table {last}"
        return f"{head} {_literal(line):#x}"
    # The high half is only a sign: tables lie before the code.
    return f"{head} lit(0xffffffff)" if "@rel32@hi" in last else text


def _respelled(texts, flags):
    """As this LLVM's disassembler would print them."""
    with _file() as path:
        source = "\n".join([".type respelled,@function", "respelled:", *texts, ""])
        _run("llvm-mc", "--triple=amdgcn-amd-amdhsa", "--filetype=obj", *flags, "-o", path, stdin=source)
        return [line.text for line in _listings(path, ["respelled"], flags)["respelled"]]


def _assert_same_instructions(kernel, assembly_lines, path, target_name):
    true16 = any(re.search(r"\bv\d+\.[lh]\b", instruction.text) for instruction in kernel.instructions)
    flags = _chip_flags(target_name, true16, kernel.descriptor.get("wavefront_size32") != "1")
    listing = _without_padding(kernel, assembly_lines, _listings(path, [kernel.name], flags)[kernel.name])
    texts = [_linked(kernel, listing, position, path) for position in range(len(listing))]
    unlike = [position for position, line in enumerate(listing) if line.text != texts[position]]
    if not unlike:
        return
    for position, text in zip(unlike, _respelled([texts[position] for position in unlike], flags), strict=True):
        where = f"{kernel.name}, line {kernel.instructions[position].line}"
        assert text == listing[position].text, f"{where}: the text has {text!r}, the code {listing[position].text!r}"


def assert_text_is_code(code_object: bytes, assembly: str, target_name: str) -> None:
    """Fail unless the code object holds just the kernels of the text: their instructions, tables and descriptors.

    LLVM versions spell some instructions differently. Those are assembled and disassembled, then compared again.
    """
    kernels = parse_assembly(assembly)
    assert kernels, "the text has no kernel"
    with _file(code_object) as path:
        names = set(re.findall(r"(\S+)\.kd$", _run("llvm-objdump", "--syms", path), re.MULTILINE))
        assert names == set(kernels), f"the text has kernels {sorted(kernels)}, the code {sorted(names)}"
        descriptors = _descriptors(path, kernels, target_name)
        for kernel in kernels.values():
            _assert_same_instructions(kernel, assembly.splitlines(), path, target_name)
            for setting, value in re.findall(r"\t\.amdhsa_(\w+) (\S+)", descriptors[kernel.name]):
                stated = kernel.descriptor.get(setting, value)
                same = stated == value or setting.startswith(_LOSSY_SETTINGS)
                assert same, f"{kernel.name}: {setting} is {stated} in the text and {value} in the code"


def _with_symbols(listing, name, rodata_address):
    """A listing as the compiler would have printed it, with labels for branches and a symbol for tables."""
    texts = [line.text for line in listing]
    labelled = set()
    for position, line in enumerate(listing):
        if match := re.fullmatch(r"(s_c?branch\w*) \d+", line.text):
            target = _branch_target(line)
            labelled.add(target)
            texts[position] = f"{match[1]} .L{target}"
        elif line.text.startswith("s_getpc_b64"):
            low, high = [at for at in range(position, len(texts)) if texts[at].startswith("s_add")][:2]
            offset = (line.address + 4 + _literal(listing[low])) % 2**32 - rodata_address
            for at, half in ((low, "lo"), (high, "hi")):
                addend = offset + listing[at].address - line.address
                texts[at] = f"{texts[at].rpartition(' ')[0]} rodata@rel32@{half}+{addend}"
    lines = [f".type {name},@function", f"{name}:"]
    for line, text in zip(listing, texts, strict=True):
        lines += [f".L{line.address}:", text] if line.address in labelled else [text]
    return [*lines, f".size {name}"]


def disassemble(code_object, target_name, pattern):
    """Assembly text for the kernels of a code object whose names match."""
    with _file(code_object) as path:
        notes = _run("llvm-readelf", "--notes", path)
        entries = re.split(r"^(?=  - |amdhsa\.)", notes[notes.index("amdhsa.kernels:") :], flags=re.MULTILINE)
        named = ((re.search(r"^    \.name: +(\S+)", entry, re.MULTILINE), entry) for entry in entries)
        chosen = {match[1]: entry for match, entry in named if match and re.search(pattern, match[1])}
        address, rodata = _rodata(path)
        lines = [f'.amdgcn_target "amdgcn-amd-amdhsa--{target_name}"']
        for name, listing in _listings(path, chosen, [f"--mcpu={target_name}"]).items():
            lines += _with_symbols(listing, name, address)
        lines += _descriptors(path, chosen, target_name).values()
    lines += [".type rodata,@object", "rodata:", f".byte {','.join(map(str, rodata))}", ".size rodata"]
    return "\n".join([*lines, "amdhsa.kernels:", "".join(chosen.values()) + "amdhsa.version:"])
