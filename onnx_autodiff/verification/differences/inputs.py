"""Making up inputs that the source accepts. Only running it can tell, so guesses are tried in turn."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.scopes import all_nodes, final_uses, name_of, operator_name, required_inputs
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.graph.traits import MOVING
from onnx_autodiff.shapes.dims import Dim, broadcast_members, fresh, unknowns_in
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.verification.bounded import BoundedSession
from onnx_autodiff.verification.budget import Budget
from onnx_autodiff.verification.differences.branches import Deciders
from onnx_autodiff.verification.values import Datum, as_float, flatten, is_float, tensors_in

Feeds = dict[ir.Value, Datum]
Shapes = dict[ir.Value, tuple[int, ...]]


@dataclass(frozen=True)
class Sizes:
    free: tuple[int, ...]  # For an input's first symbolic axis, its second, and so on. The last one repeats.
    image: tuple[int, int]
    rank: int = 2  # For an input that declares none.


# Unequal sizes and sizes of 1 expose more faults, so they come first. Last are those that deep strides need.
_SIZES = (
    Sizes((2, 5, 3, 4), (32, 64)),
    Sizes((1, 4, 6, 2), (64, 32)),
    Sizes((3, 4, 6, 2), (64, 32)),
    Sizes((3,), (48, 96), rank=1),
    Sizes((4,), (48, 64), rank=3),
    Sizes((2, 8), (32, 32), rank=4),
    Sizes((1, 16), (64, 64)),
    Sizes((1, 32), (28, 28)),
    Sizes((1, 64), (128, 128)),
    Sizes((1, 128), (224, 224)),
    Sizes((1, 512), (256, 256)),
)
# None is the standard normal. The ranges suit Log and Acos, then Acosh.
_FLOAT_RANGES = (None, (0.1, 0.9), (1.1, 2.0))
_CONSTANT_INTEGERS = (None, 1, 0)
_SEQUENCE_LENGTH = 3
_MOST_BROADCAST, _LONGEST_STEERED = 4, 4096
_MAX_CHANNELS = 4
_MAX_ELEMENTS = 1 << 24

_LOOKUPS = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}
_LOSSES = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}


@dataclass(frozen=True)
class Maker:
    """Makes these inputs, given all the others."""

    values: list[ir.Value]
    make: Callable[[Feeds, Budget], Feeds]


class InputMaker:
    def __init__(
        self,
        model: ir.Model,
        given: Feeds,
        source: BoundedSession,
        budget: Budget,
        rng: np.random.Generator,
        last: Maker | None = None,
        smallest_batch: int = 1,
    ) -> None:
        self._budget, self._smallest_batch = budget, smallest_batch
        self._model, self._given, self._source, self._rng = model, given, source, rng
        self.missing = [value for value in required_inputs(model.graph) if value not in given]
        self._last = last if last is not None and not given.keys() >= set(last.values) else None
        self._guessed = [value for value in self.missing if last is None or value not in last.values]
        arrays = {value: datum for value, datum in given.items() if isinstance(datum, np.ndarray)}
        self._fixed = {d: size for v, datum in arrays.items() for d, size in zip(facts_of(v).shape or (), datum.shape)}
        shapes = (facts_of(value).shape for value in self._guessed)
        sizes = (dim for shape in shapes for dim in ((fresh(),) if shape is None else shape))
        self.free = list(dict.fromkeys(dim for dim in sizes if not isinstance(dim, int) and dim not in self._fixed))
        self._accepted: list[Shapes] = []
        self._ranks: dict[ir.Value, int] = {}
        # Where an input declares no rank, those of the outputs tell which is meant.
        outputs = model.graph.outputs if any(facts_of(value).shape is None for value in self._guessed) else ()
        self._declared = {value: value.shape.rank() for value in outputs if value.shape is not None}

    def __iter__(self) -> Iterator[Feeds]:
        """New values without end, at two sizes in turn. Raises `RunError` if the source accepts none."""
        accepted = self._accepted
        refusals: list[RunError] = []
        for shapes in self._candidate_shapes():
            try:
                feeds = self._fill(shapes, len(accepted), {})
            except RunError as error:
                refusals.append(error)
                continue
            yield feeds
            accepted.append(shapes)
            if len(accepted) == 2:
                break
        if not accepted:
            raise refusals[0]
        for turn in itertools.count(len(accepted)):
            yield self._fill(accepted[turn % len(accepted)], turn, {})

    def broadcasting(self) -> Iterator[Feeds]:
        """For each size that the model may broadcast against an unrelated one, inputs in which it alone is 1."""
        shapes = (facts_of(y).shape or () for node in all_nodes(self._model) for y in node.outputs)
        members = map(broadcast_members, {size for shape in shapes for size in shape})
        met = {a for group in members for a in group for b in group if not unknowns_in([a]) & unknowns_in([b])}
        for size in [size for size in self.free if size in met][:_MOST_BROADCAST]:
            yield from self._attempt(self._resized({size: 1}))

    def steering(self, deciders: Deciders) -> Iterator[Feeds]:
        """Inputs on either side of each threshold, and far from any."""
        levels = list(dict.fromkeys([*deciders.thresholds, 0, 1, 30, 1000]))
        for level in levels if deciders.inputs else ():
            reach = abs(level) + 1
            for centre, spread in (
                (level + reach, reach / 8),
                (level - reach, reach / 8),
                (level, 0),
                (level, reach / 100),
                (level / 8, 1e-3),
                (0, 4 * reach),
            ):
                yield from self._attempt(self._accepted[0], dict.fromkeys(deciders.inputs, (centre, spread)))
        for size in self.free if deciders.sizes else ():
            for length in dict.fromkeys(int(level) + step for level in (1, *deciders.thresholds) for step in (0, 1)):
                if 0 < length <= _LONGEST_STEERED:
                    yield from self._attempt(self._resized({size: length}))
                    yield from self._attempt(self._resized(dict.fromkeys(self.free, length)))

    def _resized(self, sizes: Mapping[Dim, int]) -> Shapes:
        return {
            value: tuple(map(sizes.get, facts_of(value).shape or shape, shape))
            for value, shape in self._accepted[0].items()
        }

    def _attempt(self, shapes: Shapes, steered: Mapping[ir.Value, tuple[float, float]] | None = None) -> list[Feeds]:
        """One set of inputs, unless the source refuses them. `steered` has a centre and a spread for some."""
        with contextlib.suppress(RunError, UsageError):  # The second is for the budget.
            return [self._fill(shapes, 0, steered or {})]
        return []

    def _candidate_shapes(self) -> list[Shapes]:
        found: list[Shapes] = []
        for sizes in (sizes for sizes in _SIZES if sizes is not _SIZES[1] or self._smallest_batch == 1):
            chosen = dict(self._fixed)
            if self._smallest_batch > 2:
                sizes = replace(sizes, free=(self._smallest_batch, *sizes.free[1:]))
            shapes = {value: _shape(value, sizes, chosen) for value in self._guessed}
            is_small = all(np.prod(shape, dtype=float) <= _MAX_ELEMENTS for shape in shapes.values())
            if shapes not in found and (is_small or not found):
                found.append(shapes)
        return found

    def _fill(self, shapes: Shapes, turn: int, steered: Mapping[ir.Value, tuple[float, float]]) -> Feeds:
        """The first values that give finite outputs, or else those that give the fewest that are not."""
        self._budget.check(sum(np.prod(shape, dtype=float) for shape in shapes.values()))
        refusals: list[RunError] = []
        for integer in _CONSTANT_INTEGERS if self.missing else (None,):
            tried: list[tuple[float, Feeds]] = []
            try:
                for floats in _FLOAT_RANGES if self.missing else (None,):
                    feeds = self._given | {v: self._datum(v, shapes, floats, integer, turn) for v in self._guessed}
                    feeds |= {v: self._around(feeds[v], *place) for v, place in steered.items() if v in feeds}
                    if self._last is not None:
                        feeds = self._last.make(feeds, self._budget) | feeds
                    tried.append((self._flaws(feeds), feeds))
                    if not tried[-1][0]:
                        break
                return min(tried, key=lambda attempt: attempt[0])[1]
            except RunError as error:
                refusals.append(error)
        raise refusals[0]

    def _flaws(self, feeds: Feeds) -> float:
        results = self._source.run(by_name(feeds))
        # An exporter's Squeeze takes a batch of one for no batch, which is not how the model is meant to be used.
        for value, rank in (self._ranks if self._accepted else self._declared).items():
            if isinstance(y := results.get(name_of(value)), np.ndarray) and y.ndim != rank:
                raise RunError(f"'{value.name}' changes its rank")
        self._ranks |= {
            v: y.ndim for v in self._model.graph.outputs if isinstance(y := results.get(name_of(v)), np.ndarray)
        }
        outputs = [y for y in results.values() if is_float(y)]
        return sum(int((~np.isfinite(flatten(as_float(y)))).sum()) for y in outputs)

    def _around(self, datum: Datum, centre: float, spread: float) -> Datum:
        if not isinstance(datum, np.ndarray):
            return datum
        with np.errstate(all="ignore"):
            return np.asarray(centre + spread * self._rng.standard_normal(datum.shape)).astype(datum.dtype)

    def _datum(
        self, value: ir.Value, shapes: Shapes, floats: tuple[float, float] | None, integer: int | None, turn: int
    ) -> Datum:
        facts, shape = facts_of(value), shapes[value]
        if facts.kind is Kind.OTHER or facts.dtype == ir.DataType.STRING:
            raise RunError(f"'{value.name}' holds neither numbers nor booleans")

        def tensor() -> Array:
            if "mask" in name_of(value).lower():
                return np.ones(shape) if floats or integer is not None else _with_holes(shape, self._rng)
            if facts.is_float:
                return self._rng.standard_normal(shape) if floats is None else self._rng.uniform(*floats, shape)
            if integer is not None:
                return np.full(shape, integer)
            if facts.dtype == ir.DataType.BOOL:
                # A flag takes each value in turn, and so each branch that it guards.
                return np.full(shape, turn % 2 == 0) if np.prod(shape) == 1 else self._rng.random(shape) < 0.5
            return self._integers(value, shapes, turn)

        make: Callable[[], Array] = lambda: np.asarray(tensor()).astype(facts.dtype.numpy())  # noqa: E731
        return make() if facts.kind in (Kind.TENSOR, Kind.OPTIONAL) else [make() for _ in range(_SEQUENCE_LENGTH)]

    def _integers(self, value: ir.Value, shapes: Shapes, turn: int) -> Array:
        shape = shapes[value]
        known = shapes | {v: x.shape for v, x in self._given.items() if isinstance(x, np.ndarray)}
        free = {d: size for v in known for d, size in zip(facts_of(v).shape or (), known[v]) if not isinstance(d, int)}
        smallest = max(1, min(free.values(), default=2))
        if tables := [d if isinstance(d, int) else free.get(d, smallest) for d in table_lengths(value, self._model)]:
            indices = np.array(self._rng.integers(0, max(1, min(tables)), shape))
            indices.flat[1:2] = indices.flat[:1]  # A few out of thousands would never repeat, as those of any text do.
            return indices
        if np.prod(shape) == 1:
            return np.full(shape, 3 + turn % 2)  # Most likely a count of trips.
        return self._rng.integers(1, smallest + 1, shape)  # Most likely lengths.


def by_name(feeds: Mapping[ir.Value, Datum]) -> dict[str, Datum]:
    """Copies, since BatchNormalization in training mode overwrites the statistics that it is fed."""

    def copy(datum: Datum) -> Datum:
        return datum.copy() if isinstance(datum, np.ndarray) else datum and [x.copy() for x in tensors_in(datum)]

    return {name_of(value): copy(datum) for value, datum in feeds.items()}


def _shape(value: ir.Value, sizes: Sizes, chosen: dict[Dim, int]) -> tuple[int, ...]:
    facts = facts_of(value)
    free = itertools.chain(sizes.free, itertools.repeat(sizes.free[-1]))
    if facts.shape is None:
        return tuple(itertools.islice(free, sizes.rank))
    image = dict(zip(_image_axes(facts.shape), sizes.image))
    return tuple(
        dim if isinstance(dim, int) else chosen.setdefault(dim, image.get(axis) or next(free))
        for axis, dim in enumerate(facts.shape)
    )


def _with_holes(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Ones, but for padding at the end of the last row and a hole somewhere else. No row loses its start."""
    mask = np.ones(shape)
    if mask.size > 1:
        rows = mask.reshape(-1, shape[-1]) if shape[-1] > 1 else mask.reshape(1, -1)
        rows[-1, -1] = 0
        if rows.shape[1] > 3:
            rows[0, rng.integers(2, rows.shape[1] - 1)] = 0
    return mask


def _image_axes(shape: tuple[Dim, ...]) -> tuple[int, ...]:
    match shape:
        case (_, int(channels), height, width) if channels <= _MAX_CHANNELS or not any(
            isinstance(dim, int) for dim in (height, width)
        ):
            return 2, 3
        case (_, _, _, int(channels)) if channels <= _MAX_CHANNELS:
            return 1, 2
    return ()


def table_lengths(value: ir.Value, model: ir.Model) -> Iterator[Dim]:
    """The length of each table that `value` indexes."""
    for node, index in final_uses(value, model, MOVING):
        if (name := operator_name(node)) in _LOOKUPS | _LOSSES and index == 1 and node.inputs[0] is not None:
            axis = 1 if name in _LOSSES else Attributes(node, model.opset_imports).int("axis", 0)
            shape = facts_of(node.inputs[0]).shape
            yield shape[axis] if shape else 2
