"""Compile payloads under their scripts, check that the scripts took, and describe the result."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol, Self

from msgspec import structs

from wavesmith.bundle import manifest
from wavesmith.bundle.manifest import FORMAT, Bundle, Dispatch, Function, Kernel, Manifest, Module, Parameter
from wavesmith.compiler import constants, ir, iree, library
from wavesmith.compiler.corrections import Corrections
from wavesmith.compiler.host_code import HostCode, NoPlan
from wavesmith.errors import CompileError
from wavesmith.isa.summary import CodeSummary, split_functions, summarize
from wavesmith.schedules import Script
from wavesmith.targets import Target, cpu_level

BYTECODE_MAGIC = b"ML\xefR"
# Without these, the dump of every stage would hold all of a program's weights.
BRIEF_DUMPS = ("--mlir-elide-elementsattrs-if-larger=1024", "--mlir-elide-resource-strings-if-larger=1024")


class Spills(CompileError):
    def __init__(self, dispatch: str, remedy: str = "") -> None:
        super().__init__(f"{dispatch} spills registers to memory; lower {remedy or 'the size of its tile'}")
        self.dispatch = dispatch


class Scheduled(Protocol):
    """What an op family says about one dispatch."""

    def numbers(self) -> dict[str, int | bool | str]:
        """For the manifest."""

    def script_parameters(self, target: Target) -> dict[str, str]:
        """Beside the chip's facts, which every script gets."""

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        """What the machine code lacks, given the parameters that the script uses."""

    def lighter(self) -> Self:
        """Numbers for the same payload that need fewer registers. Raises Spills if there are none."""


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
    may_give_way: bool = False  # to IREE's schedule, with the reason recorded, where ours does not take
    otherwise: "Assignment | None" = None  # if the script passes it over


@dataclass(frozen=True)
class Unit:
    """What becomes one module."""

    source: Source
    assignments: Sequence[Assignment]
    kernels: Sequence[Kernel]
    suffix: str = ""  # of the module's name
    lighter: "Callable[[str], Unit] | None" = None  # another payload, if the dispatch of that name spills
    target: Target | None = None  # if its scripts are to see other facts than the chip's own
    check: Callable[[str], None] | None = None  # of the assembly, for what a summary of it cannot show
    # A user's program may hold weights, load others by name, and need more corrections.
    program_flags: Sequence[str] | None = None
    parameters: tuple[Parameter, ...] = ()
    corrections: Corrections = Corrections()  # noqa: RUF009  (it is frozen)

    @staticmethod
    def of(kernel: Kernel, payloads: Sequence[str], assignments: Sequence[Assignment], **more: object) -> "Unit":
        source = Source(f"the payload of {kernel.name}", "\n".join(payloads).encode())
        return Unit(source, assignments, [kernel], **more)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Compiled:
    module: Module
    files: dict[str, bytes]
    host_code: str
    constants: tuple[str, ...]  # the text of each of the module's
    scripted: dict[str, set[str]]  # for each dispatch that a script gave a schedule, the names of its ops


def build(name: str, units: Sequence[Unit], target: Target, options: iree.Options) -> Bundle:
    with ThreadPoolExecutor(max(2, os.cpu_count() or 0)) as pool:
        pool.submit(ir.bindings)  # they load while the compiler runs
        return manifest.merge(list(pool.map(lambda unit: _build(name, unit, unit.target or target, options), units)))


def _build(kernel_name: str, unit: Unit, target: Target, options: iree.Options) -> Bundle:
    name = f"{kernel_name}.{target.name}{unit.suffix}"
    while True:
        compiled = _compile(name, unit, target, options)
        assembly = compiled.files[name + manifest.ASSEMBLY].decode()
        try:
            settled = _settled(unit.assignments, compiled.scripted, summarize(assembly, target), target)
        except Spills as error:
            if not unit.lighter:
                raise
            unit = unit.lighter(error.dispatch)
            continue
        if settled == list(unit.assignments):
            break
        unit = replace(unit, assignments=settled)
    if unit.check:
        unit.check(assembly)
    kernels = tuple(manifest.in_module(kernel, name) for kernel in unit.kernels)
    called = [call.function for kernel in kernels for each in kernel.variants + kernel.copies for call in each.calls]
    module = _with_functions(compiled, list(dict.fromkeys(called)), target)
    chip = {} if target.is_shipped else dict(target.files[target.name])
    module = structs.replace(module, parameters=unit.parameters, chip=chip)
    return Bundle(Manifest(FORMAT, iree.version(), (module,), kernels), compiled.files)


def _with_functions(compiled: _Compiled, names: Sequence[str], target: Target) -> Module:
    module, functions = compiled.module, {}
    # Reading the host code would only slow a first call down.
    if target.driver == "cpu" and set(names) == {dispatch.name for dispatch in module.dispatches}:
        return structs.replace(module, functions={name: Function((name,)) for name in names})
    host = HostCode(compiled.host_code, {text: number for number, text in enumerate(compiled.constants)})
    for name in names:
        try:
            plan, reason = None if target.driver == "cpu" else host.plan(name), ""
        except NoPlan as cause:
            plan, reason = None, str(cause)
        functions[name] = Function(tuple(host.dispatches(name)), plan, reason)
    if any(each.plan for each in functions.values()):
        module = structs.replace(module, weights=tuple(host.weights), setup=tuple(host.setup))
    return structs.replace(module, functions=functions)


def _settled(
    assignments: Sequence[Assignment], scripted: Mapping[str, set[str]], code: Mapping[str, CodeSummary], target: Target
) -> list[Assignment]:
    """A script may pass over dispatches, but one that changed none of them has gone wrong."""
    for script in {each.script for each in assignments if each.script}:
        if not any(each.name in scripted for each in assignments if each.script == script):
            raise CompileError(f"{script.label} matched nothing: it gave no dispatch a translation_info or a config")

    def settled(each: Assignment) -> Assignment:
        if each.script and each.name not in scripted:
            return each.otherwise or Assignment(each.name, reason=f"{each.script.name} passed it over")
        # LLVM may find that a result is a constant, and leave the CPU no SIMD access to show for its vectors.
        return (
            each
            if target.driver == "cpu" and "vector.store" in scripted.get(each.name, ())
            else _checked(each, code, target)
        )

    return list(map(settled, assignments))


def _checked(assignment: Assignment, code: Mapping[str, CodeSummary], target: Target) -> Assignment:
    """The same assignment if its code is as promised, or else the next to try."""
    name, script, scheduled = assignment.name, assignment.script, assignment.scheduled
    if not script or not scheduled:
        return assignment
    if name not in code or " " in name:
        raise CompileError(f"the assembly has no {name!r}; name its function with ASCII letters, digits, _, . and $")
    try:
        if code[name].scratch_bytes:
            return replace(assignment, scheduled=scheduled.lighter())
        if problem := next(scheduled.broken_promises(code[name], target, library.parameters_of(script)), None):
            raise CompileError(f"the schedule did not take on {name} for {target.name}: {problem}")
    except CompileError as error:
        if not assignment.may_give_way:
            raise
        return Assignment(name, reason=str(error))
    return assignment


def _compile(name: str, unit: Unit, target: Target, options: iree.Options) -> _Compiled:
    source, assignments, is_program = unit.source, unit.assignments, unit.program_flags is not None
    uses = [
        library.Use(
            each.name,
            each.script,
            library.facts_of(target) | (each.scheduled.script_parameters(target) if each.scheduled else {}),
        )
        for each in assignments
        if each.script
    ]
    flags = [*iree.flags_for(target), *(unit.program_flags or ()), *options.flags]
    files = {name + manifest.PAYLOAD: source.data}
    with iree.workspace(options, name) as folder:
        write_payload(folder, source)
        if uses:
            # While it folds constants, IREE runs the library on dispatches of its own.
            is_alone = len(assignments) == 1 and not is_program
            files[name + manifest.SCRIPT] = (uses[0].filled() if is_alone else library.join(uses)).encode()
            folder.write(iree.LIBRARY, files[name + manifest.SCRIPT])
            for use in uses:
                folder.sources[iree.LIBRARY if is_alone else use.script.name] = (use.script.label, use.filled())
            flags.append(iree.LIBRARY_FLAG.format(iree.LIBRARY))
        if mending := unit.corrections.script(target):
            flags += folder.correct(mending)
            files[name + manifest.CORRECTIONS] = mending.encode()
        vmfb = folder.compile([*flags, *BRIEF_DUMPS] if is_program else flags)
        scripted = _scripted(folder.after_script()) if uses else {}
        images = [path.read_bytes() for path in sorted((folder.path / iree.DUMPS).glob("*")) if path.suffix in _IMAGES]
        assembly = folder.text(f"{iree.DUMPS}/*.{_ASSEMBLY[target.driver]}")
        launch_sizes = {} if target.driver == "cpu" else _launch_sizes(folder.stage("executable-targets"))
        hal = folder.stage("hal")
        pools = constants.find(vmfb, folder.stage("vm")) if images and constants.POOL in hal else {}

    if target.driver == "cpu":  # the rest is IREE's copy of libm
        functions = split_functions(assembly, target)
        assembly = "".join(functions.get(each.name, "") for each in assignments)
    symbols = {each.name: _ptx_symbol(each.name) if target.driver == "cuda" else each.name for each in assignments}
    for name_in_mlir, symbol in symbols.items():
        assembly = assembly.replace(f".entry {symbol}(", f".entry {name_in_mlir}(")
    dispatches = tuple(
        Dispatch(
            each.name,
            each.script.name if each.script else "",
            each.scheduled.numbers() if each.scheduled else {},
            each.reason,
            *launch_sizes.get(each.name, ((1, 1, 1), 0)),
            code_object=next((i for i, image in enumerate(images) if _defines(image, symbols[each.name])), 0),
            symbol=symbols[each.name] if symbols[each.name] != each.name else "",
        )
        for each in assignments
    )
    places = tuple((vmfb.index(image), len(image)) for image in images)
    module = Module(name, target.name, tuple(flags), dispatches, places, cpu_level(target), tuple(pools.values()))
    files |= {name + manifest.VMFB: vmfb, name + manifest.ASSEMBLY: assembly.encode()}
    return _Compiled(module, files, hal, tuple(pools), scripted)


_ASSEMBLY = {"hip": "rocmasm", "cuda": "ptx", "cpu": "s"}
_IMAGES = (".hsaco", ".ptx")


def _ptx_symbol(name: str) -> str:
    return re.sub(rb"\W", b"_", name.encode()).decode()


def _defines(image: bytes, name: str) -> bool:
    return f"\0{name}.kd\0".encode() in image or f".entry {name}(".encode() in image


def write_payload(folder: iree.Workspace, source: Source) -> None:
    folder.write(iree.PAYLOAD, source.data)
    is_text = not source.data.startswith(BYTECODE_MAGIC)
    folder.sources[iree.PAYLOAD] = (source.label, source.data.decode() if is_text else "")


def _scripted(modules: Sequence[str]) -> dict[str, set[str]]:
    found = {}
    for text in modules:
        _root, functions = ir.functions_in(text)
        for name, function in functions.items():
            ops = [function, *ir.walk(function)]
            if any(
                mark in op.attributes
                for op in ops
                for mark in ("translation_info", "compilation_info", "lowering_config")
            ):
                found[name] = {op.name for op in ops}
    return found


def _launch_sizes(executables: str) -> dict[str, tuple[tuple[int, int, int], int]]:
    sizes, root = {}, ir.parse(executables)
    for op in ir.walk(root):
        if op.name == "hal.executable.export":
            x, y, z = (size.value for size in op.attributes["workgroup_size"])
            shared = op.attributes["workgroup_local_memory"].value if "workgroup_local_memory" in op.attributes else 0
            sizes[ir.symbol(op)] = ((x, y, z), shared)
    return sizes
