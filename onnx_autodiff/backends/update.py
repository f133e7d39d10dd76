"""The part of a step that writes the state. It runs after all the rest, and so can replace the state in place."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait

import onnx_ir as ir

from onnx_autodiff.backends.loading import load_consuming
from onnx_autodiff.backends.native.compiler import compiled
from onnx_autodiff.backends.native.update import ENTRY, Operand, kernel_source
from onnx_autodiff.backends.session import Buffers, Runtime
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.graph.edit import copy_nodes
from onnx_autodiff.graph.marks import PRODUCT
from onnx_autodiff.graph.scopes import is_used, made_by, name_of, sources_of
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.passes.dce import erase_dead_code

_ELEMENTS_FOR_A_THREAD, _MOST_THREADS = 1 << 20, 8  # More would only wait for memory.


class Update:
    """It is cut out of `step`, which then gives the values that are `handed` to it.

    Attributes:
        operands: The names of all that it takes: the state, those values, and some inputs of the step.
        is_compiled: The first call decides that, since it shows the operands' types and sizes.
    """

    def __init__(self, step: ir.Model, following: Mapping[str, str], runtime: Runtime, *, may_compile: bool) -> None:
        graph, self._following, self._runtime = step.graph, following, runtime
        results = [value for value in graph.outputs if value.name in following.values()]
        others = [value for value in graph.outputs if value.name not in following.values()]
        earlier = {value for value in closure(others, sources_of) if not _is_made_again(value)}
        needed = closure(results, lambda value: () if value in earlier else sources_of(value))
        taken = [value for value in needed if value in earlier or value.producer() is None]
        copies = {value: ir.Value(name=value.name) for value in taken}
        inputs, makers = list(copies.values()), {value.producer() for value in needed if value not in copies}
        nodes = copy_nodes([node for node in graph if node in makers], copies)
        outputs, opsets = [copies[value] for value in results], dict(step.opset_imports)
        own = ir.Graph(inputs, outputs, nodes=nodes, opset_imports=opsets, name="update")
        self._model = ir.Model(own, ir_version=step.ir_version)
        handed = [value for value in taken if not value.is_graph_input()]
        graph.outputs[:] = dict.fromkeys([*others, *handed])
        erase_dead_code(step)
        graph.inputs[:] = [value for value in graph.inputs if is_used(value) or value.name not in following]
        self.handed = list(map(name_of, handed))
        self.operands = list(dict.fromkeys([*following, *map(name_of, taken)]))
        self.is_compiled, self._may_compile = False, may_compile
        self._run: Callable[[Buffers], None] | None = None

    def __call__(self, buffers: Buffers) -> None:
        if self._run is None:
            with contextlib.suppress(Unsupported):
                if self._may_compile:
                    self._run, self.is_compiled = self._compiled(buffers), True
            self._run = self._run or self._loaded(buffers)
            del self._model
        self._run(buffers)

    def _compiled(self, buffers: Buffers) -> Callable[[Buffers], None]:
        operands = {
            name: Operand(ir.DataType(buffers[name].element_type()), math.prod(buffers[name].shape()))
            for name in self.operands
        }
        source, is_divisible = kernel_source(self._model.graph, operands, self._following)
        with compiled(source) as library:
            kernel = library.functions[ENTRY]
        most = sum(operands[name].size for name in self._following) // _ELEMENTS_FOR_A_THREAD if is_divisible else 1
        parts = max(min(most, self._runtime.threads or os.cpu_count() or 1, _MOST_THREADS), 1)
        helpers = ThreadPoolExecutor(parts)

        def run(buffers: Buffers) -> None:
            addresses = (ctypes.c_void_p * len(operands))(*[buffers[name].data_ptr() for name in operands])
            others = [helpers.submit(kernel, addresses, part, parts) for part in range(1, parts)]
            try:
                kernel(addresses, 0, parts)
            finally:  # Even after Ctrl-C, the operands must outlive the threads, and the state must be whole.
                if others:
                    wait(others)
                    kernel(addresses, parts, parts)

        return run

    def _loaded(self, buffers: Buffers) -> Callable[[Buffers], None]:
        for value in self._model.graph.inputs:
            buffer = buffers[name_of(value)]
            value.type, value.shape = ir.TensorType(ir.DataType(buffer.element_type())), ir.Shape(buffer.shape())
        session = load_consuming(self._model, self._runtime)
        results = {output: buffers[name] for name, output in self._following.items()}
        return lambda buffers: session.run_bound(session.bind(buffers, results), {})


def _is_made_again(value: ir.Value) -> bool:
    """onnxruntime would copy a view to hand it over."""
    node = made_by(value, "Constant", "Identity", "Reshape")
    return node is not None and PRODUCT not in node.metadata_props
