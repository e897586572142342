"""Build users' own MLIR files, and check them against stock IREE on the CPU."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from wavesmith.bundle.manifest import PAYLOAD, Bundle, Kernel, Parameter
from wavesmith.compiler import iree
from wavesmith.compiler.module import BYTECODE_MAGIC, Source
from wavesmith.compiler.program import compile_program
from wavesmith.dtypes import DTYPES, Kind
from wavesmith.errors import SpecError
from wavesmith.families import CannotVerify, Mismatch, Recipe
from wavesmith.families.samples import random_array
from wavesmith.files import read_text
from wavesmith.runtime.program import Program, is_storage
from wavesmith.schedules import Overrides
from wavesmith.targets import TARGETS

OPS = ("program",)
KEYS = ("file",)


def recipe(name: str, op: str, entry: Mapping[str, Any], folder: Path) -> Recipe:
    if not isinstance(entry.get("file"), str):
        raise SpecError("file must be the path of an MLIR file")
    path = folder / entry["file"]
    data = path.read_bytes()
    source = Source(str(path), data if data.startswith(BYTECODE_MAGIC) else read_text(path).encode())
    return Recipe(partial(compile_program, name, source))


@lru_cache(maxsize=1)
def _stock(payload: bytes) -> Bundle:
    return compile_program(
        "stock", Source("the stored payload", payload), TARGETS["cpu"], Overrides(), iree.Options(), False
    )


def verify(bundle: Bundle, kernel: Kernel, call: Callable[..., Any], random: np.random.Generator) -> Iterator[str]:
    payload = bundle.files.get(kernel.variants[0].module + PAYLOAD)
    if payload is None or not iree.find_compiler():
        raise CannotVerify("a program is compared with stock IREE, which needs its source and the compiler")
    stock = _stock(payload)
    reference = Program(stock, next(each for each in stock.manifest.kernels if each.definition == kernel.definition))
    parameters = [parameter for parameter in kernel.inputs if not is_storage(parameter)]
    dynamic = sorted({size for parameter in parameters for size in parameter.shape or () if isinstance(size, str)})
    # With one dynamic size there is room to go past a whole block.
    for smallest in (1, 37, 4099 if len(dynamic) == 1 else 65) if dynamic else (0,):
        sizes = {name: smallest + 2 * number for number, name in enumerate(dynamic)}
        yield ", ".join(f"{name} = {size}" for name, size in sizes.items()) or "its fixed shapes"
        inputs = [_random_input(random, parameter, sizes) for parameter in parameters]
        expected = reference(*[each.copy() if isinstance(each, np.ndarray) else each for each in inputs])
        results = call(*inputs)
        pairs = zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
        for parameter, (result, wanted) in zip(kernel.outputs, pairs, strict=True):
            _compare(parameter, np.asarray(result), np.asarray(wanted))


def _random_input(random: np.random.Generator, parameter: Parameter, sizes: Mapping[str, int]) -> Any:
    dtype = DTYPES[parameter.dtype]
    if parameter.is_scalar:
        return {Kind.FLOAT: 1.5, Kind.INT: 1, Kind.BOOL: True}[dtype.kind]
    shape = tuple(size if isinstance(size, int) else sizes[size] for size in parameter.shape or ())
    # An integer may be an index or a divisor, so keep it small and positive.
    return (
        random.integers(1, 3, shape).astype(dtype.numpy)
        if dtype.kind == Kind.INT
        else random_array(random, dtype, shape)
    )


def _compare(parameter: Parameter, result: Any, wanted: Any) -> None:
    dtype = DTYPES[parameter.dtype]
    agrees = result.shape == wanted.shape
    if agrees and dtype.kind == Kind.FLOAT:
        result, wanted = result.astype(np.float64), wanted.astype(np.float64)
        # Sums may be taken in another order, so errors go by the size of the whole result.
        tolerance = max(4 * float(ml_dtypes.finfo(dtype.numpy).eps), 1e-5)
        scale = np.abs(wanted[np.isfinite(wanted)]).mean() if np.isfinite(wanted).any() else 0
        agrees = np.allclose(result, wanted, tolerance, tolerance * scale, equal_nan=True)
    elif agrees:
        agrees = np.array_equal(result, wanted)
    if not agrees:
        raise Mismatch(f"{parameter.name} differs from what stock IREE gives on the CPU")
