"""Comparisons and class tests, into a lane mask, the exec mask or scc."""

import operator

import numpy as np

from wavesmith.sim.arrays import Lanes
from wavesmith.sim.semantics import bits
from wavesmith.sim.semantics.table import Function, Table


def _negated(predicate: Function) -> Function:
    return lambda a, b: ~predicate(a, b)


def _twice(predicate: Function) -> Function:
    return lambda a, b: (result := predicate(a, b), result)


def _in_class(a: Lanes, classes: Lanes) -> Lanes:
    """Bits 0 and 1 are signalling and quiet NaN; 2 to 9 run from -inf through both zeros to +inf."""
    info = np.finfo(a.dtype)
    size = np.abs(a)
    rank = (size > 0).astype(np.uint8) + (size >= info.smallest_normal) + (size > info.max)
    position = np.where(
        np.isnan(a), bits.unsigned(a) >> (info.nmant - 1) & 1, np.where(np.signbit(a), 5 - rank, 6 + rank)
    )
    return classes >> position & 1 != 0


_ORDER: dict[str, Function] = {name: getattr(operator, name) for name in ("lt", "eq", "le", "gt", "ge")}
_INTEGER = _ORDER | {"ne": operator.ne, "lg": operator.ne}
_ORDERED = _ORDER | {"lg": lambda a, b: (a < b) | (a > b)}
_FLOAT = _ORDERED | {f"n{name}": _negated(predicate) for name, predicate in _ORDERED.items()}
_FLOAT |= {"o": lambda a, b: (a == a) & (b == b), "u": lambda a, b: (a != a) | (b != b)}

TABLE = Table()


def _add_vector(name: str, sources: str, predicate: Function, types: str) -> None:
    TABLE.add(f"mask = {sources}", {f"v_cmp_{name}_T": predicate}, types=types)
    TABLE.add(f"mask@exec = {sources}", {f"v_cmpx_{name}_T": predicate}, types=types)
    TABLE.add(f"mask mask@exec = {sources}", {f"v_cmpx_{name}_T": _twice(predicate)}, types=types)  # gfx9


for _predicates, _types in ((_INTEGER, "u16 i16 u32 i32 u64 i64"), (_FLOAT, "f16 f32 f64")):
    for _name, _predicate in _predicates.items():
        _add_vector(_name, "T T", _predicate, _types)
        TABLE.add("bit@scc = T T", {f"s_cmp_{_name}_T": _predicate}, types=_types)
for _name, _predicate in _INTEGER.items():
    TABLE.add("bit@scc = i32 i16", {f"s_cmpk_{_name}_i32": _predicate})
    TABLE.add("bit@scc = u32 u16", {f"s_cmpk_{_name}_u32": _predicate})
_add_vector("class", "T u16", _in_class, "f16 f32 f64")
