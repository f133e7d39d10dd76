"""Letting the reference decide as the derived model did.

Among millions of Relus, a few fall on one side in float32 and on the other in float64, and a single one can move a
right gradient by a percent. So the inputs of such nodes are read from a run of the derived model. The reference adopts
each, but only if it is its own value up to rounding.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import Setting
from onnx_autodiff.graph.edit import copy_model
from onnx_autodiff.graph.marks import TRANSPOSED
from onnx_autodiff.graph.scopes import name_of
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.verification.bounded import ModelFile
from onnx_autodiff.verification.values import Datum, distance

_DECIDING = {
    *("Abs", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Selu", "ThresholdedRelu"),
    *("ArgMax", "ArgMin", "GlobalMaxPool", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "TopK"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Ceil", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "Floor", "QuantizeLinear", "Round", "Sign"),
}


@dataclass(frozen=True)
class _Holder:
    """The value of the derived model that holds one of the source's, with its axes permuted by `perm` if given."""

    name: str
    perm: tuple[int, ...] = ()

    def restored(self, array: Array) -> Array:
        return array.transpose(np.argsort(self.perm)) if array.ndim == len(self.perm) > 0 else array


class Anchors:
    def __init__(self, source: ir.Model, derived: ir.Model, on_disk: Callable[[ir.Model], ModelFile]) -> None:
        self._derived, self._on_disk = derived, on_disk
        holders = dict(_holders(derived.graph))
        read = (value for node in source.graph if node.op_type in _DECIDING for value in node.inputs)
        self._values = {v: holders[name_of(v)] for v in read if v and v.name in holders and facts_of(v).is_float}

    def __bool__(self) -> bool:
        return bool(self._values)

    def observe(
        self, feeds: dict[str, Datum], setting: Setting, outputs: dict[str, Datum], rtol: float
    ) -> dict[ir.Value, Array]:
        """Nothing, if looking changes the `outputs`: an extra output can keep the optimizer from fusing two nodes."""
        try:
            seen = self._revealing.run(feeds, setting)
        except RunError:
            return {}
        if any(distance(seen[name], output) > rtol / 10 for name, output in outputs.items()):
            return {}
        return {value: holder.restored(seen[holder.name]) for value, holder in self._values.items()}

    @functools.cached_property
    def _revealing(self) -> ModelFile:
        model = copy_model(self._derived)
        graph, names = model.graph, {holder.name for holder in self._values.values()}
        graph.outputs.extend(v for node in graph for v in node.outputs if v.name in names and not v.is_graph_output())
        return self._on_disk(model)


def _holders(graph: ir.Graph) -> Iterator[tuple[str, _Holder]]:
    """By the name in the source. A damaged note is passed over: an anchor is a help, and is checked before use."""
    for node in graph:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            note = json.loads(node.metadata_props[TRANSPOSED])
            yield str(note["value"]), _Holder(name_of(node.outputs[0]), tuple(map(int, note["perm"])))
    yield from ((name_of(value), _Holder(name_of(value))) for node in graph for value in node.outputs)
