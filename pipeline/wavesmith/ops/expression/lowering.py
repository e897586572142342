"""Turn typed trees into scalar MLIR, choosing each math function's form for the target."""

from collections.abc import Mapping

from wavesmith.dtypes import F64, Kind
from wavesmith.errors import SpecError
from wavesmith.ops.expression import activations, arithmetic, exponentials, remainder, trigonometry
from wavesmith.ops.expression.arithmetic import Operation
from wavesmith.ops.expression.conversions import convert, from_storage, to_storage
from wavesmith.ops.expression.promotion import Node
from wavesmith.ops.expression.values import Body, Value, sqrt, where
from wavesmith.targets import Target

# IREE's polynomials for the CPU and CUDA are wrong at the ends of their ranges, so these stand in for them.
_PORTABLE: dict[str, Operation] = {
    **{name: getattr(exponentials, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(exponentials, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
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
# Powers that are cheaper as something else. PyTorch treats the same ones so.
_SPECIAL_POWERS = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def lower(node: Node, inputs: Mapping[str, Value], body: Body, target: Target) -> Value:
    """The value of `node`, in its compute type. `inputs` are in theirs."""
    if node.op == "name":
        return inputs[str(node.value)]
    if node.op == "constant":
        assert not isinstance(node.value, str)
        return body.constant(node.value, node.dtype.mlir)
    args = [lower(arg, inputs, body, target) for arg in node.args]
    if node.op == "where":
        return where(*args)
    if node.op in ("cast", "convert"):
        value = convert(args[0], node.args[0].dtype, node.dtype)
        rounds = node.op == "cast" and node.dtype is not node.dtype.compute
        return from_storage(to_storage(value, node.dtype), node.dtype) if rounds else value
    if node.op == "pow" and (exponent := constant_of(node.args[1])) is not None:
        if exponent in (0, 1, 2, 3) or (node.dtype.kind == Kind.INT and 0 <= exponent < 128):
            return arithmetic.power_by_squaring(args[0], int(exponent))
        if exponent in _SPECIAL_POWERS:
            return _operation(_SPECIAL_POWERS[exponent], node, target)(args[0])
    return _operation(node.op, node, target)(*args)


def constant_of(node: Node) -> float | None:
    """The literal that a node stands for, looking through its promotion."""
    literal = node.args[0] if node.op == "convert" else node
    return float(literal.value) if literal.op == "constant" else None


def _operation(op: str, node: Node, target: Target) -> Operation:
    dtype = node.args[0].dtype
    if dtype.kind == Kind.BOOL:
        return arithmetic.ON_BOOL[op]
    if dtype.kind == Kind.INT:
        return (arithmetic.ON_SIGNED if dtype.is_signed else arithmetic.ON_UNSIGNED)[op]
    if target.driver == "cpu" and dtype is F64 and op in ("sin", "cos", "tan"):
        raise SpecError(f"the CPU has no f64 {op}, because IREE cannot build it there; write cast(x, 'f32') first")
    if target.driver == "cpu" and dtype is F64 and op in _F64_ON_CPU:
        return _F64_ON_CPU[op]
    if target.driver != "cpu" and dtype.size == 2 and op in _QUICK:
        return _QUICK[op]
    return _EVERYWHERE.get(op) or (_OCML if target.driver == "hip" else _PORTABLE)[op]
