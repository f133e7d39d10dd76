"""Adding nodes to a graph. Each gets its facts at once, repeats are shared, and known sizes become constants."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.attributes import make_attribute
from onnx_autodiff.graph.edit import detach
from onnx_autodiff.graph.marks import ORIGIN, origin_of
from onnx_autodiff.graph.randomness import draws
from onnx_autodiff.graph.schemas import schema_for
from onnx_autodiff.graph.tensors import Array
from onnx_autodiff.shapes.facts import Facts, Shape, facts_of, set_facts
from onnx_autodiff.shapes.infer import infer_node

_current: ContextVar[Builder] = ContextVar("builder")


def current_builder() -> Builder:
    return _current.get()


class Builder:
    """Writes into one graph: at its end, or before a node. That place may only move forwards."""

    def __init__(self, model: ir.Model, graph: ir.Graph, *, before: ir.Node | None = None) -> None:
        self.model, self.graph, self._cursor = model, graph, before
        outer = _current.get(None)
        self._origin: str = outer._origin if outer else ""
        self._prefix: str = outer._prefix if outer else "grad"
        self._built: dict[Hashable, Sequence[ir.Value]] = {}
        self._sizes: dict[Shape, ir.Value] = {}
        self.placed: list[ir.Node] = []

    @property
    def is_in_main_graph(self) -> bool:
        return self.graph is self.model.graph

    @contextlib.contextmanager
    def active(self) -> Iterator[Builder]:
        """Send the nodes that tensor arithmetic makes to this builder."""
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def work_for(self, origin: ir.Node | str, stage: str) -> None:
        """Name the nodes that follow after the source's node, or value, that they are made for."""
        self._origin = origin if isinstance(origin, str) else origin_of(origin)
        self._prefix = f"{self._origin}/{stage}"

    def working_for(
        self, origin: ir.Node | str, stage: str, *, before: ir.Node | None = None
    ) -> contextlib.AbstractContextManager[Builder]:
        """As `active`, for nodes that are named after `origin`, and that go before a node or at the end."""
        self._cursor = before
        self.work_for(origin, stage)
        return self.active()

    def emit(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
        outputs: int | Sequence[Facts] = 1,
    ) -> Sequence[ir.Value]:
        """Add a node. `outputs` is their number, or their facts where the caller knows better than inference."""
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        given = {name: value for name, value in attributes.items() if value is not None} if attributes else {}
        count = outputs if isinstance(outputs, int) else len(outputs)
        key = (domain, op_type, count, *inputs, *given, *map(_hashable, given.values()))
        if (built := self._built.get(key)) is not None:
            return built
        node = self.new_node(op_type, inputs, given, domain=domain, outputs=outputs)
        if count == 1 and op_type != "Constant" and (known := _known_integers(facts_of(node.outputs[0]))) is not None:
            detach([node])
            return [self.constant(known)]
        self.place([node])
        if not draws(node):
            self._built[key] = node.outputs
        return node.outputs

    def sizes(self, sizes: Shape, read: Callable[[], ir.Value]) -> ir.Value:
        """A vector of these sizes. In the main graph, any that was read before will do."""
        if not self.is_in_main_graph:
            return read()
        return self._sizes.get(sizes) or self._sizes.setdefault(sizes, read())

    def constant(self, array: Array) -> ir.Value:
        return self.emit("Constant", [], {"value": array})[0]

    def copy(self, value: ir.Value, facts: Facts | None = None) -> ir.Value:
        """The output of a new Identity, which is neither shared nor folded."""
        node = self.new_node("Identity", [value], {}, outputs=1 if facts is None else [facts])
        self.place([node])
        return node.outputs[0]

    def new_node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        *,
        domain: str = "",
        outputs: int | Sequence[Facts] = 1,
    ) -> ir.Node:
        """A node that is named and has its facts, but is not yet placed."""
        schema = schema_for(op_type, self.model.opset_imports.get(domain, 1), domain)
        name = f"{self._prefix}/{op_type}"
        node = ir.Node(
            domain,
            op_type,
            inputs,
            [make_attribute(key, value, schema) for key, value in attributes.items()],
            outputs=[ir.Value(name=name) for _ in (range(outputs) if isinstance(outputs, int) else outputs)],
            name=name,
            metadata_props={ORIGIN: self._origin},
        )
        if isinstance(outputs, int):
            infer_node(node, self.model)
        else:
            for value, facts in zip(node.outputs, outputs):
                set_facts(value, facts)
        return node

    def place(self, nodes: Sequence[ir.Node]) -> None:
        self.placed += nodes
        if self._cursor is None:
            self.graph.extend(nodes)
        else:
            self.graph.insert_before(self._cursor, nodes)


def _known_integers(facts: Facts) -> Array | None:
    if facts.content is None or facts.is_float or facts.numbers is None:
        return None
    try:
        return facts.content.astype(facts.dtype.numpy())
    except OverflowError:
        return None


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, ir.Attr):
        return _hashable(value.value)
    if isinstance(value, ir.TypeAndShape):
        return repr(value)
    return tuple(value) if isinstance(value, list | tuple | range) else value
