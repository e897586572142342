"""What IREE is known to get wrong, and the transform script that steers each dispatch round it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from wavesmith.codegen.expression.lowering import math_op
from wavesmith.codegen.templates import render
from wavesmith.codegen.values import Body, Value
from wavesmith.compiler import ir, iree
from wavesmith.compiler.library import string_literal
from wavesmith.targets import Target, cpu_level

Signature = tuple[str, tuple[str, ...]]  # an op's name, and its operands' element types
WIDENINGS = ("arith.extf", "arith.extsi")


class _FloatMode(NamedTuple):
    read: str
    write: str
    flushing_bits: int


# The register passes through memory on x86, past the 128 bytes under the stack pointer that the function may be using.
_X86 = _FloatMode(
    "lea -136(%rsp), %rsp; stmxcsr (%rsp); mov (%rsp), $0; lea 136(%rsp), %rsp",
    "lea -136(%rsp), %rsp; mov $0, (%rsp); ldmxcsr (%rsp); lea 136(%rsp), %rsp",
    0x8040,
)
_AARCH64 = _FloatMode("mrs $0, fpcr", "msr fpcr, $0", 1 << 24)


class _Function(NamedTuple):
    op: str
    operands: tuple[str, ...]
    arguments: str
    lines: list[str]
    result: str


@dataclass(frozen=True)
class Corrections:
    functions: tuple[Signature, ...] = ()  # that give way to those of expressions
    without_matrix: tuple[tuple[str, str], ...] = ()  # a dispatch, and the target that it is to be compiled for

    def script(self, target: Target) -> str:
        """Empty if there is nothing to mend."""
        level = cpu_level(target)
        if not (level or self.functions or self.without_matrix):
            return ""
        return render(
            "corrections.mlir",
            functions=[_function(signature, target) for signature in self.functions],
            without_matrix=[(string_literal(name), described) for name, described in self.without_matrix],
            cpu=level and (_AARCH64 if level == "aarch64" else _X86),
        )


def is_float_mode(op: ir.Operation) -> bool:
    return op.name == "llvm.inline_asm" and op.attributes["asm_string"].value in (*_X86[:2], *_AARCH64[:2])


def _function(signature: Signature, target: Target) -> _Function:
    (op, operands), body = signature, Body()
    arguments = [Value(body, f"%argument{i}", each) for i, each in enumerate(operands)]
    function = math_op(op, operands[0], target)
    assert function
    result = function(*arguments).name
    return _Function(op, operands, ", ".join(f"{each.name}: {each.type}" for each in arguments), body.lines, result)


def unreliable_functions(ops: Iterable[ir.Operation], target: Target) -> tuple[Signature, ...]:
    found = {(op.name, tuple(map(ir.element_of, op.operands))) for op in ops if op.name.startswith(("math.", "arith."))}
    return tuple(sorted((op, types) for op, types in found if types and math_op(op, types[0], target)))


def is_plain_product(op: ir.Operation) -> bool:
    """Whether a linalg op's body only multiplies its two inputs, perhaps widened, and adds that to its result."""
    if len(op.operands) != 3 or len(op.results) != 1:
        return False
    a, b, total = op.regions[0].blocks[0].arguments
    *steps, ending = ir.children(op)
    origins = {a: a, b: b}
    origins |= {step.result: step.operands[0] for step in steps if step.name in WIDENINGS}
    rest = [step for step in steps if step.name not in WIDENINGS]
    if [step.name for step in rest] not in (["arith.mulf", "arith.addf"], ["arith.muli", "arith.addi"]):
        return False
    product, added = rest
    return (
        {origins.get(operand) for operand in product.operands} == {a, b}
        and set(added.operands) == {product.result, total}
        and ending.operands[0] == added.result
    )


def unusual_products(functions: Iterable[ir.Operation]) -> tuple[tuple[str, str], ...]:
    """For `Corrections.without_matrix`."""
    found = []
    for function in functions:
        reductions = [op for op in ir.walk(function) if ir.reduces(op) and len(op.operands) == 3]
        described = str(function.parent.parent.attributes["target"])
        if not all(map(is_plain_product, reductions)) and "mma = " in described:
            found.append((ir.symbol(function), iree.without_matrix_instructions(described)))
    return tuple(found)


def flags_for_reductions(root: ir.Operation) -> tuple[str, ...]:
    """IREE fails to share a reduction that subtracts among lanes, and it makes an added negation a subtraction."""
    for reduction in filter(ir.reduces, ir.walk(root)):
        *steps, _ = ir.children(reduction)
        last = [step for step in steps if step is steps[-1] or set(step.results) & set(steps[-1].operands)]
        if any(step.name in ("arith.subf", "arith.subi", "arith.negf") for step in last):
            return ("--iree-codegen-llvmgpu-use-reduction-vector-distribution=false",)
    return ()
