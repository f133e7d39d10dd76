"""The table of forms: how each operator is said in the ones that PopART has."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from onnx_autodiff.graph.schemas import schema_for
from onnx_autodiff.graph.tables import registering
from onnx_autodiff.primitives.registry import Form
from onnx_autodiff.targets.opsets.registry import forms_for
from onnx_autodiff.targets.popart.limits import OPSET

_Form = TypeVar("_Form", bound=Form)

# It starts with the shared forms of the operators that came after its opset.
FORMS = {operator: forms for operator, forms in forms_for(OPSET).items() if schema_for(operator, OPSET) is None}


def form(*operators: str) -> Callable[[_Form], _Form]:
    """Register a form. It sees static inputs, and writes at the working opset.

    What it writes is lowered in turn, so it may use any operator. It returns None for a node that is fine as it
    stands, and raises `Unsupported` for one that cannot be expressed.
    """
    return registering(FORMS, operators, lambda function: [function])
