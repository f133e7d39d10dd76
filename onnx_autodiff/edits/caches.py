"""Empty defaults for a decoder's key and value caches, since training reads each sequence from its start."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.edits.patch import Patch
from onnx_autodiff.graph.edit import reroute
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.names import CACHE_SWITCH, Namespace
from onnx_autodiff.graph.scopes import behind, name_of, operator_name, required_inputs, value_names, walk
from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.shapes.facts import facts_of

_CACHE = re.compile(r"past(_key_values?|_keys?|_values?)?[._](?!.*(encoder|cross))")
_STACKED_RANK = 5
_RECURRENT = ("CausalConvWithState", "LinearAttention")
NEXT_CACHE = re.compile(r"present([._]|$)")


@dataclass(frozen=True)
class EmptyCaches:
    """The caches stay inputs, but need not be fed."""

    def apply(self, source: ir.Model) -> None:
        _default_to_empty_caches(source)


def _default_to_empty_caches(source: ir.Model) -> None:
    graph = source.graph
    required = [value for value in required_inputs(graph) if isinstance(value.type, ir.TensorType)]
    named = [value for value in required if _CACHE.match(name_of(value))]
    batch = next(
        (value for value in required if value not in named and value.shape and value.name != CACHE_SWITCH), None
    )
    if batch is None or source.ir_version < 4:
        return
    _fix_head_sizes(source, named)
    caches = {value: axis for value in named if (axis := _batch_axis(value, batch)) is not None}
    names = value_names(graph)
    for cache, axis in caches.items():
        _default_to_zeros(graph, cache, axis)
        _repeat_for_each_example(graph, cache, axis, batch, names)
    _make_room_for_windows(source, caches, names)
    for switch in (value for value in required if caches and value.name == CACHE_SWITCH and value.shape is not None):
        _default_to_zeros(graph, switch, 0)


def _fix_head_sizes(source: ir.Model, caches: list[ir.Value]) -> None:
    """onnxruntime-genai leaves a cache's last size symbolic. The width of the queries that attend to it tells."""
    vague = {cache.name: cache for cache in caches if cache.shape and not isinstance(cache.shape[-1], int)}
    for node in walk(prepared_copy(source).graph) if vague else ():
        query = node.inputs[0] if operator_name(node) == "com.microsoft.GroupQueryAttention" else None
        if query is None or not (shape := facts_of(query).shape) or not isinstance(shape[-1], int):
            continue
        heads, shared = (node.attributes.get_int(name, 1) for name in ("num_heads", "kv_num_heads"))
        head_size = shape[-1] // max(heads if node.inputs[1] else heads + 2 * shared, 1)
        for cache in (vague[past.name] for past in node.inputs[3:5] if past is not None and past.name in vague):
            cache.shape = ir.Shape([*list(cache.shape or ())[:-1], head_size])


def _batch_axis(cache: ir.Value, batch: ir.Value) -> int | None:
    """The first, or the second where keys and values are stacked. None unless zeros can stand for no past.

    They can if just one later size is free, which is then 0, or if the cache is the state of a recurrence.
    """
    assert batch.shape is not None
    sizes = list(cache.shape or ())
    axis = int(sizes[:2] == [2, batch.shape[0]] and not isinstance(sizes[1], int) and len(sizes) == _STACKED_RANK)
    is_state = any(use.node.op_type in _RECURRENT for use in cache.uses())
    return axis if sum(not isinstance(size, int) for size in sizes[axis + 1 :]) == (0 if is_state else 1) else None


def _default_to_zeros(graph: ir.Graph, value: ir.Value, batch_axis: int) -> None:
    assert value.shape is not None and value.dtype is not None
    sizes = [size if isinstance(size, int) else int(axis == batch_axis) for axis, size in enumerate(value.shape)]
    value.const_value = ir.tensor(np.zeros(sizes, value.dtype.numpy()))
    graph.register_initializer(value)


def _repeat_for_each_example(graph: ir.Graph, cache: ir.Value, axis: int, batch: ir.Value, names: Namespace) -> None:
    assert cache.shape is not None
    if isinstance(cache.shape[axis], int):
        return
    shape, readers, emit = list(cache.shape), cache.uses(), Patch(names, f"{cache.name}/default")
    cache.shape = ir.Shape([*shape[:axis], None, *shape[axis + 1 :]])
    examples = emit("Gather", emit("Shape", batch), emit.constant([0], np.int64))
    sizes = emit("Concat", examples, emit.constant([1] * len(shape[axis + 1 :]), np.int64), axis=0)
    reroute(readers, emit("Expand", cache, sizes))
    graph.insert_before(graph[0], emit.nodes)


def sliding_nodes(source: ir.Model) -> list[ir.Node]:
    return [node for node in source.graph if node.attributes.get_int("sliding_window_cache", 0)]


def _make_room_for_windows(source: ir.Model, caches: Container[ir.Value], names: Namespace) -> None:
    """A sliding cache must be as long as its window, even while it is empty. So a shorter one is padded."""
    for node in sliding_nodes(source):
        emit = Patch(names, f"{origin_of(node)}/room")
        for index, past in enumerate(node.inputs[3:5], 3):
            if past is not None and behind(past, ["Expand"]) in caches:
                least = emit.constant([0, 0, node.attributes.get_int("local_window_size", 0), 0], np.int64)
                lacking = emit("Max", emit("Sub", least, emit("Shape", past)), emit.constant(0, np.int64))
                pads = emit("Concat", emit.constant([0] * 4, np.int64), lacking, axis=0)
                node.replace_input_with(index, emit("Pad", past, pads))
        source.graph.insert_before(node, emit.nodes)
