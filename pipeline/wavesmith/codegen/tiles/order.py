"""A main loop's order: how loads and LDS reads fall among the matrix instructions."""

import re
from itertools import cycle

from wavesmith.errors import SpecError

MULTIPLY, READ, LOAD = "M", "R", "L"
FREE = "|"  # a barrier, after which loads may write to the stage that has just been read
UNPINNED = "compiler"
_READ_COVER = 8  # an eighth of a step's multiplies hide the last read before a wait for it


def letters_of(order: str) -> tuple[str, str]:
    """`M2 R | M L` is MMR, then ML. Without a bar, the first is empty."""
    if order == UNPINNED:
        return "", READ * 99 + LOAD * 99 + MULTIPLY * 99
    early, has_bar, usual = order.rpartition(FREE)
    words = [[re.fullmatch(r"([MRL])([1-9]\d?)?", word) for word in part.split()] for part in (early, usual)]
    first, second = ("".join(word[1] * int(word[2] or 1) for word in part if word) for part in words)
    is_whole = set(second) == {MULTIPLY, READ, LOAD} and set(first) == ({MULTIPLY, READ} if has_bar else set())
    if not all(words[0] + words[1]) or not is_whole or len(order.split()) > 200:
        raise SpecError(
            f"order is {order!r:.60}; it must be {UNPINNED!r}, or a pattern such as 'M2 R M2 R L' that has each of"
            " M (multiply), R (LDS read) and L (global load), with counts up to 99. One of M and R may come first,"
            " as in 'M R | M2 R M2 R L'"
        )
    return first, second


def _repeated(letters: str, left: dict[str, int], until: str, reads_wait: bool = False) -> str:
    """The pattern, less what has run out, until none of `until` is `left`."""
    phase = ""
    for letter in cycle(letters):
        if not any(map(left.get, until)):
            break
        if left[letter] and not (letter == READ and reads_wait and left[LOAD]):
            left[letter] -= 1
            phase += letter
    return phase


def phases(order: str, steps: int, multiplies: int, reads: int, loads: int, has_one_stage: bool) -> list[str]:
    """What is issued from one slab's arrival to the next, as a string of letters for each step of K.

    A phase reads its step's fragments while it multiplies the step before. With one stage of LDS, the loads must all
    be in place before the first read. With a bar, the last phase reads early, and the loads begin in it.
    """
    (early, usual), planned, last = letters_of(order), [], []
    if early and steps > 1:
        left = {MULTIPLY: multiplies, READ: reads, LOAD: loads}
        reading = _repeated(early, left, READ)
        cover = min(left[MULTIPLY], -(-multiplies // _READ_COVER))
        left[MULTIPLY] -= cover
        last = [reading + MULTIPLY * cover + FREE + _repeated(usual, left, MULTIPLY)]
        steps, loads = steps - 1, left[LOAD]
    for step in range(steps):
        left = {MULTIPLY: multiplies, READ: reads, LOAD: loads}
        needs_all_loads = step == (0 if has_one_stage else steps - 1)
        planned.append(_repeated(usual, left, MULTIPLY + READ + LOAD * needs_all_loads, has_one_stage))
        loads = left[LOAD]
    return planned + last


def ends_reads_early(phase: str) -> bool:
    """Whether they will have finished by its end, so that one wait can cover them all."""
    return phase.rpartition(READ)[2].count(MULTIPLY) * _READ_COVER >= phase.count(MULTIPLY)
