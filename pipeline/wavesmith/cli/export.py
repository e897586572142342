"""Write a bundle's schedules and flags for plain iree-compile, and its C launchers and plans for other hosts."""

import argparse
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import structs

from wavesmith.bundle.manifest import CORRECTIONS, PAYLOAD, SCRIPT, VMFB, Bundle, Kernel, Module, Parameter
from wavesmith.cli import c_launcher
from wavesmith.cli.inspect import add_selection, read_selection
from wavesmith.compiler import iree
from wavesmith.compiler.build import BYTECODE_MAGIC
from wavesmith.errors import BundleError, SpecError
from wavesmith.files import Generated, check_outputs

PLAN_FORMAT = 1
_SCRIPTS = ((SCRIPT, iree.LIBRARY_FLAG, iree.LIBRARY), (CORRECTIONS, iree.CORRECTIONS_FLAG, iree.CORRECTIONS))
_ONE_THREAD = "--mlir-disable-threading"  # with its threads on, the compiler can hang


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write to")


def run(options: argparse.Namespace) -> None:
    folder = options.output
    if options.file.suffix.lower() in (".mlir", ".mlirbc", ".toml"):
        raise SpecError(
            f"export takes a bundle; first run: wavesmith compile {options.file} --target TARGET -o FILE.wsb"
        )
    if "@" in str(folder):
        raise SpecError(f"IREE cannot read a library under {folder}, because it gives @ another meaning")
    bundle, kernels, targets = read_selection(options)
    files: dict[str, bytes] = {}
    lines: dict[str, list[str]] = {}
    for kernel, target in ((kernel, target) for kernel in kernels for target in targets):
        modules = list({module.name: module for module, *_ in bundle.functions(kernel, target)}.values())
        for module in (module for module in modules if module.name not in lines):
            lines[module.name] = _for_iree(bundle, module, folder, files)
        for module in modules:
            name = f"{kernel.name}.{target}" if len(modules) == 1 else module.name
            lines[module.name] += _for_hosts(bundle, module, kernel, name, folder, files)
        try:
            source = c_launcher.write(bundle, kernel, target, files)
            lines[modules[-1].name].append(f"{folder / source} launches {kernel.name} from C")
        except c_launcher.NoLauncher as reason:
            lines[modules[-1].name] += [f"{kernel.name} has no C launcher, because {reason}"] * bool(str(reason))
    for name in files:
        if _file_name(name) != name:
            raise BundleError(f"{options.file} names a file {name!r}, which cannot be written under {folder}")
    exported = Generated(folder)
    check_outputs([exported.output(name, data) for name, data in files.items()], [options.file])
    for name, data in files.items():
        exported.write(name, data)
    print("\n".join(line for name, own in lines.items() for line in (name, *(f"  {each}" for each in own))))
    print(f"\nWith IREE {bundle.manifest.iree_version}, each library gives every schedule, main-loop order included.")
    print("A library cannot carry:", *(f"  {each}" for each in _not_carried(kernels)), sep="\n")


def _not_carried(kernels: list[Kernel]) -> Iterator[str]:
    yield "the flags, without which the machine code differs"
    yield "a tuning spec of your own: IREE ignores one once it has a library"
    if any(kernel.family == "program" for kernel in kernels):
        yield "the checks on a program's sizes, which are in its plan; IREE's runtime makes none"
        yield "a change to the program, other than to its weights: compile and export it again"
    if any(kernel.family != "program" for kernel in kernels):
        yield "the choice among a kernel's variants, which its C launcher makes and its plan states"


def _file_name(name: str) -> str:
    """A function's name may hold anything."""
    return re.sub(r"[^\w.$-]|^\.", "_", name)


def _for_iree(bundle: Bundle, module: Module, folder: Path, files: dict[str, bytes]) -> list[str]:
    payload = bundle.files.get(module.name + PAYLOAD)
    if payload is None:
        raise BundleError("this vmfb holds no source or schedule, because wavesmith did not compile it")
    source, flag_file = module.name + PAYLOAD + "bc" * payload.startswith(BYTECODE_MAGIC), module.name + ".flags"
    files[source] = payload
    moved = {}
    for suffix, flag, compiled_as in _SCRIPTS:
        if module.name + suffix in bundle.files:
            files[module.name + suffix] = bundle.files[module.name + suffix]
            moved[flag.format(compiled_as)] = flag.format(folder / (module.name + suffix))
    flags = [moved.get(flag, flag) for flag in (*module.flags, _ONE_THREAD)]
    # LLVM splits a flag file at spaces, unless a backslash comes first.
    files[flag_file] = "".join(re.sub(r"""([\s"'\\])""", r"\\\1", flag) + "\n" for flag in flags).encode()
    command = ["iree-compile", folder / source, f"@{folder / flag_file}", "-o", module.name + VMFB]
    return [shlex.join(map(str, command))]


def _plain(parameter: Parameter) -> Parameter:
    """Without what only the plan's `call` explains."""
    shape = None if list in map(type, parameter.shape or ()) else parameter.shape
    return structs.replace(parameter, shape=shape, role="", is_size=False, is_returned=False)


def _for_hosts(
    bundle: Bundle, module: Module, kernel: Kernel, name: str, folder: Path, files: dict[str, bytes]
) -> list[str]:
    called = [
        (v, call, module.functions[call.function])
        for m, v, call in bundle.functions(kernel, module.target)
        if m is module
    ]
    if not module.code_objects:
        return [f"{kernel.name} has no code object or launch plan: on the CPU, IREE's runtime runs the vmfb"]
    suffix = ".ptx" if module.target == "cuda" else ".hsaco"
    images = [f"{module.name}{f'.{n}' if n else ''}{suffix}" for n in range(len(module.code_objects))]
    files |= {image: bundle.code_object(module, number) for number, image in enumerate(images)}
    if missing := next((function for *_, function in called if function.plan is None), None):
        return [f"{folder / images[0]}; {kernel.name} has no launch plan, because {missing.no_plan_reason}"]
    constants = [f"{module.name}.constants{number}.bin" for number in range(len(module.constants))]
    for file, (offset, length) in zip(constants, module.constants, strict=True):
        files[file] = bundle.files[module.name + VMFB][offset : offset + length]
    used = {dispatch for *_, function in called for dispatch in function.dispatches}
    own = {name: bundle.on(module.target, getattr(kernel, name)) for name in ("variants", "copies")}
    described = {
        "format": PLAN_FORMAT,
        "kernel": kernel.name,
        "family": kernel.family,
        "definition": kernel.definition,
        "target": module.target,
        "module": module.name,
        "call": structs.replace(kernel, **own),
        "inputs": list(map(_plain, kernel.inputs)),
        "outputs": list(map(_plain, kernel.outputs)),
        "requires": kernel.requires * (kernel.family == "program"),
        "dispatches": {
            each.name: {
                "symbol": each.symbol or each.name,
                "code_object": images[each.code_object],
                "block": each.block,
                "shared_bytes": each.shared_bytes,
            }
            for each in module.dispatches
            if each.name in used
        },
        "constants": constants,
        "parameters": module.parameters,
        "weights": module.weights,
        "setup": module.setup,
        "variants": [
            {
                "function": call.function,
                "arguments": list(call.arguments),
                "guard": variant.guard or None,
                "plan": function.plan,
            }
            for variant, call, function in called
        ],
    }
    plan_file = _file_name(f"{name}.plan.json")
    files[plan_file] = msgspec.json.format(msgspec.json.encode(described)) + b"\n"
    return [f"{folder / images[0]} and {folder / plan_file}"]
