"""Read a function's signature from the declaration that IREE records for it."""

import re

from msgspec import structs

from wavesmith.bundle.conventions.flat import whole_arrays
from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.dtypes import DTYPES, Kind
from wavesmith.errors import BundleError

# MLIR's plain integers have no sign; they are read as signed.
_TYPES = {
    **{dtype.mlir: dtype.name for dtype in reversed(DTYPES.values())},
    **{f"{sign}i{bits}": f"{'u' if sign == 'u' else 'i'}{bits}" for sign in "su" for bits in (8, 16, 32, 64)},
    "index": "i64",
}
_PARAMETER = re.compile(r"%([^:\s]+): (tensor<[^>]*>|[!\w.]+)( \{[^{}]*\})?")


def read_declaration(function: str, text: str) -> tuple[tuple[Parameter, ...], tuple[Parameter, ...]]:
    """The inputs and outputs of `sync func @f(%input0: tensor<?xf32>) -> (%output0: tensor<?xf32>)`."""
    if not text.startswith("sync "):
        raise BundleError(f"{function} does not declare a synchronous signature")
    inputs, _, outputs = text.rpartition(") -> (")
    return _parameters(function, inputs), _parameters(function, outputs)


def _parameters(function: str, text: str) -> tuple[Parameter, ...]:
    parameters = []
    for name, mlir_type, attributes in _PARAMETER.findall(text):
        output = re.search(r"iree\.abi\.output = (\d+)", attributes)
        result = int(output[1]) if output else None
        if unsigned := re.search(r"iree\.abi\.encoding = (tensor<[\d?x]*ui\d+>)", attributes):  # as StableHLO wrote it
            mlir_type = unsigned[1]
        is_storage = mlir_type == "!hal.buffer" and output
        parameters.append(
            Parameter(name, "u8", result=result) if is_storage else read_parameter(function, name, mlir_type, result)
        )
    return tuple(parameters)


def read_parameter(function: str, name: str, mlir_type: str, result: int | None = None) -> Parameter:
    is_array = mlir_type.startswith("tensor<")
    sizes, element = re.findall(r"^((?:[\d?]+x)*)(.*)", mlir_type[7:-1] if is_array else mlir_type)[0]
    if element not in _TYPES:
        raise BundleError(f"{function} takes or returns {mlir_type}, which wavesmith has no type for")
    shape = tuple(f"{name}.{axis}" if size == "?" else int(size) for axis, size in enumerate(sizes.split("x")[:-1]))
    return Parameter(name, _TYPES[element], not is_array, shape if is_array else None, result)


def function_kernel(declared: Kernel) -> Kernel:
    """A kernel that is one function on tensors. Any integer may be a size, and the function allocates its results."""
    stored = {each.result for each in declared.inputs if each.is_storage}
    inputs = [structs.replace(p, is_size=p.is_scalar and DTYPES[p.dtype].kind != Kind.FLOAT) for p in declared.inputs]
    outputs = [structs.replace(each, is_returned=n not in stored) for n, each in enumerate(declared.outputs)]
    kernel = structs.replace(declared, inputs=tuple(inputs), outputs=tuple(outputs))
    return structs.replace(kernel, variants=(whole_arrays(kernel.definition["function"], kernel),))
