"""Which layer of experts: its weights, its types, and how it gates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.dtypes import I32, I64, DType, find_dtype
from wavesmith.errors import SpecError, suggest
from wavesmith.ops.gemm.spec import ACTIVATIONS
from wavesmith.ops.inputs import read_definition
from wavesmith.ops.quantize.spec import VALUE_TYPES
from wavesmith.ops.quantized_linear.spec import ANY_K, k_multiple_of
from wavesmith.ops.weights.reader import OCTET
from wavesmith.ops.weights.schemes import Scheme, scheme_of

FAMILY_NAME, GROUPED, MOE = "experts", "grouped_linear", "moe"
_MAX_ROWS, _MAX_EXPERTS, _MAX_WEIGHTS = 2**26, 2**16, 2**31 - 2**22
_MOE_KEYS = ("down", "activation", "interleaved", "limit", "alpha", "shift")


class Gate(NamedTuple):
    """activation(min(gate, limit)) * (clamp(up, -limit, limit) + shift). `alpha` steepens SiLU's sigmoid."""

    activation: str = "silu"
    interleaved: bool = False  # gate and up rows take turns, where usually all the gate's come first
    limit: float | None = None
    alpha: float = 1.0
    shift: float = 0.0

    def check(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise SpecError(f"unknown activation {self.activation!r:.40}; {suggest(str(self.activation), ACTIVATIONS)}")
        for name, low in (("limit", 0.0), ("alpha", 0.0), ("shift", -math.inf)):
            number = getattr(self, name)
            if not (isinstance(number, int | float) and low < number < math.inf) and (name, number) != ("limit", None):
                raise SpecError(f"{name} must be a finite number{' above 0' * (not low)}, not {number!r:.40}")
        if self.alpha != 1 and self.activation != "silu":
            raise SpecError(f"alpha is for silu, not for {self.activation}")


class Definition(Scheme, frozen=True, omit_defaults=True, kw_only=True):
    """A grouped_linear or moe entry of kernels.toml. With no format, the weights are plain."""

    dtype: str
    types: dict[str, str] = {}
    k: int = 64  # the sizes to tile for: K, or the hidden size and the intermediate one
    intermediate: int = 64
    transposed: bool = False
    biases: list[str] = []
    down: Scheme | None = None  # if it is not quantized as gate_up is
    activation: str = "silu"
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    shift: float = 0.0


class Stack(NamedTuple):
    """The weights of one product, [experts, N, K]."""

    name: str
    scheme: Scheme | None
    k_multiple: int
    bias: DType | None

    @staticmethod
    def of(name: str, scheme: Scheme | None, k: int, bias: DType | None) -> "Stack":
        multiple = k_multiple_of(k)
        is_in_octets = multiple == ANY_K and not scheme and k % OCTET == 0
        return Stack(
            name,
            scheme and msgspec.structs.replace(scheme, quantizes_x=False),
            OCTET if is_in_octets else multiple,
            bias,
        )

    @property
    def prefix(self) -> str:
        """Of its other arrays' names."""
        return "" if self.name == "w" else f"{self.name}_"

    @property
    def array_names(self) -> list[str]:
        return [self.prefix + part for part in self.scheme.parts()] if self.scheme else [self.name]


@dataclass(frozen=True)
class Spec:
    x: DType
    stacks: tuple[Stack, ...]
    routing: DType  # of the offsets or the ids
    is_transposed: bool = False  # plain weights have consecutive elements along N
    gate: Gate | None = None
    shares: DType | None = None  # of the weights that the experts' results are added up with

    def __post_init__(self) -> None:
        floats = {"x": self.x, "weights": self.shares, **{f"{each.prefix}bias": each.bias for each in self.stacks}}
        for name, dtype in floats.items():
            if dtype and dtype not in VALUE_TYPES:
                raise SpecError(f"{name} must be f32, f16 or bf16, not {dtype}")
        if self.routing not in (I32, I64):
            raise SpecError(f"{self.routing_name} must be i32 or i64, not {self.routing}")
        if self.gate:
            self.gate.check()

    @staticmethod
    def from_entry(op: str, entry: Mapping[str, Any]) -> "Spec":
        given, is_moe = read_definition(entry, Definition), op == MOE
        for key in (key for key in (*_MOE_KEYS, "intermediate") if key in entry and not is_moe):
            raise SpecError(f"{key} is for {MOE}, not for {op}")
        biases = ["gate_up_bias", "down_bias"] if is_moe else ["bias"]
        typed = [*given.biases, *(["ids", "weights"] if is_moe else ["offsets"])]
        for name, known in (*((each, biases) for each in given.biases), *((each, typed) for each in given.types)):
            if name not in known:
                raise SpecError(f"{op} has no {name!r:.40}; {suggest(name, known)}")

        def type_of(name: str, usual: str = given.dtype) -> DType:
            return find_dtype(given.types.get(name, usual))

        def stack(name: str, keys: Scheme, k: int, bias: str) -> Stack:
            is_plain = keys.keys() == Scheme().keys()
            return Stack.of(
                name, None if is_plain else scheme_of(keys), k, type_of(bias) if bias in given.biases else None
            )

        x, first = find_dtype(given.dtype), stack("gate_up" if is_moe else "w", given, given.k, biases[0])
        if not is_moe:
            return Spec(x, (first,), type_of("offsets", "i32"), given.transposed)
        down = stack("down", given if given.down is None else given.down, given.intermediate, biases[1])
        gate = Gate(given.activation, given.interleaved, given.limit, given.alpha, given.shift)
        return Spec(x, (first, down), type_of("ids", "i64"), given.transposed, gate, type_of("weights"))

    def definition(self) -> dict[str, Any]:
        first, last = self.stacks[0], self.stacks[-1]
        biases = {f"{each.prefix}bias": each.bias.name for each in self.stacks if each.bias}
        keys: dict[str, Any] = (first.scheme or Scheme()).keys() | {"k": first.k_multiple, "biases": list(biases)}
        types = {self.routing_name: self.routing.name, **biases} | (
            {"weights": self.shares.name} if self.shares else {}
        )
        if self.gate:
            down = None if last.scheme == first.scheme else last.scheme or Scheme()
            keys |= {**self.gate._asdict(), "intermediate": last.k_multiple, "down": down}
        definition = Definition(**keys, dtype=self.x.name, types=types, transposed=self.is_transposed)
        return {"op": self.op, **msgspec.to_builtins(definition)}

    def __str__(self) -> str:
        return f"{self.op} ({self.x}, {self.stacks[0].scheme or 'plain'})"

    @property
    def op(self) -> str:
        return MOE if self.gate else GROUPED

    @property
    def routing_name(self) -> str:
        return "ids" if self.gate else "offsets"

    @property
    def size_names(self) -> tuple[str, ...]:
        """Codes do not say what shape they had."""
        return ("experts", "intermediate") if self.gate else ("n",)

    @property
    def names(self) -> list[str]:
        weights = [name for each in self.stacks for name in each.array_names]
        biases = [f"{each.prefix}bias" for each in self.stacks if each.bias]
        return ["x", *weights, self.routing_name, *["weights"] * bool(self.gate), *biases, *self.size_names]

    @cached_property
    def sizes(self) -> dict[str, Formula]:
        """`rows` are those that are multiplied: with ids, one for each choice of each token."""
        routing = self.names.index(self.routing_name)
        known = {name: formula("argument(at)", at=self.names.index(name)) for name in self.size_names}
        known |= {"tokens": formula("size(0, 0)"), "hidden": formula("size(0, 1)")}
        if not self.gate:
            return known | {"experts": formula("size(at, 0)", at=routing), "rows": known["tokens"]}
        return known | {"top_k": formula("size(at, 1)", at=routing), "rows": formula("count(at)", at=routing)}

    def shape_of(self, stack: Stack) -> tuple[Formula, Formula, Formula]:
        sizes = {"w": ("n", "hidden"), "gate_up": ("2 * intermediate", "hidden"), "down": ("hidden", "intermediate")}
        n, k = (formula(text, **self.sizes) for text in sizes[stack.name])
        return self.sizes["experts"], n, k

    @cached_property
    def signature(self) -> Kernel:
        x, sizes = self.x.name, self.sizes
        arrays = [Parameter("x", x, shape=("tokens", "hidden") if self.gate else ("m", "k"))]
        requires = [
            formula("rows <= most", **sizes, most=_MAX_ROWS),
            formula("experts <= most", **sizes, most=_MAX_EXPERTS),
        ]
        requires += [formula("size >= 0", size=sizes[name]) for name in self.size_names]
        requires += [formula("experts > 0", **sizes)] * bool(self.gate)
        for stack in self.stacks:
            shape = experts, n, k = self.shape_of(stack)
            requires.append(formula("n <= most and n * k <= most", n=n, k=k, most=_MAX_WEIGHTS))
            if stack.scheme:
                arrays += stack.scheme.parameters(shape, stack.prefix)
                requires += stack.scheme.requires(k) + [["dense", self.names.index(name)] for name in stack.array_names]
            else:
                arrays.append(Parameter(stack.name, x, shape=shape))
            arrays += [Parameter(f"{stack.prefix}bias", stack.bias.name, shape=(experts, n))] if stack.bias else []
        if self.shares:
            arrays += [Parameter("ids", self.routing.name, shape=("tokens", "top_k"), uses=())]
            arrays += [Parameter("weights", self.shares.name, shape=("tokens", "top_k"))]
        else:
            arrays.append(Parameter("offsets", self.routing.name, shape=("experts",), uses=("ends",)))
        arrays += [Parameter(name, "i64", is_scalar=True, is_size=True) for name in self.size_names]
        inputs = tuple(sorted(arrays, key=lambda each: self.names.index(each.name)))
        out = Parameter("out", x, shape=(sizes["tokens"], self.shape_of(self.stacks[-1])[1]))
        return Kernel("", FAMILY_NAME, self.definition(), inputs, (out,), requires=tuple(requires))
