"""Records as text. People review these files and comment on them, so a change leaves the rest as it was."""

import json
import re
from collections.abc import Mapping
from typing import Any

# A string may hold what looks like a comment or a heading, so strings are matched too, and passed over.
_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|(?P<comment>#[^\n]*)|(?P<heading>\[\[)|\S''',
    re.DOTALL,
)


def split(text: str) -> list[str]:
    """What comes before the first [[heading]], then each heading's part, with the comments that stand above it."""
    cuts, end = [0], 0
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "heading":
            cuts.append(text.index("\n", end) + 1)
        if token.lastgroup != "comment":
            end = token.end()
    return [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], None], strict=True)]


def comments(text: str) -> str:
    return "".join(token[0] + "\n" for token in _TOKEN.finditer(text) if token.lastgroup == "comment")


def _value(value: object) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{key if key.isidentifier() else _value(key)} = {_value(v)}" for key, v in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def part(table: Mapping[str, Any], replaced: str = "") -> str:
    """A line for each fact, so that a change reads well as a diff. It inherits the comments of the part `replaced`."""
    return f"\n{comments(replaced)}[[records]]\n" + "".join(f"{key} = {_value(each)}\n" for key, each in table.items())
