"""Empty defaults for a decoder's key and value caches, since training reads each sequence from its start."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir

from onnx_autodiff.graph.scopes import name_of

_CACHE = re.compile(r"past(_key_values?|_keys?|_values?)?[._](?!.*(encoder|cross))")
_SWITCH = "use_cache_branch"
NEXT_CACHE = re.compile(r"present([._]|$)")


def default_to_empty_caches(source: ir.Model) -> None:
    """The caches stay inputs, but need not be fed."""
    graph = source.graph
    required = [value for value in graph.inputs if not value.is_initializer()]
    caches = [value for value in required if _CACHE.match(name_of(value)) and _has_one_free_length(value)]
    batch = next((value for value in required if value not in caches and value.shape and value.name != _SWITCH), None)
    if not caches or batch is None or source.ir_version < 4:
        return
    for value in [*caches, *(value for value in required if value.name == _SWITCH)]:
        assert value.shape is not None and value.dtype is not None
        sizes = [size if isinstance(size, int) else int(axis == 0) for axis, size in enumerate(value.shape)]
        value.const_value = ir.tensor(np.zeros(sizes, value.dtype.numpy()))
        graph.register_initializer(value)
        if value in caches and not isinstance(value.shape[0], int):
            _repeat_for_each_example(graph, value, batch)


def _has_one_free_length(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor and sum(not isinstance(size, int) for size in list(value.shape or ())[1:]) == 1


def _repeat_for_each_example(graph: ir.Graph, cache: ir.Value, batch: ir.Value) -> None:
    assert cache.shape is not None
    cache.shape, readers, tape = ir.Shape([None, *list(cache.shape)[1:]]), cache.uses(), ir.tape.Tape()
    first, ones = (
        tape.op("Constant", [], {"value": ir.tensor(np.array(v, np.int64))})
        for v in ([0], [1] * (len(cache.shape) - 1))
    )
    sizes = tape.op("Concat", [tape.op("Gather", [tape.op("Shape", [batch]), first]), ones], {"axis": 0})
    repeated = tape.op("Expand", [cache, sizes])
    for index, node in enumerate(tape.nodes):
        node.name = node.outputs[0].name = f"{cache.name}/default/{node.op_type}_{index}"
    graph.insert_before(graph[0], tape.nodes)
    for node, index in readers:
        node.replace_input_with(index, repeated)
