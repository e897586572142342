"""Compile a user's own MLIR file. Its plain elementwise dispatches take our schedule, the rest IREE's."""

import math
from typing import Any

from wavesmith.bundle.declaration import read_declaration
from wavesmith.bundle.manifest import Access, Bundle, Kernel
from wavesmith.compiler import ir, iree, library
from wavesmith.compiler.module import Assignment, Source, compile_module, write_payload
from wavesmith.compiler.sizes import with_shared_sizes
from wavesmith.dtypes import DTYPES
from wavesmith.errors import CompileError
from wavesmith.ops.elementwise.promises import schedule_dispatch
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.schedules import Overrides, Script, elementwise_schedule, shipped_script
from wavesmith.targets import Target

_ITEM_SIZES = {dtype.mlir: dtype.size for dtype in DTYPES.values()}
_ARRAY_DIALECTS = ("linalg.", "iree_linalg_ext.", "iree_encoding.", "tensor.", "memref.", "scf.", "vector.")
_HARMLESS = ("linalg.yield", "tensor.empty", "tensor.dim")
_TRANSFERS = ("iree_tensor_ext.dispatch.tensor.load", "iree_tensor_ext.dispatch.tensor.store")


def compile_program(
    name: str, source: Source, target: Target, overrides: Overrides, options: iree.Options, scheduled: bool = True
) -> Bundle:
    """A file with one function gives a kernel called `name`; one with several gives `name.function` for each."""
    with iree.workspace(iree.Options(options.timeout), name) as folder:
        write_payload(folder, source)
        folder.run(
            [*iree.flags_for(target), "--compile-to=executable-sources", f"--dump-compilation-phases-to={iree.DUMPS}"]
        )
        written, dispatched = ir.parse(folder.stage("input")), ir.parse(folder.text(iree.OUTPUT))

    declarations = {
        ir.symbol(op): op.attributes["iree.reflection"]["iree.abi.declaration"].value
        for op in ir.children(dispatched)
        if op.name == "util.func" and "iree.reflection" in op.attributes
        if "iree.abi.declaration" in op.attributes["iree.reflection"]
    }
    if not declarations:
        raise CompileError(
            f"{source.label} has no public func.func on builtin tensors (torch-dialect files are not supported)"
        )
    schedule = elementwise_schedule(target, overrides)
    assignments = [
        _assign(op, target, schedule, overrides.script or shipped_script("elementwise"))
        if scheduled
        else Assignment(ir.symbol(op), reason="no schedule was asked for")
        for op in ir.walk(dispatched)
        if op.name == "func.func" and op.regions[0].blocks
    ]
    if overrides.script and not any(each.script for each in assignments):
        raise CompileError(
            f"{overrides.script.label} matched nothing: {source.label} has no plain elementwise dispatch"
        )
    compiled = compile_module(f"{name}.{target.name}", source, target, assignments, options)

    functions = {ir.symbol(op): op for op in ir.children(written) if op.name in ("func.func", "util.func")}
    kernels = []
    for variant in compiled.variants(dict.fromkeys(declarations)):
        function = variant.function
        signature = with_shared_sizes(functions[function], *read_declaration(function, declarations[function]))
        kernel_name = name if len(declarations) == 1 else f"{name}.{function}"
        kernels.append(Kernel(kernel_name, "program", {"function": function}, *signature, (variant,)))
    return compiled.bundle(kernels)


def _assign(dispatch: ir.Operation, target: Target, schedule: Schedule, script: Script) -> Assignment:
    name = ir.symbol(dispatch)
    if not library.parameters_of(script):
        return Assignment(name, script)  # it asks for no numbers, so it does its own matching
    if reason := _why_not_plain(dispatch):
        return Assignment(name, reason=reason)
    (generic,) = (op for op in ir.walk(dispatch) if op.name == "linalg.generic")
    operands = [_describe(operand) for operand in generic.operands]
    input_count = len(operands) - len(generic.results)
    run = schedule.run_for([size for size, access in operands if access == "stream"])
    shape = generic.results[0].type.shape
    length = math.prod(shape) if min(shape) >= 0 else None
    inputs, outputs = operands[:input_count], operands[input_count:]
    return Assignment(name, script, schedule_dispatch(name, inputs, outputs, target, schedule, run, run, length))


def _element(value: Any) -> str:
    return str(getattr(value.type, "element_type", value.type))


def _describe(operand: Any) -> tuple[int, Access]:
    return (_ITEM_SIZES[_element(operand)], "stream") if getattr(operand.type, "rank", 0) else (1, "splat")


def _why_not_plain(dispatch: ir.Operation) -> str:
    ops = list(ir.walk(dispatch))
    work = [op for op in ops if op.name.startswith(_ARRAY_DIALECTS) and op.name not in _HARMLESS]
    generics = [op for op in work if op.name == "linalg.generic"]
    if "translation_info" in dispatch.attributes or any("compilation_info" in op.attributes for op in work):
        return "it brings a schedule of its own"
    if any("reduction" in str(op.attributes["iterator_types"]) for op in generics):
        return "it reduces"
    if others := [op.name for op in work if op.name != "linalg.generic"]:
        return f"it holds {others[-1]}"
    if len(generics) != 1:
        return "it holds several linalg ops" if generics else "it only moves data"
    (generic,) = generics
    maps = [attribute.value for attribute in generic.attributes["indexing_maps"]]
    if not generic.results or maps[-1].n_dims == 0:
        return "it has one element"
    if any(list(map(str, each.results)) not in ([], [f"d{i}" for i in range(each.n_dims)]) for each in maps):
        return "it broadcasts or transposes"
    if odd := [_element(operand) for operand in generic.operands if _element(operand) not in _ITEM_SIZES]:
        return f"it works on {odd[0]}"
    if any(
        operand.owner.name == "arith.constant" and _describe(operand)[1] == "stream" for operand in generic.operands
    ):
        return "it has a constant array inside it"
    if not all(_moves_whole_array(op) for op in ops if op.name in _TRANSFERS):
        return "it works on slices"
    return ""


def _moves_whole_array(transfer: ir.Operation) -> bool:
    is_load = bool(transfer.results)
    part, whole = (transfer.result, transfer.operands[0]) if is_load else transfer.operands[:2]
    *_, whole_count, offset_count, size_count, stride_count = transfer.attributes["operandSegmentSizes"]
    dynamic = list(transfer.operands)[1 if is_load else 2 :]
    same_sizes = whole_count == size_count and dynamic[:whole_count] == dynamic[whole_count:]
    is_dense = not any(transfer.attributes["static_offsets"]) and set(transfer.attributes["static_strides"]) <= {1}
    return same_sizes and is_dense and not offset_count + stride_count and f":{part.type}>" in str(whole.type)
