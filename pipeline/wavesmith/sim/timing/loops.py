"""A kernel's loops, and the few instructions that decide how long each goes on."""

from dataclasses import dataclass

from wavesmith.isa.flow import find_loops
from wavesmith.sim.decode.control import ends_block
from wavesmith.sim.effects import effects_of
from wavesmith.sim.program import Program, class_of

_TURNS, _FEW_TURNS = 8, 4
_LONG_BODY = 300  # instructions; such a turn fills the pipelines by itself


@dataclass(frozen=True, eq=False)
class Loop:
    head: int
    positions: frozenset[int]
    kept: int  # turns that are played

    def weight(self, turn: int, turns: int) -> float:
        """The first turns fill the pipelines and the last empties them, so those between stand for all the rest."""
        steady = range(self.kept // 2 - 1, self.kept - 1)
        return 1 + max(0, turns - self.kept) / len(steady) if turn in steady else 1


def loops_of(program: Program, is_crowded: bool) -> list[Loop]:
    """Outer ones first. Workgroups that crowd a CU disturb each other, so their turns vary and more are needed."""
    found = sorted(find_loops(program.kernel.instructions, program.kernel.labels), key=len, reverse=True)
    loops: list[Loop] = []
    for body in map(frozenset, found):
        inner = sum(body > set(other) for other in found)
        is_long = inner > 1 or (not is_crowded and (inner or len(body) >= _LONG_BODY))
        loops.append(Loop(found[len(loops)][0], body, _FEW_TURNS if is_long else _TURNS))
    return loops


def steering(program: Program, loops: list[Loop], outer: Loop) -> set[int]:
    """What must run in the turns that are not played: scalar work, and whatever the exits of loops depend on."""
    lines = {position: program.kernel.instructions[position] for position in outer.positions}
    effects = {position: effects_of(line) for position, line in lines.items()}
    found = {
        block.end - 1
        for loop in loops
        for block in program.blocks.values()
        if block.start in loop.positions & outer.positions
        and not loop.positions.issuperset(program.successors(block.start))
    }
    needed = 0
    while added := found and ([each for each in found if effects[each].reads & ~needed]):
        for position in added:
            needed |= effects[position].reads
        found |= {position for position, (_, writes) in effects.items() if writes & needed}
    if any(class_of(lines[position].mnemonic) in ("lds", "vmem") for position in found):
        return set(lines)  # what they read may have been written anywhere
    scalar = {position for position, line in lines.items() if class_of(line.mnemonic) == "salu" or ends_block(line)}
    return found | scalar | {position for position, line in lines.items() if line.mnemonic.startswith("s_load")}
