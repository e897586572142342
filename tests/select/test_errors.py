"""Bad input gets one line that names its cause."""

import re
from pathlib import Path

import numpy as np
import pytest

import wavesmith as ws
from wavesmith.ops.kernel_list import read_entry

X = np.arange(8, dtype=np.float32)
ROOM = np.zeros(16, np.float32)


def _scheduled(**numbers):
    return lambda: ws.select(X, "x > 0", device="sim:gfx942", schedule=numbers)


def _entry(**table):
    return lambda: read_entry("k", table, Path())


CASES = {
    "needs a predicate": lambda: ws.select(X),
    "not both": lambda: ws.select(X, "x > 0", flags=X),
    "pass a mask as flags=": lambda: ws.select(X, X > 0),
    "missing v; its data is named x": lambda: ws.select(X, "v > 0"),
    "no input or option 'limt'; did you mean limit": lambda: ws.select(X, "x > limit", limt=1),
    "'count' is an option of the call": lambda: ws.select(X, "x > count"),
    "got 'x' twice": lambda: ws.select(X, "x > 0", x=X),
    "a predicate has one result": lambda: ws.select(X, "x > 0, x < 3"),
    "is not allowed": lambda: ws.select(X, "x.__class__"),
    "x must be an array, not int": lambda: ws.cumsum(3),
    "x0 must be an array": lambda: ws.select([1, 2], "x0 > 0"),
    "at least one column": lambda: ws.select((), "x > 0"),
    "flags has shape (7,), but x has shape (8,)": lambda: ws.select(X, flags=X[1:]),
    "flags has shape (2,), but x has shape (2, 2)": lambda: ws.select(X[:4].reshape(2, 2), flags=X[:2]),
    "the limit is 15": lambda: ws.select((X,) * 8, "x0 > 0"),
    "one predicate or two, but got 3": lambda: ws.partition(X, "x > 0", "x > 1", "x > 2"),
    "unknown layout 'joint'": lambda: ws.partition(X, "x > 0", layout="joint"),
    "a partition in two": lambda: ws.partition(X, "x > 0", "x > 1", layout="joined"),
    "has 2 results, but out= holds 1": lambda: ws.partition(X, "x > 0", out=ROOM),
    "out[0] and out[1] share memory": lambda: ws.partition(X, "x > 0", out=(ROOM[:8], ROOM[4:])),
    "an array of f32 for out, but got an array of f64": lambda: ws.select(X, "x > 0", out=np.zeros(8)),
    "take arrays, not scalars": lambda: ws.select(X, "x > 0", out=3),
    "shape (any,) for out, but got (4, 4)": lambda: ws.select(X, "x > 0", out=ROOM.reshape(4, 4)),
    "shape (8,) for out, but got (16,)": lambda: ws.cumsum(X, out=ROOM),
    "out is read-only": lambda: ws.select(X, "x > 0", out=np.frombuffer(bytes(32), np.float32)),
    "an array of i64 for count": lambda: ws.select(X, "x > 0", out=ROOM, count=np.zeros((), np.int32)),
    "one element for count, but got shape (3,)": lambda: ws.select(X, "x > 0", out=ROOM, count=np.zeros(3, np.int64)),
    "cumsum has no count": lambda: ws.cumsum(X, count=np.zeros((), np.int64)),
    "cannot add in bool": lambda: ws.cumsum(X, dtype=bool),
    "stream= is for arrays on a GPU": lambda: ws.select(X, "x > 0", stream=5),
    "negative shift": lambda: ws.select(X, "x > 1 << t", t=-1),
    "did you mean ticket": _scheduled(tile_order="tickets"),
    "prefetch is for the cuda target": _scheduled(prefetch=True),
    "wave of 64": _scheduled(threads=96),
    "bytes of LDS": _scheduled(items_per_thread=128),
    "vector_bytes = 12 must be one of": _scheduled(vector_bytes=12),
    "back_off = -1 must be from 0": _scheduled(back_off=-1),
    "'y' has no type": _entry(op="select", where="y > 0", types={"x": "f32"}),
    "'x' is a column": _entry(op="select", where="x > 0", scalars={"x": "int"}),
    "cumsum takes no predicate": _entry(op="cumsum", where="x > 0", dtype="f32"),
    "columns must be different names": _entry(op="select", columns=["a", "a"], dtype="f32"),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input(message):
    with pytest.raises(ws.WavesmithError, match=re.escape(message)) as caught:
        CASES[message]()
    assert "\n" not in str(caught.value)
