"""Which kernels this process has needed."""

from collections.abc import Callable
from typing import Any

from wavesmith.jit.family import Family

_specs: dict[Family[Any, Any], dict[Any, None]] = {}
_pending: list[Callable[[], object]] = []


def note_spec(family: Family[Any, Any], spec: Any) -> None:
    _specs.setdefault(family, {})[spec] = None


def also(obtain: Callable[[], object]) -> None:
    """For kernels that the same run elsewhere may need. `obtain` is called only if they are listed."""
    _pending.append(obtain)


def entries() -> dict[str, dict[str, Any]]:
    """The tables of a kernel list, by name."""
    while _pending:
        _pending.pop()()
    tables = [table for family, specs in list(_specs.items()) for table in family.entries(list(specs))]
    filled = [{key: value for key, value in table.items() if value not in (None, {}, [])} for table in tables]
    distinct = {repr(table): table for table in filled}
    return named([distinct[key] for key in sorted(distinct)])


def named(tables: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {f"{table.get('op', 'elementwise')}_{number}": table for number, table in enumerate(tables, 1)}
