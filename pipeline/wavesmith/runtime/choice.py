"""Choose a variant for each piece of a call, and turn its formulas into calls of vmfb functions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from wavesmith.bundle import scalars
from wavesmith.bundle.formula import TURN, UNITS, Placed, evaluate, holds
from wavesmith.bundle.manifest import Argument, Bundle, Memory, Variant, Word
from wavesmith.dtypes import DTYPES
from wavesmith.runtime.folds import Fold, Piece
from wavesmith.runtime.folds.broadcast import part_of, within_limits
from wavesmith.runtime.folds.rows import Rows
from wavesmith.runtime.invocation import Buffer, Invocation, Scalar

# The variants to try on a piece, and the bundle that has their code.
Offer = Callable[[Piece], tuple[Bundle, Sequence[Variant]] | None]


class NoVariant(Exception):
    """None takes these views, however they are cut."""


def known_of(piece: Piece, units: int) -> dict[Any, Any]:
    """The scratch follows the piece's arrays."""
    return {**dict(enumerate([*piece, Placed(())])), UNITS: max(1, units)}


def choose(variants: Iterable[Variant], known: Any) -> Variant | None:
    able: list[Variant] = []
    for variant in variants:
        if (not able or variant.group == able[0].group != "") and all(holds(each, known) for each in variant.requires):
            able.append(variant)
    return min(able, key=lambda each: evaluate(each.cost, known)) if len(able) > 1 else next(iter(able), None)


def invocations(fold: Fold, pieces: Iterable[Piece], offer: Offer, units: int) -> Iterator[tuple[Invocation, int]]:
    """Each with the bytes of scratch that its variant needs."""
    for piece in pieces:
        offered = offer(piece)
        if not offered or not (variant := choose(offered[1], known_of(piece, units))):
            if not (parts := list(fold.smaller(piece))):
                raise NoVariant
            yield from invocations(fold, parts, offer, units)
            continue
        rest: Iterable[Piece] = ()
        if isinstance(fold, Rows):
            piece, rest = fold.in_multiples(piece, variant.row_multiple)
        elif variant.row_multiple > 1 and (left := piece[-1].sizes[-1] % variant.row_multiple):
            *outer, length = piece[-1].sizes
            rest = within_limits(part_of(piece, len(outer), length - left, length))
            piece = part_of(piece, len(outer), 0, length - left)
        known, module = known_of(piece, units), offered[0].module(variant.module)
        scratch = evaluate(variant.scratch, known)
        for call in variant.calls:
            for turn in range(evaluate(call.times, known)):
                arguments = tuple(_worked_out(each, known | {TURN: turn}) for each in call.arguments.values())
                yield Invocation(offered[0], module, call.function, arguments), scratch
        yield from invocations(fold, rest, offer, units)


def _worked_out(argument: Argument, known: Any) -> Buffer | Scalar | int:
    if isinstance(argument, Word):
        return evaluate(argument.formula, known)
    if not isinstance(argument, Memory):
        return Scalar(scalars.evaluator(argument.formula), DTYPES[argument.dtype])
    array, shape = known[argument.array], tuple(evaluate(size, known) for size in argument.shape)
    shift = 0 if 0 in shape else array.start * array.item_size + evaluate(argument.shift, known)
    return Buffer(argument.array, shift, DTYPES[argument.dtype], shape, argument.is_bare)
