"""Saying each node of ours for which a WebGPU provider has no kernel in operators that both have."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.emit.arrays import add_up
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import Replacement, rewrite
from onnx_autodiff.emit.tensor import Operator, Tensor, constant, op
from onnx_autodiff.graph.marks import is_disposable
from onnx_autodiff.graph.schemas import input_type_variables, written_opset
from onnx_autodiff.graph.scopes import CONTROL_FLOW, all_nodes
from onnx_autodiff.graph.tables import registering
from onnx_autodiff.primitives.registry import Form
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.targets.kernels.table import FIRST_OPSET
from onnx_autodiff.targets.kernels.webgpu import JSEP, WEBGPU
from onnx_autodiff.targets.onnxruntime.webgpu_faults import avoid_webgpu_faults
from onnx_autodiff.targets.opsets.elementwise import clip_by_extremes
from onnx_autodiff.targets.opsets.registry import forms_for
from onnx_autodiff.targets.webgpu.placement import keep_on_device, keep_on_host, on_the_host
from onnx_autodiff.targets.webgpu.scatters import scatter_densely

BOOL, FLOAT, FLOAT16 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.FLOAT16

FORMS: dict[str, Form] = {"Clip": clip_by_extremes, "ScatterElements": scatter_densely}
_form = functools.partial(registering, FORMS)


def fill_gaps(model: ir.Model) -> None:
    opset, seen = written_opset(model), set[ir.Node]()

    def is_due(node: ir.Node) -> bool:
        is_plain = is_disposable(node) and not node.domain and node.op_type not in (*CONTROL_FLOW, "Identity")
        if node.op_type == "Where":  # The native provider claims it for truth values, and then fails.
            return is_plain and facts_of(node.outputs[0]).dtype == BOOL
        return is_plain and node not in seen and any(table.gap(node, opset) for table in (WEBGPU, JSEP))

    while True:
        avoid_webgpu_faults(model)
        keep_on_device(model)
        hosted = on_the_host(nodes := all_nodes(model))
        if not (due := [node for node in nodes if node not in hosted and is_due(node)]):
            break
        seen.update(due)
        rewrite(model, due, "device", lambda n: _replacement(n, opset))
    avoid_webgpu_faults(model)  # For the last twins
    keep_on_host(model)


def _replacement(n: Call, opset: int) -> Replacement:
    """What an old opset lacks is often what WebGPU lacks, so the forms for those serve too."""
    operator = n.node.op_type
    borrowed = () if JSEP.opsets(operator) else forms_for(FIRST_OPSET).get(operator, ())
    forms = [*([FORMS[operator]] if operator in FORMS else borrowed), functools.partial(_as_floats, opset=opset)]
    return next((result for form in forms if (result := form(n)) is not None), None)


def _as_floats(n: Call, opset: int) -> list[Tensor] | None:
    """A node that lacks only a kernel for truth values or half precision. A float holds each exactly."""
    x, taken = n.optional(0), [table.opsets(n.node.op_type).get(opset) for table in (WEBGPU, JSEP)]
    if n.schema is None or x is None or (narrow := x.dtype) not in (BOOL, FLOAT16) or x.facts.kind is not Kind.TENSOR:
        return None
    variable = input_type_variables(n.schema)[0]
    if any(types is None or FLOAT not in types.get(variable, [FLOAT]) for types in taken) or n.node.op_type == "Cast":
        return None
    given = map(n.optional, range(len(n.node.inputs)))
    inputs = [x.cast(FLOAT) if x is not None and x.dtype == narrow else x for x in given]
    is_test = n.node.op_type == "Equal"
    facts = [y.facts.shaped(y.shape, FLOAT if y.dtype == narrow and not is_test else y.dtype) for y in n.outputs]
    results = Operator(n.node.op_type).outputs(facts, *inputs, **n.node.attributes)
    return [result.cast(y.dtype) for result, y in zip(results, n.outputs)]


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "And": lambda a, b: a.cast(FLOAT) * b.cast(FLOAT) > 0,
    "Or": lambda a, b: a.cast(FLOAT) + b.cast(FLOAT) > 0,
    "Xor": lambda a, b: a.cast(FLOAT) != b.cast(FLOAT),
    "Where": lambda condition, a, b: op.Where(condition, a.cast(FLOAT), b.cast(FLOAT)).cast(a.dtype),
    "IsNaN": lambda x: ~op.Equal(x, x),
    "Max": lambda *terms: functools.reduce(lambda a, b: op.Where(a < b, b, a), terms),
    "Min": lambda *terms: functools.reduce(lambda a, b: op.Where(b < a, b, a), terms),
    "Neg": lambda x: constant(0, x.dtype) - x,
    "Abs": lambda x: op.Where(x < 0, constant(0, x.dtype) - x, x),
    "Sign": lambda x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    "PRelu": lambda x, slope: op.Where(x < 0, x * slope, x),
    "Softsign": lambda x: x / (1 + op.Abs(x)),
    # onnxruntime computes the innermost term first, and the last gradient of a norm is the first to be ready.
    "Sum": lambda *terms: add_up(terms[::-1]),
    "Mean": lambda *terms: add_up(terms) / len(terms),
}


@_form(_FORMULAS)
def _by_formula(n: Call) -> Tensor:
    return _FORMULAS[n.node.op_type](*n.inputs)


@_form(["Mod"])
def remainder(n: Call) -> Tensor | None:
    a, b = n.inputs
    if a.facts.is_float:
        return None
    rest = a - op.Div(a, b) * b
    return rest if n.int("fmod") else op.Where(op.Where(b < 0, 0 - rest, rest) < 0, rest + b, rest)


@_form(["LogSoftmax"])
def log_softmax(n: Call) -> Tensor:
    (x,), axes = n.inputs, [n.int("axis")]
    shifted = x - op.ReduceMax(x, axes)
    return shifted - op.Log(op.ReduceSum(op.Exp(shifted), axes))


@_form(["Softplus"])
def softplus(n: Call) -> Tensor:
    (x,) = n.inputs
    small = op.Exp(-op.Abs(x))
    # Near 1 a logarithm loses the digits that its series keeps.
    return op.Relu(x) + op.Where(small < 0.01, small * (1 - small * (0.5 - small / 3)), op.Log(1 + small))


@_form(["IsInf"])
def is_inf(n: Call) -> Tensor | None:
    return op.Equal(op.Abs(n.inputs[0]), math.inf) if n.int("detect_negative") and n.int("detect_positive") else None


@_form(["Round"])
def round_to_even(n: Call) -> Tensor:
    (x,) = n.inputs
    below = op.Floor(x)
    is_odd = below > 2 * op.Floor(below * 0.5)
    return below + op.Where(is_odd, (x - below >= 0.5).cast(x.dtype), (x - below > 0.5).cast(x.dtype))
