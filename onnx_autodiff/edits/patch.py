"""Writing nodes for a source at its own opset, where there are no facts for a builder to go by."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from onnx_autodiff.graph.names import Namespace


@dataclass
class Patch:
    """Called with an operator and its operands, it adds to `nodes`. The caller places those."""

    names: Namespace
    prefix: str
    nodes: list[ir.Node] = field(default_factory=list)

    def __call__(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = self.names.claim(f"{self.prefix}/{op_type}")
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name))
        return self.nodes[-1].outputs[0]

    def constant(self, numbers: Any, dtype: DTypeLike | None = None) -> ir.Value:
        return self("Constant", value=ir.tensor(np.asarray(numbers, dtype)))

    def reduce(self, op_type: str, x: ir.Value, axes: list[int], opset: int, *, keepdims: int) -> ir.Value:
        if opset < (13 if op_type == "ReduceSum" else 18):
            return self(op_type, x, axes=axes, keepdims=keepdims)
        return self(op_type, x, self.constant(axes, np.int64), keepdims=keepdims)

    def dropout(self, x: ir.Value, ratio: float, opset: int) -> ir.Value:
        """It drops only in a step model."""
        return self("Dropout", x, ratio=ratio) if opset < 12 else self("Dropout", x, self.constant(ratio, np.float32))
