"""Run iree-compile, collect what it makes, and turn its diagnostics into short errors."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from wavesmith import forks
from wavesmith.errors import CompileError
from wavesmith.targets import Target, cpu_level

# A path that the compiler sees ends up in the vmfb, so it only ever sees these.
PAYLOAD, LIBRARY, OUTPUT, DUMPS = "payload.mlir", "library.mlir", "module.vmfb", "stages"
CORRECTIONS = "corrections.mlir"
LIBRARY_FLAG = "--iree-codegen-transform-dialect-library={}"
CORRECTIONS_FLAG = (
    "--iree-hal-preprocess-executables-with="
    'builtin.module(iree-preprocessing-transform-interpreter{{transform-spec-path="{}"}})'
)
_TRANSLATION_PASS = "iree-hal-translate-all-executables"
_SCRIPT_PASS = "iree-codegen-materialize-user-configs"
# With its threads on, the compiler can hang on a module of several dispatches. Compiles run side by side instead.
_PROCESS_FLAGS = ("--mlir-disable-threading", "--mlir-print-op-on-diagnostic=false")
_COMMON_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    # These two keep the host code a straight list of kernel launches, which a plan can record.
    "--iree-hal-indirect-command-buffers=false",
    "--iree-stream-emulate-memset",
)
# IREE generates the assembly and the code object separately, from two copies of the LLVM module. Loop strength
# reduction goes by the order of a value's uses, which copying changes, so with it the text is not the code.
# The second lets sums stay in accumulator registers, in a kernel that asks for some.
_AMD_FLAGS = ("--disable-lsr", "--amdgpu-mfma-vgpr-form=false")


@dataclass(frozen=True)
class Options:
    timeout: float = 300  # seconds for each run of the compiler
    keep_ir: Path | None = None
    is_one_module: bool = False  # all of a kernel's variants must share one vmfb
    flags: tuple[str, ...] = ()  # the user's, which come after ours


def find_compiler() -> Path | None:
    """The executable itself: the wheel's Python wrapper takes longer to start than a small compile."""
    spec = importlib.util.find_spec("iree.compiler")
    for folder in (spec.submodule_search_locations or []) if spec else []:
        if found := shutil.which("iree-compile", path=Path(folder, "_mlir_libs")):
            return Path(found)
    return None


def require_compiler() -> Path:
    if compiler := find_compiler():
        return compiler
    raise CompileError("compiling needs the iree-base-compiler package, which is not installed")


@cache
def version() -> str:
    return importlib.metadata.version("iree-base-compiler")


@cache
def flags_for(target: Target) -> tuple[str, ...]:
    return (*_device_flags(target), *(_AMD_FLAGS if target.driver == "hip" else ()), *_COMMON_FLAGS)


def _device_flags(target: Target) -> list[str]:
    if target.driver == "cpu":
        level = cpu_level(target)
        machine, cpu = ("aarch64", "generic") if level == "aarch64" else ("x86_64", level)
        device = [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={machine}-unknown-linux-gnu",
            f"--iree-llvmcpu-target-cpu={cpu}",
            "--iree-llvmcpu-debug-symbols=false",
        ]
    elif target.driver == "cuda":
        # IREE knows no newer chip, and the driver compiles this PTX for any of them.
        device = ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"]
    elif target.iree_model != target.name:
        device = [f"--iree-hal-target-device={_describe_device(target)}", f"--iree-rocm-target={target.iree_model}"]
    else:
        device = ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.name}"]
    return device


def _describe_device(target: Target) -> str:
    """IREE's description of a similar chip, under this one's name."""
    flags = ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.iree_model}", "--mlir-print-local-scope"]
    with workspace(Options(), "") as folder:
        folder.write(PAYLOAD, b"module {}")
        folder.run([*flags, "--compile-to=preprocessing"])
        (device,) = re.findall(r"#hal\.device\.target<.*>(?= : !hal\.device)", folder.text(OUTPUT))
    device = device.replace(f'"{target.iree_model}"', f'"{target.name}"')
    return str(device if target.matrix else without_matrix_instructions(device))


def without_matrix_instructions(described: str) -> str:
    return re.sub(r"\b(scaled_)?mma = \[.*?\], ", "", described)


@dataclass
class Workspace:
    """A scratch folder for one module. `sources` maps a name in the compiler's messages to (label, text)."""

    path: Path
    options: Options
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)

    def write(self, name: str, data: bytes) -> None:
        (self.path / name).write_bytes(data)

    def correct(self, script: str) -> list[str]:
        """The flags that apply it."""
        self.write(CORRECTIONS, script.encode())
        return [CORRECTIONS_FLAG.format(CORRECTIONS)] if script else []

    def text(self, pattern: str) -> str:
        return "".join(path.read_text(encoding="utf-8") for path in sorted(self.path.glob(pattern)))

    def stage(self, name: str) -> str:
        return self.text(f"{DUMPS}/*.[0-9]*.{name}.mlir")

    def after_script(self) -> list[str]:
        """Each dispatch's module, as the transform script left it."""
        paths = sorted(self.path.glob(f"{DUMPS}/script/**/*{_SCRIPT_PASS}.mlir"))
        return [path.read_text(encoding="utf-8") for path in paths]

    def compile(self, flags: Sequence[str]) -> bytes:
        shutil.rmtree(self.path / DUMPS, ignore_errors=True)
        dumps = [
            f"--dump-compilation-phases-to={DUMPS}",
            f"--iree-hal-dump-executable-intermediates-to={DUMPS}",
            f"--iree-hal-dump-executable-binaries-to={DUMPS}",
            f"--mlir-print-ir-after={_SCRIPT_PASS}",
            f"--mlir-print-ir-before={_TRANSLATION_PASS}",
            f"--mlir-print-ir-tree-dir={DUMPS}/script",
        ]
        self.run([*flags, *dumps])
        return (self.path / OUTPUT).read_bytes()

    def run(self, flags: Sequence[str]) -> None:
        try:
            finished = forks.run(
                [require_compiler(), PAYLOAD, *flags, *_PROCESS_FLAGS, "-o", OUTPUT],
                cwd=self.path,
                # After a crash, naming the stack's frames can take a minute. The linker trips on spaces in TMPDIR.
                env={**os.environ, "LLVM_DISABLE_SYMBOLIZATION": "1", "TMPDIR": "."},
                stdin=subprocess.DEVNULL,
                encoding="utf-8",
                errors="replace",
                timeout=self.options.timeout,
            )
        except subprocess.TimeoutExpired:
            raise CompileError(f"the compiler did not finish in {self.options.timeout:g} s{self._suspect()}") from None
        # Given a script that it cannot load, IREE reports an error, carries on without it, and exits with 0.
        if message := first_error(finished.stderr, self.sources):
            raise CompileError(message)
        if finished.returncode:
            cause = "crashed" if finished.returncode < 0 else f"failed: {finished.stderr.strip()[:200]}"
            raise CompileError(f"the compiler {cause}")

    def _suspect(self) -> str:
        """Where it was when it was stopped, going by what it had written."""
        # LLVM takes all dispatches at once, and is slow on long functions.
        if functions := re.findall(
            r'^define .*?@"?([^("]+)"?\((.*?)^}', self.text(f"{DUMPS}/*.linked.ll"), re.M | re.S
        ):
            return f"; the longest dispatch that LLVM was given is {max(functions, key=lambda each: len(each[1]))[0]}"
        begun = sorted(self.path.glob(f"{DUMPS}/script/**/*{_TRANSLATION_PASS}.mlir"), key=os.path.getmtime)
        names = re.findall(r'func\.func @"?([^("]+)', begun[-1].read_text(encoding="utf-8")) if begun else []
        return f", and was lowering {names[0]}" if names else ", and had begun no dispatch"


@contextmanager
def workspace(options: Options, name: str) -> Iterator[Workspace]:
    folder = tempfile.mkdtemp(prefix="wavesmith-")  # a forked child would remove a TemporaryDirectory as it exits
    try:
        yield Workspace(Path(folder), options)
    finally:
        if options.keep_ir:
            shutil.copytree(folder, options.keep_ir / name, dirs_exist_ok=True)
        shutil.rmtree(folder, ignore_errors=True)


_DIAGNOSTIC = re.compile(r"^(?:(.*?):(\d+)(?::(\d+))?: |\S+: )?error: (.*)$", re.MULTILINE)


def first_error(diagnostics: str, sources: Mapping[str, tuple[str, str]]) -> str:
    """The first error, with the line that it points at. The rest are mostly its consequences."""
    match = _DIAGNOSTIC.search(diagnostics)
    if not match:
        return ""
    name, line, column, message = match.groups()
    return locate(sources.get(name), int(line or 0), int(column or 0), message)


def locate(source: tuple[str, str] | None, line: int, column: int, message: str) -> str:
    message = message if len(message) <= 240 else message[:240] + "..."
    if source is None:
        return message
    label, text = source
    lines = text.split("\n")
    shown = f"\n    {lines[line - 1].strip()[:160]}" if text and 0 < line <= len(lines) else ""
    return f"{label}:{line}:{column}: {message}{shown}" if line else f"{label}: {message}"
