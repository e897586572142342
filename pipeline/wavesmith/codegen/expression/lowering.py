"""Turn typed trees into scalar MLIR, choosing each math function's form for the target."""

from collections.abc import Mapping
from typing import Any

from wavesmith.codegen.expression import activations, arithmetic, exponentials, remainder, trigonometry
from wavesmith.codegen.expression.arithmetic import Operation
from wavesmith.codegen.expression.conversions import convert, from_storage, to_storage
from wavesmith.codegen.expression.nodes import Node
from wavesmith.codegen.values import Body, Value, sqrt, where
from wavesmith.dtypes import DTYPES, F64, DType, Kind
from wavesmith.targets import Target

# IREE's polynomials for the CPU and CUDA are wrong at the ends of their ranges, so these stand in for them.
_PORTABLE: dict[str, Operation] = {
    **{name: getattr(exponentials, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(exponentials, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "cbrt")},
    **{name: getattr(trigonometry, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    "erf": activations.erf,
    "pow": exponentials.power,
    "rsqrt": lambda x: 1 / sqrt(x),
}
# On AMD chips the math dialect reaches AMD's own library, ocml.
_OCML: dict[str, Operation] = {
    name: lambda x, *others, op=f"math.{'powf' if name == 'pow' else name}": x.apply(op, *others) for name in _PORTABLE
}
_EVERYWHERE: dict[str, Operation] = {
    **arithmetic.ON_FLOAT,
    **{name: getattr(activations, name) for name in ("erfc", "gelu", "gelu_tanh", "sigmoid", "silu", "softplus")},
    **{name: getattr(activations, name) for name in ("mish", "elu", "hardsigmoid", "hardswish")},
    "hypot": trigonometry.hypot,
}
_QUICK: dict[str, Operation] = {
    name: getattr(activations, f"quick_{name}") for name in ("sigmoid", "silu", "gelu", "gelu_tanh")
}
_F64_ON_CPU = arithmetic.float_divisions(remainder.fmod)
_MATH_OPS = {f"math.{name}": name for name in (*_PORTABLE, "erfc") if name not in ("pow", "rsqrt")}
_MATH_OPS |= {"math.powf": "pow", "math.fpowi": "pow", "math.roundeven": "round", "math.trunc": "trunc"}
_MATH_OPS |= {"arith.remf": "fmod"}
# For AMD, IREE turns each of these into the op that ignores NaN.
_WITHOUT_NAN = {"arith.maximumf": "arith.maxnumf", "arith.minimumf": "arith.minnumf"}
# Powers that are cheaper as something else. PyTorch treats the same ones so.
_SPECIAL_POWERS = {0: "", 1: "", 2: "", 3: "", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def lower(node: Node, inputs: Mapping[Any, Value], body: Body, target: Target) -> Value:
    """The value of `node`, in its compute type. `inputs` are in theirs."""
    return node.fold(lambda each, args: _lower_one(each, args, inputs, body, target))


def _lower_one(node: Node, args: list[Value], inputs: Mapping[Any, Value], body: Body, target: Target) -> Value:
    if node.op in ("name", "host"):
        return inputs[node.value]
    if node.op == "constant":
        return body.constant(node.value, node.dtype.mlir)
    if node.op == "where":
        return where(*args)
    if node.op == "plain_exp":  # for a reader that must know it, and that lowers it itself
        return args[0].apply("math.exp", flags="fastmath<afn>" * (node.dtype.size == 2))
    if node.op in ("cast", "convert"):
        value = convert(args[0], node.args[0].dtype, node.dtype)
        rounds = node.op == "cast" and node.dtype is not node.dtype.compute
        return from_storage(to_storage(value, node.dtype), node.dtype) if rounds else value
    dtype = node.args[0].dtype
    exponent = constant_of(node.args[1]) if node.op == "pow" else None
    if exponent is not None and (0 <= exponent < 128 if dtype.kind == Kind.INT else exponent in _SPECIAL_POWERS):
        return _constant_power(args[0], exponent, dtype, target)
    return operation(node.op, dtype, target)(*args)


def _constant_power(x: Value, exponent: float, dtype: DType, target: Target) -> Value:
    name = _SPECIAL_POWERS.get(exponent)
    return operation(name, dtype, target)(x) if name else arithmetic.power_by_squaring(x, int(exponent))


def constant_of(node: Node) -> float | None:
    """The literal that a node stands for, looking through its promotion."""
    literal = node.args[0] if node.op == "convert" else node
    return float(literal.value) if literal.op == "constant" else None


def operation(op: str, dtype: DType, target: Target) -> Operation:
    if dtype.kind == Kind.BOOL:
        return arithmetic.ON_BOOL[op]
    if dtype.kind == Kind.INT:
        return (arithmetic.ON_SIGNED if dtype.is_signed else arithmetic.ON_UNSIGNED)[op]
    if target.driver == "cpu" and dtype is F64 and op in _F64_ON_CPU:
        return _F64_ON_CPU[op]
    if target.driver != "cpu" and dtype.size == 2 and op in _QUICK:
        return _QUICK[op]
    return _EVERYWHERE.get(op) or (_OCML if target.driver == "hip" else _PORTABLE)[op]


def math_op(op: str, mlir_type: str, target: Target) -> Operation | None:
    """What stands in for an MLIR op of a user's program, if IREE's own is not to be trusted there."""
    if op in _WITHOUT_NAN and target.driver == "hip" and mlir_type in DTYPES:
        return lambda x, y: where(x.compare("uno", y), x + y, x.apply(_WITHOUT_NAN[op], y))
    if (op, mlir_type, target.driver) == ("arith.maximumf", "f16", "cpu"):  # IREE fails on a vector of them
        return lambda x, y: x.to("extf", "f32").apply(op, y.to("extf", "f32")).to("truncf", "f16")
    name, dtype = _MATH_OPS.get(op), DTYPES.get(mlir_type)
    if not name or not dtype or target.driver == "hip" or (name == "fmod" and (target.driver, dtype) != ("cpu", F64)):
        return None
    wide = dtype.compute

    def widened(value: Value) -> Value:
        return value if value.type == wide.mlir else value.to("extf" if value.is_float else "sitofp", wide.mlir)

    def apply(*given: Value) -> Value:
        x, *others = map(widened, given)
        result = operation(name, wide, target)(x, *others)
        # For a constant exponent only one is left. A square root differs from a power at -0 and -inf.
        for exponent in (each for each in _SPECIAL_POWERS if name == "pow" and each % 1 == 0):
            result = where(others[0].equals(exponent), _constant_power(x, exponent, wide, target), result)
        return result if dtype is wide else result.to("truncf", mlir_type)

    return apply
