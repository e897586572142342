"""Which attention: its types, its head sizes, and the options that it is compiled with."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct, structs

from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.codegen.expression.nodes import Node, Weight, converted
from wavesmith.codegen.expression.promotion import assign_types
from wavesmith.codegen.expression.syntax import parse
from wavesmith.dtypes import BOOL, F32, I32, I64, DType, find_dtype
from wavesmith.errors import SpecError, suggest
from wavesmith.ops.inputs import read_definition
from wavesmith.ops.quantize.spec import VALUE_TYPES

PLAIN, PAGED = "attention", "paged_attention"
POSITIONS = ("batch", "head", "q_idx", "kv_idx", "q_len", "kv_len")
SIZE_STEP, LARGEST_SIZE, LONGEST = 8, 256, 2**28
_MOST_TOKENS = 2**23  # along an array, so that a head has fewer than 2**31 elements
_MASK_AXES = ("batches", "heads", "queries", "keys")


class Definition(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    """An entry of kernels.toml. An optional array is given by its type."""

    dtype: str
    size: int
    v_size: int = 0  # if it is not `size`
    causal: bool = False
    window: bool = False
    softcap: float | None = None
    score: str | None = None
    lse: bool = False
    mask: str = ""
    mask_rank: int = 4
    sinks: str = ""
    lengths: str = ""
    ends: str = ""
    page_size: int = 0
    table: str = ""
    cache: str = ""


def takes_size(size: int) -> bool:
    return 0 < size <= LARGEST_SIZE and size % SIZE_STEP == 0


def check_size(name: str, size: int) -> None:
    if not takes_size(size):
        raise SpecError(
            f"the head size of {name} is {size}, and must be a multiple of {SIZE_STEP} up to {LARGEST_SIZE}"
        )


def _type(name: str, given: str, allowed: tuple[DType, ...]) -> str:
    if given and find_dtype(given) not in allowed:
        raise SpecError(f"{name} must be {' or '.join(each.name for each in allowed)}, not {given}")
    return given and find_dtype(given).name


@dataclass(frozen=True)
class Spec:
    given: Definition

    @staticmethod
    def of(op: str, given: Definition) -> "Spec":
        """Entries that mean the same give equal specs."""
        if op == PAGED:
            if not 0 < given.page_size <= LONGEST:
                raise SpecError(f"page_size must be from 1 to {LONGEST}, not {given.page_size}")
            given = structs.replace(given, table=given.table or "i32", lengths=given.lengths or "i32")
        elif given.page_size or given.table or given.cache:
            raise SpecError(f"page_size, table and cache are for {PAGED}, not for {op}")
        elif given.ends and given.lengths:
            raise SpecError("packed sequences take their lengths from key_ends, so they take no lengths")
        check_size("q and k", given.size)
        check_size("v", given.v_size or given.size)
        if given.softcap is not None and not 2.0**-100 < given.softcap < 2.0**100:
            raise SpecError(f"softcap must be a finite number above 0, not {given.softcap}")
        if not 1 <= given.mask_rank <= len(_MASK_AXES):
            raise SpecError(f"a mask has 1 to 4 axes, not {given.mask_rank}")
        dtype, cache = _type("q", find_dtype(given.dtype).name, tuple(VALUE_TYPES)), given.cache or given.dtype
        if find_dtype(cache).name != dtype and (dtype == F32.name or not find_dtype(cache).is_fp8):
            raise SpecError(f"the cache is {cache}; it must have q's type, {dtype}, or be fp8 if that has 16 bits")
        types = {name: _type(name, getattr(given, name), (I32, I64)) for name in ("lengths", "ends", "table")}
        types |= {"mask": _type("mask", given.mask, (BOOL, *VALUE_TYPES))}
        types |= {"sinks": _type("sinks", given.sinks, tuple(VALUE_TYPES)), "dtype": dtype}
        types |= {"cache": find_dtype(cache).name * find_dtype(cache).is_fp8}
        spec = Spec(structs.replace(given, **types, v_size=given.v_size * (given.v_size != given.size)))
        spec.score  # noqa: B018
        return spec

    @staticmethod
    def from_entry(op: str, entry: Mapping[str, Any]) -> "Spec":
        return Spec.of(op, read_definition({key: each for key, each in entry.items() if key != "op"}, Definition))

    def __str__(self) -> str:
        return f"{self.op} ({self.dtype}, size {self.size})"

    @property
    def op(self) -> str:
        return PAGED if self.given.page_size else PLAIN

    @property
    def dtype(self) -> DType:
        return find_dtype(self.given.dtype)

    @property
    def cache(self) -> DType:
        """The type of k and v."""
        return find_dtype(self.given.cache or self.given.dtype)

    @property
    def size(self) -> int:
        return self.given.size

    @property
    def v_size(self) -> int:
        return self.given.v_size or self.given.size

    @cached_property
    def score(self) -> Node | None:
        if self.given.score is None:
            return None
        expression, types = parse(self.given.score), {"score": F32} | dict.fromkeys(POSITIONS, I32)
        for name in (name for name in expression.names if name not in types):
            raise SpecError(f"a score knows no {name!r}; {suggest(name, types)}")
        if len(expression.results) != 1:
            raise SpecError("a score has one result")
        return converted(assign_types(expression, {name: (each, Weight.ARRAY) for name, each in types.items()})[0], F32)

    def _inputs(self) -> Iterator[Parameter]:
        given, sequences = self.given, "sequences" if self.given.ends else "batches"
        first, third = ("pages", given.page_size) if given.page_size else ("batches", "keys")
        yield Parameter("q", given.dtype, shape=("batches", "heads", "queries", self.size))
        for name, size in (("k", self.size), ("v", self.v_size)):
            yield Parameter(name, self.cache.name, shape=(first, "kv_heads", third, size))
        optional = {
            "table": (given.table, (sequences, "table_width")),
            "lengths": (given.lengths, (sequences,)),
            "query_ends": (given.ends, (sequences,)),
            "key_ends": (given.ends * (not given.page_size), (sequences,)),
            "mask": (given.mask, tuple(f"mask_{axis}" for axis in _MASK_AXES[-given.mask_rank :])),
            "sinks": (given.sinks, ("heads",)),
        }
        yield from (Parameter(name, dtype, shape=shape, uses=()) for name, (dtype, shape) in optional.items() if dtype)
        yield from [Parameter("window", "i64", is_scalar=True, is_size=True)] * given.window
        yield from (Parameter(name, "f64", is_scalar=True) for name in ("scale", *["v_scale"] * self.cache.is_fp8))

    @cached_property
    def names(self) -> list[str]:
        return [each.name for each in self._inputs()]

    @cached_property
    def sizes(self) -> dict[str, Formula]:
        """`keys` is the most that a sequence can have."""
        sizes: dict[str, Formula] = {"sequences": 1, "window": LONGEST}
        for position, each in enumerate(self._inputs()):
            axes = enumerate(each.shape or ())
            sizes |= {name: ["size", position, axis] for axis, name in axes if isinstance(name, str)}
            sizes |= {each.name: formula("min(argument(at), most)", at=position, most=LONGEST)} if each.is_size else {}
        if self.given.page_size:
            sizes["keys"] = formula("table_width * size * (pages > 0)", **sizes, size=self.given.page_size)
        return sizes | {"group": formula("heads // kv_heads", **sizes)}

    @cached_property
    def signature(self) -> Kernel:
        given, sizes = self.given, self.sizes
        requires = ["kv_heads > 0 and heads % kv_heads == 0", "keys <= most", "queries * group <= most"]
        requires += [f"batches * heads * (queries + sequences) < {2**31 - 2**20}", "window > 0"]
        requires += [f"queries < {_MOST_TOKENS}", *[f"keys < {_MOST_TOKENS}"] * (not given.page_size)]
        requires += ["batches == 1 and sequences > 0"] * bool(given.ends)
        requires += [f"mask_{each} == 1 or mask_{each} == {each}" for each in _MASK_AXES if f"mask_{each}" in sizes]
        rows = "batches", "heads", "queries"
        outputs = [Parameter("out", given.dtype, shape=(*rows, self.v_size)), Parameter("lse", "f32", shape=rows)]
        tests = [formula(each, **sizes, most=LONGEST) for each in requires]
        return Kernel(
            "",
            PLAIN,
            {"op": self.op, **msgspec.to_builtins(given)},
            tuple(self._inputs()),
            tuple(outputs[: 1 + given.lse]),
            requires=tuple(each for each in tests if each != 1),
        )


def usual_scale(size: int) -> float:
    return 1 / math.sqrt(size)
