"""Which values a selector, or no selector, chooses."""

import numpy as np
import pytest

import onnx_autodiff as ad
from tests.support.models import output_names, parse, random


def layers():
    return parse(
        """g (float[n, 2] x, int64[n] ids) => (float[n, 2] y) {
        e = Gather(table, ids)  s = Add(x, e)
        p = MatMul(s, "fc1.weight")  "fc1.out" = Add(p, "fc1.bias")
        q = MatMul("fc1.out", "fc2.weight")  r = Add(q, "fc2.bias")  t = Mul(r, "w[0]")  y = Mul(t, w0) }""",
        table=random(5, 2),
        w0=random(2),
        **{f"fc{i}.weight": random(2, 2) for i in (1, 2)},
        **{name: random(2) for name in ("fc1.bias", "fc2.bias", "w[0]")},
    )


def chosen(model, **options):
    return {name.removesuffix("_grad") for name in output_names(ad.grad(model, **options)) if name.endswith("_grad")}


ALL = {"table", "w0", "w[0]", "fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ALL),
        ({"wrt": "@weights"}, ALL),
        ({"wrt": "@inputs"}, {"x"}),
        ({"wrt": ["@inputs", "table", "x"]}, {"x", "table"}),
        ({"wrt": "w[0]"}, {"w[0]"}),
        ({"wrt": "w[0-9]"}, {"w0"}),
        ({"wrt": "fc?.bias"}, {"fc1.bias", "fc2.bias"}),
        ({"wrt": "fc1.*"}, {"fc1.weight", "fc1.bias"}),
        ({"wrt": "*.out"}, {"fc1.out"}),
        ({"freeze": ["fc*", "table"]}, {"w0", "w[0]"}),
        ({"wrt": "fc*", "freeze": "*.bias"}, {"fc1.weight", "fc2.weight"}),
    ],
    ids=lambda item: str(sorted(item) if isinstance(item, set) else item),
)
def test_selectors(options, expected):
    assert chosen(layers(), **options) == expected


@pytest.mark.parametrize("option", ["wrt", "freeze", "of", "stop_gradient", "expose"])
@pytest.mark.parametrize(
    ("selector", "near"), [("fc1.wieght", "fc1.weight"), ("FC2.BIAS", "fc2.bias"), ("@weight", "@weights")]
)
def test_near_misses(option, selector, near):
    message = f"--{option.replace('_', '-')} '{selector}' matches nothing. Did you mean '{near}'"
    with pytest.raises(ad.UsageError, match=message):
        ad.grad(layers(), **{option: selector})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": "zzzzzz"}, "matches nothing. `onnx-autodiff inspect`"),
        ({"wrt": "ids"}, "only floats have a gradient"),
        ({"freeze": "*"}, "--freeze leaves nothing"),
    ],
)
def test_selections_that_cannot_be_meant(options, message):
    with pytest.raises(ad.UsageError, match=message):
        ad.grad(layers(), **options)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_module_paths(exporter):
    model = parse(
        "g (float[n, 2] x) => (float[n, 2] y) { a = MatMul(x, val_1)  y = MatMul(a, val_2) }",
        val_1=random(2, 2),
        val_2=random(2, 2),
    )
    for node, leaf in zip(model.graph.node, ("query", "key")):
        if exporter == "dynamo":
            node.metadata_props.add(
                key="pkg.torch.onnx.name_scopes", value=str(["", "block", f"block.{leaf}", "linear"])
            )
        else:
            node.name = f"/block/{leaf}/MatMul"
    assert chosen(model, wrt="block") == {"val_1", "val_2"}
    assert chosen(model, wrt="*.query") == chosen(model, freeze="block.key.weight") == {"val_1"}
    assert [weight.module for weight in ad.inspect(model).weights] == ["block.query", "block.key"]


def test_what_is_no_weight():
    model = parse(
        """g (float[n, 2] x, int8[2] stored) => (float[n, 2] y) {
        a = BatchNormalization(x, gain, bias, mean, variance)  b = Mul(a, half)  c = Add(b, mask)  d = Add(c, lowest)
        chosen = Greater(switch, half)  e = Where(chosen, d, x)  f = DequantizeLinear<axis = 0>(stored, scale)
        y = Add(e, f) }""",
        **{name: np.float32([1, 2]) for name in ("gain", "bias", "mean", "variance", "switch", "scale", "unused")},
        half=np.float32(0.5),
        mask=np.float32([0, -np.inf]),
        lowest=np.float32([0, np.finfo(np.float32).min]),
    )
    assert {weight.name: weight.skipped for weight in ad.inspect(model).weights} == {
        "gain": None,
        "bias": None,
        "mean": "batch-norm statistic",
        "variance": "batch-norm statistic",
        "switch": "no gradient reaches it",
        "scale": "quantization scale",
        "unused": "no gradient reaches it",
        "half": "scalar constant",
        "mask": "mask",
        "lowest": "mask",
    }
    assert chosen(model) == {"gain", "bias"}
    assert chosen(model, wrt=["half", "mean"]) == {"half", "mean"}


def test_without_weights_the_inputs_are_chosen():
    assert chosen(parse("g (float[2] x) => (float[2] y) { y = Mul(x, k) }", k=np.float32(3))) == {"x"}


def test_weights_of_one_name_in_two_branches():
    branch = "() => (float[2] {0}) {{ w = Constant<value = float[2] {{1, 2}}>()  {0} = Mul(x, w) }}"
    model = parse(
        f"""g (bool c, float[2] x) => (float[2] y) {{
        y = If(c) <then_branch = t {branch.format("p")}, else_branch = e {branch.format("q")}> }}"""
    )
    assert {weight.name for weight in ad.inspect(model).weights} == chosen(model) == {"w", "w_2"}
    ad.verify(model).raise_for_failure()
    with pytest.raises(ad.UsageError, match="inside a subgraph"):
        ad.grad(model, wrt="p")
