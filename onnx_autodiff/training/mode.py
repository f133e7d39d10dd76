"""Putting Dropout and BatchNormalization into training mode, or out of it."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator

import onnx_ir as ir

from onnx_autodiff.emit.arrays import count, dim, divide_by_count, reshape, scalar, widened
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.control import inline_call
from onnx_autodiff.emit.rewrite import Replacement, rewrite
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import UsageError, list_names
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.marks import GIVEN_BATCH_STATISTICS, origin_of
from onnx_autodiff.graph.randomness import draws
from onnx_autodiff.graph.scopes import (
    all_nodes,
    behind,
    operator_name,
    outermost,
    producer_of,
    run_by,
    standard,
    subgraphs,
    walk,
)
from onnx_autodiff.graph.tensors import stored_tensor
from onnx_autodiff.options.transforms import Options
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.prepare.expand.registry import expand, refusal
from onnx_autodiff.prepare.pipeline import refresh_facts
from onnx_autodiff.training.inference import mark_batch_norm, mark_dropout
from onnx_autodiff.training.masks import WORD, keep_mask, key_of, noise
from onnx_autodiff.training.variables import Variable, Variables

BATCH_NORM = "BatchNormalization"


class Mode:
    """After its rewrites, `statistics` has the new value of each running statistic."""

    def __init__(self, model: ir.Model, variables: Variables, options: Options) -> None:
        self._model, self._variables, self._options = model, variables, options
        self.hashes_noise, self.word = True, WORD  # Both differ in a step of format 1.
        self.statistics: dict[Variable, Tensor] = {}
        self.warnings: list[str] = []
        self.has_noise = False

    def set_randomness(self) -> None:
        model, choice = self._model, self._options["dropout"]
        if choice == "off":
            rewrite(model, standard(all_nodes(model), "Dropout"), "mode", _keep_all)
        if not self._options["optimizer"]:
            return
        self._bring_into_view()
        if choice == "on" and not standard(all_nodes(model), "Dropout"):
            self.warnings.append("--dropout on has no effect: the model has no Dropout node.")
        trips = {node: counters for node, counters in _with_trips(model.graph, ()) if self._is_hashed(node)}
        numbers, self.has_noise = itertools.count(), any(node.op_type != "Dropout" for node in trips)

        def hashed(n: Call) -> Replacement:
            place = [constant(next(numbers)), *trips[n.node]]
            return self._drop(n, place) if n.node.op_type == "Dropout" else noise(n, self._key(place))

        rewrite(model, trips, "mode", hashed)

    def set_batch_norm(self, active: Container[ir.Value]) -> bool:
        """A node trains if its scale or its bias does. Returns whether any node was changed."""
        if not self._options["optimizer"] and self._options["batchnorm"] is None:
            return False
        nodes = standard(all_nodes(self._model), BATCH_NORM)
        wanted = [
            n for n in nodes if self._options["batchnorm"] != "frozen" and any(v in active for v in n.inputs[1:3])
        ]
        trained = {node: stored for node in wanted if (stored := self._stored_statistics(node))}
        if stuck := [origin_of(node) for node in wanted if node not in trained]:
            raise UsageError(
                f"{BATCH_NORM} at {list_names(stuck)} cannot track its statistics: it lies in a subgraph, or they are "
                "not stored. Give --batchnorm frozen, or freeze its scale and its bias, to keep the ones that it has."
            )
        state = self._variables.of_stored(dict.fromkeys(itertools.chain(*trained.values())), Role.STATISTIC)

        def replacement(n: Call) -> Replacement:
            return self._normalize(n, *(state[value] for value in trained[n.node])) if n.node in trained else _frozen(n)

        rewrite(self._model, nodes, "mode", replacement)
        return bool(nodes)

    def _is_hashed(self, node: ir.Node) -> bool:
        """Whether it will draw by the state, so that a resumed run repeats an unbroken one."""
        if operator_name(node) == "Dropout":
            return self._options["dropout"] == "on" or draws(node)
        return self.hashes_noise and draws(node)

    def _bring_into_view(self) -> None:
        """Each call needs masks and statistics of its own, and each step of a Scan its number."""
        model = self._model

        def has_mode(node: ir.Node) -> bool:
            return self._is_hashed(node) or node.op_type == BATCH_NORM

        def hides_mode(node: ir.Node) -> bool:
            if node.op_identifier() not in model.functions and operator_name(node) not in ("Scan", "SequenceMap"):
                return False
            return refusal(node) is None and any(map(has_mode, run_by(node, model)))

        while hiding := outermost(filter(hides_mode, walk(model.graph))):
            calls = [node for node in hiding if node.op_identifier() in model.functions]
            scans = [node for node in hiding if node.op_identifier() not in model.functions]
            rewrite(model, calls, "mode", inline_call)
            expand(model, scans)
            make_names_unique(model)
            refresh_facts(model)

    def _drop(self, n: Call, place: list[Tensor]) -> Replacement:
        x, ratio, training = n.inputs[0], n.optional(1), n.optional(2)
        if ratio is not None and ratio.numbers == [0]:
            return _keep_all(n)
        ratio = constant(0.5) if ratio is None else scalar(ratio).cast(ir.DataType.FLOAT)
        if training is not None and training.numbers is None and self._options["dropout"] != "on":
            ratio = ratio * scalar(training).cast(ratio.dtype)
        keep = keep_mask(x, self._key(place), ratio)
        return mark_dropout(x * (keep.cast(x.dtype) / (1 - ratio.cast(x.dtype)))), keep

    def _key(self, place: list[Tensor]) -> Tensor:
        counters = ["seed", "step", *["accumulated"] * (self._options["accumulate"] > 1)]
        return key_of([*(self._variables.shared(name).start for name in counters), *place], self.word)

    def _stored_statistics(self, node: ir.Node) -> list[ir.Value] | None:
        sources = [behind(value) for value in node.inputs[3:] if value is not None]
        is_carried = node.graph is self._model.graph and all(stored_tensor(value) is not None for value in sources)
        return sources if is_carried else None

    def _normalize(self, n: Call, running_mean: Variable, running_variance: Variable) -> Replacement:
        """Not the operator's training mode, which in onnxruntime overwrites the statistics that it is given."""
        (x, scale, bias, *given), momentum = n.inputs, n.float("momentum")
        channels, size = count(scale), dim(x, 0) * count(x, 2)
        columns = reshape(widened(x), dim(x, 0), channels, count(x, 2))

        def average(t: Tensor) -> Tensor:
            by_example = (
                reshape(t, dim(x, 0), channels) if t.shape and t.shape[2] == 1 else op.ReduceSum(t, [2], keepdims=0)
            )
            return divide_by_count(op.ReduceSum(by_example, [0], keepdims=0), size)

        mean = average(columns)
        centred = columns - reshape(mean, channels, 1)
        variance = average(centred * centred)
        number = scalar(size).cast(variance.dtype)
        unbiased = variance * (number / (number - 1))  # As PyTorch keeps it. A lone value has none, so its step fails.
        for statistic, observed in ((running_mean, mean), (running_variance, unbiased)):
            so_far = self.statistics.get(statistic, statistic.start)
            self.statistics[statistic] = so_far * momentum + observed.cast(so_far.dtype) * (1 - momentum)
        batch = (statistic.cast(like.dtype) for statistic, like in zip((mean, variance), given))
        following = (self.statistics[s].cast(like.dtype) for s, like in zip((running_mean, running_variance), given))
        y = op.BatchNormalization(x, scale, bias, *batch, epsilon=n.float("epsilon"))
        producer_of(y.value).meta[GIVEN_BATCH_STATISTICS] = True
        return mark_batch_norm(y, running_mean.start, running_variance.start), *following


def _with_trips(graph: ir.Graph, trips: tuple[Tensor, ...]) -> Iterator[tuple[ir.Node, tuple[Tensor, ...]]]:
    """Each node, with the counters of the Loops around it."""
    for node in graph:
        yield node, trips
        for body in subgraphs(node):
            yield from _with_trips(body, (*trips, Tensor(body.inputs[0])) if node.op_type == "Loop" else trips)


def _keep_all(n: Call) -> Replacement:
    return op.Dropout.outputs(len(n.outputs), n.inputs[0]) if draws(n.node) else None


def _frozen(n: Call) -> Replacement:
    if not n.int("training_mode"):
        return None
    return op.BatchNormalization(*n.inputs, epsilon=n.float("epsilon")), *n.inputs[3:]
