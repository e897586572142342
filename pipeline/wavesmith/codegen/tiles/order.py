"""A main loop's order: how loads and LDS reads fall among the matrix instructions."""

import re
from itertools import cycle

from wavesmith.errors import SpecError

MULTIPLY, READ, LOAD = "M", "R", "L"
UNPINNED = "compiler"


def letters_of(order: str) -> str:
    """`M2 R L` is MMRL."""
    if order == UNPINNED:
        return READ * 99 + LOAD * 99 + MULTIPLY * 99
    words = [re.fullmatch(r"([MRL])([1-9]\d?)?", word) for word in order.split()]
    letters = "".join(word[1] * int(word[2] or 1) for word in words if word)
    if not all(words) or set(letters) != {MULTIPLY, READ, LOAD} or len(words) > 200:
        raise SpecError(
            f"order is {order!r:.60}; it must be {UNPINNED!r}, or a pattern such as 'M2 R M2 R L' that has each of"
            " M (multiply), R (LDS read) and L (global load), with counts up to 99"
        )
    return letters


def phases(order: str, steps: int, multiplies: int, reads: int, loads: int, has_one_stage: bool) -> list[str]:
    """What is issued from one barrier to the next, as a string of letters for each step of K.

    A phase reads its step's fragments while it multiplies the step before. The pattern repeats through a phase and
    skips what has run out. With one stage of LDS, the loads must all be in place before the first read.
    """
    planned = []
    for step in range(steps):
        left = {MULTIPLY: multiplies, READ: reads, LOAD: loads}
        needs_all_loads = step == (0 if has_one_stage else steps - 1)
        phase = ""
        for letter in cycle(letters_of(order)):
            if not (left[MULTIPLY] or left[READ] or (needs_all_loads and left[LOAD])):
                break
            if left[letter] and not (letter == READ and has_one_stage and left[LOAD]):
                left[letter] -= 1
                phase += letter
        planned.append(phase)
        loads = left[LOAD]
    return planned
