"""A whole Jacobian: a Loop over unit seeds, with the forward pass and all else that does not vary outside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.emit.arrays import (
    dim,
    expand,
    full,
    move_axis,
    positions,
    product,
    reshape,
    scalar,
    shape_of,
    transpose,
    vector,
)
from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.control import if_else, map_trips
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.engine.differentiator import Differentiator
from onnx_autodiff.engine.forward import ForwardSweep
from onnx_autodiff.engine.sweep import Pass
from onnx_autodiff.graph.scopes import name_of, producer_of
from onnx_autodiff.passes.invariants import hoist_invariants
from onnx_autodiff.shapes.dims import Dim, is_size
from onnx_autodiff.shapes.facts import Facts

Blocks = dict[tuple[ir.Value, ir.Value], Tensor]  # By `y`, then `x`


class Jacobians:
    """`batch_axes` is empty, or has the axis of examples in every `y` and `x`. One sweep then serves all examples."""

    def __init__(
        self, engine: Differentiator, ys: Sequence[ir.Value], xs: Sequence[ir.Value], batch_axes: Mapping[ir.Value, int]
    ) -> None:
        self._engine, self._ys, self._xs, self._batch_axes = engine, ys, xs, batch_axes

    def forward(self) -> Blocks:
        columns = {x: self._sweeps(ForwardSweep(self._engine), x, self._ys) for x in self._xs}
        return {(y, x): self._block(y, x, columns[x].get(y), is_by_rows=False) for y in self._ys for x in self._xs}

    def reverse(self) -> Blocks:
        rows = {y: self._sweeps(self._engine.sweep, y, self._xs) for y in self._ys}
        return {(y, x): self._block(y, x, rows[y].get(x), is_by_rows=True) for y in self._ys for x in self._xs}

    def diagonal(self, y: ir.Value, x: ir.Value) -> Tensor:
        """For a `y` that is shaped as `x`. It is `[elements, examples]`, or `[elements]` without a batch."""
        axis = self._batch_axes.get(x)

        def own_element(tangent: Tensor, is_seeded: Tensor) -> Tensor:
            picked = op.Where(is_seeded, tangent, 0)
            rows = picked if axis is None else move_axis(picked, axis, 0)
            return op.ReduceSum(reshape(rows, self._batch(x), self._count(x)), [-1], keepdims=0)

        sizes, stacks = (
            vector(self._count(x), self._batch(x)),
            self._sweeps(ForwardSweep(self._engine), x, [y], own_element),
        )
        return op.Reshape(stacks[y], sizes, allowzero=1) if stacks else full(sizes, 0, Tensor(x).dtype)

    def laid_out_as(self, x: ir.Value, diagonal: Tensor) -> Tensor:
        if not self._batch_axes:
            return reshape(diagonal, self._sizes(x))
        return move_axis(reshape(transpose(diagonal, [1, 0]), self._batch(x), self._sizes(x)), 0, self._batch_axes[x])

    def auto(self) -> Blocks:
        """The mode with fewer sweeps. Where only a run can tell, both are written."""
        columns, rows = (op.ReduceSum(vector(*map(self._count, side))) for side in (self._xs, self._ys))
        totals = [self._known_total(side) for side in (self._xs, self._ys)]
        if totals[0] is not None and totals[1] is not None:
            if is_size(totals[0] - totals[1]):
                return self.reverse()
            if is_size(totals[1] - totals[0]):
                return self.forward()
        pairs = [(y, x) for y in self._ys for x in self._xs]
        blocks = if_else(
            scalar(columns < rows),
            lambda: list(self.forward().values()),
            lambda: list(self.reverse().values()),
            [self._facts(y, x) for y, x in pairs],
        )
        return dict(zip(pairs, blocks))

    def _sweeps(
        self,
        sweep: Pass,
        seeded: ir.Value,
        read: Sequence[ir.Value],
        cut: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> dict[ir.Value, Tensor]:
        """For each value of `read` that is reached, what each element of `seeded` gives for it, stacked.

        `cut` takes such a result and the mask of the seeded element, and gives what to keep of it.
        """
        model, like, axis = self._engine.model, Tensor(seeded), self._batch_axes.get(seeded)
        if seeded not in self._engine.activity:
            return {}
        current_builder().work_for(name_of(seeded), "jacobian")
        numbers = positions(self._sizes(seeded))
        numbers = numbers if axis is None else expand(op.Unsqueeze(numbers, [axis]), like)
        reached: list[ir.Value] = []

        def step(i: Tensor) -> list[Tensor]:
            results = sweep(model.graph, [(seeded, op.Equal(numbers, i).cast(like.dtype))])
            reached.extend(value for value in read if value in results)
            if cut is not None and reached:
                return [cut(results[value], op.Equal(numbers, i)) for value in reached]
            rows = [move_axis(results[v], self._batch_axes[v], 0) if self._batch_axes else results[v] for v in reached]
            return rows or [i]  # A Loop needs an output.

        stacks = map_trips(self._count(seeded), step)
        hoist_invariants(producer_of(stacks[0].value), model)
        return dict(zip(reached, stacks))

    def _block(self, y: ir.Value, x: ir.Value, stack: Tensor | None, *, is_by_rows: bool) -> Tensor:
        sizes, dtype = self._block_sizes(y, x), Tensor(x).dtype
        if stack is None:
            return full(sizes, 0, dtype)
        seeded, read = (y, x) if is_by_rows else (x, y)
        if self._batch_axes:
            table = reshape(stack, self._count(seeded), self._batch(x), self._count(read))
            stack = transpose(table, [1, 0, 2] if is_by_rows else [1, 2, 0])
        elif not is_by_rows:
            stack = transpose(reshape(stack, self._count(x), self._count(y)), [1, 0])
        # Never left out: after no trips, a stack does not have the shape that it is said to have.
        return op.Reshape(stack.cast(dtype), sizes, allowzero=1)

    def _facts(self, y: ir.Value, x: ir.Value) -> Facts:
        return full(self._block_sizes(y, x), 0, Tensor(x).dtype).facts.without_content()

    def _block_sizes(self, y: ir.Value, x: ir.Value) -> Tensor:
        return vector(self._batch(x), self._sizes(y), self._sizes(x))

    def _batch(self, x: ir.Value) -> Tensor:
        return dim(Tensor(x), self._batch_axes[x]) if self._batch_axes else vector()

    def _sizes(self, value: ir.Value) -> Tensor:
        """The shape, for one example if there is a batch."""
        x, axis = Tensor(value), self._batch_axes.get(value)
        return shape_of(x) if axis is None else vector(shape_of(x, 0, axis), shape_of(x, axis + 1))

    def _count(self, value: ir.Value) -> Tensor:
        return product(self._sizes(value))

    def _known_total(self, values: Sequence[ir.Value]) -> Dim | None:
        counts = [(self._count(value).facts.items or [None])[0] for value in values]
        return None if None in counts else sum(counts)
