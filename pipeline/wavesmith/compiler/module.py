"""Compile one payload under its scripts, and check that they took."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

from wavesmith.bundle import manifest
from wavesmith.bundle.manifest import FORMAT, Bundle, Dispatch, Guard, Kernel, Manifest, Module, Variant
from wavesmith.compiler import host_code, ir, iree, library
from wavesmith.errors import CompileError
from wavesmith.isa.summary import CodeSummary, split_functions, summarize
from wavesmith.schedules import Script
from wavesmith.targets import Target

BYTECODE_MAGIC = b"ML\xefR"


class Scheduled(Protocol):
    """What an op family says about one dispatch."""

    def numbers(self) -> dict[str, int | bool | str]:
        """For the manifest."""

    def script_parameters(self, target: Target) -> dict[str, str]: ...

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        """What the machine code lacks, given the parameters that the script uses."""

    def lighter(self) -> Self:
        """Numbers that need fewer registers. Raises CompileError if there are none."""


@dataclass(frozen=True)
class Source:
    label: str
    data: bytes  # MLIR text or bytecode


@dataclass(frozen=True)
class Assignment:
    """What one dispatch is to take. With no script it keeps IREE's schedule, for `reason`."""

    name: str
    script: Script | None = None
    scheduled: Scheduled | None = None
    reason: str = ""


@dataclass(frozen=True)
class Compiled:
    module: Module
    files: dict[str, bytes]
    host_code: str
    target: Target

    def variants(self, guards: Mapping[str, Guard | None]) -> list[Variant]:
        """One for each of these functions."""
        # Reading the host code would only slow a first call down.
        if self.target.driver == "cpu" and set(guards) == {dispatch.name for dispatch in self.module.dispatches}:
            return [Variant(self.module.name, name, (name,), guard) for name, guard in guards.items()]
        root = ir.parse(self.host_code)
        functions = {ir.symbol(op): op for op in ir.children(root) if op.name == "util.func"}
        return [self._variant(name, guard, functions) for name, guard in guards.items()]

    def _variant(self, name: str, guard: Guard | None, functions: Mapping[str, ir.Operation]) -> Variant:
        plan, reason = None, ""
        if self.target.driver != "cpu":
            try:
                plan = host_code.trace(functions[name])
            except host_code.NoPlan as cause:
                reason = str(cause)
        return Variant(self.module.name, name, tuple(dict.fromkeys(_dispatches(name, functions))), guard, plan, reason)

    def bundle(self, kernels: Sequence[Kernel]) -> Bundle:
        return Bundle(Manifest(FORMAT, iree.version(), (self.module,), tuple(kernels)), self.files)


def _dispatches(name: str, functions: Mapping[str, ir.Operation], callers: tuple[str, ...] = ()) -> list[str]:
    found = []
    for op in ir.walk(functions[name]):
        if op.name == "hal.executable.lookup.function":
            found.append(op.attributes["entry_point"].value[-1])
        elif op.name == "util.call" and (callee := op.attributes["callee"].value) not in callers:
            found += _dispatches(callee, functions, (*callers, name))
    return found


def compile_module(
    name: str, source: Source, target: Target, assignments: Sequence[Assignment], options: iree.Options
) -> Compiled:
    while True:
        compiled = _compile_once(name, source, target, assignments, options)
        code = summarize(compiled.files[name + manifest.ASSEMBLY].decode(), target)
        lighter = [
            replace(each, scheduled=each.scheduled.lighter())
            if each.scheduled and code[each.name].scratch_bytes
            else each
            for each in assignments
        ]
        if lighter == list(assignments):
            break
        assignments = lighter
    for each in assignments:
        if each.script and each.scheduled:
            used = library.parameters_of(each.script)
            if problem := next(each.scheduled.broken_promises(code[each.name], target, used), None):
                raise CompileError(f"the schedule did not take on {each.name} for {target.name}: {problem}")
    return compiled


def _compile_once(
    name: str, source: Source, target: Target, assignments: Sequence[Assignment], options: iree.Options
) -> Compiled:
    uses = [
        library.Use(each.name, each.script, each.scheduled.script_parameters(target) if each.scheduled else {})
        for each in assignments
        if each.script
    ]
    flags, files = list(iree.flags_for(target)), {name + manifest.PAYLOAD: source.data}
    with iree.workspace(options, name) as folder:
        write_payload(folder, source)
        if uses:
            is_alone = len(uses) == 1 and len(assignments) == 1
            files[name + manifest.SCRIPT] = (uses[0].filled() if is_alone else library.join(uses)).encode()
            folder.write(iree.LIBRARY, files[name + manifest.SCRIPT])
            for use in uses:
                folder.sources[iree.LIBRARY if is_alone else use.script.name] = (use.script.label, use.script.text)
            flags.append(f"--iree-codegen-transform-dialect-library={iree.LIBRARY}")
        vmfb = folder.compile(flags)
        assignments = _as_taken(assignments, folder.after_script())
        images = [path.read_bytes() for path in sorted((folder.path / iree.DUMPS).glob("*")) if path.suffix in _IMAGES]
        assembly = folder.text(f"{iree.DUMPS}/*.{_ASSEMBLY[target.driver]}")
        launch_sizes = {} if target.driver == "cpu" else _launch_sizes(folder.stage("executable-targets"))
        hal = folder.stage("hal")

    if target.driver == "cpu":  # the rest is IREE's copy of libm
        functions = split_functions(assembly, target)
        assembly = "".join(functions.get(each.name, "") for each in assignments)
    dispatches = tuple(
        Dispatch(
            each.name,
            each.script.name if each.script else "",
            each.scheduled.numbers() if each.scheduled else {},
            each.reason,
            *launch_sizes.get(each.name, ((1, 1, 1), 0)),
            code_object=next((i for i, image in enumerate(images) if _defines(image, each.name)), 0),
        )
        for each in assignments
    )
    places = tuple((vmfb.index(image), len(image)) for image in images)
    module = Module(name, target.name, tuple(flags), dispatches, places, iree.cpu_level(target))
    return Compiled(
        module, {**files, name + manifest.VMFB: vmfb, name + manifest.ASSEMBLY: assembly.encode()}, hal, target
    )


_ASSEMBLY = {"hip": "rocmasm", "cuda": "ptx", "cpu": "s"}
_IMAGES = (".hsaco", ".ptx")


def _defines(image: bytes, name: str) -> bool:
    return f"\0{name}.kd\0".encode() in image or f".entry {name}(".encode() in image


def write_payload(folder: iree.Workspace, source: Source) -> None:
    folder.write(iree.PAYLOAD, source.data)
    is_text = not source.data.startswith(BYTECODE_MAGIC)
    folder.sources[iree.PAYLOAD] = (source.label, source.data.decode() if is_text else "")


def _as_taken(assignments: Sequence[Assignment], after_script: str) -> list[Assignment]:
    """A script may pass over dispatches, but one that changed none of them has gone wrong."""
    functions = re.split(r'^ *func\.func @"?([^("]+)"?\(', after_script, flags=re.MULTILINE)
    took = {
        name
        for name, text in zip(functions[1::2], functions[2::2], strict=True)
        if re.search("translation_info|compilation_info|lowering_config", text)
    }
    for script in {each.script for each in assignments if each.script}:
        if not any(each.name in took for each in assignments if each.script == script):
            raise CompileError(f"{script.label} matched nothing: it gave no dispatch a translation_info or a config")
    return [
        Assignment(each.name, reason=f"{each.script.name} passed it over")
        if each.script and each.name not in took
        else each
        for each in assignments
    ]


def _launch_sizes(executables: str) -> dict[str, tuple[tuple[int, int, int], int]]:
    sizes, root = {}, ir.parse(executables)
    for op in ir.walk(root):
        if op.name == "hal.executable.export":
            x, y, z = (size.value for size in op.attributes["workgroup_size"])
            shared = op.attributes["workgroup_local_memory"].value if "workgroup_local_memory" in op.attributes else 0
            sizes[ir.symbol(op)] = ((x, y, z), shared)
    return sizes
