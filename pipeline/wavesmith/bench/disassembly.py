"""Turn another library's gfx code object into assembly text for the simulator, with LLVM 22's tools."""

import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from wavesmith.bench import Unavailable
from wavesmith.errors import WavesmithError
from wavesmith.files import PACKAGE

_LOCAL = PACKAGE.parents[1] / ".llvm" / "bin"
_LISTED = re.compile(r"\t(.*?)\s*// ([0-9A-F]+):.*")


class Listed(NamedTuple):
    address: int
    text: str


@functools.cache
def _search(name: str) -> str | None:
    for path in (shutil.which(name, path=_LOCAL), shutil.which(f"{name}-22"), shutil.which(name)):
        if path and "version 22." in subprocess.run([path, "--version"], capture_output=True, text=True).stdout:
            return path
    return None


def find_tool(name: str) -> str:
    path = _search(name)
    if path is None:
        raise Unavailable(f"it needs {name} of LLVM 22: micromamba create -p .llvm -c conda-forge llvm-tools=22")
    return path


def run_tool(name: str, *arguments: str | Path, stdin: str | None = None) -> str:
    done = subprocess.run([find_tool(name), *arguments], input=stdin, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise WavesmithError(f"{name} failed: {done.stderr[:2000]}")
    return done.stdout


@contextmanager
def code_file(contents: bytes = b"") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.o")
        path.write_bytes(contents)
        yield path


def listings(path: Path, names: Iterable[str], flags: Sequence[str]) -> dict[str, list[Listed]]:
    output = run_tool("llvm-objdump", "-z", f"--disassemble-symbols={','.join(names)}", *flags, path)
    functions = re.findall(r"^[0-9a-f]+ <(\S+)>:\n((?:\t.*\n)*)", output, re.MULTILINE)
    return {name: [Listed(int(at, 16), text) for text, at in _LISTED.findall(body)] for name, body in functions}


def descriptors_of(path: Path, names: Iterable[str], target_name: str) -> dict[str, str]:
    symbols = ",".join(f"{name}.kd" for name in names)
    starts = re.findall(r"^([0-9a-f]+) .*\.kd$", run_tool("llvm-objdump", "--syms", path), re.MULTILINE)
    # A descriptor is 64 bytes. Unless told, llvm-objdump takes an unnamed table after the last one for part of it.
    stop = f"--stop-address={max(int(start, 16) for start in starts) + 64}"
    output = run_tool("llvm-objdump", "-D", f"--mcpu={target_name}", f"--disassemble-symbols={symbols}", stop, path)
    return {match[1]: match[0] for match in re.finditer(r"\.amdhsa_kernel (\S+).*?\.end_amdhsa_kernel", output, re.S)}


def read_rodata(path: Path) -> tuple[int, bytes]:
    """Its address and bytes."""
    rows = re.findall(r"^ ([0-9a-f]+) (.{35})", run_tool("llvm-objdump", "-s", "-j", ".rodata", path), re.MULTILINE)
    return int(rows[0][0], 16), bytes.fromhex("".join(data for _, data in rows))


def literal_of(line: Listed) -> int:
    return int(re.findall(r"0x[0-9a-f]+", line.text)[0], 16)


def _branch_target(line: Listed) -> int:
    return line.address + 4 + 4 * ((int(line.text.split()[1]) ^ 0x8000) - 0x8000)


def _with_symbols(listing: Sequence[Listed], name: str, rodata_address: int) -> list[str]:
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
            offset = (line.address + 4 + literal_of(listing[low])) % 2**32 - rodata_address
            for at, half in ((low, "lo"), (high, "hi")):
                addend = offset + listing[at].address - line.address
                texts[at] = f"{texts[at].rpartition(' ')[0]} rodata@rel32@{half}+{addend}"
    lines = [f".type {name},@function", f"{name}:"]
    for line, text in zip(listing, texts, strict=True):
        lines += [f".L{line.address}:", text] if line.address in labelled else [text]
    return [*lines, f".size {name}"]


def disassemble(code_object: bytes, target_name: str, pattern: str) -> str:
    """Assembly text for the kernels of a code object whose names match."""
    with code_file(code_object) as path:
        notes = run_tool("llvm-readelf", "--notes", path)
        entries = re.split(r"^(?=  - |amdhsa\.)", notes[notes.index("amdhsa.kernels:") :], flags=re.MULTILINE)
        named = ((re.search(r"^    \.name: +(\S+)", entry, re.MULTILINE), entry) for entry in entries)
        chosen = {match[1]: entry for match, entry in named if match and re.search(pattern, match[1])}
        address, rodata = read_rodata(path)
        lines = [f'.amdgcn_target "amdgcn-amd-amdhsa--{target_name}"']
        for name, listing in listings(path, chosen, [f"--mcpu={target_name}"]).items():
            lines += _with_symbols(listing, name, address)
        lines += descriptors_of(path, chosen, target_name).values()
    lines += [".type rodata,@object", "rodata:", f".byte {','.join(map(str, rodata))}", ".size rodata"]
    return "\n".join([*lines, "amdhsa.kernels:", "".join(chosen.values()) + "amdhsa.version:"])
