"""What a kernel's machine code shows: its memory accesses and the resources that it takes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.isa.accesses import transfer_of
from wavesmith.isa.assembly import GfxKernel, Instruction, parse_assembly
from wavesmith.isa.main_loop import MainLoop, find_main_loop, matrix_instructions
from wavesmith.isa.ptx import parse_ptx
from wavesmith.targets import Target


@dataclass(frozen=True)
class MemoryAccess:
    width: int  # bytes for each thread
    nontemporal: bool = False
    direct: bool = False  # a load that goes straight to LDS


@dataclass(frozen=True)
class CodeSummary:
    """A field is None where this kind of code does not say: PTX has no registers or waves yet."""

    loads: tuple[MemoryAccess, ...]
    stores: tuple[MemoryAccess, ...]
    threads: int | None = None
    wave_size: int | None = None
    loads_before_first_wait: int | None = None
    vector_registers: int | None = None
    scalar_registers: int | None = None
    lds_bytes: int | None = None
    spills: int | None = None
    scratch_bytes: int | None = None
    waves_per_simd: int | None = None
    main_loop: MainLoop | None = None  # None too if no loop multiplies
    matrix_instructions: tuple[str, ...] = ()  # the different ones


def summarize(assembly: str, target: Target) -> dict[str, CodeSummary]:
    """By kernel name."""
    if target.driver == "hip":
        return {name: _summarize_gfx(kernel, target) for name, kernel in parse_assembly(assembly).items()}
    read = _summarize_ptx if target.driver == "cuda" else _summarize_cpu
    return {name: read(text) for name, text in split_functions(assembly, target).items()}


def split_functions(assembly: str, target: Target) -> dict[str, str]:
    """Each function's own text, by name."""
    if target.driver == "cuda":
        pattern = r"^\.visible \.entry ([^\s(]+)\(.*?^\}\n"
    else:
        pattern = r'^\t\.type\t"?([^\s",]+)"?,@function\n.*?^(?:\.Lfunc_end\d+:|\t\.section\t\.rodata[^\n]*)\n'
    return {match[1]: match[0] for match in re.finditer(pattern, assembly, re.MULTILINE | re.DOTALL)}


def _accesses(instructions: Sequence[Instruction], verb: str, mark: tuple[str, ...] = ()) -> tuple[MemoryAccess, ...]:
    """To global memory. `mark` is the modifiers that make one nontemporal."""
    return tuple(
        MemoryAccess(
            transfer.width, bool(mark) and set(mark) <= set(line.modifiers), transfer.direction == "direct load"
        )
        for line in instructions
        if (transfer := transfer_of(line)) and transfer.direction.endswith(verb)
    )


def _waits_for_loads(instruction: Instruction) -> bool:
    return instruction.mnemonic.startswith("s_wait_loadcnt") or "vmcnt" in instruction.text


def _summarize_gfx(kernel: GfxKernel, target: Target) -> CodeSummary:
    loads = before_wait = 0
    for instruction in kernel.instructions:
        loads += len(_accesses([instruction], "load"))
        if loads and _waits_for_loads(instruction):
            before_wait = loads
            break

    def fact(name: str) -> int:
        return int(kernel.metadata[name])

    return CodeSummary(
        _accesses(kernel.instructions, "load", target.nontemporal_load),
        _accesses(kernel.instructions, "store", target.nontemporal_store),
        threads=fact("max_flat_workgroup_size"),
        wave_size=fact("wavefront_size"),
        loads_before_first_wait=before_wait,
        vector_registers=fact("vgpr_count"),
        scalar_registers=fact("sgpr_count"),
        lds_bytes=fact("group_segment_fixed_size"),
        spills=fact("vgpr_spill_count"),
        scratch_bytes=fact("private_segment_fixed_size"),
        waves_per_simd=_occupancy(kernel, target),
        main_loop=find_main_loop(kernel.instructions, kernel.labels),
        matrix_instructions=matrix_instructions(kernel.instructions),
    )


def _occupancy(kernel: GfxKernel, target: Target) -> int:
    """Waves that one SIMD can hold, going by registers and LDS."""
    vgprs, sgprs, lds, threads, wave_size = (
        int(kernel.metadata[name])
        for name in (
            "vgpr_count",
            "sgpr_count",
            "group_segment_fixed_size",
            "max_flat_workgroup_size",
            "wavefront_size",
        )
    )
    granules = -(-max(vgprs, 1) * (wave_size // target.wave_size) // target.register_granule)
    limits = [target.waves_per_simd, target.vector_registers // (granules * target.register_granule)]
    if target.major == 9:
        limits.append(800 // max(sgprs, 1))
    if lds:
        # Four SIMDs share the LDS of a CU, or on RDNA that of a pair of CUs.
        pool = target.lds_bytes * (1 if target.major == 9 else 2)
        limits.append(max(1, pool // lds * -(-threads // wave_size) // 4))
    return min(limits)


def _summarize_ptx(text: str) -> CodeSummary:
    instructions, labels = parse_ptx(text)
    x, y, z = re.findall(r"\.(?:max|req)ntid (\d+)(?:, (\d+), (\d+))?", text)[0]
    return CodeSummary(
        _accesses(instructions, "load"),
        _accesses(instructions, "store"),
        threads=int(x) * int(y or 1) * int(z or 1),
        scratch_bytes=sum(map(int, re.findall(r"\.local .*__local_depot\d+\[(\d+)\]", text))),
        main_loop=find_main_loop(instructions, labels),
        matrix_instructions=matrix_instructions(instructions),
    )


_SIMD_REGISTER = re.compile(r"%([xyz])mm|\b(q)\d+,")
_SIMD_BYTES = {"x": 16, "q": 16, "y": 32, "z": 64}
_ONE_ELEMENT = re.compile(r"s[sd]$|^vcvts|broadcast|insr|extr[bwdq]$|ertps|ractps")
_STACK_OR_CONSTANT = re.compile(r"\(%r(?:ip|sp|bp)[,)]|\[(?:sp|x29)|:lo12:")


def _summarize_cpu(text: str) -> CodeSummary:
    """Only SIMD accesses to arrays are listed, each as wide as its register."""
    loads: list[MemoryAccess] = []
    stores: list[MemoryAccess] = []
    for mnemonic, operands in re.findall(r"^\t(\w+)\t(.*[(\[].*)$", text, re.MULTILINE):
        register = _SIMD_REGISTER.search(operands)
        if register and not _ONE_ELEMENT.search(mnemonic) and not _STACK_OR_CONSTANT.search(operands):
            is_store = mnemonic.startswith("st") or operands.endswith(")")
            (stores if is_store else loads).append(MemoryAccess(_SIMD_BYTES[register[1] or register[2]]))
    return CodeSummary(tuple(loads), tuple(stores))
