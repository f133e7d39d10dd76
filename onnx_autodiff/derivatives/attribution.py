"""The attribution methods. Each takes gradients of one class's score, at the input or along a path in a Loop."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_autodiff.derivatives.explained import Explained
from onnx_autodiff.emit.arrays import (
    add_up,
    arange,
    as_matrix,
    axes_from,
    dim,
    flat,
    full,
    reshape,
    reshape_like,
    shape_of,
    vector,
    widened,
    zeros_like,
)
from onnx_autodiff.emit.builder import Builder, current_builder
from onnx_autodiff.emit.control import loop
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.engine import cotangents
from onnx_autodiff.engine.call import complete_calls
from onnx_autodiff.engine.differentiator import gradients_by
from onnx_autodiff.graph.edit import copy_nodes
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.scopes import downstream, name_of, reads
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.options.transforms import GRADCAM, GRADIENT, INTEGRATED, SHAP, SMOOTHGRAD
from onnx_autodiff.program import Program
from onnx_autodiff.training.masks import WORD, key_of, standard_normal

Points = Mapping[ir.Value, Tensor]  # By the value that is attributed to

_CHANNELS = (1, 3, 4)


def add_attributions(program: Program, explained: Explained) -> None:
    method, builder = program.options["method"], Builder(program.model, program.model.graph)
    with builder.working_for(name_of(explained.scores), "explain"):
        score = _Score(program, explained)
        if method in (GRADIENT, GRADCAM):
            points = {x: Tensor(at) for x, at in explained.places.items()}
            gradients: Points = score.gradients(points, Tensor(explained.scores))
        else:
            gradients = score.smoothed() if method == SMOOTHGRAD else score.along_paths()
        for x, at in explained.places.items():
            if method == GRADCAM:
                result = _class_activations(Tensor(x), Tensor(at), gradients[x])
            elif at is not x:  # A gradient alone sums to nothing over an embedding that is then normalized.
                shares = gradients[x] * widened(Tensor(at)) if method in (GRADIENT, SMOOTHGRAD) else gradients[x]
                result = reshape_like(op.ReduceSum(shares, [-1], keepdims=0), Tensor(x))
            else:
                result = gradients[x]
            name, result = f"{x.name}_attribution", result.cast(Tensor(at).dtype)
            program.interface.add_output(name, result, Role.ATTRIBUTION, name_of(x), by=(name_of(at),))
    complete_calls(program.model)


class _Score:
    """Each example's score for its class, as a function of the values at the explained places."""

    def __init__(self, program: Program, explained: Explained) -> None:
        self._program, self._explained, self._nodes = program, explained, list(program.model.graph)
        self._inputs = {x: widened(Tensor(at)) for x, at in explained.places.items()}
        self._steps, rows = program.options["steps"], as_matrix(Tensor(explained.scores), 1)
        asked = program.interface.add_optional_input("class_index", np.array([-1]), Role.CLASS_INDEX)
        predicted = op.ArgMax(rows, axis=1, keepdims=0)
        self._classes = op.Unsqueeze(op.Reshape(op.Where(asked < 0, predicted, asked), shape_of(predicted)), [1])

    def gradients(self, points: Points, scores: Tensor) -> dict[ir.Value, Tensor]:
        own = self._own(scores)
        seeds = [(own.value, full(shape_of(own), 1, own.dtype))]
        totals = gradients_by([point.value for point in points.values()], seeds)
        return {x: widened(cotangents.or_zeros(totals, point.value)) for x, point in points.items()}

    def smoothed(self) -> Points:
        def step(i: Tensor, totals: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            gradients = self.gradients(*self._at(self._noisy(i)))
            return [total + g / self._steps for total, g in zip(totals, gradients.values())], []

        return dict(zip(self._inputs, loop(constant(self._steps), [*map(zeros_like, self._inputs.values())], step)[0]))

    def along_paths(self) -> Points:
        """It also adds the output that says how far they are from adding up to the change of the score."""
        baselines = {x: self._add_baseline(x) for x in self._inputs}
        shares, weights = map(constant, points_on_path(self._program.options["method"], self._steps))

        def step(i: Tensor, totals: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            starts, ends = self._starts(baselines, i), self._noisy(i)
            share, weight = (op.Gather(table, i).cast(totals[0].dtype) for table in (shares, weights))
            gradients = self.gradients(*self._at({x: starts[x] + (ends[x] - starts[x]) * share for x in ends}))
            return [total + gradients[x] * (ends[x] - starts[x]) * weight for total, x in zip(totals, ends)], []

        totals, _ = loop(constant(self._steps), [*map(zeros_like, self._inputs.values())], step)
        explained = add_up(op.ReduceSum(as_matrix(total, 1), [1]) for total in totals)
        change = widened(self._own(Tensor(self._explained.scores))) - self._mean_score(baselines)
        self._program.interface.add_output("attribution_gap", flat(op.Abs(explained - change)), Role.GAP)
        return dict(zip(self._inputs, totals))

    def _mean_score(self, baselines: Points) -> Tensor:
        """Over the baselines, each as often as the steps took it."""
        is_pool, steps = self._program.options["method"] == SHAP, vector(self._steps)
        period = functools.reduce(operator.mul, [dim(pool, 0) for pool in baselines.values()]) if is_pool else vector(1)

        def step(i: Tensor, totals: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            share = op.ReduceMean((arange(steps) % period == i).cast(totals[0].dtype))
            return [totals[0] + widened(self._own(self._at(self._starts(baselines, i))[1])) * share], []

        return loop(op.Min(period, steps), [zeros_like(widened(self._own(Tensor(self._explained.scores))))], step)[0][0]

    def _add_baseline(self, x: ir.Value) -> Tensor:
        zeros = np.zeros([1] * (Tensor(x).rank or 0), Tensor(x).dtype.numpy())
        return self._program.interface.add_optional_input(f"{x.name}_baseline", zeros, Role.BASELINE, name_of(x))

    def _starts(self, baselines: Points, i: Tensor) -> Points:
        """For SHAP, the baselines are a pool, of which each step takes the next for all examples."""
        starts = {}
        for x, given in baselines.items():
            own = op.Gather(given, reshape(i, 1) % dim(given, 0)) if self._program.options["method"] == SHAP else given
            fitted = op.Reshape(op.Expand(own, shape_of(Tensor(x))), shape_of(Tensor(x)), allowzero=1)
            starts[x] = widened(self._computed(self._explained.places[x], {x: fitted}))
        return starts

    def _noisy(self, i: Tensor) -> Points:
        """The noise is a hash, so that every run gives the same result."""
        if not (noise := self._program.options["noise"]):
            return self._inputs
        noisy = {}
        for number, (x, value) in enumerate(self._inputs.items()):
            axes = axes_from(1, value)
            extent = op.ReduceMax(value, axes) - op.ReduceMin(value, axes)
            noisy[x] = value + noise_for(shape_of(value), i, constant(number)).cast(value.dtype) * (extent * noise)
        return noisy

    def _at(self, points: Points) -> tuple[Points, Tensor]:
        """The points in the model's own type, and all scores there."""
        places, builder = self._explained.places, current_builder()
        own = {
            x: Tensor(builder.copy(p.cast(Tensor(places[x]).dtype).value, Tensor(places[x]).facts))
            for x, p in points.items()
        }
        return own, self._computed(self._explained.scores, {places[x]: point for x, point in own.items()})

    def _computed(self, result: ir.Value, given: Points) -> Tensor:
        """A copy of the source's nodes that lead from those values to `result`."""
        moved, copies = downstream(given, self._nodes) - given.keys(), {x: tensor.value for x, tensor in given.items()}
        needed = closure([result], lambda y: reads(node) if y in moved and (node := y.producer()) else ())
        nodes = [node for node in self._nodes if any(y in needed and y in moved for y in node.outputs)]
        current_builder().place(copy_nodes(nodes, copies))
        return Tensor(copies[result])

    def _own(self, scores: Tensor) -> Tensor:
        return op.GatherElements(as_matrix(scores, 1), self._classes, axis=1)


def points_on_path(method: str, steps: int) -> tuple[Array, Array]:
    """How far along each lies, and its weight: Gauss and Legendre's, or for SHAP one drawn from each equal part."""
    if method == INTEGRATED:
        nodes, weights = np.polynomial.legendre.leggauss(steps)
        return (nodes + 1) / 2, weights / 2
    rng = np.random.default_rng(0)
    return (rng.permutation(steps) + rng.random(steps)) / steps, np.full(steps, 1 / steps)


def noise_for(sizes: Tensor, step: Tensor, number: Tensor) -> Tensor:
    """`number` tells the inputs apart."""
    return standard_normal(sizes, key_of([step, number], WORD))


def has_channels_last(shape: Sequence[object]) -> bool:
    return shape[-1] in _CHANNELS and shape[1] not in _CHANNELS


def _class_activations(image: Tensor, maps: Tensor, gradient: Tensor) -> Tensor:
    heat = op.Relu(op.ReduceSum(widened(maps) * op.ReduceMean(gradient, axes_from(2, maps)), [1]))
    pixels = shape_of(image, 1, -1) if has_channels_last(image.shape or ()) else shape_of(image, 2)
    return op.Squeeze(op.Resize(heat, None, None, vector(dim(heat, 0), 1, pixels), mode="linear"), [1])
