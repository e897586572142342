"""Compile a user's own program. Its elementwise and matmul dispatches take our schedules, the rest IREE's."""

import re
from dataclasses import dataclass

from wavesmith.bundle.manifest import Bundle, Kernel, Parameter
from wavesmith.compiler import interface, ir, iree
from wavesmith.compiler.dispatches import choice
from wavesmith.compiler.dispatches.choice import DispatchInfo
from wavesmith.compiler.dispatches.source import Dispatch
from wavesmith.compiler.module import BRIEF_DUMPS, Assignment, Source, compile_module, write_payload
from wavesmith.schedules import Overrides
from wavesmith.targets import Target

# Small weights stay in memory, where a vector load can reach them, and so out of the transform library.
_FLAGS = ("--iree-flow-inline-constants-max-byte-length=1",)
_SCRIPT_PASS = "iree-codegen-materialize-user-configs"


@dataclass(frozen=True)
class _Program:
    signatures: dict[str, interface.Signature]
    parameters: tuple[Parameter, ...]
    dispatches: list[Dispatch]


def _read(source: Source, target: Target, options: iree.Options, flags: tuple[str, ...]) -> _Program:
    with iree.workspace(iree.Options(options.timeout), "") as folder:
        write_payload(folder, source)
        dumps = [
            f"--dump-compilation-phases-to={iree.DUMPS}",
            f"--mlir-print-ir-before={_SCRIPT_PASS}",
            f"--mlir-print-ir-tree-dir={iree.DUMPS}/script",
            "--mlir-print-local-scope",
        ]
        folder.run([*iree.flags_for(target), *flags, *dumps, *BRIEF_DUMPS, "--compile-to=executable-configurations"])
        written, dispatched = ir.parse(folder.stage("input")), ir.parse(folder.stage("executable-sources"))
        modules = re.findall(r"^module\b.*?^}", folder.after_script(), re.MULTILINE | re.DOTALL)
    prepared = {
        name: f"builtin.{text}"
        for text in modules
        for name in re.findall(r'^  func\.func @"?([^("]+)"?\(', text, re.MULTILINE)
    }
    dispatches = [
        Dispatch(op, dispatched, prepared.get(ir.symbol(op), ""))
        for op in ir.walk(dispatched)
        if op.name == "func.func" and op.regions[0].blocks
    ]
    signatures = interface.signatures(source, written, dispatched)
    return _Program(signatures, interface.named_parameters(written, dispatched), dispatches)


def list_dispatches(source: Source, target: Target, options: iree.Options) -> list[DispatchInfo]:
    return [choice.recognise(dispatch, target) for dispatch in _read(source, target, options, _FLAGS).dispatches]


def compile_program(
    name: str, source: Source, target: Target, overrides: Overrides, options: iree.Options, scheduled: bool = True
) -> Bundle:
    """A file with one function gives a kernel called `name`; one with several gives `name.function` for each."""
    flags = _FLAGS if scheduled else ()
    program = _read(source, target, options, flags)
    if scheduled:
        assignments = choice.assign(source.label, program.dispatches, target, overrides)
    else:
        assignments = [Assignment(each.name, reason="no schedule was asked for") for each in program.dispatches]
    compiled = compile_module(f"{name}.{target.name}", source, target, assignments, options, program_flags=flags)
    kernels = []
    for variant in compiled.variants(dict.fromkeys(program.signatures)):
        function, signature = variant.function, program.signatures[variant.function]
        kernel_name = name if len(program.signatures) == 1 else f"{name}.{function}"
        ends = signature.inputs, signature.outputs
        kernels.append(Kernel(kernel_name, "program", {"function": function}, *ends, (variant,), signature.requires))
    return compiled.bundle(kernels, program.parameters)
