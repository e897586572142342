"""What a bundle says about its kernels. docs/formats.md describes the file."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, structs

from wavesmith.bundle.formula import Formula
from wavesmith.bundle.plan import Copy, Launch, Plan, Weight
from wavesmith.bundle.scalars import Passed

FORMAT = 3
VMFB, ASSEMBLY, PAYLOAD, SCRIPT, CORRECTIONS = ".vmfb", ".s", ".mlir", ".transform.mlir", ".corrections.mlir"

# How a call's arrays, of any rank and size, become the pieces that variants take. See wavesmith.runtime.folds.
Fold = Literal["flat", "broadcast", "matrix", "rows"]
# How an array that follows a product spreads over its result.
Spread = Literal["matrix", "row", "column", "item"]
# An array's place in its fold. "a" is [..., M, K], "b" is [..., K, N] and "w" is [..., N, K].
# A "flat" one may have any shape of the right count, "room" any length, and a "count" says how much of that was filled.
# A "table" has one more axis in front, which the inputs under `looks_up` index.
Role = Literal["", "a", "b", "w", "flat", "room", "count", "table"] | Spread
# What is done with an array's values. As an index, a divisor or a shift count, it may hold only some.
Use = Literal["index", "angle", "power", "levels", "ends"]


class Parameter(Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: str
    is_scalar: bool = False
    # None: the fold decides. A name stands for a size that is the same wherever the name appears.
    shape: tuple[int | str | list[Any], ...] | None = None
    result: int | None = None  # the function writes this result into this argument
    reads: tuple[str, ...] = ()  # the inputs that a result may replace, element for element
    is_updated: bool = False  # the function changes this argument in place
    is_overwritten: bool = False  # IREE reuses its memory though nothing asks it to, so the function gets a copy
    uses: tuple[Use, ...] = ("index",)
    role: Role = ""
    is_size: bool = False  # a scalar that formulas read
    is_returned: bool = False  # a result that the function allocates
    looks_up: tuple[str, ...] = ()

    @property
    def is_storage(self) -> bool:
        """Room for a result, which the caller does not pass."""
        return self.result is not None and self.shape is None


class Dispatch(Struct, frozen=True, omit_defaults=True):
    """One compiled device function."""

    name: str
    script: str  # the transform script that it took; empty if it kept IREE's schedule
    schedule: dict[str, int | bool | str] = {}
    reason: str = ""  # why it kept IREE's
    block: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0  # to ask for at launch
    code_object: int = 0
    symbol: str = ""  # in the code object, where that is not its name


class Function(Struct, frozen=True, omit_defaults=True):
    """One function of a vmfb, which launches dispatches."""

    dispatches: tuple[str, ...] = ()
    plan: Plan | None = None
    no_plan_reason: str = ""


class Module(Struct, frozen=True, omit_defaults=True):
    """One vmfb for one target. Its files are `name` with each of the suffixes above."""

    name: str
    target: str
    flags: tuple[str, ...]
    dispatches: tuple[Dispatch, ...]
    code_objects: tuple[tuple[int, int], ...] = ()  # offset and length in the vmfb
    cpu_level: str = ""
    constants: tuple[tuple[int, int], ...] = ()  # offset and length in the vmfb
    parameters: tuple[Parameter, ...] = ()  # what it loads from a parameter file, each named SCOPE::KEY
    weights: tuple[Weight, ...] = ()
    setup: tuple[Launch | Copy, ...] = ()  # run once, before any plan; its buffers are the weights
    functions: dict[str, Function] = {}
    chip: dict[str, Any] = {}  # the target's facts, if a user's file stated them


class Memory(Struct, frozen=True, omit_defaults=True, tag="memory"):
    """An argument that starts on a 64-byte boundary, `shift` bytes from the first element of a piece's array."""

    array: int
    dtype: str
    shape: tuple[Formula, ...]
    shift: Formula = 0
    is_bare: bool = False  # the function wants a !hal.buffer, not a tensor


class Word(Struct, frozen=True, tag="word"):
    dtype: str
    formula: Formula


Argument = Memory | Word | Passed


class FunctionCall(Struct, frozen=True, omit_defaults=True):
    function: str
    arguments: dict[str, Argument]  # in order
    times: Formula = 1


class Variant(Struct, frozen=True, omit_defaults=True):
    """One way to run a piece of a call. Its formulas count the inputs, then the results, then the scratch."""

    name: str
    calls: tuple[FunctionCall, ...]
    requires: tuple[Formula, ...] = ()  # none may be zero
    group: str = ""  # a piece takes the first variant that it can, or the cheapest of that one's group
    cost: Formula = 0
    scratch: Formula = 0  # bytes
    row_multiple: int = 1  # it takes this much of the last axis at a time, and leaves the rest to another
    guard: dict[str, Any] = {}  # what it takes, in its family's words, for people and tools
    module: str = ""


class Kernel(Struct, frozen=True, omit_defaults=True):
    name: str
    family: str
    definition: dict[str, Any]  # as kernels.toml would give it
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    variants: tuple[Variant, ...] = ()
    requires: tuple[Formula, ...] = ()  # of the arguments, beyond their shapes; none may be zero
    fold: Fold = "flat"
    copies: tuple[Variant, ...] = ()  # each copies an array of one type from any view to any other

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.inputs + self.outputs

    @property
    def passed(self) -> tuple[Parameter, ...]:
        """The inputs that a caller brings."""
        return tuple(each for each in self.inputs if not each.is_storage)

    @property
    def returned(self) -> tuple[Parameter, ...]:
        """What a call without out= gives. Counts are left out where they only give the other results their lengths."""
        return self.outputs[:-1] if any(each.role == "room" for each in self.outputs) else self.outputs


class Manifest(Struct, frozen=True):
    format: int
    iree_version: str
    modules: tuple[Module, ...]
    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    files: dict[str, bytes]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(module.target for module in self.manifest.modules))

    def module(self, name: str) -> Module:
        return next(module for module in self.manifest.modules if module.name == name)

    def on(self, target: str, variants: tuple[Variant, ...]) -> list[Variant]:
        own = {module.name for module in self.manifest.modules if module.target == target}
        return [variant for variant in variants if variant.module in own]

    def functions(self, kernel: Kernel, target: str) -> list[tuple[Module, Variant, FunctionCall]]:
        """Each function that a kernel may call, once, with the first variant that does."""
        found: dict[tuple[str, str], tuple[Module, Variant, FunctionCall]] = {}
        for variant in self.on(target, kernel.variants + kernel.copies):
            for call in variant.calls:
                found.setdefault((variant.module, call.function), (self.module(variant.module), variant, call))
        return list(found.values())

    def only(self, kernel: Kernel) -> "Bundle":
        return Bundle(structs.replace(self.manifest, kernels=(kernel,)), self.files)

    def assembly(self, module: Module) -> str:
        return self.files.get(module.name + ASSEMBLY, b"").decode()

    def code_object(self, module: Module, number: int) -> bytes:
        offset, length = module.code_objects[number]
        return self.files[module.name + VMFB][offset : offset + length]


def in_module(kernel: Kernel, name: str) -> Kernel:
    """With all its variants in the module of that name."""
    variants, copies = (
        tuple(structs.replace(v, module=name) for v in each) for each in (kernel.variants, kernel.copies)
    )
    return structs.replace(kernel, variants=variants, copies=copies)


def merge(bundles: list[Bundle]) -> Bundle:
    """One bundle. Kernels of one name become one kernel with all their variants."""
    kernels: dict[str, Kernel] = {}
    for kernel in (kernel for bundle in bundles for kernel in bundle.manifest.kernels):
        if known := kernels.get(kernel.name):
            kernel = structs.replace(
                known, variants=known.variants + kernel.variants, copies=known.copies + kernel.copies
            )
        kernels[kernel.name] = kernel
    modules = tuple(module for bundle in bundles for module in bundle.manifest.modules)
    manifest = Manifest(FORMAT, bundles[0].manifest.iree_version, modules, tuple(kernels.values()))
    return Bundle(manifest, {name: data for bundle in bundles for name, data in bundle.files.items()})
