"""Telling a damaged model from a bug of ours, once something has tripped over it.

Nodes whose types and shapes do not fit cannot be refused at the start: exporters leave them in branches that never run.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import onnx

from onnx_autodiff.errors import AutodiffError
from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.graph.proto import to_proto
from onnx_autodiff.graph.scopes import all_nodes
from onnx_autodiff.graph.screen import damaged


@contextlib.contextmanager
def blaming_damage(source: ModelLike) -> Iterator[None]:
    try:
        yield
    except (AutodiffError, MemoryError, OSError):
        raise
    except Exception as error:
        if (fault := _fault_of(source)) is None:
            raise
        raise damaged(f"ONNX's shape inference rejects a node: {fault}") from error


def _fault_of(source: ModelLike) -> str | None:
    model = working_copy(source)
    for node in all_nodes(model):
        for value in node.outputs:
            value.shape = None  # A false declaration is no damage.
    try:
        onnx.shape_inference.infer_shapes(to_proto(model), check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        first = re.sub(r"\[\w+InferenceError\] |Inference error\(s\): ", "", str(error)).strip().splitlines()[0]
        return first[:300].rstrip(". ")
    return None
