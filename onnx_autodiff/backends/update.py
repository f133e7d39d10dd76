"""The part of a step that writes the state. It runs after all the rest, and so can replace the state in place."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.native.kernel import Kernel
from onnx_autodiff.backends.native.update import update_kernel
from onnx_autodiff.backends.session import Buffers, Runtime
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.edit import copy_nodes
from onnx_autodiff.graph.marks import PRODUCT
from onnx_autodiff.graph.scopes import input_of, made_by, name_of, upstream
from onnx_autodiff.passes.dce import erase_dead_code

APPLIES = "onnx_autodiff.applies_update"
_LEAST_EPS = 1e-12  # From here on, the root of a denormal is lost in rounding when it is added to eps.


class Update:
    """It is cut out of `step`, which then gives the values that are `handed` to it.

    It runs either on its own afterwards, or as a kernel at the step's end. A new input, `APPLIES`, switches that on.
    """

    def __init__(self, step: ir.Model, following: Mapping[str, str], runtime: Runtime) -> None:
        graph, self._following, self._runtime = step.graph, following, runtime
        results = [value for value in graph.outputs if value.name in following.values()]
        others = [value for value in graph.outputs if value.name not in following.values()]
        earlier = {value for value in upstream(others) if not _is_made_again(value)}
        needed = upstream(results, earlier.__contains__)
        taken = [value for value in needed if value in earlier or value.producer() is None]
        copies = {value: ir.Value(name=value.name) for value in taken}
        inputs, makers = list(copies.values()), {value.producer() for value in needed if value not in copies}
        nodes = copy_nodes([node for node in graph if node in makers], copies)
        outputs, opsets = [copies[value] for value in results], dict(step.opset_imports)
        own = ir.Graph(inputs, outputs, nodes=nodes, opset_imports=opsets, name="update")
        self._model = ir.Model(own, ir_version=step.ir_version)
        handed = [value for value in taken if not value.is_graph_input()]
        self._last = ir.node("Identity", [ir.val(APPLIES, ir.DataType.BOOL, ir.Shape([]))], name=APPLIES)
        self._last.outputs[0].name, self._last.outputs[0].type = f"{APPLIES}/done", ir.TensorType(ir.DataType.BOOL)
        graph.inputs.append(input_of(self._last))
        graph.append(self._last)
        graph.outputs[:] = dict.fromkeys([*others, *handed, *self._last.outputs])
        erase_dead_code(step)
        self.handed = list(map(name_of, handed))
        self._operands = list(dict.fromkeys([*(value for value in graph.inputs if value.name in following), *taken]))
        self._run: Callable[[Buffers], None] | None = None
        record = manifest.step_of(step)
        self._may_flush = record is not None and record.hyperparameters.get("eps", _LEAST_EPS) >= _LEAST_EPS

    def kernel(self) -> Kernel | None:
        """The step must have its facts."""
        return update_kernel(self._last, self._model.graph, self._operands, self._following, self._may_flush)

    def __call__(self, buffers: Buffers) -> None:
        """On its own. `buffers` hold the state, the handed values and the step's inputs."""
        self._run = self._run or self._loaded(buffers)
        self._run(buffers)

    def _loaded(self, buffers: Buffers) -> Callable[[Buffers], None]:
        for value in self._model.graph.inputs:
            buffer = buffers[name_of(value)]
            value.type = ir.TensorType(ir.DataType(buffer.element_type()))
            value.shape = None if value.name in self.handed else ir.Shape(buffer.shape())  # A rank may vary.
        session = load_consuming(self._model, self._runtime)
        results = {output: buffers[name] for name, output in self._following.items()}
        return lambda buffers: session.run_bound(session.bind(buffers, results), {})


def _is_made_again(value: ir.Value) -> bool:
    """onnxruntime would copy a view to hand it over."""
    node = made_by(value, "Constant", "Identity", "Reshape")
    return node is not None and PRODUCT not in node.metadata_props
