"""Telling an exporter's constants from the weights beside them."""

import numpy as np
import onnx_ir as ir
import pytest

import onnx_autodiff as ad
from onnx_autodiff.training.constants import seeming_constants
from tests.support.models import parse, random

RECURRENT = 'a = GRU<hidden_size = 2>(x, w, r, "", "", c)'
GROUP_NORM = "a = InstanceNormalization(x, c, c)"


def found(node, name, array, **weights):
    model = ir.from_proto(parse(f"g (float[3, 2, 2] x) => (float[] a) {{ {node} }}", c=np.float32(array), **weights))
    model.graph.initializers["c"].name = name
    return [value.name for value in seeming_constants(list(model.graph.initializers.values()), model)]


@pytest.mark.parametrize(
    ("node", "name", "array", "is_constant"),
    [
        (RECURRENT, "val_16", np.zeros((1, 2, 2)), True),
        (RECURRENT, "val_16", random(1, 2, 2), False),
        (RECURRENT, "first_state", np.zeros((1, 2, 2)), False),
        (GROUP_NORM, "val_8", [1, 1], True),
        (GROUP_NORM, "GroupNorm.onnx::InstanceNormalization_11", [1, 1], True),
        (GROUP_NORM, "norm.weight", [1, 1], False),
        ("a = Mul(x, c)", "val_69_2", [0.7], True),
        ("a = Mul(x, c)", "val_21", [1, 1], False),
        ("a = PRelu(x, c)", "val_25", [0.25], False),
        ("a = Add(x, c)", "/layer/Constant_3_output_0", [1, 2], True),
    ],
)
def test_what_is_taken_for_a_constant(node, name, array, is_constant):
    assert found(node, name, array, w=random(1, 6, 2), r=random(1, 6, 2)) == [name] * is_constant


def test_a_model_of_constants_alone_has_its_weights_in_them():
    assert found("a = Add(x, c)", "/Constant_output_0", [1, 2]) == []


def test_the_warning_names_the_option_that_ends_it(recwarn):
    text = 'g (float[3, 2, 2] x) => (float[3, 1, 2, 2] a) { a = GRU<hidden_size = 2>(x, w, r, "", "", val_1) }'
    model = parse(text, w=random(1, 6, 2), r=random(1, 6, 2), val_1=np.zeros((1, 2, 2), np.float32))
    with pytest.warns(ad.AutodiffWarning, match="give --freeze val_1"):
        ad.grad(model, loss="mse", optimizer="sgd")
    step = ad.grad(model, loss="mse", optimizer="sgd", freeze="val_1")
    assert not recwarn
    assert ad.initial_state(step, source=model).keys() == {"w", "r", "optimizer.step"}
