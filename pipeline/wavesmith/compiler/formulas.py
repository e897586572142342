"""Follow a function's integer arithmetic, as formulas of its arguments."""

from typing import Any

from wavesmith.bundle.formula import Formula

_SIGNED = {
    "addi": "add", "subi": "sub", "muli": "mul", "divsi": "divs", "remsi": "rems", "ceildivsi": "ceildivs",
    "floordivsi": "floordivs", "minsi": "mins", "maxsi": "maxs", "andi": "and", "ori": "or", "xori": "xor",
    "shli": "shl", "shrsi": "shrs",
}  # fmt: skip
_UNSIGNED = {
    "divui": "divu", "remui": "remu", "ceildivui": "ceildivu", "minui": "minu", "maxui": "maxu", "shrui": "shru",
}  # fmt: skip
# arith.cmpi's predicates in their order, as (test, operands swapped, result negated).
_PREDICATES = [
    ("eq", False, False), ("eq", False, True),
    ("lts", False, False), ("lts", True, True), ("lts", True, False), ("lts", False, True),
    ("ltu", False, False), ("ltu", True, True), ("ltu", True, False), ("ltu", False, True),
]  # fmt: skip


def _width(value: Any) -> int:
    name = str(value.type)
    return 64 if name == "index" else int(name.lstrip("bfi"))


def _wrapped(formula: Formula, bits: int, how: str = "sign_extend") -> Formula:
    """Narrow values are kept sign-extended, except i1, which is 0 or 1."""
    return formula if bits == 64 else ["zero_extend" if bits == 1 else how, formula, bits]


def is_arithmetic(op: Any) -> bool:
    return bool(op.name.startswith("arith.") or op.name in ("util.assume.int", "util.align"))


def follow(op: Any, numbers: dict[Any, Formula]) -> None:
    """Adds the op's results to `numbers`. One that cannot be followed is left out."""
    name, operands = op.name.rpartition(".")[2], list(op.operands)
    if not all(operand in numbers for operand in operands):
        return
    args = [numbers[operand] for operand in operands]
    if name == "int":
        numbers.update(zip(op.results, args, strict=True))
    elif name == "constant":
        if isinstance(value := getattr(op.attributes["value"], "value", None), int):
            numbers[op.result] = int(value)
    elif name in _SIGNED:
        numbers[op.result] = _wrapped([_SIGNED[name], *args], _width(op.result))
    elif name in _UNSIGNED:
        bits = _width(op.result)
        numbers[op.result] = _wrapped([_UNSIGNED[name], *(_wrapped(a, bits, "zero_extend") for a in args)], bits)
    elif name in ("extui", "index_castui"):
        numbers[op.result] = _wrapped(_wrapped(args[0], _width(operands[0]), "zero_extend"), _width(op.result))
    elif name in ("extsi", "index_cast", "trunci", "bitcast"):
        is_bit = name != "trunci" and _width(operands[0]) == 1
        numbers[op.result] = ["sub", 0, args[0]] if is_bit else _wrapped(args[0], _width(op.result))
    elif name == "cmpi":
        test, swapped, negated = _PREDICATES[op.attributes["predicate"].value]
        truth = [test, *(reversed(args) if swapped else args)]
        numbers[op.result] = ["xor", truth, 1] if negated else truth
    elif name == "select":
        numbers[op.result] = ["select", *args]
    elif name == "align":
        numbers[op.result] = ["mul", ["ceildivu", *args], args[1]]
