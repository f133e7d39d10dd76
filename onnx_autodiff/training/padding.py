"""Finding the mask of padded positions, and the axes of an output that it belongs to."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, reshape, transpose
from onnx_autodiff.emit.tensor import END, Tensor, op
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.manifest import Padding
from onnx_autodiff.graph.names import OTHER_MASK, TOKEN_MASK
from onnx_autodiff.graph.scopes import name_of, required_inputs
from onnx_autodiff.independence.positions import Trail, trail_to
from onnx_autodiff.shapes.dims import Dim, broadcast_members, unknowns_in
from onnx_autodiff.shapes.facts import Kind, facts_of, unknown_shape, unknowns_of
from onnx_autodiff.shapes.infer import trusted_name

NONE, INVERTED = "none", "~"
_SEQUENCES = ("input_ids", "inputs_embeds")
_BY_LABELS = f"Give --padding-mask {NONE}, and give the padded positions the label that --ignore-index names"
_CHOICES = f"Give --padding-mask NAME if its zeros mark the padding, {INVERTED}NAME if its ones do, or {NONE}"


def find_padding(
    y: ir.Value,
    class_axis: int | None,
    choice: str | None,
    model: ir.Model,
    *,
    has_positions: bool = False,
    source: ir.Value | None = None,
) -> Padding | None:
    """`class_axis` is None for a loss that takes each element alone. `has_positions` says that `y` is a sequence.

    If a loss model has made `y`, `source` is the output that it was given.
    """
    inputs = {name_of(value): value for value in required_inputs(model.graph)}
    masks = [
        name for name, value in inputs.items() if facts_of(value).rank == 2 and facts_of(value).kind is Kind.TENSOR
    ]
    if choice == NONE:
        return None
    if choice is not None:
        if (name := choice if choice in inputs else choice.removeprefix(INVERTED)) not in masks:
            raise UsageError(f"--padding-mask '{choice}' is no input of two axes. Name one, or give {NONE}.")
        padding = _Positions(y, class_axis, inputs, name, "").padding(model, source or y, is_chosen=True)
        return padding and replace(padding, is_inverted=name != choice)
    found = []
    for name in masks:
        if match := TOKEN_MASK.fullmatch(name):
            positions = _Positions(y, class_axis, inputs, name, match[1])
            if padding := positions.padding(model, source or y, is_chosen=has_positions and not positions.is_encoders):
                found.append(padding)
        elif OTHER_MASK.fullmatch(name) and _Positions(y, class_axis, inputs, name, "").has_vectors_along_it():
            raise UsageError(f"'{name}' may mark the padded positions of '{y.name}', which must not count. {_CHOICES}.")
    if len(found) > 1:
        raise UsageError(
            f"{' and '.join(repr(p.mask) for p in found)} both fit the positions of '{y.name}'. {_CHOICES}."
        )
    return found[0] if found else None


def real_positions(y: Tensor, padding: Padding, model: ir.Model, along: Sequence[int]) -> Tensor | None:
    """True where the positions on all these axes hold tokens, shaped to broadcast to `y`."""
    mask = Tensor(next(value for value in model.graph.inputs if value.name == padding.mask))
    is_token = ~mask.cast(ir.DataType.BOOL) if padding.is_inverted else mask.cast(ir.DataType.BOOL)
    examples, rank = padding.axes[0], rank_of_output(y.value) or 0

    def on(positions: int) -> Tensor:
        real = is_token
        if examples != positions and (y.shape and y.shape[positions]) != (mask.shape and mask.shape[1]):
            real = op.Slice(real, -dim(y, positions), [END], [1])  # It may also cover the tokens in a cache.
        real = transpose(real, [1, 0]) if positions < examples or padding.is_time_first else real
        return reshape(real, *(dim(y, axis) if axis in (examples, positions) else 1 for axis in range(rank)))

    return functools.reduce(op.And, [on(axis % rank) for axis in along]) if along else None


def rank_of_output(y: ir.Value) -> int | None:
    """The declared one, where inference has none."""
    return y.shape.rank() if facts_of(y).rank is None and y.shape is not None else facts_of(y).rank


class _Positions:
    """Compares an output's sizes with those of a mask, and of the sequence that has the same `prefix`."""

    def __init__(self, y: ir.Value, class_axis: int | None, inputs: Mapping[str, ir.Value], mask: str, prefix: str):
        self._y, self._mask, self._inputs = y, mask, unknowns_of(map(facts_of, inputs.values()))
        self._shape = facts_of(y).shape or unknown_shape(rank_of_output(y)) or ()
        self._free = [a for a in range(len(self._shape)) if class_axis is None or a != class_axis % len(self._shape)]
        holders = (inputs.get(name) for name in (mask, *(prefix + sequence for sequence in _SEQUENCES)))
        self._holders = [value for value in holders if value is not None and (facts_of(value).rank or 0) >= 2]
        # Beside a decoder, an encoder's mask has the output's length only by chance.
        self.is_encoders = "encoder" in prefix or ("decoder" not in prefix and "decoder_input_ids" in inputs)

    def padding(self, model: ir.Model, source: ir.Value, *, is_chosen: bool) -> Padding | None:
        """The graph shows the positions' order, and mostly their axis. Where it does not, the sizes must tell."""
        trail = Trail() if self.is_encoders else trail_to(source, self._holders[::-1], model)
        if trail.is_reversed:
            raise UsageError(f"'{source.name}' has the positions of '{self._mask}' in reverse. {_BY_LABELS}.")
        if self._is_merged():
            return Padding(self._mask, False, [self._free[0]] * 2, is_time_first=trail.is_outermost)
        fitting = [axis for axis in range(len(self._shape)) if self._fits(axis, 1)]
        shown = [axis for axis in fitting if not isinstance(self._shape[axis], int)]
        if trail.is_paired and len(fitting) > 1:
            shown = shown or fitting[-2:]
        if trail.axis is not None and source is self._y and trail.axis not in shown:
            if trail.axis not in fitting and not is_chosen:
                raise self._doubt()
            shown.append(trail.axis)
        others = [axis for axis in self._free if axis not in shown]
        if not shown or not others:
            if shown and shown[0] not in fitting:
                raise UsageError(f"'{source.name}' merges some of the positions of '{self._mask}'. {_BY_LABELS}.")
            axes = self._by_sizes(is_chosen=is_chosen)
            return None if axes is None else Padding(self._mask, False, axes)
        examples = next((axis for axis in others if self._fits(axis, 0)), others[0])
        rows = [axis for axis in shown if axis in self._free]
        return Padding(self._mask, False, [examples, *rows], masks_classes=rows != shown)

    def _doubt(self) -> UsageError:
        return UsageError(
            f"the file does not show whether '{self._y.name}' has the positions of '{self._mask}', whose padding must "
            f"not count. Give --padding-mask {self._mask} if it has them all or the last ones, "
            f"or else --padding-mask {NONE}."
        )

    def _by_sizes(self, *, is_chosen: bool) -> tuple[int, int] | None:
        if len(self._free) < 2:
            return None
        examples = next((axis for axis in self._free if self._fits(axis, 0)), self._free[0])
        others = [axis for axis in self._free if axis != examples]
        fitting = [axis for axis in others if self._fits(axis, 1)]
        if is_chosen:
            return next(((examples, axis) for axis in (*fitting, *filter(self._may_fit, others))), None)
        if fitting and not isinstance(self._shape[fitting[0]], int):
            return examples, fitting[0]
        if self.is_encoders or not (fitting or self._may_fit(others[0])):
            return None
        if fitting and len(self._shape) > 2:
            return examples, fitting[0]
        raise self._doubt()

    def has_vectors_along_it(self) -> bool:
        return (
            len(self._shape) > 2
            and len(self._free) > 1
            and self._fits(self._free[0], 0)
            and self._fits(self._free[1], 1)
        )

    def _sizes(self, axis: int) -> set[Dim]:
        return {(facts_of(holder).shape or ())[axis] for holder in self._holders}

    def _fits(self, own: int, axis: int) -> bool:
        names = {
            str(holder.shape[axis])
            for holder in self._holders
            if holder.shape and not isinstance(holder.shape[axis], int)
        }
        declared = (
            self._y.shape[own] if self._y.shape is not None and self._y.shape.rank() == len(self._shape) else None
        )
        is_named = isinstance(declared, ir.SymbolicDim) and trusted_name(declared) in names
        return is_named or not self._sizes(axis).isdisjoint(broadcast_members(self._shape[own]))

    def _may_fit(self, axis: int) -> bool:
        """Whether its size is unknown, or is computed from the mask's length."""
        unknowns = unknowns_in([self._shape[axis]])
        return bool(unknowns - self._inputs or unknowns & unknowns_in(self._sizes(1)))

    def _is_merged(self) -> bool:
        """As in logits that were reshaped to `[examples * positions, classes]`."""
        products = {examples * positions for examples in self._sizes(0) for positions in self._sizes(1)}
        return bool(self._free) and self._shape[self._free[0]] in products - self._sizes(0) - self._sizes(1)
