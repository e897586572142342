"""Read what a user's program takes, returns and loads, whichever front end wrote it."""

import re
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from wavesmith.bundle.declaration import read_declaration, read_parameter
from wavesmith.bundle.formula import Formula
from wavesmith.bundle.manifest import Parameter
from wavesmith.compiler import ir
from wavesmith.compiler.build import Source
from wavesmith.errors import CompileError
from wavesmith.ops.program.dataflow import Dataflow
from wavesmith.ops.program.sizes import Sizes

_NAMED = re.compile(r'#(?:flow|stream)\.parameter\.named<(?:(".*?")::)?(".*?")[,>].* (tensor<.*>)$')
_WRITES = 2  # a bit of a dispatch's access to a resource
_TWIN = "$async"  # IREE gives a torch-dialect function's body to a second function, which takes two fences more


@dataclass(frozen=True)
class Signature:
    """Sizes that must be equal have the same name."""

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    requires: tuple[Formula, ...]


def signatures(source: Source, written: ir.Operation, dispatched: ir.Operation, flow: Dataflow) -> dict[str, Signature]:
    """By function. `written` is the program after IREE's input stage, and `dispatched` after its streams."""
    functions = {ir.symbol(op): op for op in ir.children(written) if op.name in ("func.func", "util.func")}
    lowered, found = {ir.symbol(op): op for op in ir.children(dispatched) if op.name == "util.func"}, {}
    for name, op in lowered.items():
        if "iree.reflection" in op.attributes and "iree.abi.declaration" in op.attributes["iree.reflection"]:
            declared = read_declaration(name, op.attributes["iree.reflection"]["iree.abi.declaration"].value)
            arguments, returned = functions[name].regions[0].blocks[0].arguments, ir.children(functions[name])[-1]
            found[name] = _named(functions[name], *declared, list(arguments), list(returned.operands))
        elif name + _TWIN in functions:
            found[name] = _from_torch(source, name, functions[name + _TWIN])
        if name in found:
            written_to = _written_arguments(lowered.get(name + _TWIN, op))
            taken = functions.get(name + _TWIN, functions[name]).regions[0].blocks[0].arguments
            inputs = [
                structs.replace(
                    each,
                    is_overwritten=n in written_to and each.result is None and not each.is_updated,
                    uses=flow.uses([taken[n]]),
                )
                for n, each in enumerate(found[name].inputs)
            ]
            found[name] = replace(found[name], inputs=tuple(inputs))
    if not found:
        raise CompileError(f"{source.label} has no public func.func to call")
    return found


def _written_arguments(function: ir.Operation) -> set[int]:
    positions = {argument: number for number, argument in enumerate(function.regions[0].blocks[0].arguments)}
    written = []
    for op in ir.walk(function):
        resources = [each for each in op.operands if str(each.type).startswith("!stream.resource")]
        if op.name in ("stream.tensor.import", "stream.resource.subview", "stream.timepoint.await"):
            positions |= {
                new: positions[old] for old, new in zip(op.operands, op.results, strict=False) if old in positions
            }
        elif op.name == "stream.cmd.execute":
            inside = zip(resources, op.regions[0].blocks[0].arguments, strict=True)
            positions |= {new: positions[old] for old, new in inside if old in positions}
        elif op.name == "stream.cmd.dispatch":
            accesses = zip(resources, op.attributes["resource_accesses"], strict=True)
            written += [resource for resource, access in accesses if access.value & _WRITES]
        elif op.name in ("stream.cmd.copy", "stream.cmd.fill"):
            written.append(resources[-1])
    return {positions[resource] for resource in written if resource in positions}


def _from_torch(source: Source, name: str, twin: ir.Operation) -> Signature:
    *body, ending = ir.children(twin)
    arguments = list(twin.regions[0].blocks[0].arguments)[:-2]
    imported = {op.operands[0]: op.result for op in body if op.name == "hal.tensor.import"}
    updated = {operand for op in body if op.name == "hal.tensor.alias" for operand in op.operands}
    taken = [imported.get(argument, argument) for argument in arguments]
    exported = {op.result: op.operands[0] for op in body if op.name == "hal.tensor.export"}
    returned = [exported.get(value, value) for value in ending.operands]
    types = [str(value.type) for value in (*taken, *returned)]
    # IREE has forgotten which integers were unsigned, and the type of an argument that is never read.
    if any(re.search(r"[x<]i\d\d?>|^!", each) for each in types):
        types = _types_as_written(source, name, types)
    inputs = [
        structs.replace(read_parameter(name, f"input{number}", types[number]), is_updated=argument in updated)
        for number, argument in enumerate(arguments)
    ]
    outputs = [read_parameter(name, f"output{number}", each) for number, each in enumerate(types[len(taken) :])]
    return _named(twin, inputs, outputs, taken, returned)


def _types_as_written(source: Source, name: str, types: list[str]) -> list[str]:
    root = ir.parse(source.data, source.label)
    function = next(op for op in ir.children(root) if op.name == "func.func" and ir.symbol(op) == name)
    declared = function.attributes["function_type"].value
    written = [re.fullmatch(r"!torch\.v?tensor<\[(.*)\],(\w+)>", str(t)) for t in (*declared.inputs, *declared.results)]
    return [
        f"tensor<{''.join(size + 'x' for size in found[1].split(',') if size)}{found[2]}>" if found else converted
        for found, converted in zip(written, types, strict=True)
    ]


def _named(function: ir.Operation, inputs: Any, outputs: Any, taken: list[Any], returned: list[Any]) -> Signature:
    sizes, names = Sizes(function), dict[str, str]()

    def renamed(parameter: Parameter, value: Any) -> Parameter:
        if parameter.shape is None:
            return parameter
        found = sizes.shape(value) or [size if isinstance(size, int) else [size] for size in parameter.shape]
        shape = [size if isinstance(size, int) else names.setdefault(str(size), f"n{len(names)}") for size in found]
        return structs.replace(parameter, shape=tuple(shape))

    return Signature(tuple(map(renamed, inputs, taken)), tuple(map(renamed, outputs, returned)), sizes.requirements())


def named_parameters(written: ir.Operation, dispatched: ir.Operation, flow: Dataflow) -> tuple[Parameter, ...]:
    """The arrays that it loads from a parameter file, each named SCOPE::KEY."""
    attribute_type, found = ir.bindings().Attribute, dict[tuple[str, str], Parameter]()
    for op in ir.walk(written):
        for name in {"initial_value", "value"} & set(op.attributes):
            # Arrays have classes of their own, and can be too large to print.
            if type(op.attributes[name]) is attribute_type and (named := _NAMED.match(str(op.attributes[name]))):
                scope, key = (attribute_type.parse(each or '""', op.context).value for each in named.groups()[:2])
                values = list(op.results) or flow.loads_of(ir.symbol(op))
                uses = flow.uses(values) + (found[key, scope].uses if (key, scope) in found else ())
                found[key, scope] = structs.replace(
                    read_parameter("the program", f"{scope}::{key}", named[3]), uses=uses
                )
    constants = [op.attributes["value"] for op in ir.walk(dispatched) if op.name == "util.buffer.constant"]
    in_use = {getattr(constant, "value", None) for constant in constants}
    return tuple(parameter for (key, _), parameter in found.items() if key in in_use)
