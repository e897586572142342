"""Which product: its factors' types, its epilogue, and the sizes and layouts that it is compiled for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec

from wavesmith.bundle.conventions.matrix import ANY_LAYOUT, LAYOUTS, MAX_SIZE, Facts
from wavesmith.bundle.formula import formula
from wavesmith.bundle.manifest import Kernel, Parameter, Spread
from wavesmith.codegen.expression.nodes import Node, Weight
from wavesmith.codegen.expression.promotion import assign_types
from wavesmith.codegen.expression.scalars import Scalars
from wavesmith.codegen.expression.syntax import Expression, Term, parse
from wavesmith.codegen.tiles.product import MX_BLOCK, Factor, Product, values_per_element
from wavesmith.dtypes import BF16, F64, U8, DType, Kind, find_dtype
from wavesmith.errors import ArgumentError, SpecError, suggest
from wavesmith.ops.inputs import MAX_WORDS, SCALAR_KINDS, SCALAR_TYPES, ScalarKind, read_definition
from wavesmith.runtime.arrays import kind_of
from wavesmith.runtime.binding import Given
from wavesmith.runtime.folds.matrix import Frame
from wavesmith.runtime.views import View

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
MX_FORMATS = ("mxfp8", "mxfp4")
PRODUCT = "product"
FACTOR_NAMES = {"matmul": ("a", "b"), "linear": ("x", "w")}
SCALE_NAMES = ("scale_a", "scale_b")


@dataclass(frozen=True)
class Operand:
    """Something that an epilogue names."""

    name: str
    dtype: DType
    spread: Spread | None = None  # None is a Python scalar

    @staticmethod
    def given(name: str, given: Given, frame: Frame, sums_are_floats: bool) -> "Operand":
        if not isinstance(given, View):
            is_factor = sums_are_floats and name in ("alpha", "beta", *SCALE_NAMES)  # so that 2 and 2.5 share a kernel
            return Operand(name, F64 if is_factor else SCALAR_TYPES[kind_of(given).__name__])
        if name in SCALE_NAMES and frame.over_result(name, given)[-1 if name == "scale_a" else -2]:
            wanted = f"{(frame.m, 1)}, one for each row" if name == "scale_a" else f"{(frame.n,)}, one for each column"
            raise ArgumentError(f"{name} has shape {given.shape}; it must be one number, or {wanted}")
        return Operand(name, given.dtype, frame.spread(name, given))


@dataclass(frozen=True)
class EpilogueSpec:
    """What becomes of a sum: scales, alpha, beta and C, bias, the activation, and last the user's expression."""

    operands: tuple[Operand, ...] = ()
    activation: str = ""
    text: str = ""

    def __post_init__(self) -> None:
        if self.activation and self.activation not in ACTIVATIONS:
            raise SpecError(f"unknown activation {self.activation!r}; {suggest(self.activation, ACTIVATIONS)}")
        given = [each.name for each in self.operands]
        for name in {*self.expression.names} - {*given, PRODUCT}:
            raise SpecError(f"the epilogue names {name!r}, which is not among its operands")
        for name in {*given} - {*self.expression.names} | {*given} & {PRODUCT}:
            raise SpecError(f"{name!r} is given as an operand, but the epilogue has no operand of that name")

    @cached_property
    def expression(self) -> Expression:
        """A name that the user's expression has is the user's to place."""
        own = parse(self.text or PRODUCT)
        if len(own.results) != 1 or PRODUCT not in own.names:
            raise SpecError(f"an epilogue is one expression that uses {PRODUCT!r}, not {own.text!r}")
        has = {each.name for each in self.operands} - {*own.names}
        text = " * ".join([PRODUCT, *(name for name in (*SCALE_NAMES, "alpha") if name in has)])
        if "c" in has:  # as in BLAS, a beta of 0 hides whatever C holds
            text += " + where(beta == 0, 0, beta * c)" if "beta" in has else " + c"
        text += " + bias" * ("bias" in has)
        usual = parse(f"{self.activation}({text})")

        def substitute(term: Term) -> Term:
            is_product = term.op == "name" and term.value == PRODUCT
            return usual.results[0] if is_product else replace(term, args=tuple(map(substitute, term.args)))

        return Expression(own.text, (substitute(own.results[0]),), tuple(dict.fromkeys(usual.names + own.names)))

    @property
    def arrays(self) -> tuple[Operand, ...]:
        return tuple(each for each in self.operands if each.spread)

    @property
    def scalars(self) -> tuple[Operand, ...]:
        return tuple(each for each in self.operands if not each.spread)

    def keys(self) -> dict[str, Any]:
        """Those of an entry."""
        return {
            "activation": self.activation,
            "epilogue": self.text,
            "scalars": {each.name: SCALAR_KINDS[each.dtype] for each in self.scalars},
            "broadcast": {each.name: each.spread for each in self.arrays},
        }

    def kernel(
        self, family: str, definition: dict[str, Any], first: Sequence[Parameter], out: DType, requires: Any
    ) -> Kernel:
        """The signature of a product whose `first` inputs are its own. Its result may replace a whole matrix."""
        operands = [
            Parameter(each.name, each.dtype.name, not each.spread, role=each.spread or "") for each in self.operands
        ]
        result = Parameter("out", out.name, role="matrix", reads=tuple(p.name for p in operands if p.role == "matrix"))
        return Kernel("", family, definition, (*first, *operands), (result,), requires=tuple(requires), fold="matrix")

    def passed(self, tree: Node) -> Scalars:
        return Scalars.of([tree], {each.name: each.dtype for each in self.scalars})

    def tree(self, sums: DType, usual: DType, out: DType | None) -> Node:
        """With no `out`, a float result takes the type `usual`."""
        # Sums that end as 16-bit floats are typed so, which allows the quick activations. They still round once.
        wanted = out or usual
        types = {PRODUCT: (wanted if wanted.size == 2 and wanted.compute is sums else sums, Weight.ARRAY)}
        types |= {each.name: (each.dtype, Weight.ARRAY if each.spread else Weight.SCALAR) for each in self.operands}
        (node,) = assign_types(self.expression, types, unrounded=PRODUCT)
        dtype = out or (usual if usual.kind == node.dtype.kind == Kind.FLOAT else node.dtype)
        if dtype.kind < node.dtype.kind:
            raise SpecError(f"the result is {node.dtype}, and {dtype} would lose it; cast it in the epilogue")
        return node if dtype is node.dtype else Node("cast", dtype, node.weight, (node,))


@dataclass(frozen=True)
class Spec:
    op: str
    a: DType
    b: DType
    epilogue: EpilogueSpec = EpilogueSpec()
    out: DType | None = None
    mx: str = ""
    layouts: tuple[str, ...] = ()
    m: int = 0
    n: int = 0
    k: int = 0  # in values, of which MXFP4 stores two in an element

    def __post_init__(self) -> None:
        if self.mx and self.mx not in MX_FORMATS:
            raise SpecError(f"unknown format {self.mx!r}; {suggest(self.mx, MX_FORMATS)}")
        self._check_types()
        for layout in {*self.layouts} - {*LAYOUTS}:
            raise SpecError(f"unknown layout {layout!r}; {suggest(layout, LAYOUTS)}")
        for name, size in (("m", self.m), ("n", self.n), ("k", self.k)):
            if not 0 <= size <= MAX_SIZE:
                raise SpecError(f"{name} is {size}; sizes are from 1 to {MAX_SIZE}")
        if bool(self.n) != bool(self.k) or (self.m and not self.n):
            raise SpecError("fix n and k together, and m only with them")
        if self.mx and self.k % MX_BLOCK:
            raise SpecError(f"{self.mx} has a scale for each {MX_BLOCK} values of K, so k cannot be {self.k}")
        for name in {each.name for each in self.epilogue.operands} & {each.name for each in self.factors}:
            raise SpecError(f"{name!r} names a factor of {self.op}, so an epilogue's operand needs another name")
        strides = [Facts(ANY_LAYOUT).strides(role).count(None) for role in self.roles]
        if (count := 4 + 2 * (len(strides) + sum(strides) + len(self.passed))) > MAX_WORDS:
            raise SpecError(f"the epilogue has too many operands: the kernel needs {count} constants, of {MAX_WORDS}")

    def _check_types(self) -> None:
        if self.mx == "mxfp4":
            is_legal, wanted = self.a is self.b is U8, "u8 arrays with two values in a byte"
        elif self.mx:
            is_legal, wanted = {self.a.name, self.b.name} <= {"f8e4m3fn", "f8e5m2"}, "f8e4m3fn or f8e5m2"
        else:
            is_legal = (self.a is self.b and self.a.name in ("f16", "bf16", "f32", "i8")) or (
                self.a.is_fp8 and self.b.is_fp8
            )
            wanted = "both f16, bf16, f32 or i8, or both 8-bit floats"
        if not is_legal:
            raise SpecError(f"the factors are {self.a} and {self.b}; {self.mx or 'a product'} needs {wanted}")

    @property
    def type_name(self) -> str:
        """As a schedule's `types` spells it."""
        return self.mx or ("fp8" if self.a.is_fp8 else self.a.name)

    @property
    def stored_k(self) -> int:
        return self.k // values_per_element(self.mx)

    def product(self, facts: Facts) -> Product:
        a = Factor(self.a, facts.along_k("a"), facts.m or 1, facts.is_unaligned)
        b = Factor(self.b, facts.along_k("b"), facts.n or 1, facts.is_unaligned)
        k_multiple = facts.k or (facts.tile_k if facts.dense_scales else MX_BLOCK // 2 if self.mx else 1)
        return Product(a, b, k_multiple, facts.layout != ANY_LAYOUT, self.mx, facts.dense_scales)

    @cached_property
    def result(self) -> Node:
        sums = self.product(Facts(ANY_LAYOUT)).sums
        usual = BF16 if self.mx or self.a.is_fp8 else self.a if self.a.kind == Kind.FLOAT else sums
        return self.epilogue.tree(sums, usual, self.out)

    @cached_property
    def passed(self) -> Scalars:
        return self.epilogue.passed(self.result)

    @property
    def factors(self) -> tuple[Parameter, ...]:
        """And their MX scales."""
        dtypes = self.a, self.b, *[U8, U8] * bool(self.mx)
        roles: list[Any] = ["a", "b" if self.op == "matmul" else "w"] * 2
        names = (*FACTOR_NAMES[self.op], *SCALE_NAMES)
        return tuple(
            Parameter(name, dtype.name, role=role) for name, dtype, role in zip(names, dtypes, roles, strict=False)
        )

    @property
    def roles(self) -> list[str]:
        """Of its arrays, as `Facts.strides` takes them. The result is last."""
        return [
            "a",
            "b",
            *["scale"] * 2 * bool(self.mx),
            *(each.spread or "" for each in self.epilogue.arrays),
            "matrix",
        ]

    @cached_property
    def signature(self) -> Kernel:
        block = MX_BLOCK // values_per_element(self.mx)
        requires = [formula("size(2, -1) * block == size(0, -1)", block=block)] * bool(self.mx)
        return self.epilogue.kernel("gemm", self.definition(), self.factors, self.result.dtype, requires)

    def definition(self) -> dict[str, Any]:
        epilogue = self.epilogue
        definition = Definition(
            types={each.name: each.dtype for each in self.factors[:2]}
            | {each.name: each.dtype.name for each in epilogue.arrays},
            out_dtype=self.result.dtype.name,
            format=self.mx,
            layouts=list(self.layouts),
            m=self.m,
            n=self.n,
            k=self.k,
            **epilogue.keys(),
        )
        return {"op": self.op, **msgspec.to_builtins(definition)}


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """A matmul or linear entry of kernels.toml."""

    dtype: str = ""  # of every array that `types` leaves out
    types: dict[str, str] = {}
    out_dtype: str = ""
    format: str = ""
    layouts: list[str] = []
    m: int = 0
    n: int = 0
    k: int = 0
    bias: bool = False
    activation: str = ""
    epilogue: str = ""
    scalars: dict[str, ScalarKind] = {}
    broadcast: dict[str, Spread] = {}


def operand_order(name: str) -> tuple[bool, str]:
    """Bias first, as a linear layer takes it, and the rest by name."""
    return name != "bias", name


def epilogue_from(definition: Any, own_names: tuple[str, ...], dtype: str) -> EpilogueSpec:
    """From an entry's keys. `own_names` are the arrays that are not the epilogue's, and `dtype` the usual type."""
    named = [*["bias"] * definition.bias, *definition.types, *definition.scalars, *definition.broadcast]
    named += parse(definition.epilogue).names if definition.epilogue else ()

    def describe(name: str) -> Operand:
        if name in definition.scalars:
            if name in definition.types or name in definition.broadcast:
                raise SpecError(f"{name!r} is given both as a scalar and as an array")
            return Operand(name, SCALAR_TYPES[definition.scalars[name]])
        spread = definition.broadcast.get(name, "row" if name == "bias" else "matrix")
        return Operand(name, find_dtype(definition.types.get(name, "f32" if name in SCALE_NAMES else dtype)), spread)

    operands = [describe(name) for name in sorted({*named} - {*own_names, PRODUCT}, key=operand_order)]
    return EpilogueSpec(tuple(operands), definition.activation, definition.epilogue)


def spec_from(op: str, entry: Mapping[str, Any]) -> Spec:
    definition = read_definition(entry, Definition)
    mx, names = definition.format, FACTOR_NAMES[op]
    dtype = definition.dtype or {"mxfp4": "u8", "mxfp8": "f8e4m3fn"}.get(mx, "")
    for name in names:
        if not definition.types.get(name, dtype):
            raise SpecError(f"{name!r} has no type; give a dtype")
    a, b = (find_dtype(definition.types.get(name, dtype)) for name in names)
    usual = definition.out_dtype or ("bf16" if mx or a.is_fp8 else "i32" if a.kind == Kind.INT else a.name)
    return Spec(
        op,
        a,
        b,
        epilogue_from(definition, names + SCALE_NAMES * bool(mx), usual),
        find_dtype(definition.out_dtype) if definition.out_dtype else None,
        mx,
        tuple(dict.fromkeys(definition.layouts or ["nt" if op == "linear" or mx else "nn"])),
        definition.m,
        definition.n,
        definition.k,
    )


class Request(NamedTuple):
    """What a call asks for, apart from its arrays. `names` are the factors', any MX scales', and then the operands'."""

    op: str
    names: tuple[str, ...]
    activation: str = ""
    epilogue: str = ""
    dtype: DType | None = None
    mx: str = ""

    def result_type(self, out: tuple[DType, ...]) -> DType | None:
        if out and self.dtype and out[0] is not self.dtype:
            raise ArgumentError(f"dtype= is {self.dtype}, but out= is an array of {out[0]}")
        return out[0] if out else self.dtype

    def epilogue_of(self, given: Sequence[Given], start: int, frame: Frame, sums_are_floats: bool) -> EpilogueSpec:
        pairs = zip(self.names[start:], given[start:], strict=True)
        operands = tuple(Operand.given(name, each, frame, sums_are_floats) for name, each in pairs)
        return EpilogueSpec(operands, self.activation, self.epilogue)

    def spec(self, given: Sequence[Given], out: tuple[DType, ...]) -> Spec:
        factors = dict[str, View]()
        for name, each in zip(self.names[: 4 if self.mx else 2], given, strict=False):
            if not isinstance(each, View):
                raise ArgumentError(f"{name} must be an array, not a Python {type(each).__name__}")
            if name in SCALE_NAMES and each.dtype is not U8:
                raise ArgumentError(f"{name} holds E8M0 scales, so it must be viewed as u8, not {each.dtype}")
            factors[name] = each
        frame, (a, b, *_) = (
            Frame(factors, "b" if self.op == "matmul" else "w"),
            (each.dtype for each in factors.values()),
        )
        epilogue = self.epilogue_of(given, len(factors), frame, a.kind == Kind.FLOAT or bool(self.mx))
        return _remembered(Spec(self.op, a, b, epilogue, self.result_type(out), self.mx))


@lru_cache(1024)
def _remembered(spec: Spec) -> Spec:
    """The first that was equal to it, which has worked its expression out."""
    return spec
