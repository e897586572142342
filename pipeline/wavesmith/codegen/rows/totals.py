"""The running values of one pass's reductions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from wavesmith.codegen.emitter import Emitter
from wavesmith.codegen.rows.terms import IDENTITIES, Online, Term
from wavesmith.codegen.rows.vectors import Combine, Vectors, pairwise
from wavesmith.codegen.values import Value, where

Totals = dict[Term, Value]


class Share(NamedTuple):
    """Some more of a row: what each reduction takes from it, and whether it exists."""

    values: Totals  # an online sum has none for a vector of elements, and for a part of a row its own sum
    exists: Value | bool


def _vectors_of(value: Value) -> Vectors:
    if isinstance(value.body, Emitter):
        return Vectors(value.body, 1)
    assert isinstance(value.body, Vectors)
    return value.body


def _combiner(term: Term) -> Combine:
    return lambda a, b: _vectors_of(a).copy((f"arith.{term.detail}", ""), [a, b], a.type)


def _identity(term: Term) -> float:
    return IDENTITIES[term.detail](int(term.type[1:]))


def _shift(maximum: Value) -> Value:
    """What an online sum has subtracted. An infinity would make NaN of a row that only starts with -inf."""
    return where(abs(maximum).equals(math.inf), 0, maximum)


class Reductions:
    def __init__(self, terms: Sequence[Term], online: Mapping[Term, Online]) -> None:
        self.terms, self.online = list(terms), {term: online[term] for term in terms if term in online}
        self.plain = [term for term in terms if term not in online]

    def start(self, vectors: Vectors) -> Totals:
        return {term: vectors.constant(_identity(term), term.type) for term in self.terms}

    def _power(self, term: Term, value: Value, shift: Value) -> Value:
        vectors = _vectors_of(value)
        return vectors.copy(self.online[term].power.detail, [value - vectors.of(shift)], term.type)

    def added(self, totals: Totals, shares: Sequence[Share]) -> Totals:
        def joined(term: Term, total: Value, values: Sequence[Value]) -> Value:
            """Among themselves first, which keeps the chain of a sum's roundings short."""
            combine, vectors, own = _combiner(term), _vectors_of(total), []
            for value, share in zip(values, shares, strict=True):
                is_wider = value.spelled != total.spelled
                one = vectors.of(pairwise(_vectors_of(value).split(value), combine)) if is_wider else value
                own.append(one if isinstance(share.exists, bool) else where(share.exists, one, _identity(term)))
            return combine(total, pairwise(own, combine))

        new = {term: joined(term, totals[term], [share.values[term] for share in shares]) for term in self.plain}
        for term, (maximum, _, _) in self.online.items():
            shift = _shift(new[maximum])
            powers = [self._power(term, share.values[maximum], shift) for share in shares]
            values = [p * s.values[term] if term in s.values else p for p, s in zip(powers, shares, strict=True)]
            new[term] = joined(term, totals[term] * self._power(term, totals[maximum], shift), values)
        return new

    def merged(self, totals: Totals, merge: Callable[[list[Value], list[Combine]], list[Value]]) -> Totals:
        """With those that others hold. `merge` combines each value with theirs."""

        def together(own: Totals) -> Totals:
            return dict(zip(own, merge(list(own.values()), list(map(_combiner, own))), strict=True)) if own else {}

        new = together({term: totals[term] for term in self.plain})
        sums = {
            term: totals[term] * self._power(term, totals[m], _shift(new[m])) for term, (m, *_) in self.online.items()
        }
        return new | together(sums)

    def of_lanes(self, totals: Totals, scalars: Vectors) -> Totals:
        def merge(values: list[Value], combiners: list[Combine]) -> list[Value]:
            return [scalars.of(pairwise(_vectors_of(v).split(v), c)) for v, c in zip(values, combiners, strict=True)]

        return self.merged(totals, merge)

    def finish(self, totals: Totals, known: Totals, value_of: Callable[[Term], Value]) -> None:
        """Put their values among the `known`. An online sum goes over to the shift that the dispatch asked for."""
        known |= {term: totals[term] for term in self.plain}
        for term, (maximum, _, shift) in self.online.items():
            known[term] = totals[term] * self._power(term, _shift(totals[maximum]), value_of(shift))
