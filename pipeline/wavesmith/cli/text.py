"""Read NAME=VALUE options, and print tables."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wavesmith.errors import SpecError


def items(options: Iterable[str]) -> list[str]:
    """An option may be repeated, or hold several items with commas between."""
    return [item.strip() for option in options for item in option.split(",") if item.strip()]


def assignments(options: Iterable[str], flag: str, default: str | None = None) -> dict[str, str]:
    pairs = {}
    for item in items(options):
        name, has_value, value = item.partition("=")
        if not has_value and default is None:
            raise SpecError(f"{flag} takes NAME=VALUE, not {item!r}")
        pairs[name.strip()] = value.strip() if has_value else str(default)
    return pairs


def literal(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def spelled(numbers: Mapping[str, Any]) -> str:
    """As --set would take them."""

    def word(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(value)
        return shlex.quote(value) if isinstance(value, str) else str(value).lower()

    return " ".join(f"{name}={word(value)}" for name, value in numbers.items())


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
