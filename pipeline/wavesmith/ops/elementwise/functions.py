"""ws.elementwise, and the common elementwise ops by PyTorch's names."""

from functools import cache, partial
from typing import Any

from wavesmith.codegen.expression.syntax import parse
from wavesmith.dtypes import dtype_from
from wavesmith.errors import ArgumentError
from wavesmith.jit import Compiling, precompilable
from wavesmith.ops.elementwise.family import FAMILY
from wavesmith.ops.elementwise.spec import spec_of_call
from wavesmith.runtime.kernel import Runnable
from wavesmith.schedules import ScheduleOption, TransformOption, overrides_from


def elementwise(expression: str, *, schedule: ScheduleOption = None, transform: TransformOption = None) -> Runnable:
    """One kernel for `expression`. `schedule` is numbers or a file of them; `transform` is a script's file.

    Call it with arrays and scalars, by name or in the order that the names first appear.
    """
    parsed, overrides = parse(expression), overrides_from(FAMILY.name, schedule, transform)
    return Runnable(Compiling(FAMILY, repr(parsed.text), parsed.names, partial(spec_of_call, parsed), overrides))


_kernel = cache(elementwise)

add = elementwise("a + b")
sub = elementwise("a - b")
mul = elementwise("a * b")
div = elementwise("a / b")
floor_divide = elementwise("a // b")
remainder = elementwise("a % b")
pow = elementwise("a ** b")
neg = elementwise("-x")
eq = elementwise("a == b")
ne = elementwise("a != b")
lt = elementwise("a < b")
le = elementwise("a <= b")
gt = elementwise("a > b")
ge = elementwise("a >= b")
bitwise_and = elementwise("a & b")
bitwise_or = elementwise("a | b")
bitwise_xor = elementwise("a ^ b")
bitwise_not = elementwise("~x")
minimum = elementwise("minimum(a, b)")
maximum = elementwise("maximum(a, b)")
where = elementwise("where(condition, a, b)")
abs = elementwise("abs(x)")
sqrt = elementwise("sqrt(x)")
rsqrt = elementwise("rsqrt(x)")
exp = elementwise("exp(x)")
log = elementwise("log(x)")
sin = elementwise("sin(x)")
cos = elementwise("cos(x)")
tanh = elementwise("tanh(x)")
erf = elementwise("erf(x)")
sigmoid = elementwise("sigmoid(x)")
relu = elementwise("relu(x)")
silu = elementwise("silu(x)")
gelu = elementwise("gelu(x)")
gelu_tanh = elementwise("gelu_tanh(x)")


@precompilable
def clamp(x: Any, min: Any = None, max: Any = None, **options: Any) -> Any:
    """Either bound may be left out. `options` are out=, device=, stream= and launcher=."""
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not None}
    if not bounds:
        raise ArgumentError("clamp needs min, max or both")
    return _kernel(f"clamp(x, {', '.join(f'{name}={name}' for name in bounds)})")(x, **bounds, **options)


@precompilable
def cast(x: Any, dtype: Any, **options: Any) -> Any:
    """`dtype` is a name, or a type of NumPy or PyTorch."""
    return _kernel(f"cast(x, '{dtype_from(dtype)}')")(x, **options)
