"""The errors that wavesmith raises. Each message names its cause and is fit to show a user."""

import difflib
from collections.abc import Iterable


class WavesmithError(Exception):
    """The base of every error that bad input or a missing device causes."""


class SpecError(WavesmithError, ValueError):
    """A target, type, expression, kernel list or schedule that is not valid."""


class ArgumentError(WavesmithError, ValueError):
    """Arrays or scalars that do not fit the kernel they were given to."""


class CompileError(WavesmithError):
    """IREE refused a kernel, or its machine code is not what the schedule promised."""


class BundleError(WavesmithError):
    """A bundle or vmfb file that is damaged, too new or lacks what was asked for."""


class DeviceError(WavesmithError):
    """A device or driver that is missing, or a call into it that failed."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known ones, or all of them."""
    choices = list(known)
    if nearest := difflib.get_close_matches(word, choices, n=3):
        return f"did you mean {' or '.join(nearest)}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none"
