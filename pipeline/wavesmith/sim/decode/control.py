"""Branches, barriers, and the instructions that matter only to timing and caches."""

import re

import numpy as np

from wavesmith.isa.assembly import Instruction
from wavesmith.sim.decode import operands
from wavesmith.sim.decode.context import Context, Modifiers, operands_of
from wavesmith.sim.faults import Fault, Unsupported
from wavesmith.sim.semantics.table import TYPES
from wavesmith.sim.state.registers import Value
from wavesmith.sim.state.waves import Step, Waves

# Every result is in place at once and there is no cache, so these have nothing to do. sim/waits.py checks the waits.
WAITS = re.compile(
    r"s_(nop|sleep|wakeup|clause|delay_alu|setprio|waitcnt(_(vs|vm|exp|lgkm)cnt|_depctr)?|inst_prefetch|set_gpr_idx_off"
    r"|set_inst_prefetch_distance|wait_(alu|idle|(load|store|ds|km|exp|sample|bvh)cnt(_dscnt)?))|v_nop(_e32)?"
)
_CACHE_CONTROL = re.compile(
    r"buffer_(inv|invl2|wbl2|wbinvl1(_vol)?|gl[01]_inv)|global_(inv|wb|wbinv)|s_dcache_(inv|wb)"
)
_CACHE_SCOPE = re.compile(r"sc[01]|scope:SCOPE_(CU|SE|DEV|SYS)")
_NO_EFFECT = re.compile(
    r"s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)|s_setreg\w+ hwreg\(HW_REG_(FLAT_SCR_|(WAVE_)?SCHED_MODE).*"
)
_TRAPS = ("s_trap", "s_sethalt", "s_code_end", "v_illegal")
_BARRIERS = {"s_barrier": (1, 1), "s_barrier_signal": (1, 0), "s_barrier_wait": (0, 1)}  # signals, waits
_CONDITIONS = {"scc0": False, "scc1": True, "vccz": False, "vccnz": True, "execz": False, "execnz": True}


def nothing(waves: Waves) -> None:
    """The step of an instruction without effect, which blocks leave out."""


def _end(waves: Waves) -> None:
    waves.live[waves.rows] = False


def _trap(waves: Waves) -> None:
    raise Fault("trap", "the kernel aborted", int(waves.selected[0]))


def _jump(target: int) -> Step:
    def run(waves: Waves) -> None:
        waves.pc[waves.rows] = target

    return run


def _branch(condition: str, target: int, context: Context) -> Step:
    name = "scc" if condition.startswith("scc") else condition.removesuffix("z").removesuffix("n")
    narrow = name == "scc" or context.lanes == 32
    read = operands.reader(
        f"{name}_lo" if narrow and name != "scc" else name, TYPES["b32" if narrow else "b64"], context
    )

    def run(waves: Waves) -> None:
        bits, poison, origin = read(waves)
        if poison is not None:
            # One defined bit that is set decides the matter.
            waves.defined(Value(bits, poison, origin), "the branch", bits & ~poison == 0)
        waves.pc[waves.selected[(bits[:, 0] != 0) == _CONDITIONS[condition]]] = target

    return run


def _barrier(signals: int, waits: int) -> Step:
    def run(waves: Waves) -> None:
        waves.barriers.signalled[waves.rows] += signals
        waves.barriers.awaited[waves.rows] += waits

    return run


def _get_pc(result: str, context: Context) -> Step:
    write = operands.writer(result, TYPES["b64"], context)
    address = Value(np.full((1, 1), context.image + context.position + 1, np.uint64))
    return lambda waves: write(waves, address, None)


def _set_pc(source: str, context: Context) -> Step:
    read = operands.reader(source, TYPES["i64"], context)
    labels = list(context.kernel.labels.values())

    def run(waves: Waves) -> None:
        targets = waves.defined(read(waves), "the branch")[:, 0].view(np.int64) - context.image
        astray = ~np.isin(targets, labels)
        if astray.any():
            raise Fault("out-of-bounds", "a jump to no label of the kernel", int(waves.selected[astray.argmax()]))
        waves.pc[waves.rows] = targets

    return run


def falls_through(instruction: Instruction) -> bool:
    return instruction.mnemonic not in ("s_endpgm", "s_branch", "s_setpc_b64", *_TRAPS)


def ends_block(instruction: Instruction) -> bool:
    return not falls_through(instruction) or instruction.mnemonic.startswith(("s_cbranch", "s_barrier"))


def decode(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step | None:
    name = instruction.mnemonic
    if WAITS.fullmatch(name) or _NO_EFFECT.fullmatch(" ".join(instruction.text.split())):
        modifiers.take_all()  # the rest of the list of what to wait for
        return nothing
    if _CACHE_CONTROL.fullmatch(name):
        for word in (*instruction.operands, *modifiers.take_all()):
            if not _CACHE_SCOPE.fullmatch(word):
                raise Unsupported(f"unknown modifier {word}")
        return nothing
    if name in _BARRIERS:
        if instruction.operands not in ((), ("-1",), ("0xffff",)):
            raise Unsupported(f"unknown barrier {instruction.operands[0]}")
        return _barrier(*_BARRIERS[name])
    if name == "s_endpgm":
        return _end
    if name in _TRAPS:
        return _trap
    if name == "s_branch":
        return _jump(context.label(*operands_of(instruction, 1)))
    if name.startswith("s_cbranch_") and (condition := name.removeprefix("s_cbranch_")) in _CONDITIONS:
        return _branch(condition, context.label(*operands_of(instruction, 1)), context)
    if name == "s_getpc_b64":
        return _get_pc(operands_of(instruction, 1)[0], context)
    if name == "s_setpc_b64":
        return _set_pc(operands_of(instruction, 1)[0], context)
    return None
