"""Find a kernel in whatever a compiler or an assembler gave: text, a code object, or a file that holds some."""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import zstandard

from wavesmith.errors import SpecError, suggest
from wavesmith.isa.assembly import GfxKernel, parse_assembly
from wavesmith.isa.disassembly import CodeObject
from wavesmith.isa.llvm import code_file, run_tool

_AMDGPU_ELF = re.compile(rb"\x7fELF\x02\x01\x01\x40.{10}\xe0\x00", re.DOTALL)
_COMPRESSED_BUNDLE = re.compile(rb"CCOB([\x01-\x03])\x00([\x00\x01])\x00")  # its version, and zlib or zstd
_BUNDLE_HEADER_BYTES = {1: 20, 2: 24, 3: 32}
_MACROS = re.compile(r"^\s*\.(macro|rept|irpc?|if\w*|include)\b", re.MULTILINE)


def _code_objects(contents: bytes) -> Iterator[CodeObject]:
    """Offload bundles, fat binaries and vmfb files all hold theirs whole, so none of those formats need be read."""
    for match in _AMDGPU_ELF.finditer(contents):
        with suppress(struct.error):
            sections, size, count = struct.unpack_from("<Q10xHH", contents, match.start() + 40)
            yield CodeObject(contents[match.start() : match.start() + sections + size * count])
    for match in _COMPRESSED_BUNDLE.finditer(contents):
        stream = zstandard.ZstdDecompressor().decompressobj() if ord(match[2]) else zlib.decompressobj()
        with suppress(zstandard.ZstdError, zlib.error):
            yield from _code_objects(stream.decompress(contents[match.start() + _BUNDLE_HEADER_BYTES[ord(match[1])] :]))


def _chosen(names: Iterable[str], wanted: str | None) -> str:
    """A part of a name will do, because C++ names are mangled."""
    names = list(names)
    matching = [wanted] if wanted in names else [name for name in names if (wanted or "") in name]
    if len(matching) == 1:
        return matching[0]
    if not names:
        raise SpecError("the code has no kernel with a descriptor and metadata")
    if not matching:
        raise SpecError(f"the code has no kernel {wanted!r}; {suggest(wanted or '', names):.1000}")
    raise SpecError(f"the code has {len(matching)} such kernels; name one of {', '.join(matching):.1000}")


@lru_cache(4)
def _holders(contents: bytes, target_name: str) -> dict[str, CodeObject]:
    """By the names of their kernels."""
    found = list(_code_objects(contents))
    if not found:
        raise SpecError("the code is not UTF-8 assembly text, and holds no AMDGPU code object")
    chips = {each.chip_number: each for each in found}
    if not (own := [each for each in found if chips[each.chip_number].target_name == target_name]):
        raise SpecError(f"the code is for {', '.join(targets_in(contents))}, not {target_name}")
    return {kernel: each for each in own for kernel in each.entries}


def _from_binary(contents: bytes, name: str | None, target_name: str) -> GfxKernel:
    holders = _holders(contents, target_name)
    return holders[name := _chosen(holders, name)].kernel(name, target_name)


def text_of(code: bytes) -> str | None:
    with suppress(UnicodeDecodeError):
        return None if b"\0" in code else code.decode("utf-8-sig")
    return None


def targets_in(code: bytes) -> list[str]:
    if (text := text_of(code)) is not None:
        return sorted(set(re.findall(r"amdgcn_target\s.*-(gfx\w+)", text)))
    return sorted(each.target_name for each in {each.chip_number: each for each in _code_objects(code)}.values())


@lru_cache(64)
def read_kernel(code: bytes, name: str | None, target_name: str) -> GfxKernel:
    """Text needs none of LLVM's tools, unless it has macros or is laid out unlike a compiler's."""
    if (text := text_of(code)) is None:
        return _from_binary(code, name, target_name)
    if not _MACROS.search(text):
        kernels = {}
        with suppress(KeyError, ValueError):
            kernels = parse_assembly(text)
        if kernels and all(each.metadata and each.instructions for each in kernels.values()):
            return kernels[_chosen(kernels, name)]
    return assembled_kernel(code, name, target_name)


@lru_cache(64)
def assembled_kernel(code: bytes, name: str | None, target_name: str) -> GfxKernel:
    """Text in any spelling that the assembler takes."""
    text = code.decode("utf-8-sig")
    flags = ["--triple=amdgcn-amd-amdhsa", f"--mcpu={target_name}", "--filetype=obj"]
    if target_name.startswith("gfx1"):
        flags.append(f"--mattr=+wavefrontsize{64 if re.search(r'amdhsa_wavefront_size32[ =]+0', text) else 32}")
    with code_file() as path:
        run_tool("llvm-mc", *flags, *["-g"] * (".loc" not in text), "-o", path, stdin=text)
        kernel = _from_binary(path.read_bytes(), name, target_name)
    for position, each in enumerate(kernel.instructions):
        if match := re.search(r"<stdin>:(\d+)$", each.source):
            kernel.instructions[position] = replace(each, line=int(match[1]), source="")
    return kernel
