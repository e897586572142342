"""Atomics on global memory and LDS. Lanes that meet at one address take turns, in a seeded order of waves."""

import re
from functools import partial
from typing import Any

import numpy as np

from wavesmith.isa.assembly import Instruction
from wavesmith.sim.arrays import Array, Lanes, first_true
from wavesmith.sim.decode import addressing, operands, transfers
from wavesmith.sim.decode.context import Context, Modifiers, operands_of
from wavesmith.sim.semantics.floating import max_number, min_number
from wavesmith.sim.semantics.matrix import FORMATS
from wavesmith.sim.semantics.table import TYPES, Function, Type
from wavesmith.sim.state.access import Access, Memory
from wavesmith.sim.state.registers import Value
from wavesmith.sim.state.waves import Step, Waves

_MNEMONIC = re.compile(
    r"(?:(?P<space>global|flat|buffer|s)_atomic|ds)_(?P<name>(?:pk_)?[a-z]+)(?:_num)?(?P<returns>_rtn)?"
    r"(?:_(?P<type>[buif](?:32|64))|_(?P<halves>b?f16))?(?P<wide>_x2)?"
)


def _compare_and_swap(old: Lanes, new: Lanes, expected: Lanes) -> Lanes:
    return np.where(old == expected, new, old)


def _add_halves(dtype: Any, old: Lanes, data: Lanes) -> Lanes:
    first, second = (np.ascontiguousarray(each).view(dtype) for each in (old, data))
    return (first + second).view(np.uint32)


# Of the old value and the instruction's data.
_UPDATES: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "inc": lambda old, top: np.where(old >= top, 0, old + 1),
    "dec": lambda old, top: np.where((old == 0) | (old > top), top, old - 1),
    **dict.fromkeys(("swap", "wrxchg", "storexchg"), lambda old, new: new),
    **dict.fromkeys(("cmpswap", "cmpstore"), _compare_and_swap),
    "cmpst": lambda old, expected, new: _compare_and_swap(old, new, expected),
}
_FLOAT_UPDATES: dict[str, Function] = {"min": min_number, "max": max_number}
_RETURNS_IN_PLACE = ("buffer", "s")  # the old value replaces the data
_TYPE_PREFIXES = {"s": "i", "u": "u", "f": "f"}  # smin, umax and fmin, before gfx11


def _take_turns(update: Function, places: Array, memory: Array, data: Array) -> tuple[Array, Array]:
    """What each request saw, and what its place holds in the end. Equal places are adjacent."""
    starts = np.flatnonzero(np.diff(places, prepend=-1))
    counts = np.diff(starts, append=len(places))
    current = memory[starts]
    seen = np.empty_like(memory)
    if isinstance(update, np.ufunc) and len(starts) < counts.max():
        for place, (start, count) in enumerate(zip(starts, counts, strict=True)):
            history = update.accumulate(np.append(current[place], data[start : start + count, 0]), dtype=memory.dtype)
            seen[start : start + count] = history[:-1]
            current[place] = history[-1]
    else:
        for turn in range(counts.max()):
            busy = np.flatnonzero(counts > turn)
            requests = starts[busy] + turn
            seen[requests] = current[busy]
            current[busy] = update(current[busy], *data[requests].T)
    return seen, current.repeat(counts)


def _apply(waves: Waves, memory: Memory, access: Access, update: Function, type: Type, data: Value) -> Value:
    if (misaligned := access.addresses % access.size != 0).any():
        raise access.fault(int(misaligned.argmax()), "misaligned", f"an atomic needs {access.size}-byte alignment")
    old = memory.load(access)
    for value in (old, data):
        if value.poison is not None and value.poison.any():
            detail = f"the atomic depends on never-written {value.origin}"
            raise access.fault(first_true(value.poison)[0], "uninitialized", detail)
    places = access.addresses
    if memory is not waves.memory:
        places = places + (access.waves // waves.per_group << 32)
    order = np.lexsort((waves.random.permutation(waves.count)[access.waves], places))
    typed = np.ascontiguousarray(data.bits).view(type.dtype)
    seen, final = np.empty((2, len(order), 1), type.dtype)
    seen[order, 0], final[order, 0] = _take_turns(
        update, places[order], old.bits.view(type.dtype)[order, 0], typed[order]
    )
    # Updates that cancel out are a change too: another order would show the lanes other values.
    memory.changed = memory.changed or not np.array_equal(seen.view(np.uint8), old.bits)
    memory.store(access, Value(final.view(np.uint8)))
    return Value(seen.view(np.uint8))


def _meaning(match: re.Match[str]) -> tuple[Function | None, Type]:
    name = match["name"]
    if match["halves"]:
        return partial(_add_halves, FORMATS[match["halves"]].dtype) if name == "pk_add" else None, TYPES["u32"]
    letter = "u"
    if name[0] in _TYPE_PREFIXES and name[1:] in ("min", "max"):
        letter, name = _TYPE_PREFIXES[name[0]], name[1:]
    type = TYPES[match["type"] or f"{letter}{64 if match['wide'] else 32}"]
    return (_UPDATES | _FLOAT_UPDATES if type.is_float else _UPDATES).get(name), type


def decode(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step | None:
    match = _MNEMONIC.fullmatch(instruction.mnemonic)
    if not match:
        return None
    update, type = _meaning(match)
    if update is None:
        return None
    space = match["space"] or "ds"
    words = type.width // 32
    values = 2 if match["name"].startswith("cmp") else 1
    returns = bool(match["returns"])
    if space != "ds":
        returns = any(word in ("glc", "sc0") or word.endswith("_RETURN") for word in modifiers.words)
        addressing.take_cache_policy(modifiers, False, context)
    make_router, address_count = addressing.SPACES[space]
    data_count = values if space == "ds" else 1
    texts = list(operands_of(instruction, address_count + data_count + (returns and space not in _RETURNS_IN_PLACE)))
    result = operands.register(texts.pop(0), words) if returns and space not in _RETURNS_IN_PLACE else None
    data_at = 0 if space in _RETURNS_IN_PLACE else 1
    sources = [operands.register(texts.pop(data_at), words * values // data_count) for _ in range(data_count)]
    if returns and space in _RETURNS_IN_PLACE:
        result = operands.Register(sources[0].vector, sources[0].first, words)
    route = make_router(texts, 4 * words, modifiers, context)

    def run(waves: Waves) -> None:
        data = transfers.read_bytes(waves, sources)
        parts = []
        for piece in route(waves):
            access, chosen = piece.access(waves, atomic=True)
            if len(access.addresses) and piece.size == 4 * words:
                own = transfers.cut(data, chosen, 0, 4 * words * values)
                parts.append((chosen, 0, _apply(waves, piece.memory, access, update, type, own)))
        if result:
            transfers.write_bytes(waves, result, transfers.assemble(waves, 4 * words, parts, result.vector))

    return run
