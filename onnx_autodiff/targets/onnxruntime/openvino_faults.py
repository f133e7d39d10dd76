"""Forms of the nodes that OpenVINO gets wrong. The default target has them, since a user cannot know to ask."""

from __future__ import annotations

from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.primitives.registry import Forms
from onnx_autodiff.targets.pools import pool_and_search


def _unequal_to_itself(n: Call) -> Tensor:
    """OpenVINO's IsNaN overwrites its input, which the nodes that are fused with it still read."""
    return n.inputs[0] != n.inputs[0]


def _searched_if_padding_varies(n: Call) -> list[Tensor] | None:
    """Asked for indices, its MaxPool pads an image of unknown size wrongly."""
    is_fixed = n.inputs[0].shape is not None and all(isinstance(size, int) for size in n.inputs[0].shape[2:])
    return pool_and_search(n) if n.string("auto_pad").startswith("SAME") and not is_fixed else None


FORMS: Forms = {"IsNaN": [_unequal_to_itself], "MaxPool": [_searched_if_padding_varies]}
