"""Sizes that are known only at run time, as polynomials in unknowns that are never negative.

Two sizes are equal here only if they are equal on every run.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

_MAX_TERMS = 16  # Past this a polynomial proves nothing useful, and products of it would explode.
_serials = itertools.count()


class Atom:
    """An unknown: a free one, or the result of a function that polynomials cannot express."""

    def __init__(self, name: str | None = None, function: Hashable = None, operands: Iterable[Dim] = ()) -> None:
        self.name, self.function, self.operands = name, function, tuple(operands)
        self.serial = next(_serials)
        self.unknowns: frozenset[Atom] = unknowns_in(self.operands) or frozenset([self])


Monomial = tuple[Atom, ...]


@dataclass(frozen=True)
class Symbolic:
    terms: frozenset[tuple[Monomial, int]]

    def __add__(self, other: Dim) -> Dim:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _sum((_ordered(m + n), a * b) for m, a in self.terms for n, b in _terms(other))

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    @property
    def atom(self) -> Atom | None:
        """The unknown that this is, if it is nothing more."""
        (monomial, factor), *others = self.terms
        return monomial[0] if not others and factor == 1 and len(monomial) == 1 else None

    @property
    def name(self) -> str | None:
        """The name that the model's inputs give this size."""
        return self.atom.name if self.atom else None


Dim = int | Symbolic

_derived: weakref.WeakValueDictionary[Hashable, Atom] = weakref.WeakValueDictionary()


def fresh(name: str | None = None) -> Symbolic:
    """A size that equals no other."""
    return _of(Atom(name))


def derived(function: Hashable, *operands: Dim) -> Symbolic:
    """The size that `function` gives for `operands`, whatever it is: the same one each time."""
    return _of(_derived.setdefault((function, operands), Atom(function=function, operands=operands)))


def unknowns_in(dims: Iterable[object]) -> frozenset[Atom]:
    """The free unknowns that these sizes depend on."""
    atoms = (atom for dim in dims if isinstance(dim, Symbolic) for monomial, _ in dim.terms for atom in monomial)
    return frozenset().union(*(atom.unknowns for atom in atoms))


def is_size(dim: Dim | None) -> bool:
    """Whether `dim` is known not to be negative."""
    return dim is not None and all(factor >= 0 for _, factor in _terms(dim))


def exact_quotient(numerator: Dim, denominator: Dim) -> Dim | None:
    """The quotient, if every term of the numerator plainly holds the denominator."""
    if numerator == denominator != 0:
        return 1
    if len(_terms(denominator)) != 1:
        return None
    ((divisor, scale),) = _terms(denominator)
    if any(factor % scale or Counter(divisor) - Counter(monomial) for monomial, factor in _terms(numerator)):
        return None
    return _sum(
        (_ordered((Counter(monomial) - Counter(divisor)).elements()), factor // scale)
        for monomial, factor in _terms(numerator)
    )


def floor_quotient(numerator: Dim, denominator: int) -> Dim:
    """`numerator // denominator`, where the result is a size and the denominator is positive."""
    if isinstance(numerator, int):
        return numerator // denominator
    exact = exact_quotient(numerator, denominator)
    return derived("floor", numerator, denominator) if exact is None else exact


def broadcast(a: Dim, b: Dim) -> Dim:
    """Either of two unequal symbolic sizes may be 1 at run time, so the result equals neither."""
    if a == b or b == 1 or _is_capped(b, a):
        return a
    if a == 1 or isinstance(b, int) or _is_capped(a, b):
        return b
    if isinstance(a, int):
        return a
    members = {*broadcast_members(a), *broadcast_members(b)}
    return derived("broadcast", *sorted(members, key=hash)) if len(members) <= _MAX_TERMS else fresh()


def _is_capped(part: Dim, size: Dim) -> bool:
    """As the first `size` rows of a table of positions. If the table has fewer, they do not broadcast, or are one."""
    atom = part.atom if isinstance(part, Symbolic) else None
    if atom is None or atom.function != "slice" or not is_size(size):
        return False
    length, *bounds = atom.operands
    return bounds == [0, size, 1] and isinstance(length, int) and length > 0


def broadcast_members(dim: Dim) -> tuple[Dim, ...]:
    """The sizes that were broadcast to give this one."""
    atom = dim.atom if isinstance(dim, Symbolic) else None
    return atom.operands if atom and atom.function == "broadcast" else (dim,)


def _of(atom: Atom) -> Symbolic:
    return Symbolic(frozenset([((atom,), 1)]))


def _terms(dim: Dim) -> frozenset[tuple[Monomial, int]]:
    return dim.terms if isinstance(dim, Symbolic) else frozenset([((), dim)] if dim else [])


def _ordered(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.serial))


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: dict[Monomial, int] = {}
    for monomial, factor in terms:
        totals[monomial] = totals.get(monomial, 0) + factor
    kept = {monomial: factor for monomial, factor in totals.items() if factor}
    if kept.keys() <= {()}:
        return kept.get((), 0)
    if len(kept) > _MAX_TERMS or max(map(len, kept)) > _MAX_TERMS or max(map(abs, kept.values())) >> 64:
        return fresh() if all(factor > 0 for factor in kept.values()) else fresh() - fresh()
    return Symbolic(frozenset(kept.items()))
