"""Write a straight Python function for work that is repeated. A small launch takes less time than a few loops do."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

_compiled = lru_cache(1024)(partial(compile, filename="<a repeated call>", mode="exec"))


class Code:
    def __init__(self, parameters: str, has_fixed_scalars: bool = False) -> None:
        """With `has_fixed_scalars`, each launch that is written here gets the same scalars every time."""
        self.has_fixed_scalars = has_fixed_scalars
        self._lines = [f"def function({parameters}):"]
        self._known: dict[str, Any] = {}

    def named(self, value: Any) -> str:
        """Constants stay out of the text, so that calls of other sizes share it."""
        self._known[name := f"k{len(self._known)}"] = value
        return name

    def plus(self, expression: str, shift: int) -> str:
        return f"{expression} + {self.named(shift)}" if shift else expression

    def differs(self, expression: str, value: Any) -> str:
        return f"{expression} is not None" if value is None else f"{expression} != {self.named(value)}"

    def add(self, *lines: str) -> None:
        self._lines += lines

    def function(self) -> Callable[..., Any]:
        exec(_compiled("\n    ".join([*self._lines, "pass"])), self._known)
        return self._known["function"]  # type: ignore[no-any-return]


def as_tuple(expressions: Iterable[str]) -> str:
    return "(" + "".join(f"{each}, " for each in expressions) + ")"
