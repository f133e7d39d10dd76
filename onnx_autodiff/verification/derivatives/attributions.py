"""Each attribution method in NumPy, for the predicted class and the default baseline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.session import Runtime
from onnx_autodiff.derivatives.attribution import has_channels_last, noise_for, points_on_path
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.control import placeholder
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.manifest import Role, Transform
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.options.transforms import GRADCAM, GRADIENT, SMOOTHGRAD
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.shapes.facts import Facts, unknown_shape

Arrays = Mapping[str, Array]
Run = Callable[[Arrays, Array], Arrays]  # A gradient model, on its feeds and the seed of the scores


def attributions(record: Transform, feeds: Arrays, results: Arrays, basis: Run, moved: Run) -> dict[str, Array]:
    """`basis` gave the `results`. `moved` takes the values at which the gradients are taken as inputs."""
    method, steps, noise = (record.options[name] for name in ("method", "steps", "noise"))
    ports, scores = [port for port in record.outputs if port.role is Role.ATTRIBUTION], results[record.options["of"][0]]
    rows = scores.reshape(len(scores), -1)
    seed = np.eye(rows.shape[1], dtype=scores.dtype)[rows.argmax(1)].reshape(scores.shape)
    zeros = {**feeds, **{port.value: np.zeros_like(feeds[port.value]) for port in ports if port.value in feeds}}
    ends = {port.by[0]: {**feeds, **results}[port.by[0]] for port in ports}
    embedded = {**zeros, **basis(zeros, seed)}
    starts = {port.by[0]: embedded[port.by[0]] * (port.by[0] != port.value) for port in ports}

    def noisy(step: int) -> Arrays:
        extents = {name: np.ptp(x, tuple(range(1, x.ndim)), keepdims=True) for name, x in ends.items()}
        return {name: x + _noise(x.shape, step, i) * extents[name] * noise for i, (name, x) in enumerate(ends.items())}

    def gradients(points: Arrays) -> Arrays:
        got = moved({**feeds, **{name: x.astype(ends[name].dtype) for name, x in points.items()}}, seed)
        return {name: got[f"{name}_grad"].astype(float) for name in points}

    totals = {name: np.zeros(x.shape) for name, x in ends.items()}
    for step, (share, weight) in enumerate(zip(*points_on_path(method, 1 if method in (GRADIENT, GRADCAM) else steps))):
        points = noisy(step)
        if method in (GRADIENT, GRADCAM, SMOOTHGRAD):
            terms = gradients(points)
        else:
            found = gradients({name: starts[name] + share * (x - starts[name]) for name, x in points.items()})
            terms = {name: found[name] * (x - starts[name]) for name, x in points.items()}
        totals = {name: total + weight * terms[name] for name, total in totals.items()}

    def result(x: str, at: str) -> Array:
        if method == GRADCAM:
            return _class_activations(feeds[x].shape, ends[at], totals[at])
        shares = totals[at] * ends[at] if method in (GRADIENT, SMOOTHGRAD) else totals[at]
        return totals[at] if x == at else shares.sum(-1).reshape(feeds[x].shape)

    return {port.name: result(port.value, *port.by) for port in ports}


def _class_activations(shape: tuple[int, ...], maps: Array, gradient: Array) -> Array:
    heat: Array = np.maximum(np.sum(maps * gradient.mean(tuple(range(2, maps.ndim)), keepdims=True), 1), 0)
    for axis, size in enumerate(shape[1:-1] if has_channels_last(shape) else shape[2:], 1):
        centres = (np.arange(size) + 0.5) * heat.shape[axis] / size - 0.5
        heat = np.apply_along_axis(functools.partial(np.interp, centres, range(heat.shape[axis])), axis, heat)
    return heat


def _noise(shape: tuple[int, ...], step: int, number: int) -> Array:
    return _noise_maker()({"sizes": np.array(shape), "step": np.array(step), "number": np.array(number)})["noise"]


@functools.cache
def _noise_maker() -> Callable[[Arrays], Arrays]:
    """The product's own hash, which holds no derivative."""
    ranks = {"sizes": 1, "step": 0, "number": 0}
    inputs = [placeholder(name, Facts(ir.DataType.INT64, unknown_shape(rank))) for name, rank in ranks.items()]
    model = ir.Model(ir.Graph(inputs, [], nodes=[], opset_imports={"": 21}, name="noise"), ir_version=10)
    with Builder(model, model.graph).working_for("noise", "noise"):
        model.graph.outputs.append(noise_for(*map(Tensor, inputs)).value)
    make_names_unique(model)
    model.graph.outputs[0].name = "noise"
    for value in (*inputs, *model.graph.outputs):
        declare(value)
    return load_consuming(model, Runtime()).run
